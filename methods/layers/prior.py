"""What PFENet, BAM, ProtoFormer and APM take from a support: a soft mask, a prototype and the prior mask."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from methods.layers.matching import masked_mean, resize

InnerProducts = Callable[[Tensor, Tensor], Tensor]


def soft_mask(masks: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Returns `(N, H, W)` masks resized to `(N, 1, h, w)` float32. A target lost by that gets the cells it touches."""
    target = (masks == 1).float()[:, None]
    sampled = resize(target, grid)
    return torch.where(sampled.sum(dim=(2, 3), keepdim=True) > 0, sampled, functional.adaptive_max_pool2d(target, grid))


def prototype(maps: Tensor, mask: Tensor) -> Tensor:
    """Returns the `(N, C)` masked average of `(N, C, h, w)` maps under an `(N, 1, h, w)` soft mask."""
    return masked_mean(maps.flatten(2).mT, mask.flatten(2), eps=5e-4)[:, 0]


def target_cells(high: Tensor, mask: Tensor) -> Tensor:
    """Returns the `(N, m, C)` target cells of `(N, C, h, w)` high-level maps, multiplied by the soft mask.

    On a CPU, m is the largest target's area. Omitted cells are zero, so none can be the best match in `prior_mask`:
    features after a ReLU are never negative. A GPU keeps all cells, as waiting to learn m would cost more than they do.
    """
    kept = int(mask.count_nonzero(dim=(1, 2, 3)).max()) if mask.is_cpu else mask[0].numel()
    weights, indices = mask.flatten(1).topk(kept)
    rows = torch.arange(len(high), device=high.device)[:, None]
    return high.flatten(2).mT[rows, indices] * weights[..., None].to(high.dtype)


@torch.no_grad()
def prior_mask(query: Tensor, supports: Tensor, inner_products: InnerProducts = functional.linear) -> Tensor:
    """Computes each query cell's best cosine with a support's cells, scaled to [0, 1] for each query and shot.

    Args:
        query: `(B, h, w, C)` high-level features.
        supports: `(B, K, m, C)` from `target_cells`.
        inner_products: The network's `inner_products`.

    Returns:
        `(B, K, h, w)` float32. It is computed in float32 too, since the scaling magnifies any rounding.
    """
    with torch.autocast(query.device.type, enabled=False):
        pairs = zip(query.flatten(1, 2), supports, strict=True)
        best = torch.stack([_best_cosines(cells.float(), shots.float(), inner_products) for cells, shots in pairs])
        low, high = best.aminmax(dim=-1, keepdim=True)
        return ((best - low) / (high - low + 1e-7)).unflatten(-1, query.shape[1:3])


def _best_cosines(cells: Tensor, shots: Tensor, inner_products: InnerProducts) -> Tensor:
    """Returns `(K, n)` from `(n, C)` and `(K, m, C)`. One shot at a time, as each needs 170 MB at 641 pixels."""
    lengths, best = cells.norm(dim=-1, keepdim=True), []
    for targets, sizes in zip(shots, shots.norm(dim=-1), strict=True):
        used = slice(max(1, int((sizes > 0).cumsum(0).argmax()) + 1) if sizes.is_cpu else None)  # the rest is padding
        best.append((inner_products(cells, targets[used]) / (lengths * sizes[used] + 1e-7)).amax(dim=1))
    return torch.stack(best)
