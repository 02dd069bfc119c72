"""Takes the optimiser steps of one stage.

The data, the learning rate and the dropout of a step depend only on the step's number. No step reads a value back from
the device, so the host can queue the next step while a GPU works. The exception is SGD in fp16, whose
loss scaler reads whether the gradients overflowed.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.checks import checked_losses, checked_prediction
from protocols.pipeline.disk_spill import SpillingCache
from protocols.pipeline.encoder import EpisodeEncoder, has_batch_statistics, to_device, to_images
from protocols.runtime import distributed
from protocols.runtime.console import log
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import chunks
from protocols.runtime.seeding import draw_seed
from protocols.training.batches import Batch, load_batches
from protocols.training.datasets import TrainDataset
from protocols.training.optim import build_optimiser
from registry import UserError
from registry.method import Method, Target, sent

Losses = dict[str, Tensor]
CPU_PIXELS = 16 * 256**2
"""The most pixels that a CPU takes gradients through at once, if the harness chooses: about 5 GiB with ViT-B."""


class _Objective(nn.Module):
    """Gives `DistributedDataParallel` the one `forward` that it needs: a method's step is several calls."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, losses: Callable[[], Losses]) -> Losses:
        return losses()


class Trainer:
    """Trains a network on one stage's data set. Each process takes a shard of every batch, unless it is `alone`.

    Attributes:
        step: The steps taken so far.
        steps: The steps in the stage.
        micro_batch: The items that are in memory at once, or None until the first batch has been seen.
    """

    def __init__(self, network: Any, dataset: TrainDataset, hardware: Hardware, *, alone: bool = False) -> None:
        self.network, self.dataset, self.stage, self.hardware = network.train(), dataset, dataset.stage, hardware
        self.data_parallel = distributed.WORLD_SIZE > 1 and not alone
        if self.stage.batch < distributed.WORLD_SIZE:
            raise UserError(
                f"A batch of {self.stage.batch} cannot be shared between {distributed.WORLD_SIZE} processes. Start "
                "fewer, or raise train.batch."
            )
        self.encoder = _episode_encoder(network, dataset, hardware) if isinstance(network, Method) else None
        self.step, self.steps = 0, self.stage.length(dataset.images)
        self.precision = self.hardware.training_precision(self.stage.precision)
        if self.data_parallel and len(precisions := set(distributed.gather(self.precision))) > 1:
            raise UserError(f"The processes' devices train in {' and '.join(sorted(precisions))}. Set train.precision.")
        self.scaler = torch.GradScaler(self.hardware.device.type, enabled=self.precision == "fp16")
        self.optimiser = build_optimiser(network, self.stage)
        self.micro_batch = self.stage.micro_batch
        self._may_split = False
        self._trained = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        self._replicated: Any = None

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return self.network.learning_rate(self.stage, self.step, self.steps)

    def batches(self) -> Generator[Batch]:
        """Yields this process's shard of each batch that is left."""
        size = self.stage.batch
        items = iter(self.dataset.items(range(self.step * size, self.steps * size)))
        steps = (distributed.shard(list(islice(items, size))) for _ in range(self.step, self.steps))
        return load_batches(self.dataset, steps, self.hardware)

    def train_step(self, batch: Batch) -> Losses:
        """Takes one optimiser step, and returns this process's share of each loss, on the device."""
        losses = self.accumulate(batch)
        self.update()
        return losses

    def accumulate(self, batch: Batch) -> Losses:
        """Computes the gradients of a batch, and returns this process's share of each loss."""
        if not self.network.training:
            self.network.train()
        if self.micro_batch is None:
            self._choose_micro_batch(batch)
        batch = batch._replace(weights=self._relative_weights(batch))
        if not self.data_parallel:
            return self._within_memory(batch)
        if self._replicated is None:
            if self._may_split and self.hardware.device.type != "cpu":  # a process cannot retry a shared step alone
                spare = [torch.empty_like(parameter) for parameter in self._trained * 3]  # for DDP and the optimiser
                self._within_memory(batch)
                self.optimiser.zero_grad()
                del spare
            self._replicated = distributed.replicated(_Objective(self.network))
        with distributed.communicating(only_lost_peers=True):
            return self._backward(batch)

    def update(self) -> None:
        """Applies the accumulated gradients, and counts the step."""
        rate = self.rate
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        if self.stage.clip:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(self._trained, self.stage.clip, foreach=True)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.network.after_step()
        self.optimiser.zero_grad()
        self.step += 1

    def _choose_micro_batch(self, batch: Batch) -> None:
        """Starts from the whole batch, except on a CPU, whose memory cannot run out safely."""
        self._may_split = bool(batch.weights) and not has_batch_statistics(self.network)
        self.micro_batch = self.stage.batch
        if self._may_split and self.hardware.device.type == "cpu":
            pixels = self.dataset.images_per_item * self.network.frame.size**2
            if self.stage.batch * pixels >= CPU_PIXELS:  # a large batch also runs slower there than its parts do
                self.micro_batch = 2 if 2 * pixels <= CPU_PIXELS else 1

    def _relative_weights(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the batch's loss weights on the device, divided by their mean over all processes' items."""
        sums = [{name: (float(rows.numpy().sum()), rows.numel()) for name, rows in batch.weights.items()}]
        if self.data_parallel and batch.weights:
            sums = distributed.gather(sums[0])
        totals = {name: np.sum([shard[name] for shard in sums], axis=0).tolist() for name in batch.weights}
        device = self.hardware.device
        return {
            name: sent(batch.weights[name], device) * (count / (total or 1)) for name, (total, count) in totals.items()
        }

    def _within_memory(self, batch: Batch) -> Losses:
        """Runs `_backward`, and halves the micro-batch for as long as the device runs out of memory."""
        while True:
            size = min(self.micro_batch or 1, len(batch.items))
            try:
                return self._backward(batch)
            except torch.OutOfMemoryError:
                if not self._may_split or size == 1:
                    raise
            self.optimiser.zero_grad()
            self.micro_batch = (size + 1) // 2
            log(f"{self.hardware.name} ran out of memory, so a step now takes {self.micro_batch} episodes at a time.")

    def _backward(self, batch: Batch) -> Losses:
        self.hardware.seed(draw_seed(self.dataset.stream, "dropout", self.step) + distributed.RANK)
        count, replicated = len(batch.items), self._replicated
        totals: dict[str, Any] = defaultdict(float)
        for rows in chunks(range(count), self.micro_batch or count):
            with replicated.no_sync() if replicated and rows[-1] < count - 1 else nullcontext():
                forward = partial(self._losses, batch, slice(rows[0], rows[-1] + 1))
                losses = replicated(forward) if replicated else forward()
                share = len(rows) / (self.stage.batch if self.data_parallel else count)
                total = torch.stack([loss.float() for loss in losses.values()]).sum()
                # DDP averages over the processes, and their shares already sum to 1.
                total = self.scaler.scale(total * (share * (distributed.WORLD_SIZE if replicated else 1)))
                with self.hardware.float32_rounding(self.precision):
                    total.backward()
            for name, loss in losses.items():
                totals[name] += loss.detach().float() * share
        return dict(totals)

    def _losses(self, batch: Batch, rows: slice) -> Losses:
        try:
            with self.hardware.autocast(self.precision):
                return checked_losses(self.network, self._forward(batch, rows))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                f"The batch norm of {type(self.network).__name__} needs two items at a time. Raise train.batch, and "
                "make train.micro_batch a divisor of it above 1, for each process."
            ) from None

    def _forward(self, batch: Batch, rows: slice) -> Losses:
        """Returns a part's losses on a micro-batch of images, or a method's on the queries of its episodes."""
        device, samples = self.hardware.device, batch.samples
        items: Sequence[Any] = batch.items[rows]
        if self.encoder is None:
            images = to_images([samples[item].pixels for item in items], device)
            return self.network.losses(images, to_device([samples[item].mask for item in items], device).long())
        classes = sent(torch.tensor([self.dataset.class_indices[keys.episode.class_id] for keys in items]), device)
        episodes = self.encoder.episodes(items, lambda _: samples, classes)
        prediction = checked_prediction(self.network, self.network.segment(episodes), len(items))
        masks = to_device([samples[keys.query].mask for keys in items], device).long()
        weights = {name: tensor[rows] for name, tensor in batch.weights.items()}
        return self.network.losses(prediction, Target(masks, self.step / self.steps, weights))


def _episode_encoder(method: Method, dataset: TrainDataset, hardware: Hardware) -> EpisodeEncoder:
    """Returns the encoder for training, which caches features if `encode` is frozen and an image has few views."""
    views, gradient = dataset.augmentation.views, dataset.stage.unlabelled_gradient
    if not method.frozen_encode or views is None:
        # Without gradients to keep, a CPU gains nothing from more images at once, and its caches hold fewer.
        modest = method.frozen_encode and hardware.device.type == "cpu"
        most = dataset.stage.batch if modest else sys.maxsize
        return EpisodeEncoder(method, hardware.device, FeatureCache(0), most, gradient)
    disk_bytes = hardware.disk_bytes if views == 1 else 0  # an augmented view recurs too seldom to be worth the disk
    cache = SpillingCache(hardware.cache_bytes, disk_bytes, hardware.device)
    # On a CPU cached images are encoded alone, so that the values do not depend on what the cache happens to hold.
    most = 1 if hardware.device.type == "cpu" else sys.maxsize
    return EpisodeEncoder(method, hardware.device, cache, most, gradient, hardware.batch_multiple)
