"""Keeps on disk the training features that do not fit in memory."""

import shutil
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import IO

import torch

from protocols.pipeline.cache import FeatureCache
from registry.method import Features
from registry.storage import cache_folder


class SpillingCache(FeatureCache):
    """A cache whose overflow goes, bit for bit, to a nameless file that the system removes however the process ends.

    Args:
        budget: Bytes of memory.
        disk_budget: Bytes in the cache folder. It takes at most half of what is free there.
        device: Where the features are used.
    """

    def __init__(self, budget: int, disk_budget: int, device: torch.device) -> None:
        super().__init__(budget)
        self.disk_budget, self.device, self.spilled = disk_budget, device, 0
        self._places: dict[Hashable, dict[str, tuple[int, torch.Size, torch.dtype]]] = {}

    def get(self, key: Hashable) -> Features | None:
        """The key's features, from memory or from disk."""
        if key not in self._places:
            return super().get(key)
        row = {}
        for name, (start, shape, dtype) in self._places[key].items():
            tensor = torch.empty(shape, dtype=dtype)
            self._file.seek(start)
            self._file.readinto(_memory(tensor))  # type: ignore[attr-defined]
            row[name] = tensor.to(self.device)
        return row

    def put(self, key: Hashable, row: Features) -> None:
        """Keeps the features in memory, else on disk, else not at all. A full disk only costs time."""
        super().put(key, row)
        if super().get(key) is not None or not self.disk_budget:
            return
        places, end = {}, self.spilled
        with suppress(OSError):
            self._file.seek(end)
            for name, tensor in row.items():
                places[name], end = (end, tensor.shape, tensor.dtype), end + tensor.nbytes
                if end > self.disk_budget or self._file.write(_memory(tensor.cpu().contiguous())) != tensor.nbytes:
                    return
            self._places[key], self.spilled = places, end

    @cached_property
    def _file(self) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)
        self.disk_budget = min(self.disk_budget, shutil.disk_usage(cache_folder()).free // 2)
        file = tempfile.TemporaryFile(buffering=0, dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _memory(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
