"""Trains one stage to its end, and resumes it exactly. A snapshot needs only the weights and the optimiser."""

import csv
import io
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from protocols import checkpoints
from protocols.checkpoints import CheckpointDir
from protocols.runtime import distributed
from protocols.runtime.console import progress
from protocols.training.optim import load_optimiser_state, optimiser_state
from protocols.training.trainer import Losses, Trainer
from registry import UserError
from registry.storage import discard_partial, write_text

SNAPSHOT_SECONDS = 60.0


class ResumeState(checkpoints.Header):
    """The metadata of a snapshot, from which training resumes.

    Attributes:
        step: Steps taken.
        scaler: The state of fp16 loss scaling.
        best: The highest test score so far, where the checkpoint is chosen by it.
        optimiser: The entries of the optimiser's state that are not tensors.
    """

    step: int
    scaler: dict[str, float | int]
    best: float
    optimiser: dict[str, Any] = {}  # noqa: RUF012


class TrainingLoop:
    """Runs a trainer's steps, logs their losses, and saves snapshots and the checkpoint.

    Args:
        trainer: At its first step.
        stage_dir: The folder to write into. The caller holds its lock.
        test_miou: If given, it is called after each epoch, and the weights that score highest are the result.
    """

    def __init__(
        self, trainer: Trainer, stage_dir: CheckpointDir, test_miou: Callable[[], float] | None = None
    ) -> None:
        self.trainer, self.stage_dir, self.test_miou = trainer, stage_dir, test_miou
        self.best_score, self.best_state = -1.0, dict[str, Tensor]()
        self.log: list[dict[str, Any]] = []
        self._unread: list[tuple[float, Losses]] = []
        self._read_at = 0.0

    def fit(self, label: str) -> None:
        """Trains to the last step under a progress bar with that label, from the folder's snapshot if it has one."""
        trainer = self.trainer
        distributed.run_on_main(lambda: discard_partial(self.stage_dir.folder))
        if self.stage_dir.snapshot.exists():
            self._resume()
        epoch = trainer.stage.epoch_steps(trainer.dataset.images)
        read_every = max(distributed.gather(trainer.hardware.steps_between_reads))
        saved = self._read_at = time.monotonic()
        with (
            progress(label, trainer.steps, "step", done=trainer.step) as bar,
            _deferred_signals() as stopping,
            closing(trainer.batches()) as batches,
        ):
            for batch in batches:
                self._unread.append((trainer.rate, trainer.train_step(batch)))
                last = trainer.step == trainer.steps
                choosing = self.test_miou and (last or trainer.step % epoch == 0)
                if trainer.step % read_every and not (last or choosing):
                    continue
                done = self._read_losses()
                if choosing:
                    self._keep_if_best()
                recent = [float(row["loss"]) for row in self.log[-20:]]
                bar.set_postfix_str(f"loss {sum(recent) / len(recent):.3f}", refresh=False)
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
        return len(unread)

    def _keep_if_best(self) -> None:
        network = self.trainer.network
        distributed.share_buffers(network)
        if self.test_miou and (score := self.test_miou()) > self.best_score:
            self.best_score = score
            self.best_state = {key: value.cpu().clone() for key, value in network.state_dict().items()}

    def _finish(self) -> None:
        trainer, stage_dir = self.trainer, self.stage_dir
        self._write_log()
        header = stage_dir.header.model_copy(update={"hardware": f"{trainer.hardware.name}, {trainer.precision}"})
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
            step=trainer.step, scaler=trainer.scaler.state_dict(), best=self.best_score, optimiser=others
        )
        checkpoints.save(self.stage_dir.snapshot, tensors, state)

    def _resume(self) -> None:
        trainer, path = self.trainer, self.stage_dir.snapshot
        state, tensors = ResumeState.of(path), checkpoints.read_tensors(path)

        def take(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}

        checkpoints.load_strictly(trainer.network, take("network/"), path)
        self.best_score, self.best_state = state.best, take("best/")
        load_optimiser_state(trainer.optimiser, tensors | state.optimiser)
        if state.scaler:
            trainer.scaler.load_state_dict(state.scaler)
        trainer.step = state.step
        if self.stage_dir.log.exists():
            self.log = list(csv.DictReader(io.StringIO(self.stage_dir.log.read_text("utf-8"))))[: state.step]

    def _write_log(self) -> None:
        text, columns = io.StringIO(), dict.fromkeys(name for row in self.log for name in row)
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.log)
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
