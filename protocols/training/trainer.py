"""Trains one stage, and resumes it exactly.

The data, the learning rate and the dropout of a step depend only on the step's number, so a snapshot needs nothing but
the weights and the optimiser.
"""

import csv
import io
import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from protocols import checkpoints
from protocols.checkpoints import CheckpointDir
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.disk_spill import SpillingCache
from protocols.pipeline.encoder import EpisodeEncoder, to_device, to_images
from protocols.runtime import distributed
from protocols.runtime.console import progress
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import chunks, prefetch, thread_pool
from protocols.runtime.seeding import draw_seed
from protocols.training.datasets import TrainDataset
from registry import UserError
from registry.method import Method, Target
from registry.storage import discard_partial, write_text

SNAPSHOT_SECONDS = 60.0


class ResumeState(checkpoints.Header):
    """The metadata of a snapshot, from which training resumes.

    Attributes:
        step: Steps taken.
        scaler: The state of fp16 loss scaling.
        best: The highest test score so far, where the checkpoint is chosen by it.
    """

    step: int
    scaler: dict[str, float | int]
    best: float


class Trainer:
    """Trains a network on one stage's data set. Each process takes a shard of every batch, unless it is `alone`."""

    def __init__(self, network: Any, dataset: TrainDataset, hardware: Hardware, *, alone: bool = False) -> None:
        self.network, self.dataset, self.stage, self.hardware = network, dataset, dataset.stage, hardware
        self.data_parallel = distributed.WORLD_SIZE > 1 and not alone
        if self.stage.batch < distributed.WORLD_SIZE:
            raise UserError(
                f"A batch of {self.stage.batch} cannot be shared between {distributed.WORLD_SIZE} processes. Start "
                "fewer, or raise train.batch."
            )
        self.encoder = _episode_encoder(network, dataset, hardware) if isinstance(network, Method) else None
        self.steps = self.stage.length(dataset.images)
        self.precision = self.hardware.training_precision(self.stage.precision)
        if self.data_parallel and len(precisions := set(distributed.gather(self.precision))) > 1:
            raise UserError(f"The processes' devices train in {' and '.join(sorted(precisions))}. Set train.precision.")
        self.scaler = torch.GradScaler(self.hardware.device.type, enabled=self.precision == "fp16")
        self.optimiser = self._optimiser()
        self.step, self.best_score = 0, -1.0
        self.best_state: dict[str, Tensor] = {}
        self.log: list[dict[str, Any]] = []

    def train_step(self, items: Sequence[Any], samples: Mapping[Any, Any]) -> dict[str, float]:
        """Takes one optimiser step on this process's items of a batch, given their images, and returns each loss."""
        self.network.train()
        torch.manual_seed(draw_seed(self.dataset.stream, "dropout", self.step) + distributed.RANK)
        rate = self.stage.rate(self.step, self.steps)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        totals: dict[str, Any] = defaultdict(float)
        for micro_batch in chunks(items, self.stage.micro_batch or len(items)):
            micro_losses = self._losses(micro_batch, samples)
            share = len(micro_batch) / (self.stage.batch if self.data_parallel else len(items))
            self.scaler.scale(torch.stack([loss.float() for loss in micro_losses.values()]).sum() * share).backward()
            for name, loss in micro_losses.items():
                totals[name] += loss.detach() * share
        losses = {name: float(total) for name, total in totals.items()}
        if self.data_parallel:
            losses = self._all_reduce(losses)
        if not math.isfinite(sum(losses.values())):
            raise UserError(
                f"Training diverged at step {self.step + 1}: the loss is not finite. Lower train.lr, or "
                "use train.precision=fp32, with --set."
            )
        if self.stage.clip:
            self.scaler.unscale_(self.optimiser)
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.stage.clip, foreach=True)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.step += 1
        return losses

    def fit(self, stage_dir: CheckpointDir, label: str, test_miou: Callable[[], float] | None = None) -> None:
        """Trains to the last step, from the folder's snapshot if it has one, and writes the checkpoint.

        Args:
            stage_dir: The folder to write into. The caller holds its lock.
            label: The text of the progress bar.
            test_miou: If given, it is called after each epoch, and the weights that score highest are the result.
        """
        distributed.run_on_main(lambda: discard_partial(stage_dir.folder))
        if stage_dir.snapshot.exists():
            self._resume(stage_dir)
        dataset, size, epoch = self.dataset, self.stage.batch, self.stage.epoch_steps(self.dataset.images)
        items = iter(dataset.items(range(self.step * size, self.steps * size)))
        batches = (distributed.shard(list(islice(items, size))) for _ in range(self.step, self.steps))
        saved = tick = time.monotonic()
        with (
            thread_pool(self.hardware.workers) as pool,
            progress(label, self.steps, "step", done=self.step) as bar,
            _deferred_signals() as stopping,
        ):
            for batch, samples in prefetch(pool, batches, dataset.image_keys, dataset.load):
                rate = self.stage.rate(self.step, self.steps)
                losses = self.train_step(batch, samples)
                epoch_ended = self.step % epoch == 0 or self.step == self.steps
                if test_miou and epoch_ended and (score := test_miou()) > self.best_score:
                    self.best_score = score
                    self.best_state = {key: value.cpu().clone() for key, value in self.network.state_dict().items()}
                elapsed, tick = time.monotonic() - tick, time.monotonic()
                values = {"lr": rate, "seconds": elapsed, "loss": sum(losses.values()), **losses}
                self.log.append({"step": self.step} | {name: f"{value:.6g}" for name, value in values.items()})
                recent = [float(row["loss"]) for row in self.log[-20:]]
                bar.set_postfix_str(f"loss {sum(recent) / len(recent):.3f}", refresh=False)
                bar.update()
                stop = any(distributed.gather(bool(stopping)))
                if distributed.IS_MAIN and (stop or tick - saved >= SNAPSHOT_SECONDS):
                    self._snapshot(stage_dir)
                    saved = time.monotonic()
                if stop:
                    raise KeyboardInterrupt
        distributed.run_on_main(lambda: self._finish(stage_dir))

    def _finish(self, stage_dir: CheckpointDir) -> None:
        self._write_log(stage_dir)
        header = stage_dir.header.model_copy(update={"hardware": f"{self.hardware.name}, {self.precision}"})
        checkpoints.save(stage_dir.weights, self.best_state or self.network.state_dict(), header)
        stage_dir.snapshot.unlink(missing_ok=True)

    def _all_reduce(self, losses: dict[str, float]) -> dict[str, float]:
        """Sums gradients and losses over the processes and averages batch norm's statistics, so that all stay equal."""
        parameters = list(self.network.parameters())
        reports = distributed.gather((losses, [parameter.grad is not None for parameter in parameters]))
        for parameter, *has_gradient in zip(parameters, *(report[1] for report in reports), strict=True):
            if any(has_gradient) and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        modules = (module for module in self.network.modules() if module.training)
        buffers = (named for module in modules for named in module.named_buffers(recurse=False))
        statistics = [buffer for name, buffer in buffers if "running" in name]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        distributed.all_reduce([*gradients, *statistics])
        for buffer in statistics:
            buffer /= distributed.WORLD_SIZE
        return {name: sum(report[0].get(name, 0.0) for report in reports) for name in losses}

    def _losses(self, items: Sequence[Any], samples: Mapping[Any, Any]) -> dict[str, Tensor]:
        try:
            with self.hardware.autocast(self.precision):
                return self._forward(items, samples)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                f"The batch norm of {type(self.network).__name__} needs two items at a time. Raise train.batch, and "
                "make train.micro_batch a divisor of it above 1, for each process."
            ) from None

    def _forward(self, items: Sequence[Any], samples: Mapping[Any, Any]) -> dict[str, Tensor]:
        """Returns a part's losses on a micro-batch of images, or a method's on the queries of its episodes."""
        device = self.hardware.device
        if self.encoder is None:
            pixels, labels = zip(*(samples[item] for item in items), strict=True)
            return self.network.losses(to_images(pixels, device), to_device(labels, device).long())
        classes = to_device([np.array(self.dataset.class_indices[keys.episode.class_id]) for keys in items], device)
        prediction = self.network.segment(self.encoder.episodes(items, lambda _: samples, classes.flatten()))
        masks = to_device([samples[keys.query].mask for keys in items], device).long()
        return self.network.losses(prediction, Target(masks, self.step / self.steps))

    def _optimiser(self) -> torch.optim.Optimizer:
        stage = self.stage
        pretrained = {parameter for encoder in self.network.encoders() for parameter in encoder.parameters()}
        by_factor = defaultdict(list)
        for parameter in self.network.parameters():
            if parameter.requires_grad:
                by_factor[stage.encoder_lr if parameter in pretrained else 1.0].append(parameter)
        if not by_factor:
            raise UserError(f"{type(self.network).__name__} has nothing to train. Use --set train.steps=0.")
        groups = [{"params": parameters, "factor": factor} for factor, parameters in by_factor.items()]
        if stage.optimiser == "sgd":  # not fused: that fails on a parameter whose first gradient comes late
            return torch.optim.SGD(groups, stage.lr, momentum=0.9, weight_decay=stage.weight_decay)
        adam = torch.optim.Adam if stage.optimiser == "adam" else torch.optim.AdamW
        return adam(groups, stage.lr, weight_decay=stage.weight_decay, fused=True)

    def _snapshot(self, stage_dir: CheckpointDir) -> None:
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best_state.items()}
        for index, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{key}": value for key, value in state.items()}
        self._write_log(stage_dir)  # first, so that the log is never behind the snapshot
        resume_state = ResumeState(step=self.step, scaler=self.scaler.state_dict(), best=self.best_score)
        checkpoints.save(stage_dir.snapshot, tensors, resume_state)

    def _resume(self, stage_dir: CheckpointDir) -> None:
        resume_state = ResumeState.of(stage_dir.snapshot)
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in checkpoints.read_tensors(stage_dir.snapshot).items():
            group, _, key = name.partition("/")
            groups[group][key] = tensor
        checkpoints.load_strictly(self.network, groups.pop("network"), stage_dir.snapshot)
        self.best_state = groups.pop("best", {})
        state = {int(index): tensors for index, tensors in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        for parameter, moments in self.optimiser.state.items():  # fused kernels need the parameter's own memory layout
            for key, moment in moments.items():
                if moment.shape == parameter.shape and key != "step":
                    moments[key] = torch.empty_like(parameter).copy_(moment)
        if resume_state.scaler:
            self.scaler.load_state_dict(resume_state.scaler)
        self.step, self.best_score = resume_state.step, resume_state.best
        if stage_dir.log.exists():
            self.log = list(csv.DictReader(io.StringIO(stage_dir.log.read_text("utf-8"))))[: self.step]

    def _write_log(self, stage_dir: CheckpointDir) -> None:
        text, columns = io.StringIO(), dict.fromkeys(name for row in self.log for name in row)
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.log)
        write_text(stage_dir.log, text.getvalue())


def _episode_encoder(method: Method, dataset: TrainDataset, hardware: Hardware) -> EpisodeEncoder:
    """Returns the encoder for training, which caches features if `encode` is frozen and an image has few views."""
    views = dataset.augmentation.views
    cacheable = method.frozen_encode and views is not None
    disk_bytes = hardware.disk_bytes if views == 1 else 0  # an augmented view recurs too seldom to be worth the disk
    cache = SpillingCache(hardware.cache_bytes, disk_bytes, hardware.device) if cacheable else FeatureCache(0)
    # On a CPU cached images are encoded alone, so that the values do not depend on what the cache happens to hold.
    max_images = 1 if cacheable and hardware.device.type == "cpu" else dataset.stage.batch
    return EpisodeEncoder(method, hardware.device, cache, max_images, dataset.stage.unlabelled_gradient)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Defers the first Ctrl-C or SIGTERM, so that the current step can finish and be saved. A second acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def defer(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
