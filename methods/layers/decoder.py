"""The decoder that R2Net, DMNet and DCPNet take from BAM's meta learner."""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from methods.layers.aspp import ASPP
from methods.layers.convs import classifier, conv_relu, double_conv

Width = Annotated[int, Field(ge=8, le=1024)]


class ResidualHead(nn.Module):
    """Maps features to logits: a 1×1 reduction, a residual block and a classifier."""

    def __init__(self, inputs: int, width: int, classes: int) -> None:
        super().__init__()
        self.res1 = conv_relu(inputs, width)
        self.res2 = double_conv(width)
        self.cls = classifier(width, width, classes)

    def forward(self, maps: Tensor) -> Tensor:
        reduced = self.res1(maps)
        return self.cls(reduced + self.res2(reduced))


class Decoder(ResidualHead):
    """A `ResidualHead` on an atrous spatial pyramid."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(5 * width, width, classes)
        self.aspp = ASPP(width)

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(self.aspp(maps))


def decoder_names(released: str, ours: str) -> dict[str, str]:
    """Returns the key prefixes, old to new, of the decoder `ours`. In `released`, `{}` stands for a layer's name."""
    pyramid = {f"{released.format('ASPP')}.layer6_{index}.0.": f"{ours}.aspp.branches.{index}." for index in range(5)}
    return pyramid | {f"{released.format(layer)}.": f"{ours}.{layer}." for layer in ("res1", "res2", "cls")}
