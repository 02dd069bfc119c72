import math

import numpy as np
import pytest
import torch

from methods.hdmnet.model import HDMNet, distillation
from protocols.pipeline.transforms import Augmentation
from registry import UserError
from registry.frame import Frame
from registry.method import Episodes
from tests.tools import build, episodes_of, random_batch


@pytest.fixture(scope="module")
def method():
    torch.manual_seed(0)
    return build("hdmnet", 2, plain_start=True)


def test_the_label_teaches_the_coarsest_level_and_that_the_next():
    masks = torch.tensor([[[1, 1], [0, 255]]])
    coarse = torch.zeros(1, 1, 2, 2, requires_grad=True)
    fine = torch.tensor([[[[3.0, 1], [1, 1]]]]).log()
    loss = distillation([coarse, fine], masks)
    assert loss.item() == pytest.approx((math.log(2) + (math.log(1 / 2) + 3 * math.log(3 / 2)) / 4) / 2)
    loss.backward()
    torch.testing.assert_close(coarse.grad.flatten(), torch.tensor([-1, -1, 1, 1]) / 8)  # none as a teacher


def test_the_prior_is_negative_only_for_a_support_without_background(method):
    query, shots = torch.ones(1, 1, 2, 3), -torch.ones(1, 2, 2, 3)
    shots[0, 1, 1] = 0
    supports = {"context": shots, "high": shots.abs(), "areas": torch.tensor([[[2], [1]]])}
    prior = method.prior(Episodes({"context": query, "high": query}, supports))
    torch.testing.assert_close(prior[0, :, 0], torch.tensor([[-0.5, -0.5], [1, 1]]))


@torch.no_grad()
def test_a_gpus_path_gives_a_cpus_scores_when_a_target_vanishes_from_coarse_grids(method, monkeypatch):
    (queries, supports, masks, _), _ = random_batch(1, 2)
    masks[:] = 0
    masks[0, :, 21, 43] = 1
    episodes = episodes_of(method, queries, supports, masks)
    assert episodes.supports["areas"].tolist() == [[[1, 0, 0]] * 2]
    expected = method.segment(episodes)
    assert not expected.extras["correlation2"].any()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(method.segment(episodes_of(method, queries, supports, masks)).scores, expected.scores)


def test_the_optimiser_takes_every_trained_parameter_at_the_papers_two_rates(method):
    groups = method.optimiser(HDMNet.recipes("pascal", 2)["paper"].stages["episodic"]).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    assert rates.keys() == {parameter for parameter in method.parameters() if parameter.requires_grad}
    assert [rates[each] for each in (method.cls[0].weight, method.down_supp[0].weight)] == [1e-4, 1e-3]


def test_the_augmentation_keeps_the_whole_image():
    labels = np.zeros((120, 200), np.uint8)
    labels[50:70, :20] = labels[50:70, -20:] = 1
    for draw in range(8):
        view = Augmentation(Frame(32), "hdmnet")(np.zeros((120, 200, 3), np.uint8), labels, draw, keep_target=False)
        assert view.labels.shape == (32, 32)
        assert (view.labels == 1).any(axis=0)[[1, 16, 30]].tolist() == [True, False, True]


def test_a_grid_too_small_for_the_first_reduction_is_refused():
    with torch.device("meta"), pytest.raises(UserError, match="size=49"):
        build("hdmnet", backbone="vgg11_bn", size=48)
