"""Batch norm folded into the convolution before it, for as long as neither is learning."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.linear import pointwise_dilation


class FoldedNorm(nn.BatchNorm2d):
    """Does nothing while its convolution does its work."""

    convolutions: list[nn.Module]  # in a list, so that the state dict keeps its keys

    @property
    def folded(self) -> bool:
        """Whether its statistics are fixed and no gradient can reach it or its convolution."""
        parameters = (*self.parameters(), *self.convolutions[0].parameters())
        return not self.training and not (torch.is_grad_enabled() and any(each.requires_grad for each in parameters))

    def forward(self, input: Tensor) -> Tensor:
        return input if self.folded else super().forward(input)


class FoldingConv(nn.Conv2d):
    """Keeps its folded weights until any tensor behind them changes."""

    norms: list[FoldedNorm]
    kept: tuple[object, Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._folded(input) if self.norms[0].folded else (self.weight, self.bias)
        dilation = pointwise_dilation(input) if self.kernel_size == (1, 1) else self.dilation
        return functional.conv2d(input, weight, bias, self.stride, self.padding, dilation, self.groups)

    def train(self, mode: bool = True) -> "FoldingConv":
        if mode and any(
            each.requires_grad for each in (self.weight, self.norms[0].weight)
        ):  # an optimiser's fused kernels need not count their changes
            self.kept = None
        return super().train(mode)

    def _folded(self, input: Tensor) -> tuple[Tensor, Tensor]:
        norm, device = self.norms[0], input.device.type
        assert norm.running_mean is not None
        assert norm.running_var is not None
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        sources = (*self.parameters(), *norm.parameters(), *norm.buffers())
        state = dtype, [(each.data_ptr(), each.is_inference() or each._version) for each in sources]
        if self.kept is None or self.kept[0] != state:
            with torch.inference_mode(False), torch.no_grad():
                scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
                shift = norm.bias + scale * ((0 if self.bias is None else self.bias) - norm.running_mean)
                self.kept = state, (self.weight * scale[:, None, None, None]).to(dtype), shift.to(dtype)
        return self.kept[1:]


def fold_batch_norms(network: nn.Module) -> None:
    """Pairs each batch norm with the convolution that is registered just before it, as in timm's ResNets and VGG."""
    leaves = (module for module in network.modules() if not any(True for _ in module.children()))
    for convolution, norm in pairwise(list(leaves)):
        if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
            convolution.__class__, norm.__class__ = FoldingConv, FoldedNorm
            convolution.norms, norm.convolutions = [norm], [convolution]  # type: ignore[assignment]
