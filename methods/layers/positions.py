"""DETR's sine position encoding."""

import math

import torch
from torch import Tensor


def sine_code(inside: Tensor, width: int) -> Tensor:
    """Returns the `(…, h·w, width)` codes of a grid's cells: half the channels for the row, then half for the column.

    Args:
        inside: `(…, h, w)` bool, false on padding. Positions are shares of the part that is not padding.
        width: A multiple of 4.
    """
    counts = torch.stack([inside.cumsum(dim=-2), inside.cumsum(dim=-1)], dim=-1)
    totals = torch.stack(torch.broadcast_tensors(counts[..., -1:, :, 0], counts[..., -1:, 1]), dim=-1)
    periods = 10_000 ** (torch.arange(0, width // 2, 2, device=inside.device) / (width // 2))
    angles = (counts * 2 * math.pi / (totals + 1e-6))[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3).flatten(-3, -2)
