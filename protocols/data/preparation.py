"""Runs the tasks that prepare a data set in parallel, with a journal so that an interrupted run resumes."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from protocols.data.layout import UNFINISHED
from protocols.data.splits import size_misfit
from protocols.runtime.console import log
from protocols.runtime.locks import exclusive
from protocols.runtime.parallel import parallel_map
from registry import UserError
from registry.storage import stamp, write_text

JOURNAL = ".prepared"
SKIP_FLAG = "--skip-unpaired"


class PrepareTask(NamedTuple):
    """One resumable unit of preparation, such as cutting a scene or unpacking an archive.

    Attributes:
        name: Its key in the journal, which is the same in every run.
        sources: The files that it reads. The task runs again if they change.
        write: Writes the task's files into the given folder, and returns their paths.
        revision: Increase it when the same sources should give different files, so that the task runs again.
    """

    name: str
    sources: Sequence[Path]
    write: Callable[[Path], Iterable[Path]]
    revision: int = 0


@contextmanager
def claim_folder(folder: Path, dataset: str) -> Iterator[None]:
    """Locks a folder that is new or holds this data set. Readers refuse the folder until the block succeeds."""
    if folder.is_dir() and not (folder / JOURNAL).exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} already holds files that prepare did not write. Give a new folder as --to.")
    with exclusive(folder / ".lock", folder):
        if not (folder / JOURNAL).exists():
            write_text(folder / JOURNAL, dataset)
        if (existing := (folder / JOURNAL).read_bytes().partition(b"\n")[0].decode().strip()) != dataset:
            raise UserError(f"{folder} holds {existing}, not {dataset}. Give a new folder as --to.")
        (folder / UNFINISHED).touch()
        yield
        (folder / UNFINISHED).unlink()


def tile_origins(length: int, tile: int, stride: int) -> list[int]:
    """Returns where tiles start along a side: at multiples of the stride, but flush with the end, never past it."""
    return sorted({max(0, min(start, length - tile)) for start in range(0, length, stride)})


def check_sizes(files: tuple[object, object], image: tuple[int, ...], labels: tuple[int, ...]) -> None:
    """Raises a `UserError` that names the two `files` if the shapes of the image and its labels differ."""
    if misfit := size_misfit(files, image, labels):
        raise UserError(f"{misfit}. Replace the one that is wrong.")


def tasks_done(folder: Path, names: Iterable[str]) -> bool:
    """Returns whether the named tasks have finished, and all their files are still in the folder."""
    done = _read_journal(folder)
    return all(name in done and _all_exist(folder, done[name][1]) for name in names)


def run_tasks(folder: Path, tasks: Sequence[PrepareTask], label: str, workers: int) -> int:
    """Runs the tasks that are new, changed or incomplete, and returns their number."""
    done = _read_journal(folder)
    stamps = {task.name: [*map(stamp, task.sources), *range(task.revision)] for task in tasks}

    def finished(task: PrepareTask) -> bool:
        old_stamps, files = done.get(task.name, (None, ()))
        return old_stamps == stamps[task.name] and _all_exist(folder, files)

    def write(task: PrepareTask) -> list[str]:
        files = [file.relative_to(folder).as_posix() for file in task.write(folder)]
        for outdated in {*done.get(task.name, (None, ()))[1]} - {*files}:
            (folder / outdated).unlink(missing_ok=True)
        return files

    if tasks and (others := sorted(done.keys() - stamps.keys())):
        log(f"{folder} also keeps what was made from {len(others)} earlier sources, such as {others[0]}.")
    if pending := [task for task in tasks if not finished(task)]:
        with (folder / JOURNAL).open("a", encoding="utf-8") as journal:
            for task, files in parallel_map(label, pending, write, unit="file", workers=workers):
                print("\n" + json.dumps([task.name, stamps[task.name], files]), end="", file=journal, flush=True)
    return len(pending)


def _read_journal(folder: Path) -> dict[str, Any]:
    """Returns the stamps of each finished task's sources, and the files that it wrote, by task name."""
    done = {}
    for line in (folder / JOURNAL).read_bytes().splitlines():
        with suppress(ValueError):  # the first line names the data set, and a killed process leaves half a line
            name, *entry = json.loads(line)
            done[name] = entry
    return done


def _all_exist(folder: Path, files: Iterable[str]) -> bool:
    return all((folder / file).exists() for file in files)
