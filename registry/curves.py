"""The course of a training, as its checkpoint and its results record it."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from registry.records import Record

MAX_LOSS_POINTS = 100
Points = tuple[tuple[int, float], ...]


class Curves(Record):
    """One stage's loss, and its validation scores if it has any. Each point is a number of steps and a value.

    Attributes:
        loss: The mean loss of the steps since the point before.
        miou: The validation score in percent. A point at step 0 is the untrained model's.
        classes: What was validated on: base classes that were `held-out` of training, or the `test` classes.
        episodes: The episodes behind each score.
        chosen_step: The step whose weights were kept.
    """

    loss: Points
    miou: Points = ()
    classes: Literal["held-out", "test"] | None = None
    episodes: int = 0
    chosen_step: int


def thinned(points: Sequence[tuple[int, float]]) -> Points:
    """Returns at most `MAX_LOSS_POINTS` points: the last step and the mean value of each run of consecutive ones."""
    size = -(-len(points) // MAX_LOSS_POINTS) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return tuple((run[-1][0], float(f"{fmean(value for _, value in run):.4g}")) for run in runs)
