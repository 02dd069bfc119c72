"""The harness's pass changes no result beyond rounding, in our methods and in whatever a plug-in builds."""

import copy
import pickle

import pytest
import torch
from timm.layers import Attention, Mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from methods.layers.cnn import CNN, CNNSettings
from protocols.jobs.build import build_model
from protocols.profiling.counters import macs_by_component
from protocols.runtime.acceleration import accelerate
from registry.network import Network, NetworkSettings, Task
from tests.methods import outputs
from tests.tools import OURS


class Plugin(Network):
    def __init__(self, body):
        super().__init__(NetworkSettings(), Task(1, 1))
        self.body = body


class Operations(TorchDispatchMode):
    """Lists the names of the operations that run under it."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def operations(work):
    with Operations() as seen, torch.no_grad():
        work()
    return " ".join(seen.names)


def plain_and_fast(body):
    outputs.seed_weights(body).eval()
    return body, accelerate(Plugin(copy.deepcopy(body))).body


def conv_and_norm(**options):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, **options), nn.ReLU())


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max()))


@pytest.fixture(params=[1, 2], ids=["one_thread", "two_threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", outputs.NETWORKS)
def test_outputs_gradients_and_state_are_preserved(name):
    plain = outputs.seeded_network(name, 2)
    fast = accelerate(copy.deepcopy(plain))
    assert outputs.moved(outputs.network_outputs(plain), outputs.network_outputs(fast)) == []
    assert list(fast.state_dict()) == list(plain.state_dict())
    gradients = [parameter.grad for parameter in plain.parameters() if parameter.grad is not None]
    floor = 1e-4 * nn.utils.get_total_norm(gradients)  # some gradients are zero but for rounding
    for (key, before), after in zip(plain.named_parameters(), fast.parameters(), strict=True):
        assert (before.grad is None) == (after.grad is None), key
        if before.grad is not None:
            assert (after.grad - before.grad).norm() <= 0.05 * before.grad.norm() + floor, key


@pytest.mark.parametrize("name", OURS)
def test_multiply_accumulates_are_preserved(name):
    method = outputs.seeded_network(name, 1)
    before = macs_by_component(method, lambda: outputs.evaluation_outputs(method))
    assert macs_by_component(accelerate(method), lambda: outputs.evaluation_outputs(method)) == before


def test_the_harness_applies_the_pass(bench):
    method = build_model(bench.job("proto").model).eval()
    ran = operations(lambda: method.encode(torch.rand(2, 3, 64, 64)))
    assert "gelu_" in ran
    assert "addmm" not in ran
    assert operations(lambda: method.inner_products(torch.rand(40, 8), torch.rand(5, 8))).count("convolution") == 1


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(24, 40), (3, 100, 24)),
        (lambda: nn.Linear(1, 1), (40, 1)),
        (lambda: nn.Linear(24, 40), (24,)),
        (lambda: nn.Linear(24, 40), (0, 24)),
        (lambda: nn.Conv2d(4, 6, 1, stride=2, padding=1, groups=2), (2, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 1, padding=1, padding_mode="reflect"), (2, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 1, padding="same"), (4, 9, 9)),
        (lambda: nn.AdaptiveAvgPool2d(1), (2, 4, 5, 7)),
        (lambda: nn.AdaptiveAvgPool2d(2), (2, 4, 5, 7)),
        (lambda: nn.Sequential(nn.Identity(), nn.GELU()), (40, 8)),
        (lambda: Mlp(8, 16), (40, 8)),
        (conv_and_norm, (2, 4, 9, 9)),
        (lambda: conv_and_norm(affine=False), (2, 4, 9, 9)),
        (lambda: conv_and_norm(track_running_stats=False), (2, 4, 9, 9)),
    ],
)
@torch.inference_mode()
def test_a_layer_gives_the_same_result_and_leaves_its_input(make, shape):
    plain, fast = plain_and_fast(make())
    input = torch.randn(shape)
    given = input.clone()
    torch.testing.assert_close(fast(given), plain(input))
    assert torch.equal(given, input)


@torch.no_grad()
def test_folding_on_another_device_reads_no_value_back():
    fast = plain_and_fast(conv_and_norm())[1].to("meta")  # reading a value of this device raises
    assert "batch_norm" not in operations(lambda: fast(torch.empty(2, 4, 9, 9, device="meta")))


def test_a_linear_layers_output_is_contiguous_whatever_its_input():
    _, fast = plain_and_fast(nn.Linear(8, 6))
    assert fast(torch.rand(1, 8, 50).mT).is_contiguous()


@pytest.mark.parametrize(("backbone", "unfolded"), [("test_resnet", 1), ("vgg11_bn", 0)])
@torch.no_grad()
def test_an_encoders_batch_norms_are_folded(backbone, unfolded):
    (plain, fast), images = plain_and_fast(CNN(CNNSettings(backbone=backbone))), torch.rand(2, 3, 32, 32)
    assert_near(fast.high(fast.middle(images)[1]), plain.high(plain.middle(images)[1]))
    assert operations(lambda: fast.high(fast.middle(images)[1])).count("batch_norm") == unfolded  # the stem's last


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body.train()(torch.linspace(0, 9, 200).view(2, 4, 5, 5)),
        lambda body: outputs.seed_weights(body, salt="other"),
        lambda body: body[0].weight.data[-1].mul_(0.9),
        lambda body: body[0].bias.data.add_(1),
        lambda body: body[1].weight.data.mul_(2),
        lambda body: body.__setitem__(1, nn.GroupNorm(2, 4)),
    ],
)
@torch.no_grad()
def test_folding_follows_every_change(change):
    (plain, fast), maps = plain_and_fast(conv_and_norm()), torch.rand(2, 4, 9, 9)
    before = fast(maps)
    for body in (plain, fast):
        change(body)
    assert not torch.allclose(plain.eval()(maps), before)
    assert_near(fast.eval()(maps), plain(maps))


@pytest.mark.parametrize("learning", ["input", "0.weight", "1.weight"])
def test_gradients_pass_a_batch_norm_with_fixed_statistics(learning):
    gradients = []
    for body in plain_and_fast(conv_and_norm().requires_grad_(False)):
        maps = outputs.noise("maps", (2, 4, 9, 9))
        with torch.inference_mode():
            body(maps)
        source = (maps if learning == "input" else body.get_parameter(learning)).requires_grad_(True)
        gradients += torch.autograd.grad(body(maps).sum(), source)
    assert_near(*gradients)


@torch.no_grad()
def test_layers_that_are_shared_or_called_alone_keep_their_results():
    body = conv_and_norm()
    shared = nn.ModuleList([body, nn.Sequential(body[0], nn.BatchNorm2d(4)), nn.Sequential(nn.ReLU(), body[1])])
    (plain, fast), maps = plain_and_fast(shared), torch.rand(2, 4, 9, 9)
    for pick in (*(lambda m, i=i: m[i] for i in range(3)), lambda m: m[0][0], lambda m: m[0][1], lambda m: m[0][:1]):
        assert_near(pick(fast)(maps), pick(plain)(maps))


@pytest.mark.parametrize("make", [conv_and_norm, lambda: nn.Sequential(nn.Linear(9, 9), nn.GELU())])
@torch.no_grad()
def test_a_hook_sees_the_layers_own_output(make):
    seen, maps = [], torch.rand(2, 4, 9, 9)
    for body in plain_and_fast(make()):
        body[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
        body(maps)
    assert_near(*seen)


@torch.no_grad()
def test_subclasses_are_left_alone():
    class Skip(nn.Sequential):
        def forward(self, maps):
            convolved = self[0](maps)
            return convolved + self[1](convolved)

    class Doubled(nn.Conv2d):
        def forward(self, maps):
            return 2 * super().forward(maps)

    plain, fast = plain_and_fast(nn.Sequential(Skip(*conv_and_norm()), Doubled(4, 4, 1), nn.BatchNorm2d(4)))
    assert [type(module) for module in fast] == [Skip, Doubled, nn.BatchNorm2d]
    assert_near(fast(maps := torch.rand(2, 4, 9, 9)), plain(maps))


def test_a_network_can_be_pickled_and_recomputed_for_its_gradients():
    plain, fast = plain_and_fast(nn.Sequential(Attention(16, 2), Mlp(16)))
    tokens = torch.rand(2, 20, 16, requires_grad=True)
    recomputed = checkpoint(pickle.loads(pickle.dumps(fast)), tokens, use_reentrant=False)
    assert_near(*(torch.autograd.grad(output.sum(), tokens)[0] for output in (recomputed, plain(tokens))))


@torch.no_grad()
def test_attention_is_unfused_only_in_bf16_without_amx_and_while_its_scores_are_few(monkeypatch):
    (plain, fast), tokens = plain_and_fast(Attention(16, 2)), torch.rand(2, 20, 16)

    def fused():
        return "scaled_dot_product" in operations(lambda: fast(tokens))

    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert fused()
    with torch.autocast("cpu"):
        assert not fused()
        assert_near(fast(tokens), plain(tokens), 0.03)
        monkeypatch.setattr("protocols.runtime.acceleration.MAX_ATTENTION_SCORES", 2 * 2 * 20**2 - 1)
        assert fused()
