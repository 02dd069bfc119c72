"""Matrix products that take the faster route on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def pointwise_dilation(input: Tensor) -> int:
    """A dilation means nothing to a 1×1 kernel. But with one thread, as under torchrun, torch uses oneDNN only then."""
    return 2 if input.is_cpu and torch.get_num_threads() == 1 else 1


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, computed as a channels-last 1×1 convolution for large float32 inputs on a CPU.

    That moves the product from MKL to oneDNN, which is about twice as fast on AMD processors.
    """
    rows = input.numel() // input.shape[-1]
    if not input.is_cpu or rows < 32 or torch.is_autocast_enabled("cpu"):
        return functional.linear(input, weight, bias)
    image = input.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
    output = functional.conv2d(image, weight[:, :, None, None], bias, dilation=pointwise_dilation(input))
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class Linear(nn.Linear):
    """`nn.Linear` by way of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def zeroed(layer: nn.Module) -> nn.Module:
    """The layer with zero parameters, so that the residual branch which it ends starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
