"""One pass over a built network that makes it faster, mostly on a CPU, so that models can be plain torch.

It gives some of torch's and timm's modules a subclass with a faster `forward`. Their parameters and state dicts
stay as they are, and their results change only by rounding. Subclasses, which may compute anything, are left alone.
"""

import copy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm import layers
from timm.models import resnet
from torch import Tensor, nn
from torch.nn import functional

from registry.fingerprint import is_built_in
from registry.network import Network

MAX_ATTENTION_SCORES = 2**26
"""The most attention scores that are held in memory at once."""


def accelerate(network: Network) -> Network:
    """Makes the network faster in place, and returns it. It may still move to any device, train and be saved."""
    built_in = is_built_in(type(network))
    for module in network.modules():
        module.__class__ = _FASTER.get(type(module), type(module))
        if isinstance(module, _Conv2d):
            module.counts_changes = built_in
    if network.inner_products is Network.inner_products:
        network.inner_products = _inner_products  # type: ignore[method-assign]
    return network


def _pointwise_dilation(input: Tensor) -> int:
    """Returns a dilation for a 1×1 kernel. It has no effect, but on one thread torch uses oneDNN only if it is 2."""
    return 2 if input.is_cpu and torch.get_num_threads() == 1 else 1


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` as a 1×1 convolution, which moves it from MKL to oneDNN: twice as fast on AMD processors."""
    plain = input.is_cpu and input.dtype == torch.float32 and not (input.is_nested or input.is_sparse)
    if not plain or torch.is_autocast_enabled("cpu") or input.shape[:-1].numel() < 32:
        return functional.linear(input, weight, bias)
    image = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    output = functional.conv2d(image, weight[:, :, None, None], bias, dilation=_pointwise_dilation(input))
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()


def _inner_products(rows: Tensor, others: Tensor) -> Tensor:
    if others.ndim == 2:
        return _linear(rows, others)
    if not rows.is_cpu or others.ndim != 3 or rows.shape[:-2] != others.shape[:-2]:
        return rows @ others.mT
    products = [_linear(*pair) for pair in zip(rows, others, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class _Conv2d(nn.Conv2d):
    counts_changes = False
    """Whether nothing changes its frozen weights through `.data`, which torch would not count."""
    _kept: tuple[object, Tensor, Tensor] | None = None

    def with_norm(self, norm: Any, input: Tensor) -> Tensor:
        """Returns `norm(self(input))`, for a batch norm with fixed statistics, by one convolution."""
        if (state := self._state(norm)) is None:
            return self._conv_forward(input, *self._folded(norm))
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        if self._kept is None or self._kept[0] != (dtype, state):
            with torch.inference_mode(False), torch.no_grad():
                weight, shift = self._folded(norm)
                self._kept = (dtype, state), weight.to(dtype), shift.to(dtype)
        return self._conv_forward(input, *self._kept[1:])

    def _folded(self, norm: Any) -> tuple[Tensor, Tensor]:
        scale, shift = self._scale_and_shift(norm)
        return self.weight * scale[:, None, None, None], shift

    def _scale_and_shift(self, norm: Any) -> tuple[Tensor, Tensor]:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return scale, norm.bias + scale * ((0 if self.bias is None else self.bias) - norm.running_mean)

    def _state(self, norm: Any) -> object:
        """Returns a value that changes with the weights, or None if getting one would wait for the device."""
        slots = [*self._parameters.values(), *norm._parameters.values(), *norm._buffers.values()]
        tensors = [tensor for tensor in slots if tensor is not None]
        if self.counts_changes and not any(tensor.requires_grad or tensor.is_inference() for tensor in tensors):
            return [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if not self.weight.is_cpu:
            return None
        # torch counts no change that is made through `.data` or by a fused optimiser, but the sum shows them.
        values = [tensor.tolist() for tensor in self._scale_and_shift(norm)]
        return values, self.weight.is_inference() or self.weight._version, self.weight.sum().item()

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.dilation != (1, 1) and _strict_cudnn(input):  # its channels-last dilated kernels are very slow
            output = super()._conv_forward(input.contiguous(), weight.contiguous(), bias)
            return output.contiguous(memory_format=torch.channels_last) if output.ndim == 4 else output
        if self.kernel_size != (1, 1) or self.padding_mode != "zeros":
            return super()._conv_forward(input, weight, bias)
        dilation = _pointwise_dilation(input)
        return functional.conv2d(input, weight, bias, self.stride, self.padding, dilation, self.groups)


def _strict_cudnn(input: Tensor) -> bool:
    strict = torch.backends.cudnn.conv.fp32_precision == "ieee"  # type: ignore[attr-defined,unused-ignore]
    return input.is_cuda and strict and input.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")


class _AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        if self.output_size == 1:  # in bf16, torch would first copy the whole input to float32
            return functional.avg_pool2d(input, (input.shape[-2], input.shape[-1]))
        return super().forward(input)


class _Attention(layers.Attention):
    """Without AMX, torch's fused kernel ignores a CPU's bf16 instructions, and plain products take half its time."""

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        mixed = x.is_cpu and torch.is_autocast_enabled("cpu") and not torch.cpu._is_amx_tile_supported()
        small = len(x) * self.num_heads * x.shape[1] ** 2 <= MAX_ATTENTION_SCORES
        stand_in = copy.copy(self)
        stand_in.fused_attn &= not (mixed and small and attn_mask is None and not self.attn_drop.p)
        return layers.Attention.forward(stand_in, x, attn_mask, **options)


class _Fusing(nn.Module):
    """Folds batch norm into the convolution before it, and applies GELU in place after a linear layer.

    Both are right only if nothing else reads the first layer's output. So they are done within the `forward` of
    containers whose code is known, on a shallow copy, and a layer that is called by itself is left as it is.
    """

    pairs: Any
    """The names of two children, wherever the second is the only reader of the first one's output."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        children: dict[str, Any] = dict(self._modules)
        for first_name, second_name in self.pairs:
            first, second = children.get(first_name), children.get(second_name)
            if type(first) is _Conv2d and type(second) is nn.BatchNorm2d and _can_fold(first, second):
                children |= {first_name: partial(first.with_norm, second), second_name: lambda maps: maps}
            elif type(first) is _Linear and type(second) is nn.GELU and _unhooked(first, second):
                children[second_name] = partial(_gelu, second)
        stand_in = copy.copy(self)
        stand_in._modules = children
        return super(_Fusing, stand_in).forward(*inputs, **options)


def _unhooked(*modules: nn.Module) -> bool:
    """Returns whether a call of each module runs its class's `forward` and nothing else."""
    extras = ("forward", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return not any(vars(module).get(name) for module in modules for name in extras)


def _can_fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    fixed = norm.affine and norm.running_var is not None and not norm.training
    learning = torch.is_grad_enabled() and any(p.requires_grad for p in (*conv.parameters(), *norm.parameters()))
    return fixed and not learning and _unhooked(conv, norm)


def _gelu(gelu: nn.GELU, input: Tensor) -> Tensor:
    """Works in place unless a gradient needs the input, which is the largest tensor in a transformer block."""
    return gelu(input) if input.requires_grad else torch.ops.aten.gelu_(input, approximate=gelu.approximate)


class _Sequential(_Fusing, nn.Sequential):
    pairs = property(lambda self: pairwise(self._modules))


class _BasicBlock(_Fusing, resnet.BasicBlock):
    pairs = ("conv1", "bn1"), ("conv2", "bn2")


class _Bottleneck(_Fusing, resnet.Bottleneck):
    pairs = ("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")


class _Mlp(_Fusing, layers.Mlp):
    pairs = (("fc1", "act"),)


_FASTER: dict[type, type] = {
    cls.__bases__[-1]: cls
    for cls in (_Linear, _Conv2d, _AdaptiveAvgPool2d, _Attention, _Sequential, _BasicBlock, _Bottleneck, _Mlp)
}
