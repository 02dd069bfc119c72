"""PFENet's feature enrichment module, which its successors also decode with."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.convs import PriorMerge, concatenate, conv, conv_relu, double_conv
from methods.layers.matching import resize

Side = Annotated[int, Field(ge=1, le=256)]
Scales = tuple[Side, Side, Side, Side]
PASCAL_SCALES = (60, 30, 15, 8)


def default_scales(side: int) -> tuple[int, ...]:
    """Returns the four grids' sides: 1, ½, ¼ and ⅛ of `side`, rounded down, or `PASCAL_SCALES` if it is 60."""
    return PASCAL_SCALES if side == PASCAL_SCALES[0] else tuple(max(1, side >> level) for level in range(4))


def merge(blocks: nn.ModuleList, pyramid: Sequence[Tensor], *guides: Tensor) -> list[Tensor]:
    """Returns each scale's block applied to that scale's maps, joined with tiled vectors and resized maps."""
    return [
        block(concatenate(maps, *(guide if guide.ndim == 2 else resize(guide, maps.shape[-2:]) for guide in guides)))
        for block, maps in zip(blocks, pyramid, strict=True)
    ]


class Enrichment(nn.Module):
    """Fuses the query's features with the support's guidance at four scales, from fine to coarse.

    Args:
        inputs: The total channels of `forward`'s arguments. The last channel is the prior mask.
        width: The channels of its output.
        scales: The sides of the four grids, or None for `default_scales`.
        norm: Whether to build ProtoFormer's form, with batch norm before each ReLU and no residual in the last block.
    """

    def __init__(self, inputs: int, width: int, scales: Scales | None, *, norm: bool) -> None:
        super().__init__()
        self.scales, self.residual = scales, not norm
        self.init_merge = nn.ModuleList(PriorMerge(inputs, width, norm=norm) for _ in range(4))
        self.alpha_conv = nn.ModuleList(conv_relu(2 * width, width, norm=norm) for _ in range(3))
        self.beta_conv = nn.ModuleList(double_conv(width, norm=norm) for _ in range(4))
        self.res1 = conv(4 * width, width) if norm else conv_relu(4 * width, width)
        self.res2 = conv_relu(width, width, 3, norm=True) if norm else double_conv(width)

    def forward(self, maps: Tensor, *guides: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Enriches `(B, C, h, w)` maps, which are pooled to each scale.

        Args:
            maps: The query's features.
            *guides: `(B, C)` vectors, which are tiled, and `(B, C, h, w)` maps, which are resized.

        Returns:
            The `(B, width, h, w)` output, and a list of each scale's output at that scale's size.
        """
        return self.fuse(merge(self.init_merge, self.pyramid(maps), *guides), maps.shape[-2:])

    def pyramid(self, maps: Tensor) -> list[Tensor]:
        """Returns the `(B, C, h, w)` maps pooled to each scale."""
        grid = maps.shape[-2:]
        sides = self.scales or default_scales(grid[0])
        return [maps if grid == (side, side) else functional.adaptive_avg_pool2d(maps, side) for side in sides]

    def fuse(
        self, pyramid: Sequence[Tensor], grid: tuple[int, ...], borrowed: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Refines each scale with the next finer one's output, and joins them. Returns what `forward` does.

        Args:
            pyramid: Each scale's `(B, width, side, side)` maps, already merged with their guidance.
            grid: The output's height and width.
            borrowed: Another pass's outputs at the three finer scales, to be read in place of this pass's own.
        """
        inner, restored = [], list[Tensor]()
        for level, merged in enumerate(pyramid):
            if level:
                finer = resize(borrowed[level - 1], grid) if borrowed else restored[-1]
                merged = merged + self.alpha_conv[level - 1](concatenate(merged, resize(finer, merged.shape[-2:])))
            inner.append(merged + self.beta_conv[level](merged))
            restored.append(resize(inner[-1], grid))
        fused = self.res1(concatenate(*restored))
        return fused + self.res2(fused) if self.residual else self.res2(fused), inner
