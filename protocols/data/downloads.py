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
    """Downloads the files that `folder` lacks, from their publishers or from a `mirror`, and returns the folder."""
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
        raw: The folder that holds the publisher's folders or archives.
        folders: The lower-case names of the folders to look in.
        wanted: The names of the files and folders to take.
        tars: Which wanted name each tar file holds, by the prefix of its name. Tar files are too slow to list.
    """
    searched = roots(raw, *folders)
    entries = [entry for name in wanted if (entry := locate(searched, name))]
    missing = {*wanted} - {entry.name for entry in entries}

    def needed(archive: Path) -> bool:
        contents = {folder for prefix, folder in tars.items() if archive.name.startswith(prefix)}
        return bool(missing & (names_in_zip(archive) or contents))

    return copy_tasks(raw, entries, needed, f"folders such as {wanted[0]}")


def copy_tasks(raw: Path, entries: Sequence[Path], needed: Callable[[Path], bool], expected: str) -> list[PrepareTask]:
    """Returns tasks that copy the `entries` and unpack each `needed` archive. If none, an error names `expected`."""
    files = {
        file.relative_to(entry.parent).as_posix(): file
        for entry in entries
        for file in (sorted(entry.rglob("[!.]*")) if entry.is_dir() else [entry])
        if file.is_file()
    }
    tasks = [PrepareTask(path, [file], partial(_copy, file, path)) for path, file in files.items()]
    archives = image_files(raw, suffixes=ARCHIVES)
    tasks += [PrepareTask(name, [file], partial(_unpack, file)) for name, file in archives.items() if needed(file)]
    if not tasks:
        raise UserError(f"The data set is not in {raw}: expected its archives, or {expected}. Correct --from.")
    return tasks


def names_in_zip(archive: Path) -> set[str]:
    """Returns the names of all files and folders in a zip file; none for another kind of archive."""
    if archive.suffix.lower() != ".zip":
        return set()
    with _archive_errors(archive), zipfile.ZipFile(archive) as zipped:
        return {part for member in zipped.namelist() for part in member.split("/")}


def _copy(file: Path, path: str, out: Path) -> Iterator[Path]:
    with atomic(out / path) as scratch:
        shutil.copyfile(file, scratch)
    yield out / path


def _unpack(archive: Path, out: Path) -> Iterator[Path]:
    with _archive_errors(archive):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                yield from (Path(zipped.extract(member, out)) for member in zipped.infolist() if not member.is_dir())
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(out, filter="data")
                yield from (out / member.name.lstrip("/") for member in tarred if member.isfile())


@contextmanager
def _archive_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{archive} cannot be unpacked ({cause_of(error)}). Download it again.") from None
