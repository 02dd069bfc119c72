"""Chooses the support cells that CyCTR's query attends to, without reading a value back from the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from registry import IGNORE


class Keys(NamedTuple):
    """Support cells and their flags.

    Attributes:
        cells: `(B, M, C)` features.
        target: `(B, M)` bool, the labels that the cycle is checked with.
        ignored: `(B, M)` bool, true where no query cell may attend.
    """

    cells: Tensor
    target: Tensor
    ignored: Tensor


def nearest(masks: Tensor, side: int) -> Tensor:
    """Returns `(N, H, W)` masks as `(N, side, side)` float32, with the rounding of torch's nearest neighbour."""
    return functional.interpolate(masks[:, None].float(), (side, side))[:, 0]


def cell_flags(masks: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Returns which cells of `(N, H, W)` masks are target and which are ignored, as two `(N, side²)` bool.

    As released, a grid without target gets its middle four cells as target, and one without background its corners.
    """
    labels, steps = nearest(masks, side), torch.arange(side, device=masks.device)
    middle, ends = (steps == side // 2 - 1) | (steps == side // 2), steps % (side - 1) == 0
    target = labels == 1
    target = target | (middle[:, None] & middle & ~target.any(dim=(1, 2), keepdim=True))
    target = target & ~(ends[:, None] & ends & target.all(dim=(1, 2), keepdim=True))
    return target.flatten(1), (labels == IGNORE).flatten(1)


def sample(support: Keys, quota: int, permutations: Tensor) -> Keys:
    """Returns `quota` target cells, then as many others. A smaller group is taken whole, and the other fills up.

    Args:
        support: All L cells of each episode's shots.
        quota: Half the number of keys, unless there are fewer cells.
        permutations: `(B, 2, L)` permutations of 0 … L − 1, which order the ranks within each of the two groups.
    """
    total = support.target.shape[1]
    steps, count = torch.arange(total, device=permutations.device), min(2 * quota, total)
    targets = support.target.sum(dim=1, keepdim=True)
    sizes = torch.cat([targets, total - targets], dim=1)
    whole = torch.cat([targets < quota, (targets >= quota) & (total - targets < quota)], dim=1)
    shuffled = permutations.gather(2, (permutations >= sizes[..., None]).argsort(dim=2, stable=True))
    ranks = torch.where(whole[..., None], steps, shuffled).flatten(1)

    taken = targets.minimum((count - sizes[:, 1:]).clamp(min=quota))
    group = (steps[:count] >= taken).long()
    rank = ranks.gather(1, steps[:count] + group * (total - taken))
    cell = (~support.target).argsort(dim=1, stable=True).gather(1, rank + group * targets)
    # The release reads a drawn cell's flags at its rank within its group, and its checkpoints were trained that way.
    flagged = torch.where(whole.gather(1, group), cell, rank)
    cells = support.cells.take_along_dim(cell[..., None], dim=1)
    return Keys(cells, support.target.gather(1, flagged), support.ignored.gather(1, flagged))
