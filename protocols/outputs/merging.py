"""Joins output folders. Every conflict is found before any file is written."""

import filecmp
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from protocols.checkpoints import WEIGHTS, CheckpointMeta
from protocols.evaluation.results import relative_path
from protocols.outputs.inputs import Inputs
from protocols.outputs.names import NAMES_LOCK, conflict, write_name
from protocols.outputs.runs import RESULTS, Run, group_results, read_files, unfinished_trainings
from registry import UserError
from registry.episodes import EpisodeList
from registry.examples import Examples, Selection
from registry.invocations import Invocation
from registry.profiles import Profile
from registry.results import Result
from registry.storage import Stored, atomic
from registry.studies import StudyRun

COPIED: dict[str, type[Stored]] = {
    "episodes": EpisodeList, "profiles": Profile, "studies": StudyRun, "selections": Selection,
}  # fmt: skip
"""Records whose file name identifies them. Of two with one name, the first is kept."""


@dataclass
class Merge:
    """What merging would write into a folder.

    Attributes:
        out: That folder.
        copies: The source of each file that it lacks.
        invocations: The commands' records that are new or have more repeats, by their file.
        examples: The pictures of each result that gains some, by their file.
        inputs: The records of inputs that it lacks, by their file.
        results: All the results that it will hold, by their file.
        repeated: How many results were in more than one folder.
        unfinished: The folders of trainings that are left out, as they have not ended.
    """

    out: Path
    copies: dict[Path, Path] = field(default_factory=dict)
    invocations: dict[Path, Invocation] = field(default_factory=dict)
    examples: dict[Path, Examples] = field(default_factory=dict)
    inputs: dict[Path, Inputs] = field(default_factory=dict)
    results: dict[Path, Result] = field(default_factory=dict)
    repeated: int = 0
    unfinished: list[Path] = field(default_factory=list)

    def write(self) -> None:
        """Writes the files. If it is stopped, the same merge adds the rest."""
        self.out.mkdir(parents=True, exist_ok=True)
        with FileLock(self.out / NAMES_LOCK):
            for target, source in self.copies.items():
                if not target.exists():  # a command that is still running may have written it since
                    with atomic(target) as scratch:
                        shutil.copy2(source, scratch)
            for target, record in (self.invocations | self.examples | self.inputs).items():
                record.save(target)
            for run in group_results(self.results):
                if run.given_name:
                    run.results = {file: Result.load(file) for file in run.results}
                    write_name(run, run.given_name)


def plan_merge(folders: Sequence[Path], out: Path, *, checkpoints: bool = True) -> Merge:
    """Returns what merging the folders into `out` would write. Of a record that several hold, the first is kept.

    Raises:
        UserError: Listing the conflicts and the damaged files.
    """
    for folder in folders:
        if not any((folder / name).is_dir() for name in ("results", "profiles", "checkpoints")):
            raise UserError(f"{folder} holds no results or checkpoints. Give the --out folder of a run.")
    sources = [*{folder.resolve(): folder for folder in folders if folder.resolve() != out.resolve()}.values()]
    merge, errors = Merge(out), list[str]()
    for folder in sources:
        for name, kind in COPIED.items():
            for file in read_files(folder, f"{name}/**/[!.]*.json", kind.load, errors):
                _add_file(merge, folder, file)
        _add_invocations(merge, folder, errors)
        _add_examples(merge, folder, errors)
        _add_inputs(merge, folder, errors)
        if checkpoints:
            _add_checkpoints(merge, folder, errors)
    _add_results(merge, sources, errors)
    errors += _name_conflicts(group_results(merge.results))
    if errors:
        more = [f"There are {len(errors) - 10} more."] if errors[10:] else []
        raise UserError("\n".join(["Nothing was merged.", *errors[:10], *more]))
    return merge


def _add_file(merge: Merge, folder: Path, file: Path) -> Path:
    """Plans to copy a file unless its place is taken, and returns the file that will be there."""
    target = merge.out / file.relative_to(folder)
    return target if target.exists() else merge.copies.setdefault(target, file)


def _add_invocations(merge: Merge, folder: Path, errors: list[str]) -> None:
    for file, invocation in read_files(folder, "invocations/**/[!.]*.json", Invocation.load, errors).items():
        target = merge.out / file.relative_to(folder)
        known = merge.invocations.get(target) or (Invocation.load(target) if target.exists() else None)
        started = tuple(sorted({*invocation.started, *(known.started if known else ())}))
        merge.invocations[target] = invocation.model_copy(update={"started": started})


def _add_examples(merge: Merge, folder: Path, errors: list[str]) -> None:
    """Joins the pictures of a result, as each folder may hold other chosen episodes of it."""
    for file, theirs in read_files(folder, "examples/**/[!.]*.json", Examples.load, errors).items():
        if (kept := _add_file(merge, folder, file)) != file:
            target = merge.out / file.relative_to(folder)
            ours = merge.examples.get(target) or Examples.load(kept)
            if theirs.episodes.keys() - ours.episodes.keys():
                merge.examples[target] = ours.model_copy(update={"episodes": theirs.episodes | ours.episodes})


def _add_inputs(merge: Merge, folder: Path, errors: list[str]) -> None:
    """Adds the records of inputs. A supplied checkpoint is not copied, so the way to it must now start at `out`."""
    for file, inputs in read_files(folder, "inputs/**/[!.]*.json", Inputs.load, errors).items():
        if not (target := merge.out / file.relative_to(folder)).exists():
            weights = folder / inputs.weights
            stays = weights.is_file() and not Path(inputs.weights).is_relative_to("checkpoints")
            moved = {"weights": relative_path(weights, merge.out)} if stays else {}
            merge.inputs.setdefault(target, inputs.model_copy(update=moved))


def _add_checkpoints(merge: Merge, folder: Path, errors: list[str]) -> None:
    merge.unfinished += [training.folder for training in unfinished_trainings(folder, [])]
    for file in read_files(folder, f"checkpoints/*/*/*/{WEIGHTS}", CheckpointMeta.of, errors):
        if (kept := _add_file(merge, folder, file)) != file and not filecmp.cmp(kept, file, shallow=False):
            errors.append(
                f"{kept} and {file} are one training, done twice, and differ. Move one away with its results, or keep "
                "both results with --no-checkpoints."
            )
        if kept == file and (log := file.with_name("loss.csv")).exists():
            _add_file(merge, folder, log)


def _add_results(merge: Merge, sources: Sequence[Path], errors: list[str]) -> None:
    first: dict[object, tuple[Path, Path]] = {}
    for folder in (merge.out, *sources):
        for file, result in read_files(folder, RESULTS, Result.load, errors).items():
            target = merge.out / file.relative_to(folder)
            key = result.identity, result.protocol.fold, result.protocol.seed
            origin, target = first.setdefault(key, (file, target))
            if (kept := merge.results.setdefault(target, result)) is result:
                _add_file(merge, folder, file)
                continue
            merge.repeated += 1
            if kept.counts != result.counts:
                errors.append(
                    f"{origin} and {file} have one identity but other counts (mIoU {kept.scores.miou:.4f} on "
                    f"{kept.provenance.device}, {result.scores.miou:.4f} on {result.provenance.device}). Move one away."
                )
            elif not kept.model.name:
                merge.results[target] = kept.model_copy(update={"model": result.model})
            elif result.model.name not in ("", kept.model.name):
                errors.append(_two_names(kept.model.name, result.model.name))


def _name_conflicts(runs: Sequence[Run]) -> Iterator[str]:
    by_name, by_model = defaultdict(list), dict[str, Run]()
    for run in (run for run in runs if run.given_name):
        by_name[run.given_name].append(run)
        first = by_model.setdefault(run.model.key, run)
        if first.given_name != run.given_name and not first.clashes_with(run.weights):
            yield _two_names(first.given_name, run.given_name)
    for name, same in by_name.items():
        if difference := conflict(same):
            yield f"'{name}' would stand for two models, with {difference}. Change one with `fssbench rename`."


def _two_names(one: str, other: str) -> str:
    return f"One model is named both '{one}' and '{other}'. Change one with `fssbench rename`."
