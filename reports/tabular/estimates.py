"""Scores with their bootstrap resamples, so that any mean or difference of scores has an interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from registry.metrics import bootstrap_false_positive_share, bootstrap_interval, bootstrap_miou
from registry.results import Result


@dataclass(frozen=True, eq=False)
class Estimate:
    """A number in a table.

    Attributes:
        value: As measured.
        resamples: Its value in each resample, if it has an interval.
        stored: The interval in its result file, if it comes from one result alone, so that the two always agree.
        typed: Its digits, if the user quoted it, so that none are added.
    """

    value: float
    resamples: np.ndarray | None = None
    stored: tuple[float, float] | None = None
    typed: str = ""

    @classmethod
    def of_miou(cls, result: Result) -> "Estimate":
        """Returns a result's mIoU with its resamples."""
        return cls(result.scores.miou, bootstrap_miou(result.counts, result.protocol.data_hash), result.scores.interval)

    @classmethod
    def of_false_positive_share(cls, result: Result, *, intervals: bool) -> "Estimate | None":
        """Returns a result's false-positive share if it has one, and with `intervals` its resamples."""
        if (share := result.false_positive_share) is None:
            return None
        resamples = bootstrap_false_positive_share(result.counts, result.protocol.data_hash) if intervals else None
        return cls(share, resamples)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95 % interval, if it has one."""
        return self.stored if self.stored or self.resamples is None else bootstrap_interval(self.resamples)

    def __sub__(self, other: "Estimate") -> "Estimate":
        if self.resamples is None or other.resamples is None:
            return Estimate(self.value - other.value)
        return Estimate(self.value - other.value, self.resamples - other.resamples)


def mean_of(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Returns the unweighted mean, or None if there is no estimate or any is missing."""
    known = [estimate for estimate in estimates if estimate is not None]
    if not known or len(known) < len(estimates):
        return None
    if len(known) == 1:
        return known[0]
    mean = fmean(estimate.value for estimate in known)
    resamples = [estimate.resamples for estimate in known if estimate.resamples is not None]
    return Estimate(mean, np.mean(resamples, axis=0) if len(resamples) == len(known) else None)
