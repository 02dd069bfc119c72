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
    """A cache that writes its overflow, bit for bit, to an unnamed file, which is removed however the process ends.

    Args:
        budget: Bytes of memory.
        disk_budget: Bytes in the cache folder. It takes at most half of what is free there.
        device: Where the features are used.
    """

    def __init__(self, budget: int, disk_budget: int, device: torch.device) -> None:
        super().__init__(budget)
        self.disk_budget, self.device, self.spilled = disk_budget, device, 0
        self._locations: dict[Hashable, dict[str, tuple[int, torch.Size, torch.dtype]]] = {}

    def get(self, key: Hashable) -> Features | None:
        """Returns the key's features from memory or from disk, or None if they are in neither."""
        if key not in self._locations:
            return super().get(key)
        features = {}
        for name, (start, shape, dtype) in self._locations[key].items():
            tensor = torch.empty(shape, dtype=dtype)
            self._file.seek(start)
            self._file.readinto(_raw_bytes(tensor))  # type: ignore[attr-defined]
            features[name] = tensor.to(self.device)
        return features

    def put(self, key: Hashable, features: Features) -> None:
        """Caches the features in memory, else on disk, else not at all. A full disk only costs time."""
        super().put(key, features)
        if super().get(key) is not None or not self.disk_budget:
            return
        locations, end = {}, self.spilled
        with suppress(OSError):
            self._file.seek(end)
            for name, tensor in features.items():
                locations[name], end = (end, tensor.shape, tensor.dtype), end + tensor.nbytes
                if end > self.disk_budget or self._file.write(_raw_bytes(tensor.cpu().contiguous())) != tensor.nbytes:
                    return
            self._locations[key], self.spilled = locations, end

    @property
    def _room(self) -> int:
        return self.budget + self.disk_budget

    @cached_property
    def _file(self) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)
        self.disk_budget = min(self.disk_budget, shutil.disk_usage(cache_folder()).free // 2)
        file = tempfile.TemporaryFile(buffering=0, dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
