"""Methods that learn from each test episode."""

import copy

import pytest
import torch

from protocols.evaluation.contract import scores_of
from protocols.evaluation.segment import run_segment
from protocols.jobs.build import build_model
from protocols.profile import profile
from registry import METHODS, UserError
from registry.method import Episodes
from registry.network import NetworkSettings, Task
from tests.registry.plugins import TRAINS, plugin, run
from tests.tools import ROOT, read_csv

FINE_TUNES = """
def segment(self, episodes):
    if not self.training:
        with torch.enable_grad():
            optimiser = torch.optim.SGD(self.head.requires_grad_().parameters(), 0.5)
            for _ in range(3):
                self.support_loss(episodes).backward()
                optimiser.step()
    return super().segment(episodes)
"""
LEAVES_INFERENCE_MODE = """
def segment(self, episodes):
    with torch.inference_mode(False), torch.enable_grad():
        loss = self.head(episodes.supports["cells"].clone()).square().mean()
        (gradient,) = torch.autograd.grad(loss, self.head.bias)
    return Prediction(super().segment(episodes).scores + gradient[:2, None, None])
"""
DRIFTS = """
def segment(self, episodes):
    self.head.weight.data += episodes.query["cells"].mean() * torch.rand(8, 3)
    return super().segment(episodes)
"""


def built(file):
    return METHODS.get(file.stem)(NetworkSettings(size=32), Task(1, 1)).eval()


def episodes(count):
    with torch.inference_mode():
        supports = {"cells": torch.rand(count, 1, 16, 3), "target": torch.rand(count, 1, 16).round()}
        return Episodes({"cells": torch.rand(count, 16, 3)}, supports, seeds=tuple(range(count)))


@pytest.mark.parametrize("segment", [FINE_TUNES, LEAVES_INFERENCE_MODE, DRIFTS])
def test_it_is_found_out_and_has_one_score_whatever_the_batch_and_the_cache(segment, bench, tmp_path):
    file = plugin(tmp_path, segment)
    first = run(bench, file, batch_size=1, cache_mb=0)
    second = run(bench, file, batch_size=5, out=tmp_path / "other")
    assert (first.counts, first.model.weights_hash) == (second.counts, second.model.weights_hash)


def test_a_method_that_fills_a_buffer_once_does_not_adapt(bench, tmp_path):
    lazy = """
    def segment(self, episodes):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.ones(1), persistent=False)
        return super().segment(episodes)
    """
    assert not build_model(bench.job(plugin(tmp_path, lazy).stem, {"backbone": ...}).model).adapts


@pytest.mark.parametrize("bf16", [False, True])
def test_each_episode_scores_as_on_a_new_copy_and_all_is_restored(bf16, tmp_path):
    method, batch = built(plugin(tmp_path, "adapts = True", FINE_TUNES)), episodes(3)
    method.head.bias.requires_grad_(False)
    method.head.weight.grad = gradient = torch.ones(8, 3)
    before = copy.deepcopy(method)
    with torch.autocast("cpu", enabled=bf16):
        scores = run_segment(method, batch).scores
    for index in range(3):
        roles = ({key: each[[index]].clone() for key, each in role.items()} for role in (batch.query, batch.supports))
        fresh = copy.deepcopy(before)
        fresh.zero_grad()
        with torch.autocast("cpu", enabled=bf16, cache_enabled=False):
            assert torch.equal(scores[[index]], fresh.segment(Episodes(*roles)).scores)
    assert all(map(torch.equal, method.parameters(), before.parameters()))
    assert method.head.weight.grad is gradient
    assert (gradient.sum(), method.head.bias.requires_grad, method.head.bias.grad) == (24, False, None)


def test_buffers_modes_and_replaced_modules_are_restored_even_after_an_error(tmp_path):
    failing = """
    def segment(self, episodes):
        self.norm.train()(episodes.query["cells"][0].mul_(2))
        self.head = nn.Linear(1, 1)
        raise KeyError
    """
    method, batch = built(plugin(tmp_path, "adapts = True", failing)), episodes(1)
    method.norm, head, cells = torch.nn.BatchNorm1d(3).eval(), method.head, batch.query["cells"].clone()
    with pytest.raises(KeyError):
        run_segment(method, batch)
    assert (method.head, method.norm.training, method.norm.running_mean.tolist()) == (head, False, [0, 0, 0])
    assert torch.equal(batch.query["cells"], cells)


def test_gradients_that_were_not_seen_or_declared_get_the_remedy(tmp_path):
    with pytest.raises(UserError, match="adapts = True"):
        scores_of(built(plugin(tmp_path, FINE_TUNES)))


def test_validation_leaves_the_training_as_it_was(bench, tmp_path):
    file = plugin(tmp_path, TRAINS, FINE_TUNES)
    losses = []
    for rule in ("last", "best"):
        run(bench, file, {"protocol.checkpoint": rule, "train.steps": 3, "train.epoch_size": 2}, out=tmp_path / rule)
        (log,) = (tmp_path / rule).rglob("loss.csv")
        losses.append([row["loss"] for row in read_csv(log)])
    assert losses[0] == losses[1]


def test_a_profile_counts_the_steps(tmp_path):
    files = [str(plugin(tmp_path)), str(plugin(tmp_path, FINE_TUNES))]
    plain, adapting = profile(files, repeats=1, out=tmp_path, settings={"size": 32})
    forward = 2 * 16 * 3 * 8  # the head, on a support and a query
    assert (plain.components["head"].macs, adapting.components["head"].macs) == (forward, 4 * forward)
    assert adapting.components["other"].macs > 4 * plain.components["other"].macs


def test_the_example_is_short_and_adapts(bench):
    example = ROOT / "examples" / "adapting.py"
    assert len(example.read_text().splitlines()) < 60
    (plain,), (adapted,) = (bench.run(example, {"iterations": count}) for count in (0, 10))
    assert adapted.model.weights_hash == plain.model.weights_hash
    assert adapted.counts != plain.counts
    assert adapted.scores.miou > 50  # calling everything the target scores about 40 on these tiles
    assert "Adapts to each test episode." in (bench.out / "tables/isaid.md").read_text()
