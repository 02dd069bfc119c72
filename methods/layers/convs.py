"""Small convolutional blocks. Their layers are numbered as in the authors' checkpoints."""

import torch
from torch import Tensor, nn

from methods.layers.matching import resize


def conv(inputs: int, outputs: int, kernel: int = 1, *, bias: bool = False, dilation: int = 1) -> nn.Conv2d:
    """Returns a convolution that is padded to keep the map's size."""
    layer = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=bias)
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return layer


def zeroed(layer: nn.Module) -> nn.Module:
    """Zeroes the layer's parameters and returns it. A residual block that ends in it starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def conv_relu(inputs: int, outputs: int, kernel: int = 1, *, norm: bool = False) -> nn.Sequential:
    """Returns a convolution without bias, then batch norm if `norm`, then ReLU."""
    return nn.Sequential(conv(inputs, outputs, kernel), *([nn.BatchNorm2d(outputs)] if norm else []), nn.ReLU())


class PriorMerge(nn.Sequential):
    """A 1×1 `conv_relu` whose input `channel` is the prior mask."""

    def __init__(self, inputs: int, outputs: int, *, norm: bool = False, channel: int = -1) -> None:
        super().__init__(*conv_relu(inputs, outputs, norm=norm))
        self.channel = channel


def favour_prior(network: nn.Module, gain: float) -> None:
    """Multiplies by `gain` the weights that read the prior mask, in every `PriorMerge` of the network."""
    for module in network.modules():
        if isinstance(module, PriorMerge):
            module.get_parameter("0.weight").data[:, module.channel] *= gain


def reduction(inputs: int, outputs: int, *, norm: bool = False) -> nn.Sequential:
    """Returns the 1×1 block that reduces the channels of mid-level features. It ends in 50 % channel dropout."""
    return nn.Sequential(*conv_relu(inputs, outputs, norm=norm), nn.Dropout2d(0.5))


def double_conv(width: int, *, norm: bool = False) -> nn.Sequential:
    """Returns two 3×3 `conv_relu` blocks, the branch of a residual block."""
    return nn.Sequential(*conv_relu(width, width, 3, norm=norm), *conv_relu(width, width, 3, norm=norm))


def classifier(inputs: int, width: int, classes: int = 2, *, norm: bool = False) -> nn.Sequential:
    """Returns a head that maps features to logits: a 3×3 `conv_relu`, dropout and a 1×1 convolution."""
    return nn.Sequential(*conv_relu(inputs, width, 3, norm=norm), nn.Dropout2d(0.1), conv(width, classes, bias=True))


def concatenate(*maps: Tensor) -> Tensor:
    """Returns the maps joined along channels, in the first one's dtype. A `(N, C)` vector is tiled over the grid."""
    height, width = maps[0].shape[-2:]
    tiled = (part[:, :, None, None].expand(-1, -1, height, width) if part.ndim == 2 else part for part in maps)
    return torch.cat([part.to(maps[0].dtype).permute(0, 2, 3, 1) for part in tiled], dim=-1).permute(0, 3, 1, 2)


class Upsampler(nn.Module):
    """FPTrans's and AgMTR's upsampler: bilinear doubling plus a residual, which starts at zero if `start_plain`."""

    def __init__(self, width: int, *, start_plain: bool) -> None:
        super().__init__()
        last = nn.Conv2d(256, width, 1)
        self.layers = nn.Sequential(
            nn.Conv2d(width, 256, 1),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.ConvTranspose2d(256, 256, 2, stride=2),
            nn.ReLU(),
            nn.Dropout(0.1),
            zeroed(last) if start_plain else last,
        )

    def forward(self, patches: Tensor) -> Tensor:
        """Returns `(…, 4·h·w, C)` cells in row-major order, from `(…, h, w, C)` patch features."""
        maps = patches.flatten(0, -4).permute(0, 3, 1, 2)
        doubled = resize(maps, (2 * maps.shape[2], 2 * maps.shape[3])) + self.layers(maps)
        return doubled.permute(0, 2, 3, 1).reshape(*patches.shape[:-3], -1, patches.shape[-1])
