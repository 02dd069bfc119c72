"""FPTrans's ×2 upsampler, which AgMTR shares."""

from torch import Tensor, nn

from methods.layers.convs import zeroed
from methods.layers.matching import resize


class Upsampler(nn.Module):
    """Bilinear doubling plus a learned residual, which starts at zero if `start_plain`."""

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
        """`(…, h, w, C)` to `(…, 4·h·w, C)` cells in row-major order."""
        maps = patches.flatten(0, -4).permute(0, 3, 1, 2)
        doubled = resize(maps, (2 * maps.shape[2], 2 * maps.shape[3])) + self.layers(maps)
        return doubled.permute(0, 2, 3, 1).reshape(*patches.shape[:-3], -1, patches.shape[-1])
