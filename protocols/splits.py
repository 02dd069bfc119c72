"""A split of a data set, and its index: which classes each image holds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from protocols.console import in_threads
from protocols.images import read_image
from protocols.masks import Colours, count_labels, read_binary, read_labels
from registry import IGNORE, UserError
from registry.storage import Memo, bulk_loading, digest, stamp

INDEX_REVISION = 3
"""Raise it when a reader decodes the same file differently, so that kept indexes are made again."""

Pairs = Mapping[str, tuple[Path, Path]]
"""An image and the file of its labels, by a name that does not depend on the machine."""


@dataclass(frozen=True)
class Split:
    """Images with a mask file each. Subclasses read other kinds of labels.

    Attributes:
        dataset: The data set's name, by which checkpoints remember their classes.
        folder: Where the split lies.
        files: The image and the labels of each sample.
        classes: The name of each class id. 0 is the background.
        colours: The id of each mask colour.
    """

    dataset: str
    folder: Path
    files: Pairs
    classes: Mapping[int, str]
    colours: Colours

    @property
    def reading(self) -> list[Any]:
        """All that decides a sample's labels, apart from its files."""
        return [type(self).__name__, list(self.classes.items()), str(self.colours)]

    def image(self, name: str) -> np.ndarray:
        """`(H, W, 3)` uint8 RGB."""
        return read_image(self.files[name][0])

    def labels(self, name: str) -> np.ndarray:
        """`(H, W)` class ids; 255 is ignored."""
        return read_labels(self.files[name][1], self.colours)

    def mask(self, name: str, class_id: int, kind: str = "dense") -> np.ndarray:
        """`(H, W)` uint8: 1 for the class, 255 ignored, and 0 for all else, other classes included.

        Its `bbox` or `scribble` depends on the image and the class alone, so it is the same in every episode.
        """
        labels = self.labels(name)
        if kind != "dense":
            from protocols.data.weak import weaken

            return weaken(labels == class_id, kind, int(digest([name, class_id]), 16))
        return np.where(labels == IGNORE, np.uint8(IGNORE), labels == class_id)


@dataclass(frozen=True)
class BinarySplit(Split):
    """Images of one class each, whose masks are bright where it is.

    Attributes:
        class_of: The class id of each sample.
    """

    class_of: Mapping[str, int]

    def labels(self, name: str) -> np.ndarray:
        """`(H, W)`: the sample's class id, or 0."""
        return read_binary(self.files[name][1]) * np.uint16(self.class_of[name])


@dataclass(frozen=True)
class MappedSplit(Split):
    """Masks whose values are not the class ids.

    Attributes:
        ids: The id of each value that a mask may hold. Without any, only the `colours` count, even in a palette.
    """

    ids: Mapping[int, int]

    @property
    def reading(self) -> list[Any]:
        """Includes the values' ids."""
        return [*super().reading, list(self.ids.items())]

    def labels(self, name: str) -> np.ndarray:
        """`(H, W)` class ids; 255 is ignored."""
        values = read_labels(self.files[name][1], self.colours, painted=not self.ids)
        if not self.ids:
            return values
        present = count_labels(values)
        if strays := [value for value in present if value not in self.ids]:
            raise UserError(
                f"{self.files[name][1]} holds the label {strays[0]}, which is none of {self.dataset}'s classes. "
                "Add it to the classes, or repair the mask."
            )
        table = np.zeros(int(max(present)) + 1, np.uint16)
        table[list(map(int, present))] = [self.ids[value] for value in present]
        return table[values.astype(np.uint16, copy=False)]


@dataclass(frozen=True)
class Index:
    """What a split holds. Making one reads and checks every file.

    Attributes:
        split: The split.
        areas: For each name, in order, the pixels of each class that is present.
        images: For each name, the digest of its image file.
        labels: For each name, the digest of its decoded labels.
        pixels: For each name, the digest of its decoded image, which a copy in another lossless format shares.
    """

    split: Split
    areas: Mapping[str, Mapping[int, int]]
    images: Mapping[str, str]
    labels: Mapping[str, str]
    pixels: Mapping[str, str]

    @cached_property
    def hash(self) -> str:
        """Identifies the split's content, wherever it lies."""
        return digest([self.images, self.labels])

    @classmethod
    def of(cls, split: Split) -> "Index":
        """Indexes the files that are new or have changed since the last run; the rest come from the cache folder."""
        memo = Memo("indexes", [INDEX_REVISION, str(split.folder.resolve()), split.reading])
        with bulk_loading():
            known, stamped = memo.get() or {}, cache(stamp)
            stamps = {name: [stamped(file) for file in split.files[name]] for name in sorted(split.files)}
        keys = {name: f"{name}\n{os.path.abspath(split.files[name][0])}" for name in stamps}  # noqa: PTH100
        if stale := [name for name, key in keys.items() if key not in known or known[key][0] != stamps[name]]:
            try:
                for name, entry in in_threads(f"Indexing {split.folder}", stale, lambda name: _inspect(split, name)):
                    known[keys[name]] = [stamps[name], *entry]
            finally:
                memo.put(known)
        with bulk_loading():
            areas, *digests = ({name: known[key][place] for name, key in keys.items()} for place in range(1, 5))
            return cls(split, {name: dict(pairs) for name, pairs in areas.items()}, *digests)


def check_sizes(files: tuple[Path, Path], image: np.ndarray, labels: np.ndarray) -> None:
    """Refuses labels of another size than their image."""
    if labels.shape != image.shape[:2]:
        raise UserError(
            f"{files[1]} is {labels.shape[1]}×{labels.shape[0]}, but its image is {image.shape[1]}×{image.shape[0]} "
            f"({files[0]}). Replace the one that is wrong."
        )


def count_classes(labels: np.ndarray, classes: Mapping[int, str], origin: Path) -> dict[int, int]:
    """The pixels of each class that is present. A label that is no class's is an error in the file `origin`."""
    areas = count_labels(labels)
    if strays := [label for label in areas if label not in (0, IGNORE) and label not in classes]:
        raise UserError(
            f"{origin} holds the label {strays[0]}, but the data set has only 0 (background), "
            f"{min(classes)} to {max(classes)} and {IGNORE} (ignored). Repair the mask."
        )
    return {int(label): area for label, area in areas.items() if label in classes}


def _inspect(split: Split, name: str) -> tuple[list[tuple[int, int]], str, str, str]:
    image_file, mask_file = files = split.files[name]
    image, labels = split.image(name), split.labels(name)
    check_sizes(files, image, labels)
    areas = count_classes(labels, split.classes, mask_file)
    return (
        list(areas.items()),
        digest(image_file.read_bytes()),
        digest(labels.astype("<u2").tobytes()),
        digest(image.tobytes()),
    )
