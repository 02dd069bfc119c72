"""Counts the work and the memory of a computation, by watching torch's operations."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

OTHER = "other"


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Returns the FLOPs of attention's scores and weighted sum, from the `(B, heads, n, C)` shapes of its inputs."""
    return 2 * query[0] * query[1] * query[2] * key[2] * (query[3] + value[3])


def _attention_backward_flops(_: Any, query: Any, key: Any, value: Any, *__: Any, **___: Any) -> int:
    """Returns the FLOPs of attention's gradients, which are two products for each of its own."""
    return 2 * _attention_flops(query, key, value)


def macs_by_component(network: nn.Module, work: Callable[[], object]) -> dict[str, int]:
    """Returns the multiply-accumulates of the products, convolutions and attention in `work`, by child module.

    Element-wise work, norms and resizing are not counted, as is the custom. Products outside any child go to `other`,
    and so do the backward passes of a method that adapts.
    """
    fused = {  # torch counts these as nothing
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward_flops,
    }
    counter, flops, owners = FlopCounterMode(display=False, custom_mapping=fused), Counter[str](), [OTHER]

    def attribute_flops() -> None:
        flops[owners[-1]] += counter.get_total_flops() - flops.total()

    def enter(name: str) -> None:
        attribute_flops()
        owners.append(name)

    def leave(*_: object) -> None:
        attribute_flops()
        owners.pop()

    with ExitStack() as stack, _unfused():
        for name, child in network.named_children():
            for module in child.modules():
                stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name)))
                stack.enter_context(module.register_forward_hook(leave))
        with counter:
            work()
            attribute_flops()
    return {name: count // 2 for name, count in flops.items()}


class PeakMemory(TorchDispatchMode):
    """Records the peak bytes held by the tensors made under it, on any device, without libraries' scratch space."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0
        self._addresses: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        inputs = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        for tensor in output if isinstance(output, tuple | list) else [output]:
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if (address := storage.data_ptr()) not in inputs and address not in self._addresses:
                    self._addresses.add(address)
                    self._held += storage.nbytes()
                    weakref.finalize(storage, self._release, address, storage.nbytes())
        self.peak = max(self.peak, self._held)
        return output

    def _release(self, address: int, size: int) -> None:
        self._addresses.discard(address)
        self._held -= size


@contextmanager
def _unfused() -> Iterator[None]:
    """Keeps `nn.MultiheadAttention` from becoming one operation that no counter knows."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
