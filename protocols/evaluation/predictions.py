"""Runs a method on test episodes, reading and encoding each image as seldom as the cache allows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from protocols.episodes.fold import Fold
from protocols.evaluation.segment import run_segment
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.encoder import EpisodeEncoder, LoadSamples
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Loader, Sample
from protocols.pipeline.ordering import cache_schedule
from protocols.runtime.console import log
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import chunks, prefetch, thread_pool
from registry import UserError
from registry.episodes import Episode
from registry.frame import Frame
from registry.method import Method, Prediction


class BatchOutput(NamedTuple):
    """A batch's episodes, the method's prediction, and the queries' `(H, W)` masks at their original size."""

    episodes: list[Episode]
    prediction: Prediction
    truths: list[np.ndarray]


def predictions(
    method: Method, fold: Fold, episodes: Sequence[Episode], hardware: Hardware, precision: str
) -> Iterator[BatchOutput]:
    """Yields the method's predictions for the episodes, batch by batch and in the order given."""
    loader, size = Loader(method.eval(), fold), hardware.batch_for(method.frame.size)
    batches = chunks([loader.episode_keys(episode, method.unlabelled) for episode in episodes], size)
    schedule = cache_schedule(batches)
    cache = FeatureCache(hardware.cache_bytes, schedule)
    encoder = EpisodeEncoder(method, hardware.device, cache, size, multiple=hardware.batch_multiple)

    def to_prefetch(index: int) -> list[ImageKey | Episode]:
        """Returns the batch's images that cannot be cached yet, and its episodes, which stand for their true masks."""
        images = [key for keys in batches[index] for key in keys.images]
        uncached = [key for key in images if schedule[key][0] == index or not cache.budget]
        return [*uncached, *(keys.episode for keys in batches[index])]

    def read(key: ImageKey | Episode) -> Any:
        return loader.load(key) if isinstance(key, ImageKey) else loader.split.mask(key.query, key.class_id)

    with thread_pool(hardware.workers) as pool:
        for index, arrays in prefetch(pool, range(len(batches)), to_prefetch, read):

            def load(images: list[ImageKey], arrays: dict[Any, Any] = arrays) -> dict[ImageKey, Sample]:
                evicted = [key for key in images if key not in arrays]
                return arrays | dict(zip(evicted, pool.map(loader.load, evicted), strict=True))

            cache.batch, left = index, batches[index]
            while left:
                batch = left[: encoder.max_images]
                if prediction := _predict_or_back_off(encoder, batch, load, hardware, precision):
                    left, truths = left[len(batch) :], [arrays[keys.episode] for keys in batch]
                    yield BatchOutput([keys.episode for keys in batch], prediction, truths)


def _predict_or_back_off(
    encoder: EpisodeEncoder, batch: Sequence[EpisodeKeys], load: LoadSamples, hardware: Hardware, precision: str
) -> Prediction | None:
    """Returns the prediction, or None after halving the encoder's batch and cache because memory ran out."""
    held = encoder.cache.size
    try:
        with hardware.autocast(precision):
            with torch.inference_mode():
                episodes = encoder.episodes(batch, load)
            return run_segment(encoder.method, episodes)
    except torch.OutOfMemoryError:
        if (hardware.batch_size or encoder.max_images == 1) and not held:
            raise
    encoder.max_images = hardware.batch_size or (encoder.max_images + 1) // 2
    encoder.cache.shrink()
    log(f"{hardware.name} ran out of memory. Going on with a smaller cache, in batches of {encoder.max_images}.")
    return None


def margins(scores: Tensor, frame: Frame, original: tuple[int, ...], size: int | None = None) -> Tensor:
    """Returns the target's score minus the background's, as `(N, H, W)` float32 in the original frame.

    Args:
        scores: `(N, 2, h, w)` in the method's frame.
        frame: How the method resized and padded the images.
        original: The shape of the images.
        size: The side of the square to return, if not the original size.
    """
    margin = scores[:, 1:].float() - scores[:, :1].float()  # resizing is linear, so one map does for two
    return frame.restore(margin, (original[0], original[1]), (size, size) if size else None)[:, 0]


def not_finite_error(method: Method) -> UserError:
    """Returns the error to raise for scores that are NaN or infinite."""
    return UserError(f"{type(method).__name__} gave scores that are not finite. Check its weights and settings.")
