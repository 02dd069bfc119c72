"""Keeps features between batches, within a memory budget."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence

from registry.method import Features


class FeatureCache:
    """A cache that knows the future, and so evicts what is needed last (Bélády's rule) and drops what is done with.

    Args:
        budget: Bytes.
        schedule: The ascending numbers of the batches that need each key. Without one, any key may be needed at any
            time, and the first to come are kept.

    Attributes:
        batch: The number of the batch in hand.
        size: The bytes held.
    """

    def __init__(self, budget: int, schedule: Mapping[Hashable, Sequence[int]] | None = None) -> None:
        self.budget, self.schedule = budget, schedule
        self.batch = self.size = 0
        self._rows: dict[Hashable, Features] = {}
        self._next_use: dict[Hashable, int] = {}

    def get(self, key: Hashable) -> Features | None:
        """The key's features, if they are held."""
        row = self._rows.get(key)
        if row is not None:
            if (upcoming := self._upcoming(key)) is None:
                self._drop(key)
            else:
                self._next_use[key] = upcoming
        return row

    def put(self, key: Hashable, row: Features) -> None:
        """Keeps one image's features, if they are needed again and sooner than what they would displace."""
        if (upcoming := self._upcoming(key)) is None or key in self._rows:
            return
        while self.size + _bytes(row) > self.budget:
            last = max(self._next_use, key=self._next_use.__getitem__, default=None)
            if last is None or self._next_use[last] <= upcoming:
                return
            self._drop(last)
        self._rows[key] = {name: tensor.clone() for name, tensor in row.items()}  # a view would pin its whole batch
        self._next_use[key] = upcoming
        self.size += _bytes(row)

    def _upcoming(self, key: Hashable) -> int | None:
        if self.schedule is None:
            return 0
        batches = self.schedule.get(key, ())
        place = bisect_right(batches, self.batch)
        return batches[place] if place < len(batches) else None

    def _drop(self, key: Hashable) -> None:
        self.size -= _bytes(self._rows.pop(key))
        del self._next_use[key]


def _bytes(row: Features) -> int:
    return sum(tensor.nbytes for tensor in row.values())
