"""Downloads, unpacks and copies the files of data sets that need no cutting."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from protocols.data.layout import image_files, locate, roots
from protocols.data.preparation import PrepareTask
from registry import UserError
from registry.errors import cause_of
from registry.storage import atomic

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")


def download(checksums: Mapping[str, str], folder: Path, mirror: str | None) -> Path:
    """Fetches into the folder what it lacks of a data set's files, from their publishers or from a `mirror` of them."""
    import pooch

    for url, checksum in checksums.items():
        file = url.rpartition("/")[2]
        source = f"{mirror.rstrip('/')}/{file}" if mirror else url
        try:
            pooch.retrieve(source, f"md5:{checksum}", file, folder, progressbar=True)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "hash" in str(error) else cause_of(error)
            raise UserError(
                f"{source} could not be downloaded ({cause}). Try again, give a --mirror, or fetch the files "
                "yourself and pass their folder as --from."
            ) from None
    return folder


def release_tasks(
    raw: Path, folders: Sequence[str], wanted: Sequence[str], tars: Mapping[str, str] = {}
) -> list[PrepareTask]:
    """Returns the tasks that copy or unpack what a data set's reader needs.

    Args:
        raw: The publisher's folders or archives.
        folders: The lower-case names of the folders to look in.
        wanted: The names of the files and folders to take.
        tars: What each tar file holds of those, by the start of its name, as a tar file is too slow to look into.
    """
    places = roots(raw, *folders)
    entries = [entry for name in wanted if (entry := locate(places, name))]
    lacking = {*wanted} - {entry.name for entry in entries}

    def needed(archive: Path) -> bool:
        held = {folder for start, folder in tars.items() if archive.name.startswith(start)}
        return bool(lacking & (names_in_zip(archive) or held))

    return copy_tasks(raw, entries, needed, f"folders such as {wanted[0]}")


def copy_tasks(raw: Path, entries: Sequence[Path], needed: Callable[[Path], bool], expected: str) -> list[PrepareTask]:
    """Returns a task for each file in the `entries`, and each `needed` archive. An error says what was `expected`."""
    files = {
        file.relative_to(entry.parent).as_posix(): file
        for entry in entries
        for file in (sorted(entry.rglob("[!.]*")) if entry.is_dir() else [entry])
        if file.is_file()
    }
    pieces = [PrepareTask(path, [file], partial(_copy, file, path)) for path, file in files.items()]
    archives = image_files(raw, suffixes=ARCHIVES)
    pieces += [PrepareTask(name, [file], partial(_unpack, file)) for name, file in archives.items() if needed(file)]
    if not pieces:
        raise UserError(f"The data set is not in {raw}: expected its archives, or {expected}. Correct --from.")
    return pieces


def names_in_zip(archive: Path) -> set[str]:
    """Returns the names of all files and folders in a zip file; none for another kind of archive."""
    if archive.suffix.lower() != ".zip":
        return set()
    with _explaining(archive), zipfile.ZipFile(archive) as zipped:
        return {part for member in zipped.namelist() for part in member.split("/")}


def _copy(file: Path, path: str, to: Path) -> Iterator[Path]:
    with atomic(to / path) as scratch:
        shutil.copyfile(file, scratch)
    yield to / path


def _unpack(archive: Path, to: Path) -> Iterator[Path]:
    with _explaining(archive):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                yield from (Path(zipped.extract(member, to)) for member in zipped.infolist() if not member.is_dir())
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(to, filter="data")
                yield from (to / member.name.lstrip("/") for member in tarred if member.isfile())


@contextmanager
def _explaining(archive: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{archive} cannot be unpacked ({cause_of(error)}). Download it again.") from None
