"""What every registered method must do."""

import pytest
import torch

from protocols import checkpoints
from protocols.episodes.protocol import Protocol
from protocols.evaluation import contract
from protocols.evaluation.evaluator import evaluate
from protocols.evaluation.plugin_checks import Independence
from protocols.jobs.build import build_model
from protocols.runtime.device import Hardware
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer
from registry import METHODS, UserError
from registry.method import Target
from registry.metrics import score
from tests.tools import DEVICE, OURS, build, episodes_of, random_batch, read_csv, small, without_dropout

TRAINED = [name for name in OURS if any(each.stages for each in METHODS.get(name).recipes("isaid", 1).values())]
ZERO_BY_DESIGN = {"apm": "groups.0.predict"}  # a softmax over the one cell of a 1×1 window
ZERO_BY_DESIGN["r2net"] = "decoder.cls.3.bias"  # it is added to both logits
ZERO_BY_DESIGN["hsnet"] = ".0.conv"  # at 64², the few support cells that a first layer reads miss the target


@pytest.fixture(autouse=True)
def no_preflight(monkeypatch):
    """It would take more steps than these trainings, and its steps would be counted."""
    monkeypatch.setattr("protocols.jobs.runner.preflight", lambda *_: None)


def distinct_recipes(name):
    """The (data set, recipe) pairs, less those that differ from an earlier one only in what the test overrides."""
    pairs = {}
    for dataset, key in [("isaid", "quick"), ("isaid", "paper"), ("pascal", "paper"), ("coco", "paper")]:
        recipe = METHODS.get(name).recipes(dataset, 1)[key]
        stages = {part: stage.changed({"steps": 2, "batch": 2, "crop": 48}) for part, stage in recipe.stages.items()}
        pairs.setdefault(repr([{**recipe.settings, "size": 48}, stages]), (name, dataset, key))
    return pairs.values()


@pytest.mark.parametrize("shots", [1, 2, 5])
@pytest.mark.parametrize("name", OURS)
def test_scores_depend_on_every_shot_however_small_and_not_on_the_batch(name, shots, tiles):
    method, fold = build(name, shots), Protocol(f"isaid-{shots}shot", tiles, {}).fold(0)
    Independence(method, fold, (), contract.CPU, strict=True).check_batch()
    contract.uses_every_support(method)
    if shots == 1:
        contract.takes_any_mask(method)


def fit(method, batch, truth, steps):
    """Yields after each backward pass."""
    optimiser = torch.optim.Adam([each for each in method.train().parameters() if each.requires_grad], 2e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        sum(method.losses(method.segment(episodes_of(method, *batch)), Target(truth)).values()).backward()
        yield
        optimiser.step()


@pytest.mark.parametrize("name", TRAINED)
def test_every_trainable_parameter_gets_a_gradient_within_a_few_steps(name):
    method = build(name, 2, awake=False)
    waiting = {key: each for key, each in method.named_parameters() if each.requires_grad}
    for _ in fit(method, *random_batch(2, 2), steps=4):
        assert all(each.grad.isfinite().all() for each in waiting.values())
        waiting = {key: each for key, each in waiting.items() if not each.grad.any()}
        if not waiting:
            break
    assert [key for key in waiting if ZERO_BY_DESIGN.get(name, "\0") not in key] == []


@pytest.mark.parametrize("name", TRAINED)
def test_episodes_can_be_overfitted(name):
    """At 160², since methods that resize probabilities cannot place an edge inside a cell of 8 pixels."""
    method, (batch, truth) = build(name, awake=False, size=160), random_batch(2, side=160)

    @torch.no_grad()
    def iou():
        scores = method.frame.restore(method.eval().segment(episodes_of(method, *batch)).scores, (160, 160))
        found = scores.argmax(dim=1) == 1
        method.train()
        return (found & (truth == 1)).sum() / (found | (truth == 1)).sum()

    steps = enumerate(fit(without_dropout(method), batch, truth, steps=41))
    assert any(iou() > 0.8 for step, _ in steps if step and step % 5 == 0)


@pytest.mark.parametrize("name", TRAINED)
def test_a_checkpoint_gives_its_runs_counts(name, bench):
    (trained,) = bench.run(name, {"train.precision": "fp32"}, "isaid-2shot", episodes=4)
    assert trained.model.trained_on.endswith("fp32")
    assert all(tensor.isfinite().all() for tensor in checkpoints.read_tensors(bench.checkpoints()[-1]).values())
    unset = dict.fromkeys([*small(name), "train.steps", "train.batch"], ...)
    (loaded,) = bench.run(name, unset, "isaid-2shot", episodes=4, checkpoint=str(bench.checkpoints()[-1]))
    assert (loaded.counts, loaded.model.weights_hash) == (trained.counts, trained.model.weights_hash)
    assert (loaded.model.origin, loaded.model.settings) == ("checkpoint", trained.model.settings)


@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize("name", TRAINED)
def test_four_steps_equal_two_a_crash_and_two_more(name, recipe, bench, monkeypatch):
    settings, options = {"train.steps": 4}, {"recipe": recipe, "device": "cpu", "episodes": 2}
    bench.run(name, settings, out=bench.out / "whole", **options)
    whole = [file.read_bytes() for file in sorted(bench.out.glob("whole/**/weights.safetensors"))]

    learn, taken = Trainer.train_step, []

    def crashing(trainer, *arguments):
        taken.append(trainer.step)
        if taken[-2:] == [1, 2]:
            raise SystemExit
        return learn(trainer, *arguments)

    monkeypatch.setattr("protocols.training.loop.SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "train_step", crashing)
    for _ in whole:
        with pytest.raises(SystemExit):
            bench.run(name, settings, **options)
    bench.run(name, settings, **options)
    assert taken == [0, 1, 2, 2, 3] * len(whole)
    assert [file.read_bytes() for file in bench.checkpoints()] == whole


@pytest.mark.parametrize("name", OURS)
def test_batching_caching_workers_and_order_do_not_move_the_score(name, bench):
    job = bench.job(name, protocol="isaid-2shot", episodes=16)
    method, episodes = build(name, 2).to(DEVICE), job.lists[0].episodes

    def counts(groups, *hardware):
        batches = (
            batch for group in groups for batch in evaluate(method, job.fold, group, Hardware(DEVICE, *hardware))
        )
        return dict(sorted((episode, outcome.counts) for batch in batches for episode, outcome in batch.items()))

    plain = counts([[episode] for episode in reversed(episodes)], 1, 0, 0)
    for hardware in ((1, 0, 2**30), (3, 2, 2**30), (7, 1, 0), (7, 2, 60_000)):
        found = counts([episodes], *hardware)
        assert found.keys() == plain.keys()
        assert score(list(found.values())).miou == pytest.approx(score(list(plain.values())).miou, abs=0.01)


@pytest.mark.parametrize(("name", "dataset", "recipe"), [case for name in TRAINED for case in distinct_recipes(name)])
def test_every_recipe_builds_and_takes_a_step(name, dataset, recipe, bench, monkeypatch):
    method = METHODS.get(name)
    shipped = method.recipes(dataset, 1)
    assert all(method.recipes(each, 1).keys() == {"paper", "quick"} for each in ("isaid", "pascal", "coco"))
    # Drawing a full-size backbone's weights would take most of the time.
    monkeypatch.setattr(
        "timm.layers.weight_init._trunc_normal_", lambda tensor, _, std, *__: tensor.uniform_(-std, std)
    )
    monkeypatch.setattr(method, "recipes", lambda *_: {dataset + recipe: shipped[recipe]})
    job = bench.job(name, {"backbone": ..., "depth": ..., "size": 48, "train.crop": 48}, recipe=dataset + recipe)
    for config in job.config.stages:
        network = build_model(job.model, config).to(DEVICE)
        last = [each for each in network.parameters() if each.requires_grad][-1]
        before, dataset = last.clone(), train_dataset(network, job.fold, config.stage, 0)
        trainer = Trainer(network, dataset, Hardware(DEVICE))
        terms = trainer.train_step(next(trainer.batches()))
        assert 0 < sum(terms.values()) < 100
        assert not torch.equal(last, before)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", TRAINED)
def test_training_in_half_precision(name, precision, bench):
    (result,) = bench.run(name, {"train.precision": precision}, episodes=2)
    assert result.model.trained_on.endswith(precision)
    assert all(tensor.isfinite().all() for tensor in checkpoints.read_tensors(bench.checkpoints()[-1]).values())


@pytest.mark.parametrize("name", OURS)
def test_scoring_in_bf16_stays_near_float32(name, bench):
    job, method = bench.job(name, episodes=20), build(name).to(DEVICE)
    batches = (evaluate(method, job.fold, job.lists[0].episodes, Hardware(DEVICE), each) for each in ("fp32", "bf16"))
    full, half = (score([outcome.counts for batch in each for outcome in batch.values()]) for each in batches)
    assert half.fb_iou == pytest.approx(full.fb_iou, abs=3)


def test_loading_is_strict(tmp_path):
    method = build("baseline")
    with pytest.raises(UserError, match=r"lacks upsampler\.layers\.6\.bias \(and 1 more\)"):
        checkpoints.load_strictly(method, dict(list(method.state_dict().items())[:-1]) | {"x": torch.ones(1)}, tmp_path)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", OURS)
def test_a_gpu_is_never_waited_for_between_episodes_and_counts_as_a_cpu_does(name, bench, monkeypatch):
    job, method = bench.job(name, protocol="isaid-2shot", episodes=30), build(name, 2)

    def miou(device):
        batches = evaluate(method, job.fold, job.lists[0].episodes, Hardware(device, 4, 2, 2**30))
        return score([outcome.counts for batch in batches for outcome in batch.values()]).miou

    on_cpu, wait = miou(torch.device("cpu")), Hardware.synchronise
    method.to(DEVICE)
    monkeypatch.setattr(Hardware, "synchronise", lambda self: (torch.cuda.set_sync_debug_mode(0), wait(self)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert miou(DEVICE) == pytest.approx(on_cpu, abs=0.05)
    finally:
        torch.cuda.set_sync_debug_mode(0)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", OURS)
def test_scaled_fp16_trains_as_fp32_does(name, bench):
    for precision in ("fp32", "fp16"):
        bench.run(name, {"train.precision": precision, "train.steps": 12}, out=bench.out / precision)
    full, half = (
        [float(row["loss"]) for file in sorted((bench.out / each).rglob("loss.csv")) for row in read_csv(file)]
        for each in ("fp32", "fp16")
    )
    assert sum(half) == pytest.approx(sum(full), rel=0.2)
