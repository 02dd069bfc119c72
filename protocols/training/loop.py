"""Trains one stage to its end, and resumes it exactly. A snapshot needs only the weights and the optimiser."""

import csv
import io
import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from protocols import checkpoints
from protocols.checkpoints import CheckpointDir
from protocols.runtime import distributed
from protocols.runtime.console import log, progress
from protocols.training.loggers import Logger
from protocols.training.optim import load_optimiser_state, optimiser_state
from protocols.training.trainer import Losses, Trainer
from registry import UserError
from registry.curves import Curves, Points, thinned
from registry.episodes import Episode
from registry.storage import discard_partial, write_text

SNAPSHOT_SECONDS = 60.0


class ResumeState(checkpoints.Header):
    """The metadata of a snapshot, from which training resumes.

    Attributes:
        step: Steps taken.
        scaler: The state of fp16 loss scaling.
        best: The highest validation score so far, where the checkpoint is chosen by it.
        best_step: The step that had it.
        miou: The validation scores so far.
        optimiser: The entries of the optimiser's state that are not tensors.
    """

    FORMAT: ClassVar[int] = 2  # format 1 lacks the fields that have a default here

    step: int
    scaler: dict[str, float | int]
    best: float
    best_step: int = 0
    miou: Points = ()
    optimiser: dict[str, Any] = {}  # noqa: RUF012


class Validation(NamedTuple):
    """How a training is scored as it goes.

    Attributes:
        miou: Returns the network's present score on the episodes that it is given.
        episodes: The episodes to score.
        classes: Which classes they are of.
        chooses: Whether the weights that score highest are kept, in place of the last.
    """

    miou: Callable[[tuple[Episode, ...]], float]
    episodes: tuple[Episode, ...]
    classes: Literal["held-out", "test"]
    chooses: bool


def validation_steps(trainer: Trainer) -> set[int]:
    """Returns when to validate: each `validate_every` steps from 0, or else after each epoch, and at the end."""
    every = trainer.stage.validate_every
    interval = every or trainer.stage.epoch_steps(trainer.dataset.images)
    return {*range(0 if every else interval, trainer.steps, interval), trainer.steps}


class TrainingLoop:
    """Runs a trainer's steps, logs their losses, and saves snapshots and the checkpoint.

    Args:
        trainer: At its first step.
        stage_dir: The folder to write into. The caller holds its lock.
        validation: What to score on the way, if anything.
        logger: Also gets the losses, the rate and the scores.
    """

    def __init__(
        self,
        trainer: Trainer,
        stage_dir: CheckpointDir,
        validation: Validation | None = None,
        logger: Logger = lambda *_: None,
    ) -> None:
        self.trainer, self.stage_dir, self.validation, self.logger = trainer, stage_dir, validation, logger
        self.best_score, self.best_step, self.best_state = -1.0, 0, dict[str, Tensor]()
        self.log: list[dict[str, Any]] = []
        self.miou: dict[int, float] = {}
        self._unread: list[tuple[float, Losses]] = []
        self._read_at = 0.0

    def fit(self, label: str) -> None:
        """Trains to the last step under a progress bar with that label, from the folder's snapshot if it has one."""
        trainer = self.trainer
        distributed.run_on_main(lambda: discard_partial(self.stage_dir.folder))
        if self.stage_dir.snapshot.exists():
            self._resume()
        validated = validation_steps(trainer) if self.validation else set()
        if trainer.step == 0 and 0 in validated:
            self._validate()
        read_every = max(distributed.gather(trainer.hardware.steps_between_reads))
        saved = self._read_at = time.monotonic()
        with (
            progress(label, trainer.steps, "step", done=trainer.step) as bar,
            _deferred_signals() as stopping,
            closing(trainer.batches()) as batches,
        ):
            for batch in batches:
                self._unread.append((trainer.rate, trainer.train_step(batch)))
                if trainer.step % read_every and trainer.step < trainer.steps and trainer.step not in validated:
                    continue
                done = self._read_losses()
                if trainer.step in validated:
                    self._validate()
                bar.set_postfix_str(f"loss {fmean(float(row['loss']) for row in self.log[-20:]):.3f}", refresh=False)
                bar.update(done)
                stop = any(distributed.gather(bool(stopping)))
                if distributed.IS_MAIN and (stop or time.monotonic() - saved >= SNAPSHOT_SECONDS):
                    self._snapshot()
                    saved = time.monotonic()
                if stop:
                    raise KeyboardInterrupt
        distributed.run_on_main(self._finish)

    def _read_losses(self) -> int:
        """Logs the steps since the last call, with one wait for the device, and returns how many they were."""
        unread, self._unread = self._unread, []
        values = iter(torch.stack([loss for _, losses in unread for loss in losses.values()]).tolist())
        shards = distributed.gather([{name: next(values) for name in losses} for _, losses in unread])
        before, self._read_at = self._read_at, time.monotonic()
        sums: dict[str, float] = defaultdict(float)
        for index, (rate, names) in enumerate(unread):
            step = self.trainer.step - len(unread) + index + 1
            losses = {name: sum(shard[index].get(name, 0.0) for shard in shards) for name in names}
            if not math.isfinite(total := sum(losses.values())):
                raise UserError(
                    f"Training diverged at step {step}: the loss is not finite. Lower train.lr, or use "
                    "train.precision=fp32, with --set."
                )
            row = {"lr": rate, "seconds": (self._read_at - before) / len(unread), "loss": total, **losses}
            self.log.append({"step": step} | {name: f"{value:.6g}" for name, value in row.items()})
            for name, value in row.items():
                sums[name] += value
        self.logger({f"train/{name}": total / len(unread) for name, total in sums.items()}, self.trainer.step)
        return len(unread)

    def _validate(self) -> None:
        assert self.validation
        validation, network, step = self.validation, self.trainer.network, self.trainer.step
        distributed.share_buffers(network)
        score = self.miou[step] = validation.miou(validation.episodes)
        scored = f"{len(validation.episodes):,} episodes of the {validation.classes} classes"
        log(f"Step {step:,}: mIoU {score:.2f} on {scored}.")
        self.logger({f"{validation.classes}/miou": score}, step)
        if validation.chooses and step and score > self.best_score:
            self.best_score, self.best_step = score, step
            self.best_state = {key: value.cpu().clone() for key, value in network.state_dict().items()}
        self._read_at = time.monotonic()

    def _finish(self) -> None:
        trainer, stage_dir, validation = self.trainer, self.stage_dir, self.validation
        kept = self.best_step if self.best_state else trainer.steps
        if validation and kept in self.miou:
            why = "which scored highest" if validation.chooses else "the last"
            log(f"Kept the weights of step {kept:,}, {why} (mIoU {self.miou[kept]:.2f}).")
        self._write_log(kept)
        curves = Curves(
            loss=thinned([(int(row["step"]), float(row["loss"])) for row in self.log]),
            miou=tuple(self.miou.items()) if validation else (),
            classes=validation.classes if validation else None,
            episodes=len(validation.episodes) if validation else 0,
            chosen_step=kept,
        )
        facts = {"hardware": f"{trainer.hardware.name}, {trainer.precision}", "curves": curves}
        header = stage_dir.header.model_copy(update=facts)
        checkpoints.save(stage_dir.weights, self.best_state or trainer.network.state_dict(), header)
        stage_dir.snapshot.unlink(missing_ok=True)

    def _snapshot(self) -> None:
        trainer, moments = self.trainer, optimiser_state(self.trainer.optimiser)
        tensors = {f"network/{key}": value for key, value in trainer.network.state_dict().items()}
        tensors |= {f"best/{key}": value for key, value in self.best_state.items()}
        tensors |= {key: value for key, value in moments.items() if isinstance(value, Tensor)}
        others = {key: value for key, value in moments.items() if key not in tensors}
        self._write_log()  # first, so that the log is never behind the snapshot
        state = ResumeState(
            step=trainer.step,
            scaler=trainer.scaler.state_dict(),
            best=self.best_score,
            best_step=self.best_step,
            miou=tuple(self.miou.items()),
            optimiser=others,
        )
        checkpoints.save(self.stage_dir.snapshot, tensors, state)

    def _resume(self) -> None:
        trainer, path = self.trainer, self.stage_dir.snapshot
        state, tensors = ResumeState.of(path), checkpoints.read_tensors(path)

        def take(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}

        checkpoints.load_strictly(trainer.network, take("network/"), path)
        self.best_score, self.best_step, self.best_state = state.best, state.best_step, take("best/")
        self.miou = dict(state.miou)
        load_optimiser_state(trainer.optimiser, tensors | state.optimiser)
        if state.scaler:
            trainer.scaler.load_state_dict(state.scaler)
        trainer.step = state.step
        if self.stage_dir.log.exists():
            rows = csv.DictReader(io.StringIO(self.stage_dir.log.read_text("utf-8")))
            self.log = [row for row in rows if 0 < int(row["step"]) <= state.step]

    def _write_log(self, kept: int | None = None) -> None:
        rows = {int(row["step"]): dict(row) for row in self.log}
        for step, score in self.miou.items():
            rows.setdefault(step, {"step": step}).update(miou=f"{score:.6g}", kept="yes" if step == kept else "")
        text, columns = io.StringIO(), dict.fromkeys(name for row in rows.values() for name in row)
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[step] for step in sorted(rows))
        write_text(self.stage_dir.log, text.getvalue())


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
