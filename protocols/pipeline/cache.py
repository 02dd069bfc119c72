"""Keeps features between batches, within a memory budget."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence

from registry.method import Features


class FeatureCache:
    """Holds images' features. It evicts those needed furthest ahead (Bélády's rule), and any after their last use.

    Args:
        budget: The most bytes to hold.
        schedule: The ascending indices of the batches that need each key. Without one, any key may be needed at any
            time, and the first to come are kept.

    Attributes:
        batch: The index of the current batch, which the caller advances.
        size: The bytes held.
    """

    def __init__(self, budget: int, schedule: Mapping[Hashable, Sequence[int]] | None = None) -> None:
        self.budget, self.schedule = budget, schedule
        self.batch = self.size = 0
        self._features: dict[Hashable, Features] = {}
        self._next_use: dict[Hashable, int] = {}

    def get(self, key: Hashable) -> Features | None:
        """Returns the key's features, or None if they are not cached."""
        features = self._features.get(key)
        if features is not None:
            if (upcoming := self._next_batch(key)) is None:
                self._drop(key)
            else:
                self._next_use[key] = upcoming
        return features

    def put(self, key: Hashable, features: Features) -> None:
        """Caches one image's features if they are needed again, and sooner than those that they would evict."""
        if (upcoming := self._next_batch(key)) is None or key in self._features:
            return
        while self.size + _nbytes(features) > self.budget:
            last = max(self._next_use, key=self._next_use.__getitem__, default=None)
            if last is None or self._next_use[last] <= upcoming:
                return
            self._drop(last)
        # A view would keep its whole batch in memory.
        self._features[key] = {name: tensor.clone() for name, tensor in features.items()}
        self._next_use[key] = upcoming
        self.size += _nbytes(features)

    def capacity(self) -> int:
        """Returns how many images like those that it holds it has room for, or 0 while it is empty."""
        return self._room * len(self._features) // self.size if self.size else 0

    @property
    def _room(self) -> int:
        return self.budget

    def shrink(self) -> None:
        """Empties the cache, and halves its budget."""
        self.budget //= 2
        for key in list(self._features):
            self._drop(key)

    def _next_batch(self, key: Hashable) -> int | None:
        if self.schedule is None:
            return 0
        batches = self.schedule.get(key, ())
        index = bisect_right(batches, self.batch)
        return batches[index] if index < len(batches) else None

    def _drop(self, key: Hashable) -> None:
        self.size -= _nbytes(self._features.pop(key))
        del self._next_use[key]


def _nbytes(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())
