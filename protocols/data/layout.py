"""Finds a data set's folders, and pairs its images with their labels."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from protocols.data.images import SUFFIXES
from protocols.data.splits import SKIP_RULE, Pairs, unpaired
from registry import UserError

UNFINISHED = ".preparing"
"""The marker file that a folder holds until `prepare` has finished with it."""

LIST_NAMES = {
    "train": ("voc_sbd_merge_noduplicate.txt", "train_data_list.txt", "train.txt"),
    "test": ("val_data_list.txt", "val.txt"),
}
LISTED_PAIR = re.compile(rf"\"?(.+?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))}))\"?[\s,;]+\"?(.+?)\"?", re.I)


def roots(data: Path, *names: str) -> list[Path]:
    """Returns `data` and the folders below it whose path has only these lower-case `names`, nearest first."""
    folders, seen = [data] if data.is_dir() else [], set()
    for folder in folders:
        if (folder / UNFINISHED).exists():
            raise UserError(f"{folder} is only partly prepared. Repeat the prepare command to finish it.")
        if (resolved := folder.resolve()) not in seen:
            seen.add(resolved)
            folders += sorted(child for child in folder.iterdir() if child.name.lower() in names and child.is_dir())
    return folders


def locate(folders: Iterable[Path], *paths: str) -> Path | None:
    """Returns the first of `paths` that exists, trying each of `folders` in turn; None if there is none."""
    return next((folder / path for folder in folders for path in paths if (folder / path).exists()), None)


def plain_name(text: str) -> str:
    """Returns a name in the form that is the same on every system: NFC Unicode, with forward slashes."""
    return unicodedata.normalize("NFC", text).replace("\\", "/")


def image_files(folder: Path, *, deep: bool = False, suffixes: Iterable[str] = SUFFIXES) -> dict[str, Path]:
    """Returns the folder's images by relative path, in name order, without hidden ones. `deep` enters subfolders."""
    files, endings = {}, tuple(suffixes)
    with os.scandir(folder) as entries:
        visible = sorted((entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name)
    for entry in visible:
        name = plain_name(entry.name)
        if name.lower().endswith(endings):
            files[name] = folder / entry.name
        elif deep and name != "__MACOSX" and entry.is_dir():
            inner = image_files(folder / entry.name, deep=True, suffixes=endings)
            files |= {f"{name}/{rest}": file for rest, file in inner.items()}
    return files


def without_extension(name: str) -> str:
    """Returns the name without its extension, if that is an image's. Any other dot is part of the name."""
    return name.rpartition(".")[0] if name.lower().endswith(tuple(SUFFIXES)) else name


def by_stem(files: Mapping[str, Path], suffix: str = "") -> dict[str, Path]:
    """Returns the files by their name without its extension, and without the `suffix` before that."""
    stems: dict[str, Path] = {}
    for name, file in files.items():
        if (first := stems.setdefault(name.rpartition(".")[0].removesuffix(suffix), file)) is not file:
            raise UserError(f"{first} and {file} are both the same image. Move one of them away.")
    return stems


def paired(images: Mapping[str, Path], masks: Mapping[str, Path], *, skip: bool, option: str = SKIP_RULE) -> Pairs:
    """Pairs images and masks by name. Unless `skip`, an unpaired file is an error that suggests the `option`."""
    for present, partners, kind in ((images, masks, "mask"), (masks, images, "image")):
        unmatched = sorted(present.keys() - partners.keys())
        unpaired([f"{present[name]} has no {kind}" for name in unmatched], skip=skip, option=option)
    return {name: (images[name], masks[name]) for name in images if name in masks}


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Returns the number and the stripped text of each line that is neither blank nor a comment."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return ((number, plain_name(text)) for number, line in enumerate(lines, 1) if (text := line.strip())[:1] not in "#")


def read_names(file: Path) -> list[str]:
    """Returns the distinct names in a file that has one on each line."""
    return list(dict.fromkeys(text for _, text in read_lines(file)))


def listed_pairs(file: Path, folders: list[Path], *, skip: bool) -> Pairs:
    """Reads `image mask` lines, as PFENet's and BAM's lists have them.

    The paths are those of their authors' machines, so each is tried in `folders` with ever fewer leading parts.
    """
    resolved: dict[str, Path] = {}

    def find(path: str) -> Path | None:
        folder, _, name = path.rpartition("/")
        parts = folder.split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        candidates = [resolved[folder]] if folder in resolved else (root / tail for tail in tails for root in folders)
        parent = next((candidate for candidate in candidates if (candidate / name).is_file()), None)
        return resolved.setdefault(folder, parent) / name if parent else None

    pairs: dict[str, tuple[Path, Path]] = {}
    errors, masks = [], dict[Path, Path]()
    for number, line in read_lines(file):
        if (match := LISTED_PAIR.fullmatch(line)) is None:
            raise UserError(f"{file}, line {number}, is not an image's path and then its mask's. Correct it.")
        image, mask = find(match[1]), find(match[2])
        if image is None or mask is None:
            errors.append(f"{file}, line {number}, names {match[2 if image else 1]}, which is not in {folders[0]}")
            continue
        if masks.setdefault(image, mask) != mask:
            raise UserError(
                f"{file}, line {number}, gives {image} a second mask. Merge its masks into one of class ids."
            )
        # An image is named by its stem, or by its listed path if an earlier image has that stem.
        pairs[image.stem if pairs.get(image.stem, (image,))[0] == image else match[1]] = image, mask
    unpaired(errors, skip=skip)
    if not pairs:
        raise UserError(f"{file} lists no images. Give a list with an image and its mask on each line.")
    return pairs


def released_list(folders: list[Path], dataset: str, part: str) -> Path | None:
    """Returns the split's list file, if PFENet's or BAM's `lists` folder is beside the data."""
    paths = (f"{folder}/{name}" for folder in (f"lists/{dataset}", "lists") for name in LIST_NAMES[part])
    return locate(folders, *paths)
