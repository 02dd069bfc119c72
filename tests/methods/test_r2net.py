import math

import pytest
import torch

from methods.r2net import R2Net, area_loss, register
from protocols import checkpoints
from registry import UserError


def test_each_cell_takes_the_nearest_candidate_and_two_shots_weigh_a_half():
    cells, candidates = torch.eye(2)[None], torch.tensor([[[[3.0, 0], [0, 5]]]])
    assert register(candidates, cells).tolist() == [[[3, 0], [0, 5]]]
    assert register(candidates.expand(1, 2, 2, 2), cells).tolist() == [[[1.5, 0], [0, 2.5]]]


def test_the_area_loss_by_hand_and_when_the_prediction_is_certain():
    masks = torch.tensor([[[1, 0], [0, 255]]])
    expected = -0.5 * math.log(0.5) - math.log(15 / 16) / 16
    assert float(area_loss(torch.zeros(1, 2, 2, 2), masks)) == pytest.approx(expected)
    for margin, label in ((-500.0, 1), (500.0, 0)):
        logits = torch.tensor([0, margin]).view(1, 2, 1, 1).requires_grad_()
        (loss := area_loss(logits, torch.full_like(masks, label))).backward()
        assert loss.isfinite()
        assert logits.grad.isfinite().all()


def test_training_clamps_the_rectification_and_saves_its_noise(bench):
    bench.run("r2net", {"train.base.steps": 0}, episodes=2)
    state = checkpoints.read_tensors(bench.checkpoints()[-1])
    for key in ("alpha", "beta", "global_prototypes"):
        assert 0 <= state[key].min() < state[key].max() <= 1


def test_an_import_draws_the_same_noise_each_time_and_refuses_the_first_stage(tmp_path):
    first, second = (R2Net.import_state({"alpha": torch.ones(5, 1)}, tmp_path, 1) for _ in range(2))
    assert first.base_classes == 4
    assert torch.equal(first.state["global_prototypes"], second.state["global_prototypes"])
    with pytest.raises(UserError, match="second stage"):
        R2Net.import_state({"cls.4.bias": torch.ones(5)}, tmp_path, 1)
