"""Names runs. A name is a label in each result file and no part of an identity, and it stands for one model."""

from collections.abc import Collection, Sequence
from itertools import combinations
from pathlib import Path

from filelock import FileLock

from protocols.jobs.job import Job
from protocols.options import Options
from protocols.outputs.model import of_job
from protocols.outputs.runs import RESULTS, Run, find_runs, group_results, named, read_files, read_runs
from protocols.runtime.console import log
from registry import UserError
from registry.results import Result

NAMES_LOCK = ".names.lock"


def check_name(jobs: Sequence[Job], options: Options) -> None:
    """Raises a `UserError`, before any work is done, if `--name` would stand for two models."""
    if not options.name:
        return
    models = {(model := of_job(job)).key: model for job in jobs}.values()
    for one, other in combinations(models, 2):
        if difference := one.difference(other):
            raise UserError(f"--name names one model, but this command runs several: {difference}. Run each alone.")
    for run in named(read_runs(options.out, []), options.name):
        if difference := next(filter(None, map(run.model.difference, models)), ""):
            raise _taken(options.out, options.name, difference)


def name_results(out: Path, files: Collection[Path], name: str | None) -> None:
    """Gives the name to the runs that those result files belong to. If it is None, they take their runs' names."""
    with FileLock(out / NAMES_LOCK):
        # Only the same method's results can share a run, but any run may have the name.
        folders = {f"results/{file.parent.name}/*.json" for file in files} if name is None else [RESULTS]
        runs = group_results({k: v for each in folders for k, v in read_files(out, each, Result.load, []).items()})
        chosen = [run for run in runs if not run.results.keys().isdisjoint(files)]
        if name is None:
            for run in chosen:
                write_name(run, run.given_name)
        else:
            # Where only some folds' checkpoints were replaced, the other folds' results stay in the earlier run.
            _rename(out, [*{run.model.key: run for run in chosen}.values()], runs, name)


def rename(out: Path, old: str, new: str) -> None:
    """Renames a run on all its benchmarks. An empty name takes it back to its default one."""
    if not (files := [file for run in find_runs(out, old) for file in run.results]):
        raise UserError(f"'{old}' has no result to hold a name yet. Repeat its command with --name.")
    name_results(out, files, Options.parse({"name": new}, spell="the {}".format).name or "")


def conflict(runs: Sequence[Run]) -> str:
    """Says what makes two of the runs different models, or nothing if they can share a name."""
    for one, other in combinations(runs, 2):
        if difference := one.model.difference(other.model):
            return difference
        if one.clashes_with(other.weights):
            return "other weights for the same fold"
    return ""


def write_name(run: Run, name: str) -> None:
    """Writes the name into each of the run's result files that has another."""
    for file, result in run.results.items():
        if result.model.name != name:
            result.model_copy(update={"model": result.model.model_copy(update={"name": name})}).save(file)


def _rename(out: Path, chosen: Sequence[Run], runs: list[Run], name: str) -> None:
    if name and (difference := conflict([*chosen, *named(runs, name)])):
        raise _taken(out, name, difference)
    for old in dict.fromkeys(run.given_name for run in chosen if run.given_name not in ("", name)):
        log(f"Renamed '{old}' to '{name}'." if name else f"Removed the name '{old}'.")
    for run in chosen:
        write_name(run, name)


def _taken(out: Path, name: str, difference: str) -> UserError:
    return UserError(
        f"The name '{name}' already stands for another model in {out}: they have {difference}. Choose another name, "
        "or free this one with `fssbench rename`."
    )
