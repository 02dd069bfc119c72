"""Initial weights that carry one signal through a network, so that a short training starts from a usable mask."""

import torch
from torch import nn


@torch.no_grad()
def pass_mean(layer: nn.Module, outputs: slice, inputs: slice, *, gain: float = 1.0, bias: float = 0.0) -> None:
    """Makes those outputs of a convolution `gain` times the mean of those inputs at the same cell, plus any `bias`."""
    weight = layer.get_parameter("weight")
    weight[outputs] = 0
    centre = weight[outputs, inputs, weight.shape[2] // 2, weight.shape[3] // 2]
    centre.fill_(gain / centre.shape[1])
    if layer.bias is not None:
        layer.get_parameter("bias")[outputs] = bias
