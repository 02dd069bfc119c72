"""Estimates how long a training will take, from a few timed steps."""

import time
from collections.abc import Callable, Hashable
from functools import partial
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from protocols.pipeline.encoder import has_batch_statistics
from protocols.runtime import distributed
from protocols.training.batches import load_batch, process_count
from protocols.training.loop import Validation, validation_steps
from protocols.training.trainer import CPU_PIXELS, Trainer

TIMING_SHARE = 0.02
MAX_TIMING_SECONDS = 4.0
"""Timing goes on for `TIMING_SHARE` of the training's length, up to this."""
LISTED_ITEMS = 20_000
"""The most items that are listed to count how often their images recur."""
FEW_STEPS = 10


class Timing(NamedTuple):
    """The seconds to load an item and to compute its gradients, and those of an optimiser step.

    A `first` figure is for images that were not seen before, which have no cached superpixels or features.
    """

    first_load: float
    load: float
    first_gradients: float
    gradients: float
    update: float


def training_seconds(trainer: Trainer, validation: Validation | None = None) -> float:
    """Returns the time that the whole stage will take. It trains the network a little: throw it away after."""
    steps, items = trainer.steps, trainer.steps * trainer.stage.batch
    timing = _timing(trainer, items)
    new_tiles, new_views = _shares_not_cached(trainer, items)
    loading = timing.load + new_tiles * max(0.0, timing.first_load - timing.load)
    computing = timing.gradients + new_views * (timing.first_gradients - timing.gradients)
    shard = items / distributed.WORLD_SIZE
    loading, computing = shard * loading, shard * computing + steps * timing.update
    if processes := process_count(trainer.dataset, trainer.hardware):
        seconds = max(loading / processes, computing)
    else:
        seconds = loading / max(1, trainer.hardware.workers) + computing
    if validation:
        seconds += len(validation_steps(trainer)) * _validation_seconds(trainer, validation)
    return seconds


def _timed(trainer: Trainer, work: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), work()
    trainer.hardware.synchronise()
    return time.perf_counter() - start, result


def _timing(trainer: Trainer, items: int) -> Timing:
    """Times as many items at once as a real step takes, unless that would keep the user of a CPU waiting."""
    dataset, stage = trainer.dataset, trainer.stage
    fewest = min(stage.batch, 2 if has_batch_statistics(trainer.network) else 1)
    count = max(fewest, stage.batch // distributed.WORLD_SIZE)
    if trainer.hardware.device.type == "cpu":
        most = CPU_PIXELS // (dataset.images_per_item * dataset.augmentation.frame.size**2)
        count = max(fewest, min(stage.micro_batch or count, count, most))
    stream = iter(dataset.items(range(10**9)))

    def time_once(repeat: bool) -> Timing:
        chosen, trainer.step = list(islice(stream, count)), 0
        first_load, batch = _timed(trainer, partial(load_batch, dataset, chosen))
        load = _timed(trainer, partial(load_batch, dataset, chosen))[0] if repeat else first_load
        first = again = _timed(trainer, partial(trainer.accumulate, batch))[0]
        if repeat and trainer.encoder and trainer.encoder.cache.size:
            again = _timed(trainer, partial(trainer.accumulate, batch))[0]
        return Timing(
            first_load / count, load / count, first / count, again / count, _timed(trainer, trainer.update)[0]
        )

    warm_up = time_once(repeat=False)
    if trainer.steps <= FEW_STEPS:
        return warm_up
    timings, start = [time_once(repeat=True)], time.perf_counter()
    seconds = min(MAX_TIMING_SECONDS, TIMING_SHARE * items * timings[0].first_gradients)
    while count * timings[0].first_gradients < seconds - (time.perf_counter() - start) and len(timings) < 15:
        timings.append(time_once(repeat=True))
    return Timing(*map(median, zip(*timings, strict=True)))


def _shares_not_cached(trainer: Trainer, items: int) -> tuple[float, float]:
    """Returns the shares of a training's unlabelled images that are new tiles, and of all images that are encoded."""
    dataset, encoder = trainer.dataset, trainer.encoder
    if encoder is None or trainer.steps <= FEW_STEPS:
        return 1.0, 1.0
    keys: list[Any] = list(dataset.image_keys(list(dataset.items(range(min(items, LISTED_ITEMS))))))
    repeats = items / min(items, LISTED_ITEMS)
    tiles = [key.name for key in keys if key.role == "unlabelled"]
    new_tiles = len(set(tiles)) / (len(tiles) * repeats) if tiles else 0.0
    if not (capacity := encoder.cache.capacity()):
        return new_tiles, 1.0
    kept: set[Hashable] = set()  # the cache keeps the first views to come
    for key in keys:
        if len(kept) < capacity:
            kept.add(key.view)
    return new_tiles, sum(key.view not in kept for key in keys) / len(keys) + len(kept) / (len(keys) * repeats)


def _validation_seconds(trainer: Trainer, validation: Validation) -> float:
    """Times one batch and two, and extends that line to all the different images, each of which is encoded once."""
    episodes, size = validation.episodes, trainer.hardware.batch_for(trainer.network.frame.size)

    def images(count: int) -> int:
        return len({name for episode in episodes[:count] for name in (episode.query, *episode.supports)})

    _, one, two = (_timed(trainer, partial(validation.miou, episodes[:count]))[0] for count in (1, size, 2 * size))
    slope = max(0.0, two - one) / max(1, images(2 * size) - images(size))
    return two + slope * (images(len(episodes)) - images(2 * size))
