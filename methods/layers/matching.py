"""Masks on a feature grid, prototypes, and cosine matching."""

import torch
from torch import Tensor
from torch.nn import functional

TEMPERATURE = 20.0


def resize(maps: Tensor, size: int | tuple[int, ...]) -> Tensor:
    """Returns `(N, C, h, w)` maps resized bilinearly with aligned corners, as in all five papers' networks."""
    size = (size, size) if isinstance(size, int) else tuple(size)
    return maps if maps.shape[-2:] == size else functional.interpolate(maps, size, mode="bilinear", align_corners=True)


def to_grid(labels: Tensor, side: int) -> Tensor:
    """Returns `(N, H, W)` labels resized by nearest neighbour and flattened, as `(N, side²)`."""
    rows, columns = (torch.arange(side, device=labels.device) * length // side for length in labels.shape[1:])
    return labels[:, rows][:, :, columns].flatten(1)


def support_cells(masks: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Returns which cells are target and which are background, as two `(N, side²)` bool, from `(N, H, W)` masks.

    If a target is so small that nearest-neighbour resizing loses it, every cell that it touches counts as target.
    """
    labels = to_grid(masks, side)
    touched = functional.adaptive_max_pool2d((masks == 1).float(), side).flatten(1) > 0
    target = torch.where((labels == 1).any(dim=1, keepdim=True), labels == 1, touched)
    return target, (labels == 0) & ~target


def masked_mean(cells: Tensor, weights: Tensor, eps: float = 1e-5) -> Tensor:
    """Returns the `(…, M, C)` means of `(…, n, C)` cells under `(…, M, n)` masks. An empty mask gives zero."""
    weights = weights.float()
    return (weights / (weights.sum(dim=-1, keepdim=True) + eps)).to(cells.dtype) @ cells


def unit(vectors: Tensor, shortest: float = 1e-8) -> Tensor:
    """Returns the vectors in float32, L2-normalised along the last axis. The divisor is at least `shortest`."""
    return functional.normalize(vectors.float(), dim=-1, eps=shortest)


def cosines(vectors: Tensor, unit_cells: Tensor, *, shortest: float = 1e-8) -> Tensor:
    """Returns `(B, M, n)` cosines between `(B, M, C)` vectors and `(B, n, C)` cells already normalised by `unit`.

    They are float32 under mixed precision too: bf16 is too coarse for values that are then multiplied by 20 or 100.
    """
    with torch.autocast(vectors.device.type, enabled=False):
        return (unit_cells @ unit(vectors, shortest).mT).mT


def two_class_logits(similarity: Tensor, targets: int) -> Tensor:
    """Returns `(…, 2, n)` background and target logits from `(…, M, n)` cosines, the first `targets` the target's."""
    best = [similarity[..., targets:, :].amax(dim=-2), similarity[..., :targets, :].amax(dim=-2)]
    return TEMPERATURE * torch.stack(best, dim=-2)
