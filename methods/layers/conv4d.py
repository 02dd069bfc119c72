"""HSNet's layers on 4-D correlations.

A volume is `(B, h, w, a, b, C)`: the query's rows and columns, the support's rows and columns, and the channels.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import conv
from methods.layers.matching import resize
from methods.layers.prior import InnerProducts


def _query_maps(volume: Tensor) -> Tensor:
    """Returns a volume as `(B·a·b, C, h, w)`: a map over the query for each support cell."""
    return to_maps(volume.permute(0, 3, 4, 1, 2, 5).flatten(0, 2).contiguous())


def _volume(maps: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_query_maps`, for the batch and the support grid of `like`."""
    return to_rows(maps).unflatten(0, (len(like), *like.shape[3:5])).permute(0, 3, 4, 1, 2, 5)


def resize_query(volume: Tensor, size: tuple[int, ...]) -> Tensor:
    """Returns the volume with its query axes resized bilinearly."""
    return _volume(resize(_query_maps(volume), size), volume)


class CentrePivot(nn.Module):
    """A centre-pivot 4-D convolution: the sum of one over the query and a strided one over the support."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (conv(inputs, outputs, kernel, bias=True) for _ in range(2))
        self.conv2.stride = (stride, stride)

    def forward(self, volume: Tensor, inner_products: InnerProducts) -> Tensor:
        stride, centre = self.conv2.stride[0], self.conv2.kernel_size[0] // 2
        pivots = volume[:, :, :, ::stride, ::stride]
        if pivots.shape[3:5] == (1, 1):  # most of the kernel lies on padding, and the rest is a linear layer
            read = volume[:, :, :, : centre + 1, : centre + 1]
            kernel = to_rows(self.conv2.weight)[:, centre:, centre:][:, : read.shape[3], : read.shape[4]]
            products = inner_products(read.flatten(3), kernel.flatten(1))
            over_support = (products + self.conv2.get_parameter("bias").to(products.dtype))[:, :, :, None, None]
        else:
            over_support = to_rows(self.conv2(to_maps(volume.flatten(0, 2)))).unflatten(0, volume.shape[:3])
        return over_support + _volume(self.conv1(_query_maps(pivots)), pivots)


class Squeeze(nn.ModuleList):
    """Centre-pivot convolutions, each followed by group norm and ReLU. `widths` starts with the input's."""

    def __init__(self, widths: Sequence[int], kernels: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        for (inputs, outputs), kernel, stride in zip(pairwise(widths), kernels, strides, strict=True):
            self.extend([CentrePivot(inputs, outputs, kernel, stride), nn.GroupNorm(4, outputs), nn.ReLU()])

    def forward(self, volume: Tensor, inner_products: InnerProducts) -> Tensor:
        for index in range(0, len(self), 3):
            volume = self[index](volume, inner_products)
            maps = to_maps(volume.flatten(3, 4).flatten(1, 2))
            if maps.is_cpu and maps.dtype == torch.float32:  # the channels-last kernel's sums are off by 1e-4
                maps = maps.contiguous()
            volume = to_rows(self[index + 2](self[index + 1](maps))).contiguous().view(volume.shape)
        return volume
