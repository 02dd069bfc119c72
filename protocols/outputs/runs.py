"""Groups an output folder's results and trainings into runs, each with a name. Nothing here imports torch."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from protocols.checkpoints import SNAPSHOT, WEIGHTS, CheckpointMeta, read_header
from protocols.outputs.inputs import Inputs
from protocols.outputs.model import Model, of_checkpoint, of_result
from registry import UserError
from registry.errors import nearest
from registry.results import Result
from registry.storage import bulk_loading

Content = TypeVar("Content")
RESULTS = "results/**/[!.]*.json"
TRAINING = re.compile(r"(.*?)(?:-fold(\d+))?-[0-9a-f]{16}")
"""The name of a training's folder. A very long protocol name leaves no room for the fold."""


class Training(NamedTuple):
    """A finished checkpoint, and the fold that it was trained for, where that is known."""

    path: Path
    header: CheckpointMeta
    fold: int | None


class Unfinished(NamedTuple):
    """A training that is under way or was stopped, as far as its last snapshot shows."""

    folder: Path
    protocol: str
    fold: str
    step: int


@dataclass
class Run:
    """The results and the trainings of one model on one benchmark.

    Attributes:
        model: What they have in common.
        default_name: The name that it always goes by, which no later run changes.
        given_name: The name that the user gave it, if any.
        results: By their files.
        trainings: The checkpoints in this folder that it trained.
        weights: The digest of the weights that were scored, by benchmark, shots, fold and training seed.
    """

    model: Model
    default_name: str
    given_name: str = ""
    results: dict[Path, Result] = field(default_factory=dict)
    trainings: list[Training] = field(default_factory=list)
    weights: dict[tuple[object, ...], str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The user's name for it, or else the default one."""
        return self.given_name or self.default_name

    def clashes_with(self, weights: Mapping[tuple[object, ...], str]) -> bool:
        """Returns whether it scored other weights in the place of any of those."""
        return any(self.weights.get(place, value) != value for place, value in weights.items())


def read_files(out: Path, pattern: str, read: Callable[[Path], Content], errors: list[str]) -> dict[Path, Content]:
    """Returns the content of each file that matches, and adds a message to `errors` for each that is damaged."""
    contents = {}
    with bulk_loading():
        for file in sorted(out.glob(pattern)):
            try:
                contents[file] = read(file)
            except UserError as error:
                errors.append(str(error))
            except OSError as error:
                errors.append(f"{file} cannot be read ({error.strerror}). Restore it, or move it away.")
    return contents


def group_results(results: Mapping[Path, Result]) -> list[Run]:
    """Returns the runs that the results belong to, the oldest first. An unnamed result joins its model's named run."""
    by_key, runs = defaultdict[str, list[Run]](list), []
    for file, result in sorted(results.items(), key=lambda item: (item[1].provenance.created, item[1].identity)):
        model, facts, name = of_result(result), result.protocol, result.model.name
        place = facts.benchmark, facts.validation, facts.shots, facts.fold, result.model.train_seed
        weights: dict[tuple[object, ...], str] = {place: result.model.weights_hash}
        same = by_key[model.key]
        fitting = (run for run in same if not name or run.given_name in ("", name))
        if (run := next((run for run in fitting if not run.clashes_with(weights)), None)) is None:
            same.append(run := Run(model, _default_name(model) + f"-{result.identity[:4]}" * bool(same)))
            runs.append(run)
        run.given_name, run.results[file] = run.given_name or name, result
        run.weights |= weights
    return runs


def read_runs(out: Path, errors: list[str]) -> list[Run]:
    """Returns the folder's runs with their trainings, and adds a message to `errors` for each damaged file."""
    runs = group_results(read_files(out, RESULTS, Result.load, errors))
    headers = read_files(out, f"checkpoints/*/*/*/{WEIGHTS}", CheckpointMeta.of, errors)
    scored = set()
    for run in runs:
        for result in run.results.values() if run.model.origin == "trained" else ():
            path = out / Inputs.find(out, result.identity).weights
            if path in headers and all(path != training.path for training in run.trainings):
                run.trainings.append(Training(path, headers[path], result.protocol.fold))
                scored.add(path)
    by_key = {run.model.key: run for run in reversed(runs)}
    for path, header in headers.items():
        if path not in scored:
            if (model := of_checkpoint(header)).key not in by_key:
                runs.append(by_key.setdefault(model.key, Run(model, _default_name(model))))
            by_key[model.key].trainings.append(training_at(path, header))
    return runs


def unfinished_trainings(out: Path, errors: list[str]) -> Iterator[Unfinished]:
    """Yields the trainings that have a snapshot and no checkpoint."""
    for file, header in read_files(out, f"checkpoints/*/*/*/{SNAPSHOT}", read_header, errors).items():
        if header and not file.with_name(WEIGHTS).exists():
            yield Unfinished(file.parent, *_protocol_and_fold(file), json.loads(header)["step"])


def named(runs: list[Run], name: str) -> list[Run]:
    """Returns the runs with that name, given or default: one for each benchmark that the model was run on."""
    return [run for run in runs if name and name in (run.given_name, run.default_name)]


def find_runs(out: Path, name: str) -> list[Run]:
    """Returns the folder's runs with that name, of which there must be one."""
    runs = read_runs(out, [])
    if not (found := named(runs, name)):
        raise no_such_run(out, name, runs)
    return found


def no_such_run(out: Path, name: str, runs: list[Run]) -> UserError:
    """Returns the error for a name that none of the folder's runs has."""
    hint = nearest(name, [run.name for run in runs])
    return UserError(f"{out} has no run named '{name}'.{hint} `fssbench ls {out}` lists the names.")


def training_at(path: Path, header: CheckpointMeta) -> Training:
    """Returns a checkpoint's training, with the fold that its folder's name shows."""
    fold = _protocol_and_fold(path)[1]
    return Training(path, header, int(fold) if fold else None)


def _default_name(model: Model) -> str:
    return f"{model.method}-{model.benchmark}-{model.key[:6]}"


def _protocol_and_fold(file: Path) -> tuple[str, str]:
    match = TRAINING.fullmatch(name := file.parent.parent.name)
    return (match[1], match[2] or "") if match else (name, "")
