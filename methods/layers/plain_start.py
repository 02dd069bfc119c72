"""Initial weights that carry one signal through a network, so that a short training starts from a usable mask."""

from collections.abc import Mapping

from torch import nn


def wire(layer: nn.Module, outputs: int | slice, inputs: Mapping[int, float]) -> None:
    """Sets some output channels of a convolution to a weighted sum of these input channels at the same cell."""
    for parameter in layer.parameters():
        parameter.data[outputs] = 0
    weight = layer.get_parameter("weight").data
    for channel, value in inputs.items():
        weight[outputs, channel, weight.shape[2] // 2, weight.shape[3] // 2] = value


def pass_mean(layer: nn.Module, outputs: slice, inputs: slice, *, gain: float = 1.0, bias: float = 0.0) -> None:
    """Makes those outputs of a convolution `gain` times the mean of those inputs at the same cell, plus any `bias`."""
    channels = range(layer.get_parameter("weight").shape[1])[inputs]
    wire(layer, outputs, dict.fromkeys(channels, gain / len(channels)))
    if layer.bias is not None:
        layer.get_parameter("bias").data[outputs] = bias
