"""Episodes to predictions, with each image read and encoded as seldom as the cache allows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from protocols.episodes.fold import Fold
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.encoder import EpisodeEncoder
from protocols.pipeline.loader import ImageKey, Loader, Sample
from protocols.pipeline.ordering import schedule_of
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import chunks, prefetch, thread_pool
from registry import UserError
from registry.episodes import Episode
from registry.frame import Frame
from registry.method import Episodes, Method, Prediction


class BatchOutput(NamedTuple):
    """A batch: its episodes, what the method made of them, and the queries' `(H, W)` masks at their original size."""

    episodes: list[Episode]
    prediction: Prediction
    truths: list[np.ndarray]


def predictions(
    method: Method, fold: Fold, episodes: Sequence[Episode], hardware: Hardware, precision: str
) -> Iterator[BatchOutput]:
    """The episodes in that order, batch by batch."""
    split = fold.protocol.test.split
    loader = Loader(method.eval(), split, fold.test_sampler, supports=fold.protocol.supports)
    size = hardware.batch_for(method.frame.size)
    batches = chunks([loader.cast(episode, method.unlabelled) for episode in episodes], size)
    schedule = schedule_of(batches)
    steps = EpisodeEncoder(method, hardware.device, FeatureCache(hardware.cache_bytes, schedule), size)

    def needs(number: int) -> list[ImageKey | Episode]:
        uses = [use for cast in batches[number] for use in cast.uses]
        fresh = [use for use in uses if schedule[use][0] == number or not hardware.cache_bytes]
        return [*fresh, *(cast.episode for cast in batches[number])]

    def read(key: ImageKey | Episode) -> Any:
        return loader.load(key) if isinstance(key, ImageKey) else split.mask(key.query, key.class_id)

    with thread_pool(hardware.workers) as pool:
        for number, arrays in prefetch(pool, range(len(batches)), needs, read):

            def load(uses: list[ImageKey], arrays: dict[Any, Any] = arrays) -> dict[ImageKey, Sample]:
                evicted = [use for use in uses if use not in arrays]
                return arrays | dict(zip(evicted, pool.map(loader.load, evicted), strict=True))

            steps.cache.batch, casts = number, batches[number]
            with torch.inference_mode(), hardware.autocast(precision):
                prediction = segmented(method, steps.episodes(casts, load))
            yield BatchOutput([cast.episode for cast in casts], prediction, [arrays[cast.episode] for cast in casts])


def segmented(method: Method, episodes: Episodes) -> Prediction:
    """The method's prediction, with its shape checked."""
    prediction, count = method.segment(episodes), len(episodes.seeds)
    if (shape := tuple(prediction.scores.shape))[:2] != (count, 2) or len(shape) != 4:
        raise UserError(f"{type(method).__name__}.segment returned scores of shape {shape}. Return ({count}, 2, h, w).")
    return prediction


def margins(scores: Tensor, frame: Frame, original: tuple[int, ...], size: int | None = None) -> Tensor:
    """By how much the target wins.

    Args:
        scores: `(N, 2, h, w)` in the frame.
        frame: The method's.
        original: The shape of the images.
        size: The side of the square to return, if not the original size.

    Returns:
        `(N, H, W)` float32.
    """
    margin = scores[:, 1:].float() - scores[:, :1].float()  # resizing is linear, so one map does for two
    return frame.restore(margin, (original[0], original[1]), (size, size) if size else None)[:, 0]


def not_finite(method: Method) -> UserError:
    """The error for scores that are NaN or infinite."""
    return UserError(f"{type(method).__name__} gave scores that are not finite. Check its weights and settings.")
