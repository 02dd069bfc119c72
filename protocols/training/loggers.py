"""Sends a training's curves to TensorBoard, Weights & Biases or MLflow, through mmengine's back ends."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from protocols.checkpoints import CheckpointDir
from protocols.runtime.console import log
from registry import UserError
from registry.errors import cause_of
from registry.extras import require
from registry.storage import write_text

PROJECT = "fssbench"
Logger = Callable[[Mapping[str, float], int], None]
"""Records named values at a step."""


@contextmanager
def open_loggers(names: Sequence[str], stage_dir: CheckpointDir, out: Path) -> Iterator[Logger]:
    """Yields a logger that writes to each named service. A resumed training goes on in the run that it began.

    A service that cannot be opened is an error. One that fails later is dropped, as that is no reason to stop training.
    """
    loggers: dict[str, Logger] = {}

    def write(values: Mapping[str, float], step: int) -> None:
        for name, logger in list(loggers.items()):
            try:
                logger(values, step)
            except Exception as error:  # the services share no base class
                del loggers[name]
                log(f"Training goes on without --log {name}, which failed ({cause_of(error)}). loss.csv has it all.")

    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            require(name, name)
            try:
                loggers[name] = stack.enter_context(_OPEN[name](stage_dir, (out / "logs" / name).resolve()))
            except Exception as error:
                raise UserError(f"Cannot use --log {name} ({cause_of(error)}). {_REMEDIES[name]}") from None
        yield write


def _backends() -> Any:
    from mmengine.visualization import vis_backend

    return vis_backend


def _run_name(stage_dir: CheckpointDir) -> str:
    """Returns the network, the training and the code, as the folders under `checkpoints` name them."""
    return "/".join(stage_dir.folder.parts[-3:])


def _config(stage_dir: CheckpointDir) -> dict[str, Any]:
    header = stage_dir.header
    stage = {f"train.{key}": value for key, value in list(header.stages.values())[-1].items()}
    return {"method": header.network, "recipe": header.recipe, "train_seed": header.seed, **header.settings, **stage}


def _run_id(stage_dir: CheckpointDir, service: str, new_id: Callable[[], str]) -> str:
    """Returns the id of the service's run for this training. One that starts from its first step gets a new id."""
    file = stage_dir.folder / f"{service}-run.txt"
    if not (stage_dir.snapshot.exists() and file.exists()):
        write_text(file, new_id())
    return file.read_text("utf-8")


@contextmanager
def _tensorboard(stage_dir: CheckpointDir, folder: Path) -> Iterator[Logger]:
    backend = _backends().TensorboardVisBackend(str(folder / _run_name(stage_dir)))
    with backend.experiment:
        yield backend.add_scalars


@contextmanager
def _wandb(stage_dir: CheckpointDir, folder: Path) -> Iterator[Logger]:
    run = {
        "project": os.environ.get("WANDB_PROJECT", PROJECT),
        "name": _run_name(stage_dir),
        "id": _run_id(stage_dir, "wandb", lambda: uuid.uuid4().hex),
        "resume": "allow",
        "config": _config(stage_dir),
    }
    backend = _backends().WandbVisBackend(str(folder), run, [{"name": "*", "step_metric": "step"}])
    wandb = backend.experiment
    try:
        yield lambda values, step: backend.add_scalars({**values, "step": step})  # the back end drops its step argument
    finally:
        wandb.finish()


@contextmanager
def _mlflow(stage_dir: CheckpointDir, folder: Path) -> Iterator[Logger]:
    folder.mkdir(parents=True, exist_ok=True)
    chosen = os.environ.get("MLFLOW_TRACKING_URI")
    uri, experiment = chosen or f"sqlite:///{folder / 'mlflow.db'}", os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
    backend = _backends().MLflowVisBackend(str(folder), exp_name=experiment, tracking_uri=uri)
    mlflow = backend.experiment

    def new_run() -> str:
        with mlflow.start_run(run_name=_run_name(stage_dir)) as run:
            mlflow.log_params(_config(stage_dir))
            return run.info.run_id

    try:
        with mlflow.start_run(_run_id(stage_dir, "mlflow", new_run)):
            yield backend.add_scalars
    finally:
        if not chosen:  # MLflow exports the address, which the next output folder would take for the user's
            mlflow.set_tracking_uri(None)
            os.environ.pop("MLFLOW_TRACKING_URI", None)


_OPEN = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
_REMEDIES = {
    "tensorboard": "Check that the output folder can be written.",
    "wandb": "Run `wandb login`, or set WANDB_MODE=offline.",
    "mlflow": "Check MLFLOW_TRACKING_URI, or unset it to log into the output folder.",
}
