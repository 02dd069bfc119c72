import pytest
import torch
from torch.nn import functional

from methods.apm.dcam import Aggregation
from methods.apm.dcm import distillation
from methods.apm.tem import Coupling, LocalAttention
from registry.method import Target
from tests.tools import build, episodes_of, random_batch


def test_local_attention_against_a_loop():
    layer, maps = LocalAttention(3), torch.randn(1, 16, 4, 5)
    weights, padded = layer.predict(maps).softmax(dim=1), functional.pad(maps, (1, 1, 1, 1))
    combined = sum(weights[:, [3 * y + x]] * padded[..., y : y + 4, x : x + 5] for y in range(3) for x in range(3))
    torch.testing.assert_close(layer(maps), layer.mix(combined))


def test_the_coupling_block_is_invertible():
    block, maps = Coupling(), torch.randn(1, 64, 5, 5)
    first, second = block(maps).chunk(2, dim=1)
    first = (first - block.shift(second)) / block.scale(second).exp()
    torch.testing.assert_close(torch.cat([first, second - block.add(first)], dim=1), block.shuffle(maps))


@pytest.mark.parametrize(("training", "counts"), [(False, [2, 10]), (True, [6, 6])])
def test_dual_attention_against_a_loop(training, counts):
    module, prototypes, features = Aggregation("dual", 4).eval(), torch.randn(2, 64), torch.randn(2, 64, 5, 5)
    module.training = training  # without dropout
    found = module(prototypes, features, None, torch.tensor([9.0, 40.0]))
    for prototype, cells, count, ours in zip(prototypes, features.flatten(2).mT, counts, found, strict=True):
        guides = (module.query(prototype + module.offsets) @ module.key(cells).T).amax(0).topk(count).indices
        attention = (module.query(cells[guides]) @ module.key(cells).T / 8).amax(0).softmax(0)
        renewed = module.norm(prototype + module.offsets.mean(0) + module.output(attention @ module.value(cells)))
        torch.testing.assert_close(ours, module.feed_forward(renewed))


def test_masked_attention_ignores_cells_of_low_prior():
    module, prototype, features = Aggregation("masked", 4).eval(), torch.randn(1, 64), torch.randn(1, 64, 4, 4)
    prior = torch.zeros(1, 1, 4, 4)
    assert module(prototype, features, prior, None).isfinite().all()
    prior[..., :2, :] = 1
    torch.testing.assert_close(*(module(prototype, maps, prior, None) for maps in (features, features * prior)))


def test_distillation_runs_from_the_truth_to_the_second_pass_to_the_first():
    attention, truth = torch.rand(2, 2, 3, 3, requires_grad=True), torch.rand(2, 1, 3, 3)
    first, second, target = (maps.flatten(1).softmax(1) for maps in (attention[:, 0], attention[:, 1], truth))
    expected = (target * (target / second).log() + second.detach() * (second.detach() / first).log()).sum() / 2
    found = distillation(attention, truth)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, attention) for loss in (found, expected)))


ALL_TERMS = {"final", "similarity", "distribution", "distillation"}


@pytest.mark.parametrize(
    ("switch", "terms"),
    [
        *(({"tem": False}, ALL_TERMS), ({"tem_attention": "self"}, ALL_TERMS), ({"offsets": 0}, ALL_TERMS)),
        *(({"tem_attention": "modulation"}, ALL_TERMS), ({"tem_feed_forward": "mlp"}, ALL_TERMS)),
        *(({"dcam": False}, ALL_TERMS), ({"dcam_attention": "masked"}, ALL_TERMS), ({"dcm": False}, {"final"})),
        ({"dcm_branches": "similarity"}, {"final"}),
        ({"dcm_branches": "distribution"}, {"distribution", "distillation"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_each_variant_has_its_losses_and_no_unused_parameter(switch, terms):
    method = build("apm", **switch).train()
    batch, truth = random_batch(2)
    found = method.losses(method.segment(episodes_of(method, *batch)), Target(truth))
    assert found.keys() == terms
    sum(found.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters() if parameter.requires_grad)


def test_distillation_fades_with_progress():
    method, (batch, truth) = build("apm"), random_batch(2)
    prediction = method.segment(episodes_of(method, *batch))
    start, later = (method.losses(prediction, Target(truth, progress))["distillation"] for progress in (0, 0.75))
    torch.testing.assert_close(later, start / 4)
