"""The target enhancement module (TEM): merges query features with the support's, then applies local attention."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.protoformer import WIDTH
from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import PriorMerge, concatenate, conv

KERNELS = (1, 3, 5, 7)
GROUP = WIDTH // len(KERNELS)

AttentionKind = Literal["local", "self", "modulation"]
FeedForwardKind = Literal["coupling", "mlp"]


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of `(B, 64, h, w)` maps."""

    def __init__(self) -> None:
        super().__init__(WIDTH, eps=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        return to_maps(super().forward(to_rows(input)))


class LocalAttention(nn.Module):
    """Combines each cell's k×k neighbours, with softmax weights predicted there, and then convolves."""

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.predict = conv(GROUP, kernel**2, kernel, bias=True)
        self.mix = conv(GROUP, GROUP, kernel, bias=True)

    def forward(self, maps: Tensor) -> Tensor:
        neighbours = functional.unfold(maps, self.kernel, padding=self.kernel // 2).unflatten(1, (GROUP, -1))
        weights = self.predict(maps).softmax(dim=1).flatten(2)[:, None]
        return self.mix((neighbours * weights).sum(dim=2).unflatten(2, maps.shape[-2:]))


class Modulation(nn.Module):
    """Multiplies a linear map of the features by a modulator, whose channel groups see 1, 3, 5 and 7 cells."""

    def __init__(self, *, adaptive: bool) -> None:
        super().__init__()
        self.groups = nn.ModuleList(
            LocalAttention(kernel) if adaptive else nn.Conv2d(GROUP, GROUP, kernel, padding=kernel // 2, groups=GROUP)
            for kernel in KERNELS
        )
        self.mix = nn.Identity() if adaptive else conv(WIDTH, WIDTH, bias=True)
        self.value, self.output = conv(WIDTH, WIDTH, bias=True), conv(WIDTH, WIDTH, bias=True)

    def forward(self, maps: Tensor) -> Tensor:
        parts = (group(part) for group, part in zip(self.groups, maps.split(GROUP, dim=1), strict=True))
        return self.output(self.mix(concatenate(*parts)) * self.value(maps))


class SelfAttention(nn.Module):
    """Four heads over all cells."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.flatten(2).mT
        return self.attention(cells, cells, cells, need_weights=False)[0].mT.unflatten(2, maps.shape[-2:])


class Coupling(nn.Module):
    """An invertible block: a 1×1 convolution, then an additive and an affine coupling between its halves."""

    def __init__(self) -> None:
        super().__init__()
        self.shuffle = conv(WIDTH, WIDTH, bias=True)
        self.add, self.scale, self.shift = (
            nn.Sequential(
                conv(WIDTH // 2, WIDTH),
                nn.ReLU6(),
                nn.Conv2d(WIDTH, WIDTH, 3, padding=1, padding_mode="reflect", groups=WIDTH, bias=False),
                nn.ReLU6(),
                conv(WIDTH, WIDTH // 2),
            )
            for _ in range(3)
        )

    def forward(self, maps: Tensor) -> Tensor:
        first, second = self.shuffle(maps).chunk(2, dim=1)
        second = second + self.add(first)
        first = first * self.scale(second).float().clamp(-5, 5).exp() + self.shift(second)
        return torch.cat([first, second], dim=1)


class TargetEnhancement(nn.Module):
    """Merges the features with the prototype and the prior, then, if `enabled`, applies two residual branches."""

    def __init__(self, *, enabled: bool, attention: AttentionKind, feed_forward: FeedForwardKind) -> None:
        super().__init__()
        self.merge = PriorMerge(2 * WIDTH + 1, WIDTH, norm=True)
        self.branches = nn.ModuleList()
        if enabled:
            attend = SelfAttention() if attention == "self" else Modulation(adaptive=attention == "local")
            feed = Coupling() if feed_forward == "coupling" else _mlp()
            self.branches.extend(nn.Sequential(ChannelNorm(), branch) for branch in (attend, feed))

    def forward(self, features: Tensor, prototype: Tensor, prior: Tensor) -> Tensor:
        """Returns new `(B, 64, h, w)` features, given a `(B, 64)` prototype and a `(B, 1, h, w)` prior mask."""
        maps = self.merge(concatenate(features, prototype, prior))
        for branch in self.branches:
            maps = maps + branch(maps)
        return maps


def _mlp() -> nn.Module:
    return nn.Sequential(conv(WIDTH, 4 * WIDTH, bias=True), nn.GELU(), conv(4 * WIDTH, WIDTH, bias=True))
