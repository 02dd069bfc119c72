"""YOLO segmentation labels: a text file for each image, and a `data.yaml` with the classes and the splits."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

import numpy as np

from protocols.data.annotations.shapes import NoOutline, Outline, Picture, packed, traced
from protocols.data.annotations.survey import ShapeOptions, Surveyed
from protocols.data.layout import image_files, plain_name, read_lines
from protocols.data.splits import Pairs
from registry import UserError
from registry.errors import unknown
from registry.yaml_files import read_mapping

YAML = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "obj.names")


def is_data_yaml(file: Path) -> bool:
    """Returns whether the file is YOLO's, whose `names` are classes. In a protocol, that key is one path."""
    with suppress(UserError):
        values = read_mapping(file) if file.suffix.lower() in YAML else {}
        return isinstance(values.get("names"), list | dict) and not values.keys() & {"images", "masks", "annotations"}
    return False


class DataYaml:
    """YOLO's description of a data set.

    Attributes:
        names: The name of each class id.
    """

    def __init__(self, file: Path) -> None:
        self.file, self._values = file, read_mapping(file)
        names = self._values.get("names")
        names = dict(enumerate(names)) if isinstance(names, list) else names
        if not isinstance(names, dict) or not all(str(n).isdecimal() and isinstance(names[n], str) for n in names):
            raise UserError(f"{file} has no 'names' that list the classes, as YOLO's data.yaml does. Add them.")
        if "kpt_shape" in self._values:
            raise UserError(f"{file} describes key points, not outlines. Export the labels for segmentation.")
        self.names = {str(int(number)): normalize("NFC", name) for number, name in names.items()}

    @cached_property
    def splits(self) -> dict[str, list[Path]]:
        """The images of each split that the file names, unless that is not there: Roboflow names all three."""
        splits = {}
        for split in ("train", "val", "test"):
            entries = self._values.get(split) or []
            texts = [str(text) for text in (entries if isinstance(entries, list) else [entries])]
            if any(paths := [self._locate(text) for text in texts]):
                if missing := [text for text, path in zip(texts, paths, strict=True) if not path]:
                    raise UserError(f"{self.file} names {missing[0]}, which is not there. Correct the path.")
                splits[split] = [image for path in filter(None, paths) for image in self._images_in(path)]
        if not any(splits.values()):
            raise UserError(f"{self.file} has no 'train', 'val' or 'test' that leads to images. Correct the paths.")
        return splits

    @property
    def test_split(self) -> str | None:
        """The split to test on: `test` if it has labels, else `val`. None if there is only one set of images."""
        trained = set(self.splits.get("train", ()))
        for split in ("test", "val") if trained else ():
            images = self.splits.get(split, [])
            if set(images) != trained and any(labels_beside(image).is_file() for image in images):
                return split
        return None

    def _locate(self, text: str, *starts: Path) -> Path | None:
        """Finds a path that may be from another machine, by trying it with ever fewer leading parts."""
        base, parts = self.file.parent, PurePosixPath(plain_name(text)).parts
        root = Path(plain_name(str(self._values.get("path") or "."))).expanduser()
        roots = [*starts, base / root, base, base / root.name]
        paths = (each.joinpath(*parts[start:]) for start in range(max(1, len(parts))) for each in roots)
        shortest = parts[-1:] == ("images",) and len(parts) > 1  # `test/images` is not any folder called `images`
        found = (path for path in paths if path.exists() and not (shortest and path.parent.name != parts[-2]))
        return next((Path(os.path.abspath(path)) for path in found), None)  # noqa: PTH100

    def _images_in(self, path: Path) -> Iterator[Path]:
        if path.is_dir():
            yield from image_files(path, deep=True).values()
            return
        for number, line in read_lines(path):
            if (image := self._locate(line, path.parent)) is None:
                raise UserError(f"{path}, line {number}, names {line}, which is not there. Add it, or remove the line.")
            yield image


def labels_beside(image: Path) -> Path:
    """Returns where YOLO looks for an image's labels: with the last `images` in its path turned into `labels`."""
    head, found, tail = image.with_suffix(".txt").as_posix().rpartition("/images/")
    return Path(f"{head}/labels/{tail}" if found else tail)


class Yolo(Surveyed):
    """A `data.yaml`, a folder of label files, or one of them.

    Args:
        folder: The images. For a `data.yaml` it may be None, and they are then those of its `split`, or of all.
    """

    FORMAT = "YOLO"
    SUFFIXES = (".txt",)

    def __init__(self, path: Path, folder: Path | None, options: ShapeOptions, split: str | None = None) -> None:
        super().__init__(path, folder or path.parent, options)
        self._data = DataYaml(path) if path.is_file() and path.suffix.lower() in YAML else None
        self._split, self._listed = split, folder is None

    @cached_property
    def images(self) -> Mapping[str, Path]:
        """Images that a `data.yaml` lists go by their path from the folder that holds all its splits."""
        if not (self._data and self._listed):
            return super().images
        splits = self._data.splits
        if self._split and self._split not in splits:
            raise unknown(f"split of {self.path}", self._split, splits)
        root = os.path.commonpath({image.parent for images in splits.values() for image in images})
        files = splits[self._split] if self._split else [image for images in splits.values() for image in images]
        return dict(sorted((plain_name(os.path.relpath(file, root)), file) for file in files))

    def picture(self, name: str) -> Picture:
        """Returns the image's polygons, scaled from fractions to pixels."""
        size = self._size(name)
        shapes = [
            (f"line {number}", self._classes_of({"class": label}), traced(_trace, numbers, size))
            for number, label, numbers in self._rows(name)
        ]
        return self._picture(name, size, shapes)

    def _attributes(self, name: str) -> list[Mapping[str, Any]]:
        return [{"class": label} for _, label, _ in self._rows(name)]

    def _rows(self, name: str) -> Iterator[tuple[int, str, list[str]]]:
        """Yields each line's number, class id and coordinates."""
        with self._parsing(file := self._pairing[0][name][1]):
            for number, line in read_lines(file):
                first, *numbers = line.split()
                if not (label := first.removesuffix(".0")).isdecimal():
                    raise UserError(
                        f"{file}, line {number}, starts with '{first[:20]}'. Write a class id, then x and y of each "
                        "point, with spaces between them."
                    )
                yield number, str(int(label)), numbers

    @cached_property
    def _pairing(self) -> tuple[Pairs, list[str]]:
        if not self._data:
            return super()._pairing
        pairs = {name: (image, labels_beside(image.absolute())) for name, image in self.images.items()}
        return {name: files for name, files in pairs.items() if files[1].is_file()}, []

    def _holds_labels(self, file: Path) -> bool:
        return looks_like_yolo(file)

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """A mapping that the user declares comes first, then the export's class file, then a declared list."""
        used, declared = self._survey["values"].get("class", []), self.options.names
        origin, names = self._class_file()
        if isinstance(declared, Mapping):
            return {label: f"class {label}" for label in used} | names | dict(declared)
        if not names and declared:
            origin, names = "'classes'", {str(number): name for number, name in enumerate(declared)}
        if names and (unnamed := [label for label in used if label not in names]):
            pairs = self._pairing[0]
            file = next(pairs[name][1] for name in pairs if {"class": unnamed[0]} in self._attributes(name))
            raise UserError(f"{file} has the class {unnamed[0]}, which {origin} lacks. Name it there; ids start at 0.")
        return names or {label: f"class {label}" for label in used}

    def _class_file(self) -> tuple[object, dict[str, str]]:
        """Returns the export's class file and its names. It lies with the labels, or up to two folders above."""
        if self._data:
            return self.path, self._data.names
        start = Path(os.path.abspath(self.path if self.path.is_dir() else self.path.parent))  # noqa: PTH100
        for folder in (start, *start.parents[:2]):
            for file in (folder / name for name in ("data.yaml", "dataset.yaml", *NAME_LISTS)):
                if is_data_yaml(file):
                    return file, DataYaml(file).names
                if file.name in NAME_LISTS and file.is_file():
                    return file, {str(number): name for number, (_, name) in enumerate(read_lines(file))}
        return None, {}


def looks_like_yolo(file: Path) -> bool:
    """Returns whether a text file starts with a class id and coordinates, unlike a list of names or a README."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        words = text.read(200).split()[:5]
    return len(words) == 5 and all(word.strip("0123456789.e-+") == "" for word in words) and "." in "".join(words)


def _trace(texts: list[str], size: tuple[int, int]) -> Outline:
    if len(numbers := np.array(texts, float)) == 4:
        raise NoOutline("is a box. Export polygons, not boxes")
    if len(numbers) % 2:
        raise ValueError("it has an odd number of coordinates")
    if np.abs(numbers).max(initial=0) > 1.5:
        raise ValueError("its coordinates do not run from 0 to 1")
    return (packed((numbers.reshape(-1, 2) * size[::-1]).round(2)),)  # 0.29 × 100 is pixel 29, not 28.99…
