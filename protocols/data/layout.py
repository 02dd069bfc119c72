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
"""A file that marks a folder for as long as `prepare` has not finished with it."""

LIST_NAMES = {
    "train": ("voc_sbd_merge_noduplicate.txt", "train_data_list.txt", "train.txt"),
    "test": ("val_data_list.txt", "val.txt"),
}
LISTED_PAIR = re.compile(rf"\"?(.+?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))}))\"?[\s,;]+\"?(.+?)\"?", re.I)


def roots(data: Path, *names: str) -> list[Path]:
    """The folder, and those reached from it through folders with any of those lower-case names, nearest first."""
    found, seen = [data] if data.is_dir() else [], set()
    for folder in found:
        if (folder / UNFINISHED).exists():
            raise UserError(f"{folder} is only partly prepared. Repeat the prepare command to finish it.")
        if (place := folder.resolve()) not in seen:
            seen.add(place)
            found += sorted(child for child in folder.iterdir() if child.name.lower() in names and child.is_dir())
    return found


def locate(places: Iterable[Path], *paths: str) -> Path | None:
    """The first of those paths that exists in the first place that has one."""
    return next((place / path for place in places for path in paths if (place / path).exists()), None)


def plain_name(text: str) -> str:
    """A name that is the same on every system: accents are composed, and slashes lean forward."""
    return unicodedata.normalize("NFC", text).replace("\\", "/")


def image_files(folder: Path, *, deep: bool = False, suffixes: Iterable[str] = SUFFIXES) -> dict[str, Path]:
    """The folder's images by their path within it, in name order, without hidden ones."""
    found, endings = {}, tuple(suffixes)
    with os.scandir(folder) as entries:
        visible = sorted((entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name)
    for entry in visible:
        name = plain_name(entry.name)
        if name.lower().endswith(endings):
            found[name] = folder / entry.name
        elif deep and name != "__MACOSX" and entry.is_dir():
            inner = image_files(folder / entry.name, deep=True, suffixes=endings)
            found |= {f"{name}/{rest}": file for rest, file in inner.items()}
    return found


def by_stem(files: Mapping[str, Path], tail: str = "") -> dict[str, Path]:
    """The files by their name without its extension and without the `tail` before that."""
    stems: dict[str, Path] = {}
    for name, file in files.items():
        if (first := stems.setdefault(name.rpartition(".")[0].removesuffix(tail), file)) is not file:
            raise UserError(f"{first} and {file} are both the same image. Move one of them away.")
    return stems


def paired(images: Mapping[str, Path], masks: Mapping[str, Path], *, skip: bool, option: str = SKIP_RULE) -> Pairs:
    """Matches images and masks by name. One without its partner is an error that offers the `option` to `skip` it."""
    for present, partners, what in ((images, masks, "mask"), (masks, images, "image")):
        alone = sorted(present.keys() - partners.keys())
        unpaired([f"{present[name]} has no {what}" for name in alone], skip=skip, option=option)
    return {name: (images[name], masks[name]) for name in images if name in masks}


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines of a list that are neither blank nor comments, stripped."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return ((number, plain_name(text)) for number, line in enumerate(lines, 1) if (text := line.strip())[:1] not in "#")


def read_names(file: Path) -> list[str]:
    """The names in a list of one to a line, once each."""
    return list(dict.fromkeys(text for _, text in read_lines(file)))


def listed_pairs(file: Path, places: list[Path], *, skip: bool) -> Pairs:
    """Reads `image mask` lines, as PFENet's and BAM's lists have them.

    Their paths start on their authors' machines, so each is looked for in the `places` with ever fewer leading folders.
    """
    starts: dict[str, Path] = {}

    def find(path: str) -> Path | None:
        folder, _, name = path.rpartition("/")
        parts = folder.split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        known = [starts[folder]] if folder in starts else (place / tail for tail in tails for place in places)
        start = next((each for each in known if (each / name).is_file()), None)
        return starts.setdefault(folder, start) / name if start else None

    pairs: dict[str, tuple[Path, Path]] = {}
    faults, masks = [], dict[Path, Path]()
    for number, line in read_lines(file):
        if (match := LISTED_PAIR.fullmatch(line)) is None:
            raise UserError(f"{file}, line {number}, is not an image's path and then its mask's. Correct it.")
        image, mask = find(match[1]), find(match[2])
        if image is None or mask is None:
            faults.append(f"{file}, line {number}, names {match[2 if image else 1]}, which is not in {places[0]}")
            continue
        if masks.setdefault(image, mask) != mask:
            raise UserError(
                f"{file}, line {number}, gives {image} a second mask. Merge its masks into one of class ids."
            )
        # Where folders hold files of one name, the later ones go by their listed path.
        pairs[image.stem if pairs.get(image.stem, (image,))[0] == image else match[1]] = image, mask
    unpaired(faults, skip=skip)
    if not pairs:
        raise UserError(f"{file} lists no images. Give a list with an image and its mask on each line.")
    return pairs


def released_list(places: list[Path], dataset: str, part: str) -> Path | None:
    """The split's list, where PFENet's or BAM's `lists` folder has been put beside the data."""
    return locate(
        places, *(f"{folder}/{name}" for folder in (f"lists/{dataset}", "lists") for name in LIST_NAMES[part])
    )
