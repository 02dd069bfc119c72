"""What PFENet, BAM, ProtoFormer and APM take from a support: a soft mask, a prototype and the prior mask."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from methods.layers.matching import masked_mean, resize
from registry.network import Network

InnerProducts = Callable[[Tensor, Tensor], Tensor]
MAX_COSINES = 2**26
"""The most cosines that a GPU holds at once."""


def soft_mask(masks: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Returns `(N, H, W)` masks resized to `(N, 1, h, w)` float32. A target lost by that gets the cells it touches."""
    target = (masks == 1).float()[:, None]
    sampled = resize(target, grid)
    return torch.where(sampled.sum(dim=(2, 3), keepdim=True) > 0, sampled, functional.adaptive_max_pool2d(target, grid))


def whole_cells(mask: Tensor) -> Tensor:
    """Returns where a soft mask is 1, up to rounding. A target that fills no cell gets those where it is above 0."""
    whole = mask > 1 - 1e-6
    return torch.where(whole.any(dim=(2, 3), keepdim=True), whole, mask > 0)


def prototype(maps: Tensor, mask: Tensor) -> Tensor:
    """Returns the `(N, C)` masked average of `(N, C, h, w)` maps under an `(N, 1, h, w)` soft mask."""
    return masked_mean(maps.flatten(2).mT, mask.flatten(2), eps=5e-4)[:, 0]


def prototypes(maps: Tensor, masks: Tensor) -> Tensor:
    """Returns the `(N, M, C)` masked averages of `(N, C, h, w)` maps under `(N, M, h, w)` soft masks.

    They are float32. An empty mask gives zero, where a cosine's gradient would overflow float16.
    """
    with torch.autocast(maps.device.type, enabled=False):
        return masked_mean(maps.flatten(2).mT.float(), masks.flatten(2), eps=5e-4)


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
def prior_mask(
    query: Tensor, supports: Tensor, inner_products: InnerProducts = Network.inner_products, *, scaled: bool = True
) -> Tensor:
    """Computes each query cell's best cosine with a support's cells, scaled to [0, 1] for each query and shot.

    Args:
        query: `(B, h, w, C)` high-level features.
        supports: `(B, K, m, C)` from `target_cells`.
        inner_products: The network's `inner_products`.
        scaled: Whether to scale the cosines, or return them as they are.

    Returns:
        `(B, K, h, w)` float32. It is computed in float32 too, since the scaling magnifies any rounding.
    """
    with torch.autocast(query.device.type, enabled=False):
        cells = query.flatten(1, 2)
        # A CPU takes one episode at a time, so as to skip each support's padding.
        together = 1 if query.is_cpu else max(1, MAX_COSINES // (cells.shape[1] * supports.shape[2]))
        parts = zip(cells.split(together), supports.split(together), strict=True)
        best = torch.cat([_best_cosines(part.float(), shots.float(), inner_products) for part, shots in parts])
        if not scaled:
            return best.unflatten(-1, query.shape[1:3])
        low, high = best.aminmax(dim=-1, keepdim=True)
        return ((best - low) / (high - low + 1e-7)).unflatten(-1, query.shape[1:3])


def _best_cosines(cells: Tensor, shots: Tensor, inner_products: InnerProducts) -> Tensor:
    """Returns `(B, K, n)` from `(B, n, C)` and `(B, K, m, C)`. One shot at a time: each needs 170 MB at 641 pixels."""
    lengths, best = cells.norm(dim=-1, keepdim=True), []
    for targets, sizes in zip(shots.unbind(1), shots.norm(dim=-1).unbind(1), strict=True):
        used = slice(int((sizes > 0).any(dim=0).cumsum(0).argmax()) + 1 if sizes.is_cpu else None)
        best.append((inner_products(cells, targets[:, used]) / (lengths * sizes[:, None, used] + 1e-7)).amax(dim=2))
    return torch.stack(best, dim=1)
