"""Communication between the processes that `torchrun` starts. Without `torchrun`, the world size is 1.

All ranks run the same code. Only the main process (rank 0) takes locks, decides what is left to do, and writes.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from registry import UserError
from registry.errors import cause_of

if TYPE_CHECKING:
    from torch import nn

Value = TypeVar("Value")

_LAUNCHED = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()
RANK, WORLD_SIZE, LOCAL_RANK = (
    (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")) if _LAUNCHED else (0, 1, 0)
)
IS_MAIN = RANK == 0


def shard(items: Sequence[Value]) -> Sequence[Value]:
    """Returns this rank's contiguous slice of the items. Slices differ in length by at most one; none is padded."""
    return items[RANK * len(items) // WORLD_SIZE : (RANK + 1) * len(items) // WORLD_SIZE]


def gather(value: Value) -> list[Value]:
    """Returns every process's value, in rank order."""
    if WORLD_SIZE == 1:
        return [value]
    values: list[Any] = [None] * WORLD_SIZE
    with communicating() as distributed:
        distributed.all_gather_object(values, value, group=_group())
    return values


def run_on_main(work: Callable[[], Value]) -> Value:
    """Calls `work` on the main process, and returns its result on every rank. The others wait for it."""
    return gather(work() if IS_MAIN else None)[0]  # type: ignore[return-value]


def replicated(module: "nn.Module") -> "nn.Module":
    """Returns the module in `DistributedDataParallel`. Buffers that training may change follow the main process's."""
    from torch.nn.parallel import DistributedDataParallel

    parts = ((name, part) for name, part in module.named_modules() if not part.training)
    fixed = [key for name, part in parts for key, _ in part.named_buffers(name, recurse=False)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, fixed)
    with communicating(only_lost_peers=True):
        return DistributedDataParallel(module, process_group=_group(), find_unused_parameters=True)


def share_buffers(module: "nn.Module") -> None:
    """Gives the module the main process's buffers, such as batch norm's statistics, so that all score one model."""
    if WORLD_SIZE > 1:
        values = run_on_main(lambda: [buffer.cpu() for buffer in module.buffers()])
        for buffer, value in zip(module.buffers(), values, strict=True):
            buffer.copy_(value)


@contextmanager
def communicating(*, only_lost_peers: bool = False) -> Iterator[Any]:
    """Yields `torch.distributed`, and turns a `RuntimeError` into the message that another process has stopped.

    With `only_lost_peers`, for a block that also computes, only the errors of gloo and NCCL are turned.
    """
    from torch import distributed

    try:
        yield distributed
    except RuntimeError as error:
        if only_lost_peers and not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
            raise
        raise UserError(
            f"Another of the {WORLD_SIZE} processes has stopped ({cause_of(error)}). See its message, then repeat the "
            "command to go on."
        ) from None


@contextmanager
def leaving_on_error(*, on_gpu: bool) -> Iterator[None]:
    """Makes a process whose block fails exit without NCCL's shutdown, which would wait for the other processes.

    They are waiting for this one in turn, and `torchrun` stops them only once it has gone.
    """
    try:
        yield
    except BaseException as error:
        if WORLD_SIZE > 1 and on_gpu:
            atexit.register(_exit_now, 130 if isinstance(error, KeyboardInterrupt) else 1)
        raise


def _exit_now(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@cache
def _group() -> Any:
    """Returns a group that only this cache holds, so that it ends before Python does. A leftover aborts the process.

    The default group would outlive it: torch keeps it in the default arguments of modules that are imported later.
    """
    import torch
    from torch import distributed

    on_gpu = torch.cuda.is_available() and distributed.is_nccl_available()
    # Ranks wait while the main process waits for a lock or indexes a data set. If it dies, the wait ends at once.
    timeout = timedelta(days=30)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timeout)
    atexit.register(_group.cache_clear)
    atexit.register(distributed.destroy_process_group)
    return distributed.new_group(timeout=timeout)
