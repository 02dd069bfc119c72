"""Scores from the pixel counts of episodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from registry.records import Record
from registry.storage import digest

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
        """The IoU of this episode alone, in percent."""
        return 100 * self.true_positive / max(1, self.true_positive + self.false_positive + self.false_negative)

    @property
    def target_free(self) -> bool:
        """Whether the query has no pixel of the class."""
        return not (self.true_positive or self.false_negative)


def confusion(found: Any, truth: Any) -> list[Any]:
    """Returns the four pixel counts of `(…, H, W)` bool predictions and their masks: both arrays or both tensors."""
    target, background = truth == 1, truth == 0
    return [each.sum((-2, -1)) for each in (found & target, found & background, ~found & target, ~found & background)]


class Scores(Record):
    """Percentages derived from counts.

    Attributes:
        miou: The mean of `class_iou`.
        fb_iou: The mean of the target's and the background's IoU, each pooled over all episodes.
        class_iou: For each class that drew an episode, its intersections over its unions, pooled before dividing.
        class_episodes: How many episodes each of those classes drew.
        interval: The 95 % percentile bootstrap interval of `miou`. Up to 0.2.1, its resamples were multinomial.
    """

    miou: float
    fb_iou: float
    class_iou: dict[int, float]
    class_episodes: dict[int, int]
    interval: tuple[float, float]


def score(counts: Sequence[Counts], data_hash: str = "") -> Scores:
    """Returns the scores of one or more episodes, in any order. `data_hash` seeds the interval's resamples."""
    _, classes, pooled = _pool(counts)
    class_iou, drawn = _ratio(*pooled.sum(axis=1)), Counter(row.class_id for row in counts)
    hits, extra, missed, rejected = np.array([row[2:] for row in counts], dtype=np.int64).sum(axis=0)
    both = np.array([hits, rejected])
    return Scores(
        miou=float(class_iou.mean()),
        fb_iou=float(_ratio(both, both + extra + missed).mean()),
        class_iou=dict(zip(classes, class_iou.tolist(), strict=True)),
        class_episodes={label: drawn[label] for label in classes},
        interval=bootstrap_interval(bootstrap_miou(counts, data_hash)),
    )


def bootstrap_miou(counts: Sequence[Counts], data_hash: str) -> np.ndarray:
    """Returns the mIoU in each of `RESAMPLES` Poisson resamples of the query images.

    The image is the unit, as episodes that share a query are not independent. Its weights are seeded by the data's hash
    and its name, so all results on that data meet the same resamples, and their differences are paired.
    """
    queries, _, pooled = _pool(counts)
    means = []
    for intersection, union in _resampled(queries, pooled, data_hash):
        means.append(_ratio(intersection, union).sum(axis=1) / np.maximum((union > 0).sum(axis=1), 1))
    return np.concatenate(means)


def false_positive_share(counts: Sequence[Counts]) -> float:
    """Returns the percentage of the target-free queries' pixels that are marked, pooled before dividing."""
    return float(_ratio(*_pool_target_free(counts)[1].sum(axis=(1, 2))))


def bootstrap_false_positive_share(counts: Sequence[Counts], data_hash: str) -> np.ndarray:
    """Returns the false-positive share in each of the resamples of `bootstrap_miou`."""
    sums = _resampled(*_pool_target_free(counts), data_hash)
    return np.concatenate([_ratio(*each.sum(axis=2)) for each in sums])


def bootstrap_interval(resamples: np.ndarray) -> tuple[float, float]:
    """Returns the bounds of the central 95 % of the resamples."""
    low, high = np.percentile(resamples, [2.5, 97.5])
    return float(low), float(high)


def _pool(counts: Sequence[Counts]) -> tuple[list[str], list[int], np.ndarray]:
    """Returns the sorted queries and classes, and their `(2, queries, classes)` intersections and unions."""
    labels, names, *numbers = zip(*counts, strict=True)
    (classes, class_of), (queries, query_of) = (np.unique(keys, return_inverse=True) for keys in (labels, names))
    hits, extra, missed, _ = np.array(numbers, dtype=np.int64)
    pooled = np.zeros((2, len(queries), len(classes)))
    np.add.at(pooled[0], (query_of, class_of), hits)
    np.add.at(pooled[1], (query_of, class_of), hits + extra + missed)
    return queries.tolist(), classes.tolist(), pooled


def _pool_target_free(counts: Sequence[Counts]) -> tuple[list[str], np.ndarray]:
    """Returns each target-free episode's query, and the `(2, episodes, 1)` numbers of marked and of all pixels."""
    rows = [row for row in counts if row.target_free]
    marked, unmarked = np.array([[row.false_positive for row in rows], [row.true_negative for row in rows]], float)
    return [row.query for row in rows], np.stack([marked, marked + unmarked])[..., None]


def _resampled(queries: Sequence[str], pooled: np.ndarray, data_hash: str) -> Iterator[np.ndarray]:
    """Yields the `(2, resamples, n)` weighted sums of `(2, queries, n)` pixel counts, 100 resamples at a time."""
    weights = np.stack([_poisson_weights(data_hash, query) for query in queries]).T
    weights[~weights.any(axis=1)] = 1  # a resample without any image has no score
    for chunk in np.array_split(weights, RESAMPLES // 100):
        yield chunk.astype(float) @ pooled


def _ratio(intersection: np.ndarray, union: np.ndarray) -> np.ndarray:
    return 100 * intersection / np.maximum(union, 1)


@lru_cache(maxsize=2**16)
def _poisson_weights(data_hash: str, query: str) -> np.ndarray:
    seed = int(digest([data_hash, query])[:8], 16)
    return np.random.RandomState(seed).poisson(size=RESAMPLES).astype(np.uint8)  # a stream that NumPy keeps frozen
