"""A linear layer that takes the faster route on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Linear(nn.Linear):
    """`nn.Linear`, computed as a channels-last 1×1 convolution for large float32 inputs on a CPU.

    That moves the product from MKL to oneDNN, which is about twice as fast on AMD processors.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.numel() // self.in_features
        if not input.is_cpu or rows < 128 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        image = input.reshape(1, rows, 1, self.in_features).permute(0, 3, 1, 2)
        output = functional.conv2d(image, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_features)


def zeroed(layer: nn.Module) -> nn.Module:
    """The layer with zero parameters, so that the residual branch which it ends starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
