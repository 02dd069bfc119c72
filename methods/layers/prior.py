"""What PFENet, BAM, ProtoFormer and APM take from a support: a soft mask, a prototype and the prior mask."""

import torch
from torch import Tensor
from torch.nn import functional

from methods.layers.matching import masked_mean, resize


def soft_mask(masks: Tensor, grid: tuple[int, ...]) -> Tensor:
    """`(N, H, W)` masks as `(N, 1, h, w)` float32. A target that no sample hits takes the cells that it touches."""
    target = (masks == 1).float()[:, None]
    sampled = resize(target, grid)
    return torch.where(sampled.sum(dim=(2, 3), keepdim=True) > 0, sampled, functional.adaptive_max_pool2d(target, grid))


def prototype(maps: Tensor, mask: Tensor) -> Tensor:
    """`(N, C)` masked average pooling of `(N, C, h, w)` maps under an `(N, 1, h, w)` soft mask."""
    return masked_mean(maps.flatten(2).mT, mask.flatten(2), eps=5e-4)[:, 0]


def target_cells(high: Tensor, mask: Tensor) -> Tensor:
    """The `(N, m, C)` cells of `(N, C, h, w)` high-level maps, times the soft mask, where m is the most in any target.

    The cells that are left out are zero. They cannot win in `prior_mask`, as features after a ReLU are never negative.
    """
    weights, places = mask.flatten(1).topk(int(mask.count_nonzero(dim=(1, 2, 3)).max()))
    rows = torch.arange(len(high), device=high.device)[:, None]
    return high.flatten(2).mT[rows, places] * weights[..., None]


@torch.no_grad()
def prior_mask(query: Tensor, supports: Tensor) -> Tensor:
    """Each query cell's best cosine with a support's cells, scaled to [0, 1] for each query and shot.

    Args:
        query: `(B, h, w, C)` high-level features.
        supports: `(B, K, m, C)` from `target_cells`.

    Returns:
        `(B, K, h, w)` float32. It is computed in float32 too, since the scaling magnifies any rounding.
    """
    with torch.autocast(query.device.type, enabled=False):
        cells, targets = query.flatten(1, 2).float(), supports.flatten(1, 2).float()
        lengths = targets.norm(dim=-1)[:, :, None] * cells.norm(dim=-1)[:, None]
        best = (targets @ cells.mT / (lengths + 1e-7)).unflatten(1, supports.shape[1:3]).amax(dim=2)
        low, high = best.aminmax(dim=-1, keepdim=True)
        return ((best - low) / (high - low + 1e-7)).unflatten(-1, query.shape[1:3])
