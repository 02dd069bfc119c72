"""Episodes to pixel counts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from protocols.cache import FeatureCache
from protocols.folds import Fold
from protocols.hardware import Hardware
from protocols.loading import Cast, Loaded, Loader, Use, chunks, prefetch, threads
from protocols.steps import Steps, to_device
from registry import UserError
from registry.episodes import Episode
from registry.frame import Frame
from registry.labels import resize_labels
from registry.method import Method
from registry.metrics import Counts


def confusion(scores: Tensor, mask: np.ndarray, frame: Frame, score_size: int | None = None) -> Tensor:
    """True positives, false positives, false negatives and true negatives, as `(4,)` int64.

    Args:
        scores: `(2, h, w)`, in the frame.
        mask: `(H, W)` uint8 at the original size; 255 is left out.
        frame: The method's.
        score_size: The side at which to compare them, if not at the original size.
    """
    original = mask.shape[0], mask.shape[1]
    if score_size:
        mask = resize_labels(mask, score_size, score_size)
    margin = (scores[1].float() - scores[0].float())[None, None]  # resizing is linear, so one map does for two
    found = frame.restore(margin, original, (mask.shape[0], mask.shape[1]))[0] > 0
    labels = to_device([mask], scores.device)
    target, background = labels == 1, labels == 0
    outcomes = torch.cat([found & target, found & background, ~found & target, ~found & background])
    return outcomes.flatten(1).count_nonzero(dim=1)


def evaluate(
    method: Method, fold: Fold, episodes: Iterable[Episode], hardware: Hardware, precision: str = "fp32"
) -> Iterator[dict[Episode, Counts]]:
    """Scores the episodes, and yields their counts batch by batch.

    They run in order of class and query, so that an image's features are reused soon and then dropped.
    """
    split, frame, score_size = fold.protocol.test.split, method.frame, fold.protocol.rules.score_size
    loader = Loader(method.eval(), split, fold.test_sampler, supports=fold.protocol.supports)
    batches = chunks([loader.cast(episode, method.unlabelled) for episode in sorted(episodes)], hardware.batch_size)
    schedule = _schedule(batches)
    steps = Steps(method, hardware.device, FeatureCache(hardware.cache_bytes, schedule), hardware.batch_size)

    def needs(number: int) -> list[Use | Episode]:
        uses = [use for cast in batches[number] for use in cast.uses]
        fresh = [use for use in uses if schedule[use][0] == number or not hardware.cache_bytes]
        return [*fresh, *(cast.episode for cast in batches[number])]

    def read(key: Use | Episode) -> Any:
        return loader.load(key) if isinstance(key, Use) else split.mask(key.query, key.class_id)

    with threads(hardware.workers) as pool:
        for number, arrays in prefetch(pool, range(len(batches)), needs, read):

            def load(uses: list[Use], arrays: dict[Any, Any] = arrays) -> dict[Use, Loaded]:
                evicted = [use for use in uses if use not in arrays]
                return arrays | dict(zip(evicted, pool.map(loader.load, evicted), strict=True))

            steps.cache.batch, casts = number, batches[number]
            with torch.inference_mode():
                with hardware.computing_in(precision):
                    scores = method.segment(steps.episodes(casts, load)).scores
                _check(method, scores, len(casts))
                rows = [
                    confusion(each, arrays[cast.episode], frame, score_size)
                    for each, cast in zip(scores, casts, strict=True)
                ]
            yield {
                cast.episode: Counts(cast.episode.class_id, cast.episode.query, *row)
                for cast, row in zip(casts, torch.stack(rows).tolist(), strict=True)
            }


def _schedule(batches: Sequence[Sequence[Cast]]) -> dict[Hashable, list[int]]:
    """The batches that need each use, and each view: a view is needed when one of its uses first comes up."""
    schedule: dict[Hashable, list[int]] = defaultdict(list)
    for number, casts in enumerate(batches):
        for use in dict.fromkeys(use for cast in casts for use in cast.uses):
            if use not in schedule:
                schedule[use.view].append(number)
            schedule[use].append(number)
    return schedule


def _check(method: Method, scores: Tensor, episodes: int) -> None:
    name = type(method).__name__
    if scores.ndim != 4 or scores.shape[:2] != (episodes, 2):
        raise UserError(f"{name}.segment returned scores of shape {tuple(scores.shape)}. Return ({episodes}, 2, h, w).")
    if not scores.isfinite().all():
        raise UserError(
            f"{name} gave scores that are not finite, so nothing is counted. Check its weights and settings."
        )
