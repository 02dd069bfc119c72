"""SCL on the masks that the parity cases lack."""

import pytest
import torch

from methods.layers.prior import whole_cells
from methods.scl import two_class_iou
from tests.tools import build, episodes_of, random_batch


@pytest.mark.parametrize(
    ("predicted", "labels", "iou"),
    [([1, 1, 0, 0, 1], [1, 0, 0, 0, 255], (1 / 2 + 2 / 3) / 2), ([1, 1, 0], [1, 1, 255], 1), ([1, 0], [1, 1], 1 / 4)],
)
def test_the_iou_skips_ignored_pixels_and_is_defined_without_background(predicted, labels, iou):
    target = torch.tensor([[[predicted]]]).float()
    logits = torch.cat([1 - target, target], dim=1)
    assert two_class_iou(logits, torch.tensor([[labels]], dtype=torch.uint8)).item() == pytest.approx(iou)


def test_partly_covered_cells_count_only_if_the_target_fills_none():
    masks = torch.tensor([[1, 1 - 1e-7, 0.9, 0], [0.5, 0.1, 0, 0]]).view(2, 1, 1, 4)
    assert whole_cells(masks).flatten(1).tolist() == [[True, True, False, False]] * 2


@torch.no_grad()
def test_supports_that_are_all_target_give_finite_scores():
    method, ((queries, supports, masks, _), _) = build("scl", 2), random_batch(1, 2)
    method.cls[3].bias.copy_(torch.tensor([-100, 100]))
    assert method.segment(episodes_of(method, queries, supports, torch.ones_like(masks))).scores.isfinite().all()


@torch.no_grad()
def test_with_a_prior_threshold_the_untrained_decoder_marks_the_cells_above_it():
    method, prior = build("scl", prior_threshold=0.6), torch.tensor([0.45, 0.75]).view(2, 1, 1, 1).expand(2, 1, 8, 8)
    enriched, _ = method.enrichment(0.2 * torch.rand(2, 32, 8, 8), *0.2 * torch.rand(2, 2, 32), prior)
    assert method.cls(enriched).argmax(dim=1)[:, 1:-1, 1:-1].float().mean(dim=(1, 2)).tolist() == [0, 1]
