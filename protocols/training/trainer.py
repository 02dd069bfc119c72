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

import torch
from torch import Tensor

from protocols import checkpoints
from protocols.runtime import distributed
from protocols.runtime.console import progress
from protocols.runtime.parallel import chunks, prefetch, thread_pool
from protocols.runtime.seeding import draw_seed
from protocols.training.datasets import TrainDataset
from registry import UserError
from registry.storage import discard_partial, write_text

SNAPSHOT_SECONDS = 60.0


class ResumeState(checkpoints.Header):
    """The header of a snapshot.

    Attributes:
        step: Steps taken.
        scaler: The state of fp16 loss scaling.
        best: The highest test score so far, where the checkpoint is chosen by it.
    """

    step: int
    scaler: dict[str, float | int]
    best: float


class Trainer:
    """The state of one stage's training. Each process takes its share of a batch, unless it is `alone`."""

    def __init__(self, dataset: TrainDataset, *, alone: bool = False) -> None:
        self.shared = distributed.WORLD_SIZE > 1 and not alone
        if dataset.stage.batch < distributed.WORLD_SIZE:
            raise UserError(
                f"A batch of {dataset.stage.batch} cannot be shared between "
                f"{distributed.WORLD_SIZE} processes. Start fewer, or "
                "raise train.batch."
            )
        self.dataset, self.network, self.stage = dataset, dataset.network, dataset.stage
        self.hardware = dataset.hardware
        self.steps = self.stage.length(dataset.images)
        self.precision = self.hardware.training_precision(self.stage.precision)
        if self.shared and len(precisions := set(distributed.gather(self.precision))) > 1:
            raise UserError(f"The processes' devices train in {' and '.join(sorted(precisions))}. Set train.precision.")
        self.scaler = torch.GradScaler(self.hardware.device.type, enabled=self.precision == "fp16")
        self.optimiser = self._optimiser()
        self.step, self.best_score = 0, -1.0
        self.best_state: dict[str, Tensor] = {}
        self.log: list[dict[str, Any]] = []

    def train_step(self, items: Sequence[Any], loaded: Mapping[Any, Any]) -> dict[str, float]:
        """Takes one step on this process's items of a batch, and returns its loss terms."""
        self.network.train()
        torch.manual_seed(draw_seed(self.dataset.stream, "dropout", self.step) + distributed.RANK)
        rate = self.stage.rate(self.step, self.steps)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        totals: dict[str, Any] = defaultdict(float)
        for micro_batch in chunks(items, self.stage.micro_batch or len(items)):
            terms = self._losses(micro_batch, loaded)
            share = len(micro_batch) / (self.stage.batch if self.shared else len(items))
            self.scaler.scale(torch.stack([term.float() for term in terms.values()]).sum() * share).backward()
            for name, term in terms.items():
                totals[name] += term.detach() * share
        losses = {name: float(total) for name, total in totals.items()}
        if self.shared:
            losses = self._combine(losses)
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

    def fit(
        self, stage_dir: checkpoints.CheckpointDir, label: str, validate: Callable[[], float] | None = None
    ) -> None:
        """Trains to the end, from the slot's snapshot if it has one, and writes its checkpoint.

        Args:
            stage_dir: Where to. The caller holds its lock.
            label: For the progress bar.
            validate: Scores the network. If given, it is called after each epoch, and the best weights are the result.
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
            for batch, loaded in prefetch(pool, batches, dataset.needs, dataset.load):
                rate = self.stage.rate(self.step, self.steps)
                losses = self.train_step(batch, loaded)
                if (
                    validate
                    and (self.step % epoch == 0 or self.step == self.steps)
                    and (score := validate()) > self.best_score
                ):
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

    def _finish(self, stage_dir: checkpoints.CheckpointDir) -> None:
        self._write_log(stage_dir)
        header = stage_dir.header.model_copy(update={"hardware": f"{self.hardware.name}, {self.precision}"})
        checkpoints.save(stage_dir.weights, self.best_state or self.network.state_dict(), header)
        stage_dir.snapshot.unlink(missing_ok=True)

    def _combine(self, losses: dict[str, float]) -> dict[str, float]:
        """Sums the team's gradients and losses, and averages its batch statistics, so that all hold one network."""
        parameters = list(self.network.parameters())
        reports = distributed.gather((losses, [parameter.grad is not None for parameter in parameters]))
        for parameter, *reached in zip(parameters, *(report[1] for report in reports), strict=True):
            if any(reached) and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        adapting = (module for module in self.network.modules() if module.training)
        statistics = [
            each for module in adapting for name, each in module.named_buffers(recurse=False) if "running" in name
        ]
        distributed.all_reduce([*(each.grad for each in parameters if each.grad is not None), *statistics])
        for each in statistics:
            each /= distributed.WORLD_SIZE
        return {name: sum(report[0].get(name, 0.0) for report in reports) for name in losses}

    def _losses(self, items: Sequence[Any], loaded: Mapping[Any, Any]) -> dict[str, Tensor]:
        try:
            with self.hardware.autocast(self.precision):
                return self.dataset.losses(items, loaded, self.step / self.steps)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                f"The batch norm of {type(self.network).__name__} needs two items at a time. Raise train.batch, and "
                "make train.micro_batch a divisor of it above 1, for each process."
            ) from None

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

    def _snapshot(self, stage_dir: checkpoints.CheckpointDir) -> None:
        tensors = {f"network/{key}": value for key, value in self.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best_state.items()}
        for number, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{key}": value for key, value in state.items()}
        self._write_log(stage_dir)  # first, so that the log is never behind the snapshot
        checkpoints.save(
            stage_dir.snapshot,
            tensors,
            ResumeState(step=self.step, scaler=self.scaler.state_dict(), best=self.best_score),
        )

    def _resume(self, stage_dir: checkpoints.CheckpointDir) -> None:
        position = ResumeState.of(stage_dir.snapshot)
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in checkpoints.read_tensors(stage_dir.snapshot).items():
            group, _, key = name.partition("/")
            groups[group][key] = tensor
        checkpoints.load_strictly(self.network, groups.pop("network"), stage_dir.snapshot)
        self.best_state = groups.pop("best", {})
        state = {int(number): tensors for number, tensors in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        for parameter, moments in self.optimiser.state.items():  # fused kernels need the parameter's own memory layout
            for key, moment in moments.items():
                if moment.shape == parameter.shape and key != "step":
                    moments[key] = torch.empty_like(parameter).copy_(moment)
        if position.scaler:
            self.scaler.load_state_dict(position.scaler)
        self.step, self.best_score = position.step, position.best
        if stage_dir.log.exists():
            self.log = list(csv.DictReader(io.StringIO(stage_dir.log.read_text("utf-8"))))[: self.step]

    def _write_log(self, stage_dir: checkpoints.CheckpointDir) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(
            text, list(dict.fromkeys(name for row in self.log for name in row)), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(self.log)
        write_text(stage_dir.log, text.getvalue())


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C or SIGTERM, so that the step in hand can finish and be saved. A second acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
