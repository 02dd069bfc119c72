"""Scores with their resamples, so that any mean or difference of scores has an interval.

The unit is the query image, as episodes that share one are not independent. Each image has a Poisson count in every
resample, seeded by its name. All results therefore meet the same resamples, which pairs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

from registry.metrics import RESAMPLES, pool, resampled_miou
from registry.results import Result
from registry.storage import digest


@dataclass(frozen=True, eq=False)
class Estimate:
    """A figure.

    Attributes:
        value: As measured.
        resamples: Its value in each resample, if it has an interval.
        stored: The interval in its result file, if it comes from one result alone.
    """

    value: float
    resamples: np.ndarray | None = None
    stored: tuple[float, float] | None = None

    @classmethod
    def of_miou(cls, result: Result) -> "Estimate":
        """A result's mIoU with its resamples."""
        queries, _, pooled = pool(result.counts)
        draws = np.stack([_draws(result.protocol.data_hash, query) for query in queries])
        return cls(result.scores.miou, resampled_miou(draws.T, pooled), result.scores.interval)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The central 95 % of the resamples."""
        if self.stored or self.resamples is None:
            return self.stored
        low, high = np.percentile(self.resamples, [2.5, 97.5])
        return float(low), float(high)

    def __sub__(self, other: "Estimate") -> "Estimate":
        if self.resamples is None or other.resamples is None:
            return Estimate(self.value - other.value)
        return Estimate(self.value - other.value, self.resamples - other.resamples)


def mean_of(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """The plain mean; None if there is nothing, or anything is missing."""
    known = [each for each in estimates if each is not None]
    if not known or len(known) < len(estimates):
        return None
    if len(known) == 1:
        return known[0]
    resamples = [each.resamples for each in known if each.resamples is not None]
    return Estimate(
        fmean(each.value for each in known), np.mean(resamples, axis=0) if len(resamples) == len(known) else None
    )


@lru_cache(maxsize=2**16)
def _draws(data_hash: str, query: str) -> np.ndarray:
    seed = int(digest([data_hash, query])[:8], 16)
    return np.random.RandomState(seed).poisson(size=RESAMPLES).astype(np.uint8)  # a stream that NumPy keeps frozen
