"""What SCCAN's parity cases cannot see: which windows are kept and picked, its shortcuts, and its recipes."""

import pytest
import torch

from methods.layers.losses import two_class_dice
from methods.layers.matching import resize
from methods.sccan.model import SCCAN, aggregated_prior
from methods.sccan.transformer import align, from_windows, remember, to_windows
from registry.network import Task
from tests.tools import build, episodes_of, random_batch


def test_dice_sums_both_classes_and_counts_ignored_pixels_against_both():
    # Both sigmoids are ½ on four pixels, so Σs² = 1. The background has two pixels and the target one.
    loss = two_class_dice(torch.zeros(1, 2, 2, 2), torch.tensor([[[0, 0], [1, 255]]]))
    assert loss == pytest.approx((1 - 2 / 3) + (1 - 1 / 2))


def test_dice_weighs_target_pixels_in_every_sum():
    loss = two_class_dice(torch.zeros(1, 2, 2, 2), torch.tensor([[[0, 0], [0, 1]]]), target_weight=5)
    assert loss == pytest.approx((1 - 3 / (2 + 3)) + (1 - 5 / (2 + 5)))


def test_shifted_windows_are_padded_and_do_not_wrap():
    cells = torch.arange(1.0, 65).view(1, 8, 8, 1)
    windows = to_windows(cells, 4)
    assert windows[0, 0].view(8, 8)[4].tolist() == [0, 0, 0, 0, 1, 2, 3, 4]
    assert windows[0, 1].view(8, 8)[4].tolist() == [5, 6, 7, 8, 0, 0, 0, 0]
    assert torch.equal(from_windows(windows, 8, 4), cells)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_each_query_window_picks_the_nearest_window_with_target(on_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu, raising=False)
    support = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [-1, -1]])[None, :, None].expand(2, 4, 64, 2)
    mask = torch.zeros(2, 4, 64, 1)
    mask[0, [1, 3], 5] = 1
    memory = remember(support, mask)
    picked = align(support, memory.means)
    assert memory.windows.shape[1] == (2 if on_cpu else 4)
    assert memory.windows[0, picked[0], 0].tolist() == [[-1, -1], [-1, 0], [-1, 0], [-1, -1]]
    assert memory.windows[1, picked[1], 0].tolist() == [[1, 0]] * 4  # without target, the first window


def test_the_prior_is_that_of_the_resized_support():
    query, support, mask = torch.rand(2, 3, 3, 5), torch.rand(2, 3, 3, 5), torch.rand(2, 1, 8, 8)
    fitted = resize(support.movedim(-1, 1), 8)
    cosines = torch.cosine_similarity(query.view(2, 9, 5, 1), fitted.flatten(2)[:, None], dim=2)
    shares = (cosines.softmax(dim=2) * mask.flatten(2)).sum(dim=2)
    shares -= shares.amin(dim=1, keepdim=True)
    found = aggregated_prior(query, support, fitted.norm(dim=1, keepdim=True), mask, SCCAN.inner_products)
    torch.testing.assert_close(found.flatten(1), shares / shares.amax(dim=1, keepdim=True), atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_cached_support_stream_gives_the_same_scores():
    method, (batch, _) = build("sccan"), random_batch(2)
    cached = episodes_of(method, *batch)
    method.task = Task(2, 10)
    plain = episodes_of(method, *batch)
    assert "windows0" in cached.supports.keys() - plain.supports.keys()
    torch.testing.assert_close(method.segment(cached).scores, method.segment(plain).scores)
