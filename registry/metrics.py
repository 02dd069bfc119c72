"""Scores from the pixel counts of episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from registry.records import Record

RESAMPLES = 2000


class Counts(NamedTuple):
    """The outcome of one episode, in pixels of the query that are not ignored."""

    class_id: int
    query: str
    true_positive: int
    false_positive: int
    false_negative: int
    true_negative: int


class Scores(Record):
    """Percentages derived from counts.

    Attributes:
        miou: The mean of `class_iou`.
        fb_iou: The mean of the target's and the background's IoU, each pooled over all episodes.
        class_iou: For each class that drew an episode, its intersections over its unions, pooled before dividing.
        class_episodes: How many episodes each of those classes drew.
        interval: The 95 % percentile bootstrap interval of `miou`, resampling query images.
    """

    miou: float
    fb_iou: float
    class_iou: dict[int, float]
    class_episodes: dict[int, int]
    interval: tuple[float, float]


def score(counts: Sequence[Counts]) -> Scores:
    """The scores of one or more episodes. Their order does not matter."""
    classes, class_of, drawn = np.unique([row.class_id for row in counts], return_inverse=True, return_counts=True)
    queries, query_of = np.unique([row.query for row in counts], return_inverse=True)
    hits, extra, missed, rejected = np.array([row[2:] for row in counts], dtype=np.int64).T
    errors = extra + missed

    # Episodes that share a query are not independent, so the image is the unit that is pooled and resampled.
    pooled = np.zeros((2, len(queries), len(classes)))
    np.add.at(pooled[0], (query_of, class_of), hits)
    np.add.at(pooled[1], (query_of, class_of), hits + errors)
    class_iou = _ratio(*pooled.sum(axis=1))
    both = np.array([hits.sum(), rejected.sum()])
    return Scores(
        miou=float(class_iou.mean()),
        fb_iou=float(_ratio(both, both + errors.sum()).mean()),
        class_iou=dict(zip(classes.tolist(), class_iou.tolist(), strict=True)),
        class_episodes=dict(zip(classes.tolist(), drawn.tolist(), strict=True)),
        interval=_interval(pooled),
    )


def _ratio(intersection: np.ndarray, union: np.ndarray) -> np.ndarray:
    return 100 * intersection / np.maximum(union, 1)


def _interval(pooled: np.ndarray) -> tuple[float, float]:
    """From the `(2, queries, classes)` intersections and unions."""
    random, queries = np.random.RandomState(0), pooled.shape[1]  # this generator's stream is frozen across versions
    means = []
    for _ in range(RESAMPLES // 100):
        draws = np.stack([np.bincount(row, minlength=queries) for row in random.randint(queries, size=(100, queries))])
        intersection, union = draws.astype(float) @ pooled
        means.append(_ratio(intersection, union).sum(axis=1) / np.maximum((union > 0).sum(axis=1), 1))
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)
