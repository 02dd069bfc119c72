"""Predictions to pixel counts."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from protocols.episodes.fold import Fold
from protocols.evaluation.predictions import BatchOutput, margins, not_finite, predictions
from protocols.pipeline.encoder import to_device
from protocols.pipeline.ordering import for_reuse
from protocols.runtime import distributed
from protocols.runtime.device import Hardware
from registry.episodes import Episode
from registry.frame import Frame
from registry.labels import resize_labels
from registry.method import Method
from registry.metrics import Counts, confusion

ROUND = 8
"""Batches between two exchanges of counts in a team."""


class Outcome(NamedTuple):
    """An episode's counts, and the cosine between its `target_vector` and the query's true prototype, if it has one."""

    counts: Counts
    similarity: float | None = None


def evaluate(
    method: Method,
    fold: Fold,
    episodes: Iterable[Episode],
    hardware: Hardware,
    precision: str = "fp32",
    watch: Callable[[BatchOutput], None] | None = None,
) -> Iterator[dict[Episode, Outcome]]:
    """Scores the episodes, each once in the whole team, and yields everyone's outcomes as they come.

    `watch` is shown each of this process's batches.
    """
    own = _outcomes(method, fold, distributed.shard(for_reuse(episodes)), hardware, precision, watch)
    while batches := [
        batch
        for each in distributed.gather(list(islice(own, ROUND if distributed.WORLD_SIZE > 1 else 1)))
        for batch in each
    ]:
        yield from batches


def count(scores: Tensor, truths: Sequence[np.ndarray], frame: Frame, score_size: int | None = None) -> Tensor:
    """`(N, 4)` int64 true positives, false positives, false negatives and true negatives.

    Args:
        scores: `(N, 2, h, w)`, in the frame.
        truths: `(H, W)` uint8 at the original size; 255 is left out.
        frame: The method's.
        score_size: The side at which to compare them, if not at the original size.
    """
    alike, rows = defaultdict(list), dict[int, Tensor]()
    for place, truth in enumerate(truths):
        alike[truth.shape, place * truth.size >> 24].append(place)  # a few large images at a time
    for (shape, _), places in alike.items():
        found = margins(torch.stack([scores[place] for place in places]), frame, shape, score_size) > 0
        masks = [resize_labels(truths[place], *found.shape[1:]) for place in places]
        rows.update(zip(places, torch.stack(confusion(found, to_device(masks, scores.device)), dim=1), strict=True))
    return torch.stack([rows[place] for place in range(len(truths))])


def _outcomes(
    method: Method,
    fold: Fold,
    episodes: Sequence[Episode],
    hardware: Hardware,
    precision: str,
    watch: Callable[[BatchOutput], None] | None,
) -> Iterator[dict[Episode, Outcome]]:
    """Collects each batch's numbers once the device has sent them, so that the loop never waits for it."""
    on_the_way: deque[tuple[list[Episode], list[Tensor], torch.Event | None]] = deque()
    for batch in predictions(method, fold, episodes, hardware, precision):
        scores = batch.prediction.scores
        counts = count(scores, batch.truths, method.frame, fold.protocol.rules.score_size)
        finite = scores.isfinite().flatten(1).all(dim=1, keepdim=True)
        columns = [torch.cat([counts, finite], dim=1), _similarity(batch, method.frame)]
        if watch:
            watch(batch)
        numbers = [each.to("cpu", non_blocking=scores.is_cuda) for each in columns]
        on_the_way.append(
            (batch.episodes, numbers, torch.cuda.current_stream().record_event() if scores.is_cuda else None)
        )
        while on_the_way and ((sent := on_the_way[0][2]) is None or sent.query()):
            yield _read(method, *on_the_way.popleft()[:2])
    hardware.synchronise()
    yield from (_read(method, batch, numbers) for batch, numbers, _ in on_the_way)


def _read(method: Method, episodes: Sequence[Episode], numbers: list[Tensor]) -> dict[Episode, Outcome]:
    outcomes = {}
    for episode, (*counts, finite), (similarity,) in zip(episodes, *map(Tensor.tolist, numbers), strict=True):
        if not finite:
            raise not_finite(method)
        row = Counts(episode.class_id, episode.query, *counts)
        outcomes[episode] = Outcome(row, None if math.isnan(similarity) else similarity)
    return outcomes


def _similarity(batch: BatchOutput, frame: Frame) -> Tensor:
    """`(B, 1)`: the measure of Table 6 of the AgMTR paper. It is taken here, as no method may see the query's label."""
    extras, scores = batch.prediction.extras, batch.prediction.scores
    if "target_vector" not in extras:
        return scores.new_full((len(scores), 1), math.nan)
    cells = extras["query_cells"].float()
    target = to_device([frame.mask(truth) == 1 for truth in batch.truths], cells.device)
    shares = functional.adaptive_avg_pool2d(target.float(), (scores.shape[2], scores.shape[3])).flatten(1)
    return functional.cosine_similarity((shares[:, None] @ cells)[:, 0], extras["target_vector"].float())[:, None]
