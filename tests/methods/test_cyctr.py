"""What CyCTR's parity cases cannot see: its random draws, degenerate masks and padding."""

from dataclasses import replace

import pytest
import torch

from methods.cyctr.model import CyCTR
from methods.cyctr.sampling import Keys, cell_flags, sample
from methods.cyctr.transformer import inconsistent
from methods.layers.positions import sine_code
from registry import UserError
from tests.tools import build, episodes_of, random_batch


@pytest.mark.parametrize(
    ("target", "quota", "cells", "flags_of"),
    [
        ([0, 0, 0, 0, 1, 0, 0], 2, [4, 6, 5, 3], [4, 5, 4, 3]),
        ([1, 1, 0, 1, 1, 1, 1], 2, [6, 5, 4, 2], [5, 4, 3, 2]),
        ([0, 1, 0, 1, 0, 1, 0], 2, [5, 3, 6, 4], [2, 1, 3, 2]),
        ([0, 1, 0, 1, 0, 1, 0], 9, [1, 3, 5, 6, 4, 2, 0], [1, 3, 5, 3, 2, 1, 0]),
    ],
)
def test_a_small_group_is_taken_whole_and_drawn_cells_have_the_flags_at_their_ranks(target, quota, cells, flags_of):
    steps = torch.arange(7)
    support = Keys(steps.view(1, 7, 1), torch.tensor([target]).bool(), steps[None])
    keys = sample(support, quota, steps.flip(0).repeat(1, 2, 1))
    assert keys.cells.flatten().tolist() == cells
    assert keys.ignored[0].tolist() == flags_of
    assert keys.target[0].tolist() == [target[index] for index in flags_of]


def test_a_grid_without_target_gets_its_middle_and_one_without_background_its_corners():
    masks = torch.stack([torch.zeros(32, 32), torch.ones(32, 32)]).byte()
    masks[0, 1, 1], masks[0, 24:, 24:] = 1, 255
    target, ignored = cell_flags(masks, 4)
    assert target[0].nonzero().flatten().tolist() == [5, 6, 9, 10]
    assert (~target[1]).nonzero().flatten().tolist() == [0, 3, 12, 15]
    assert ignored.nonzero().tolist() == [[0, 15]]


def test_a_key_is_inconsistent_if_its_cycle_ends_on_the_other_label():
    scores = torch.tensor([[[[9.0, 5, 0], [1, 2, 3]]]])  # the keys' cycles end on keys 0, 0 and 2
    assert inconsistent(scores, torch.tensor([[True, False, False]])).tolist() == [[[False, True, False]]]


@torch.no_grad()
def test_keys_follow_the_episodes_seed_and_are_drawn_for_each_layer_only_in_training(monkeypatch):
    monkeypatch.setattr("methods.cyctr.model.QUOTA", 5)
    method = build("cyctr")
    episodes = episodes_of(method, *random_batch(2)[0], seeds=[3, 4])
    first, second = method.keys(episodes)
    other = method.keys(replace(episodes, seeds=(5, 4)))[0]
    assert first is second
    assert first.cells.shape[1] == 10
    assert [torch.equal(*pair) for pair in zip(first.cells, other.cells, strict=True)] == [False, True]
    assert not torch.equal(*(keys.cells for keys in method.train().keys(episodes)))


@pytest.mark.parametrize(("shots", "least", "most"), [(1, 180, 1200), (5, 900, 2100)])
def test_the_training_quota_spans_its_range(shots, least, most):
    method, generators = build("cyctr").train(), [torch.Generator().manual_seed(0)]
    quotas = [method.draw(generators, shots, 4)[0] for _ in range(500)]
    assert least <= min(quotas) < least + 20
    assert most - 20 < max(quotas) <= most


def test_positions_are_shares_of_the_image_without_its_padding():
    (inside,) = build("cyctr").inside(torch.tensor([[64, 24]]), 8)
    assert inside.tolist() == [[True] * 3 + [False] * 5] * 8
    torch.testing.assert_close(sine_code(inside, 8)[inside.flatten()], sine_code(torch.ones(8, 3, dtype=torch.bool), 8))


def test_a_checkpoint_of_the_first_release_is_refused(tmp_path):
    with pytest.raises(UserError, match="first release"):
        CyCTR.import_state({"adjust_feature_qry.0.weight": torch.zeros(384, 1536, 1, 1)}, tmp_path, 1)
