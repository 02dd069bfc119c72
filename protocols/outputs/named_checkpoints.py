"""Finds the checkpoints that a run's name stands for."""

from collections.abc import Callable, Sequence
from pathlib import Path

from protocols.episodes.fold import Fold
from protocols.options import Options
from protocols.outputs.model import read_purpose
from protocols.outputs.runs import Run, Training, named, read_runs
from registry import UserError


def named_trainings(out: Path, name: str) -> list[Training]:
    """Returns the finished trainings of the runs with that name; none if it is no run's name."""
    runs = named(read_runs(out, []), name)
    if runs and Path(name).is_file():
        raise UserError(f"'{name}' is both a file and a run in {out}. Write ./{name} or {runs[0].default_name}.")
    if runs and not any(run.trainings for run in runs):
        raise UserError(f"'{name}' has no checkpoint in {out}. `fssbench ls {out}` shows the runs that have one.")
    return list({training.path: training for run in runs for training in _last_stages(run)}.values())


def checkpoints_for(trainings: Sequence[Training], fold: Fold, options: Options) -> list[Path]:
    """Returns the fold's checkpoint for each training seed, preferring those that were trained for its protocol."""
    protocol, name = fold.protocol, options.checkpoint
    fitting = [training for training in trainings if training.fold == fold.number]
    if not fitting:
        folds = " ".join(map(str, sorted({each.fold for each in trainings if each.fold is not None})))
        raise UserError(f"'{name}' has no checkpoint for fold {fold.number}. Train that fold, or give --folds {folds}.")
    preferences: list[Callable[[Training], bool]] = [
        lambda training: read_purpose(training.header)[2] == protocol.validate,
        lambda training: read_purpose(training.header)[0] == protocol.source.name,
        lambda training: read_purpose(training.header)[1] == protocol.shots,
    ]
    for preferred in preferences:
        fitting = list(filter(preferred, fitting)) or fitting
    paths = []
    for seed in dict.fromkeys(options.train_seeds):
        if not (seeded := [training.path for training in fitting if training.header.seed == seed]):
            seeds = " ".join(map(str, sorted({training.header.seed for training in fitting})))
            raise UserError(f"'{name}' has no training seed {seed} for {fold}. Give --train-seeds {seeds}.")
        if seeded[1:]:
            raise UserError(f"'{name}' has both {seeded[0]} and {seeded[1]} for {fold}. Give one as --checkpoint.")
        paths += seeded
    return paths


def _last_stages(run: Run) -> list[Training]:
    most = max((len(training.header.stages) for training in run.trainings), default=0)
    return [training for training in run.trainings if len(training.header.stages) == most]
