"""Loads the batches of a training ahead of the steps that take them."""

import shutil
import signal
import sys
from collections.abc import Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from protocols.pipeline.encoder import stack_arrays
from protocols.pipeline.loader import Sample
from protocols.runtime.console import log_once
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import prefetch, thread_pool
from protocols.training.datasets import TrainDataset
from registry import UserError
from registry.method import Features

AHEAD = 2
"""The batches that each worker process holds ready."""


class Batch(NamedTuple):
    """A process's items of one step, their images, and the method's `loss_weights` with a row for each item."""

    items: Sequence[Any]
    samples: dict[Any, Sample]
    weights: Features


def load_batch(dataset: TrainDataset, items: Sequence[Any]) -> Batch:
    """Reads and augments the items' images."""
    samples = {key: dataset.load(key) for key in dict.fromkeys(dataset.image_keys(items))}
    return Batch(items, samples, dataset.loss_weights(items, samples))


def load_batches(dataset: TrainDataset, steps: Iterable[Sequence[Any]], hardware: Hardware) -> Generator[Batch]:
    """Yields the batch of each step's items. Closing the generator stops the workers."""
    if processes := process_count(dataset, hardware):
        yield from _in_processes(dataset, steps, processes)
        return
    with thread_pool(hardware.workers) as pool:
        for items, samples in prefetch(pool, steps, dataset.image_keys, dataset.load):
            yield Batch(items, samples, dataset.loss_weights(items, samples))


def process_count(dataset: TrainDataset, hardware: Hardware) -> int:
    """Returns how many workers can be forked. Their batches must fit in shared memory, which a container limits."""
    if not hardware.worker_processes or sys.platform != "linux":
        return 0
    batch_bytes = 8 * dataset.stage.batch * dataset.images_per_item * dataset.augmentation.frame.size**2
    count = min(hardware.workers, shutil.disk_usage("/dev/shm").free // (2 * AHEAD * batch_bytes))
    if count < hardware.workers:
        log_once("Loading is slower than it could be, as /dev/shm is small. In Docker, raise --shm-size.")
    return count if 2 * count >= hardware.workers else 0  # many threads are faster than a few processes


def _in_processes(dataset: TrainDataset, steps: Iterable[Sequence[Any]], processes: int) -> Generator[Batch]:
    loader = DataLoader(
        _PackedBatches(dataset),
        batch_size=None,
        sampler=steps,
        num_workers=processes,
        collate_fn=lambda packed: packed,
        worker_init_fn=_ignore_signals,
        multiprocessing_context="fork",
        generator=torch.Generator(),
        prefetch_factor=AHEAD,
    )
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)  # OpenCV's pool of threads does not survive a fork
    try:
        batches: Any = iter(loader)
    finally:
        cv2.setNumThreads(threads)
    try:
        for packed in batches:
            if isinstance(packed, Exception):
                raise packed
            yield packed.unpacked()
    finally:
        batches._shutdown_workers()


def _ignore_signals(_: int) -> None:
    """Lets a worker outlive a signal to its process group, so that the trainer can finish its step and save it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class _Packed:
    """A batch as a few tensors, which pass between processes in shared memory where arrays would be copied."""

    items: Sequence[Any]
    sizes: dict[Hashable, tuple[int, int]]
    pixels: Tensor
    masks: Tensor
    inspected_keys: list[Hashable]
    inspected: Features
    weights: Features

    @classmethod
    def of(cls, batch: Batch) -> "_Packed":
        samples = batch.samples
        rows = {key: sample.inspected for key, sample in samples.items() if sample.inspected}
        names = next(iter(rows.values()), {})
        return cls(
            batch.items,
            {key: sample.size for key, sample in samples.items()},
            stack_arrays([sample.pixels for sample in samples.values()]),
            stack_arrays([sample.mask for sample in samples.values()]),
            list(rows),
            {name: stack_arrays([row[name] for row in rows.values()]) for name in names},
            batch.weights,
        )

    def unpacked(self) -> Batch:
        images = zip(self.sizes.items(), self.pixels.numpy(), self.masks.numpy(), strict=True)
        samples = {key: Sample(pixels, mask, {}, size) for (key, size), pixels, mask in images}
        for name, rows in self.inspected.items():
            for key, row in zip(self.inspected_keys, rows.numpy(), strict=True):
                samples[key].inspected[name] = row
        return Batch(self.items, samples, self.weights)


@dataclass(frozen=True)
class _PackedBatches(Dataset[_Packed | Exception]):
    dataset: TrainDataset

    def __getitem__(self, items: Sequence[Any]) -> _Packed | Exception:
        try:
            return _Packed.of(load_batch(self.dataset, items))
        except (UserError, OSError) as error:  # raised, it would reach the user with the worker's traceback in its text
            return error
