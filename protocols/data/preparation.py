"""Fills a folder piece by piece, in parallel, so that it can stop anywhere and go on."""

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
    """Some work.

    Attributes:
        name: The same in every run.
        sources: The files that it reads. It is done again if they change.
        write: Given the folder, writes its files there, and gives their paths.
        revision: Raised when the same sources come to give other files, so that the work is done again.
    """

    name: str
    sources: Sequence[Path]
    write: Callable[[Path], Iterable[Path]]
    revision: int = 0


@contextmanager
def filling(folder: Path, dataset: str) -> Iterator[None]:
    """Claims a folder that is new, or was filled with that data set. Readers refuse it until this ends well."""
    if folder.is_dir() and not (folder / JOURNAL).exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} already holds files that prepare did not write. Give a new folder as --to.")
    with exclusive(folder / ".lock", folder):
        if not (folder / JOURNAL).exists():
            write_text(folder / JOURNAL, dataset)
        if (held := (folder / JOURNAL).read_bytes().partition(b"\n")[0].decode().strip()) != dataset:
            raise UserError(f"{folder} holds {held}, not {dataset}. Give a new folder as --to.")
        (folder / UNFINISHED).touch()
        yield
        (folder / UNFINISHED).unlink()


def tile_origins(length: int, tile: int, stride: int) -> list[int]:
    """Where tiles start along a side: at multiples of the stride, and flush with the end rather than past it."""
    return sorted({max(0, min(start, length - tile)) for start in range(0, length, stride)})


def check_sizes(files: tuple[object, object], image: tuple[int, ...], labels: tuple[int, ...]) -> None:
    """Refuses an image and a mask of those shapes unless they fit."""
    if misfit := size_misfit(files, image, labels):
        raise UserError(f"{misfit}. Replace the one that is wrong.")


def holds(folder: Path, names: Iterable[str]) -> bool:
    """Whether pieces of those names were written, and all their files are still there."""
    done = _read(folder)
    return all(name in done and _present(folder, done[name][1]) for name in names)


def fill(folder: Path, pieces: Sequence[PrepareTask], label: str, workers: int) -> int:
    """Writes the pieces that are new, changed or incomplete, and returns how many those were."""
    done = _read(folder)
    stamps = {piece.name: [*map(stamp, piece.sources), *range(piece.revision)] for piece in pieces}

    def finished(piece: PrepareTask) -> bool:
        before, files = done.get(piece.name, (None, ()))
        return before == stamps[piece.name] and _present(folder, files)

    def write(piece: PrepareTask) -> list[str]:
        files = [file.relative_to(folder).as_posix() for file in piece.write(folder)]
        for outdated in {*done.get(piece.name, (None, ()))[1]} - {*files}:
            (folder / outdated).unlink(missing_ok=True)
        return files

    if pieces and (others := sorted(done.keys() - stamps.keys())):
        log(f"{folder} also keeps what was made from {len(others)} earlier sources, such as {others[0]}.")
    if left := [piece for piece in pieces if not finished(piece)]:
        with (folder / JOURNAL).open("a", encoding="utf-8") as journal:
            for piece, files in parallel_map(label, left, write, unit="file", workers=workers):
                print("\n" + json.dumps([piece.name, stamps[piece.name], files]), end="", file=journal, flush=True)
    return len(left)


def _read(folder: Path) -> dict[str, Any]:
    """The stamps of each finished piece's sources, and its files."""
    done = {}
    for line in (folder / JOURNAL).read_bytes().splitlines():
        with suppress(ValueError):  # the first line names the data set, and a killed process leaves half a one
            name, *entry = json.loads(line)
            done[name] = entry
    return done


def _present(folder: Path, files: Iterable[str]) -> bool:
    return all((folder / file).exists() for file in files)
