"""Evaluates a method on episodes, and counts the right and wrong pixels of each prediction."""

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
from protocols.evaluation.predictions import BatchOutput, margins, not_finite_error, predictions
from protocols.pipeline.encoder import to_device
from protocols.pipeline.ordering import order_for_cache
from protocols.runtime import distributed
from protocols.runtime.device import Hardware
from registry.episodes import Episode
from registry.frame import Frame
from registry.labels import resize_labels
from registry.method import Method
from registry.metrics import Counts, confusion

GATHER_EVERY = 8
"""The batches that each process scores between two exchanges of counts."""
BatchHook = Callable[[BatchOutput], None]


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
    on_batch: BatchHook | None = None,
) -> Iterator[dict[Episode, Outcome]]:
    """Shards the episodes over the processes, and yields the outcomes of all processes, batch by batch.

    `on_batch` is called with each of this process's batches.
    """
    outputs = predictions(method, fold, distributed.shard(order_for_cache(episodes)), hardware, precision)
    local = _outcomes(method, fold, outputs, hardware, on_batch)
    interval = GATHER_EVERY if distributed.WORLD_SIZE > 1 else 1
    while batches := [batch for shard in distributed.gather(list(islice(local, interval))) for batch in shard]:
        yield from batches


def count(scores: Tensor, truths: Sequence[np.ndarray], frame: Frame, score_size: int | None = None) -> Tensor:
    """Returns `(N, 4)` int64 counts of true positives, false positives, false negatives and true negatives.

    Args:
        scores: `(N, 2, h, w)`, in the frame.
        truths: `(H, W)` uint8 at the original size; 255 is left out.
        frame: How the method resized and padded the images.
        score_size: The side at which to compare them, if not at the original size.
    """
    by_shape, rows = defaultdict(list), dict[int, Tensor]()
    for index, truth in enumerate(truths):
        by_shape[truth.shape, index * truth.size >> 24].append(index)  # a few large images at a time
    for (shape, _), indices in by_shape.items():
        predicted = margins(torch.stack([scores[index] for index in indices]), frame, shape, score_size) > 0
        masks = [resize_labels(truths[index], *predicted.shape[1:]) for index in indices]
        rows.update(
            zip(indices, torch.stack(confusion(predicted, to_device(masks, scores.device)), dim=1), strict=True)
        )
    return torch.stack([rows[index] for index in range(len(truths))])


def _outcomes(
    method: Method, fold: Fold, outputs: Iterable[BatchOutput], hardware: Hardware, on_batch: BatchHook | None
) -> Iterator[dict[Episode, Outcome]]:
    """Yields each batch's outcomes once they have been copied from the device, so that the loop never waits for it."""
    in_flight: deque[tuple[list[Episode], list[Tensor], torch.Event | None]] = deque()
    for batch in outputs:
        scores = batch.prediction.scores
        counts = count(scores, batch.truths, method.frame, fold.protocol.rules.score_size)
        finite = scores.isfinite().flatten(1).all(dim=1, keepdim=True)
        columns = [torch.cat([counts, finite], dim=1), _similarity(batch, method.frame)]
        if on_batch:
            on_batch(batch)
        on_cpu = [column.to("cpu", non_blocking=scores.is_cuda) for column in columns]
        event = torch.cuda.current_stream().record_event() if scores.is_cuda else None
        in_flight.append((batch.episodes, on_cpu, event))
        while in_flight and ((copied := in_flight[0][2]) is None or copied.query()):
            yield _to_outcomes(method, *in_flight.popleft()[:2])
    hardware.synchronise()
    yield from (_to_outcomes(method, episodes, columns) for episodes, columns, _ in in_flight)


def _to_outcomes(method: Method, episodes: Sequence[Episode], columns: list[Tensor]) -> dict[Episode, Outcome]:
    outcomes = {}
    for episode, (*counts, finite), (similarity,) in zip(episodes, *map(Tensor.tolist, columns), strict=True):
        if not finite:
            raise not_finite_error(method)
        row = Counts(episode.class_id, episode.query, *counts)
        outcomes[episode] = Outcome(row, None if math.isnan(similarity) else similarity)
    return outcomes


def _similarity(batch: BatchOutput, frame: Frame) -> Tensor:
    """Returns the `(B, 1)` cosines of the AgMTR paper's Table 6. They need the query's label, which no method sees."""
    extras, scores = batch.prediction.extras, batch.prediction.scores
    if "target_vector" not in extras:
        return scores.new_full((len(scores), 1), math.nan)
    cells = extras["query_cells"].float()
    target = to_device([frame.mask(truth) == 1 for truth in batch.truths], cells.device)
    shares = functional.adaptive_avg_pool2d(target.float(), (scores.shape[2], scores.shape[3])).flatten(1)
    return functional.cosine_similarity((shares[:, None] @ cells)[:, 0], extras["target_vector"].float())[:, None]
