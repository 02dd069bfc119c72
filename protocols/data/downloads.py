"""Data sets that need no cutting: their downloads, their archives, and the folders that their readers use."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from protocols.benchmarks import coco, fss1000, pascal, xray
from protocols.data.layout import image_files, locate, roots
from protocols.data.preparation import Piece
from registry import UserError
from registry.errors import cause_of
from registry.storage import atomic

DOWNLOADS = {
    "pascal": {
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar": (
            "6cd6e144f989b92b3379bac3b3de84fd"
        ),
        "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz": (
            "82b4d87ceb2ed10f6038a1cba92111cb"
        ),
        "https://www.cs.cornell.edu/~bharathh/train_noval.txt": "79bff800c5f0b1ec6b21080a3c066722",
    },
    "coco": {
        "http://images.cocodataset.org/annotations/annotations_trainval2014.zip": "0a379cfc70b0e71301e0f377548639bd",
        "http://images.cocodataset.org/zips/val2014.zip": "a3d79f5ed8d289b7a7554ce06a5782b3",
        "http://images.cocodataset.org/zips/train2014.zip": "0da8c0bd3d6becc4dcb32757491aca88",
    },
}
"""The publishers' files and their MD5 sums. The other data sets want a login or a confirmation."""

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
TAR_FILES = {"VOC": "JPEGImages", "benchmark": "cls", "SegmentationClassAug": "SegmentationClassAug"}
CONTENTS = {
    "pascal": (
        pascal.FOLDERS,
        ("JPEGImages", "ImageSets", "SegmentationClass", "SegmentationClassAug", "cls", "train_noval.txt", "lists"),
    ),
    "coco": (coco.FOLDERS, ("annotations", "train2014", "val2014", "train2017", "val2017", "images", "lists")),
    "xray": (xray.FOLDERS, ("CXR_png", "masks")),
    "fss1000": (fss1000.FOLDERS, ()),
}
"""The folders to look in, and what to take from them. FSS-1000 has a folder for each class."""


def download(name: str, folder: Path, mirror: str | None) -> Path:
    """Fetches into the folder what it lacks of a data set's files, from their publishers or from a `mirror` of them."""
    import pooch

    for url, checksum in DOWNLOADS[name].items():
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


def release_pieces(name: str, raw: Path, *, skip: bool) -> list[Piece]:
    """A piece for each archive in the folder, and for each file that the data set's reader may use."""
    folders, wanted = CONTENTS[name]
    places = roots(raw, *folders)
    entries = [entry for each in wanted if (entry := locate(places, each))]
    if not wanted:
        entries = [child for place in places for child in sorted(place.glob("[!.]*/")) if _is_class_folder(child)]
    files = {
        file.relative_to(entry.parent).as_posix(): file
        for entry in entries
        for file in (sorted(entry.rglob("[!.]*")) if entry.is_dir() else [entry])
        if file.is_file()
    }
    pieces = [Piece(path, [file], partial(_copy, file, path)) for path, file in files.items()]
    for name, file in image_files(raw, suffixes=ARCHIVES).items():
        if _offered(file, wanted) - {entry.name if wanted else "" for entry in entries}:  # it may be unpacked already
            pieces.append(Piece(name, [file], partial(_unpack, file)))
    if not pieces:
        expected = f"folders such as {wanted[0]}" if wanted else "a folder for each class"
        raise UserError(f"No {name} data in {raw}: expected its archives, or {expected}. Correct --from.")
    return pieces


def _offered(archive: Path, wanted: Sequence[str]) -> set[str]:
    """The wanted folders in an archive; for class folders, the empty name. A tar file is too slow to look into."""
    if archive.suffix.lower() != ".zip":
        return {folder for start, folder in TAR_FILES.items() if archive.name.startswith(start) and folder in wanted}
    with _explaining(archive), zipfile.ZipFile(archive) as zipped:
        parts = {part for member in zipped.namelist() for part in member.split("/")}
    return parts & {*wanted} if wanted else {""} if {"1.jpg", "1.png"} <= parts else set()


def _is_class_folder(folder: Path) -> bool:
    return folder.is_dir() and any(file.stem.isdecimal() for file in image_files(folder, suffixes=[".jpg"]).values())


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
