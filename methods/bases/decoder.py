"""The decoder that R2Net, DMNet and DCPNet take from BAM's meta learner, and the settings that they share."""

from pydantic import Field
from torch import Tensor, nn

from methods.bases.pfenet import WIDTH, PFENetBaseSettings
from methods.bases.recipes import changed, pfenet_recipes
from methods.layers.aspp import ASPP
from methods.layers.convs import classifier, conv_relu, double_conv
from methods.layers.plain_start import wire
from registry.recipes import Recipe


class DecoderSettings(PFENetBaseSettings):
    """The settings of a method that has a `Decoder`.

    Attributes:
        width: The channels of the reduced features and the decoder.
        plain_start: Whether the untrained network already segments by its prior mask. A short training does not get
            that far from the papers' random start.
    """

    width: int = Field(WIDTH, ge=8, le=1024)
    plain_start: bool = False


def quick_recipe(*, steps: int, target_weight: float) -> Recipe:
    """Returns a `quick` recipe that has `plain_start`, and a rate low enough not to undo it."""
    settings: dict[str, object] = {"plain_start": True, "prior_gain": 1.0, "target_weight": target_weight}
    # No clipping: where R2Net's `alpha` and `beta` both reach 0, their huge gradients would shrink all the others.
    return changed(pfenet_recipes("isaid")["quick"], settings, steps=steps, lr=5e-5, clip=None)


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

    def relay(self, gain: float, *, threshold: float = 0.0, of_mean: float = 0.0) -> None:
        """Sets a few weights so that the last logit gains `gain·(x − threshold − of_mean·mean(x))`.

        Here x is the first input channel, which must not be negative.
        """
        whole, local, last = self.aspp.branches[0], self.aspp.branches[1], self.cls[3]
        width = len(local.get_parameter("weight"))
        wire(whole, 0, {0: of_mean})
        whole.get_parameter("bias").data[0] = threshold
        wire(local, 0, {0: 1})
        wire(self.res2[2], slice(2), {})
        for channel, sign in enumerate((1, -1)):  # a ReLU passes one sign, and many copies outlast dropout
            copies = slice(channel * (width // 8), (channel + 1) * (width // 8))
            wire(self.res1[0], channel, {width: sign, 0: -sign})
            wire(self.cls[0], copies, {channel: 1})
            last.get_parameter("weight").data[:, copies] = 0
            last.get_parameter("weight").data[-1, copies] = sign * gain / (width // 8)


def decoder_names(released: str, ours: str) -> dict[str, str]:
    """Returns the key prefixes, old to new, of the decoder `ours`. In `released`, `{}` stands for a layer's name."""
    pyramid = {f"{released.format('ASPP')}.layer6_{index}.0.": f"{ours}.aspp.branches.{index}." for index in range(5)}
    return pyramid | {f"{released.format(layer)}.": f"{ours}.{layer}." for layer in ("res1", "res2", "cls")}
