"""Scores from the pixel counts of episodes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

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

    @property
    def iou(self) -> float:
        """Of this episode alone, in percent."""
        return 100 * self.true_positive / max(1, self.true_positive + self.false_positive + self.false_negative)


def confusion(found: Any, truth: Any) -> list[Any]:
    """The four counts of `(…, H, W)` bool predictions and their masks, which are both arrays or both tensors."""
    target, background = truth == 1, truth == 0
    return [each.sum((-2, -1)) for each in (found & target, found & background, ~found & target, ~found & background)]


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
    _, classes, pooled = pool(counts)
    class_iou, drawn = _ratio(*pooled.sum(axis=1)), Counter(row.class_id for row in counts)
    hits, extra, missed, rejected = np.array([row[2:] for row in counts], dtype=np.int64).sum(axis=0)
    both = np.array([hits, rejected])
    return Scores(
        miou=float(class_iou.mean()),
        fb_iou=float(_ratio(both, both + extra + missed).mean()),
        class_iou=dict(zip(classes, class_iou.tolist(), strict=True)),
        class_episodes={label: drawn[label] for label in classes},
        interval=_interval(pooled),
    )


def pool(counts: Sequence[Counts]) -> tuple[list[str], list[int], np.ndarray]:
    """The queries and the classes, in order, and their `(2, queries, classes)` intersections and unions.

    Episodes that share a query are not independent, so the image is the unit that is resampled.
    """
    labels, names, *numbers = zip(*counts, strict=True)
    (classes, class_of), (queries, query_of) = (np.unique(each, return_inverse=True) for each in (labels, names))
    hits, extra, missed, _ = np.array(numbers, dtype=np.int64)
    pooled = np.zeros((2, len(queries), len(classes)))
    np.add.at(pooled[0], (query_of, class_of), hits)
    np.add.at(pooled[1], (query_of, class_of), hits + extra + missed)
    return queries.tolist(), classes.tolist(), pooled


def resampled_miou(draws: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """The mIoU of each resample, from how often its row of `draws` takes each query."""
    intersection, union = draws.astype(float) @ pooled
    return _ratio(intersection, union).sum(axis=1) / np.maximum((union > 0).sum(axis=1), 1)


def _ratio(intersection: np.ndarray, union: np.ndarray) -> np.ndarray:
    return 100 * intersection / np.maximum(union, 1)


def _interval(pooled: np.ndarray) -> tuple[float, float]:
    random, queries = np.random.RandomState(0), pooled.shape[1]  # this generator's stream is frozen across versions
    means = []
    for _ in range(RESAMPLES // 100):
        draws = np.stack([np.bincount(row, minlength=queries) for row in random.randint(queries, size=(100, queries))])
        means.append(resampled_miou(draws, pooled))
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)
