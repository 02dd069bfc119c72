"""A split of a data set, and its index: which classes each image holds."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from protocols.data.images import check_same_orientation, read_image
from protocols.data.label_map import LabelMap
from protocols.data.masks import Colours, count_values, decode, read_binary, spell_value
from protocols.data.stretch import Stretch
from protocols.runtime.console import log_once
from protocols.runtime.parallel import parallel_map
from registry import IGNORE, UserError
from registry.storage import DiskCache, bulk_loading, digest, stamp

INDEX_REVISION = 4
"""Raise it when a reader decodes the same file differently, so that kept indexes are made again."""

CONVERTED = "converted "
"""In a kept index, what precedes the digest of an image file that a `Stretch` converts."""

SKIP_RULE = "--set protocol.unpaired=skip"
EXIF_REMEDY = (
    "Add 'exif: apply' to the YAML file if the labels were drawn on the images as a viewer shows them, or "
    "'exif: ignore' if on the stored pixels."
)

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
        meaning: The id of each mask value, where the values are not simply those ids and colours.
        exif: Whether EXIF rotation is applied or ignored. `check` applies it, but refuses a pair that it turns apart.
        stretch: How deep and many-band images become RGB. Without it they are refused.
    """

    dataset: str
    folder: Path
    files: Pairs
    classes: Mapping[int, str]
    colours: Colours
    meaning: LabelMap | None = field(default=None, kw_only=True)
    exif: Literal["apply", "ignore", "check"] = field(default="apply", kw_only=True)
    stretch: Stretch | None = field(default=None, kw_only=True)

    @cached_property
    def label_map(self) -> LabelMap:
        """The class id of each mask value."""
        return self.meaning or LabelMap.of(list(self.classes), self.colours)

    @property
    def reading(self) -> list[Any]:
        """All that decides a sample's entry in the index, apart from its files."""
        declared = self.stretch.reading.non_defaults().items() if self.stretch else ()
        return [type(self).__name__, list(self.classes.items()), str(self.label_map), self.exif, *declared]

    def describe(self, label: int) -> str:
        """Says how the labels hold that class id, the background or what is ignored."""
        values = [spell_value(value) for value, own in self.label_map.ids.items() if own == label]
        return " or ".join([*values, *["no-data"] * (label == IGNORE)]) or "none"

    def image(self, name: str) -> np.ndarray:
        """Returns `(H, W, 3)` uint8 RGB."""
        file = self.files[name][0]
        return self.stretch.image(file) if self.stretch else read_image(file, exif=self.exif != "ignore")

    def labels(self, name: str) -> np.ndarray:
        """Returns `(H, W)` class ids; 255 is ignored."""
        return self.label_map.labels(decode(file := self.files[name][1], exif=self.exif != "ignore"), file)

    def labels_of(self, name: str, classes: Collection[int]) -> np.ndarray:
        """Returns labels in which no other class covers a pixel of those, which matters only where classes overlap."""
        return self.labels(name)

    def summary(self, name: str, labels: np.ndarray) -> tuple[dict[int, int], str]:
        """Returns the pixels of each class in a sample with those `labels`, and the digest of its labels."""
        return count_classes(labels, self.classes, self.files[name][1]), digest(labels.astype("<u2").tobytes())

    def mask(self, name: str, class_id: int, kind: str = "dense") -> np.ndarray:
        """`(H, W)` uint8: 1 for the class, 255 ignored, and 0 for all else, other classes included.

        Its `bbox` or `scribble` depends on the image and the class alone, so it is the same in every episode.
        """
        labels = self.labels_of(name, [class_id])
        if kind != "dense":
            from protocols.data.weak_labels import weaken

            return weaken(labels == class_id, kind, int(digest([name, class_id]), 16))
        return np.where(labels == IGNORE, np.uint8(IGNORE), labels == class_id)


@dataclass(frozen=True)
class BinarySplit(Split):
    """Images of one class each, whose masks are bright where it is.

    Attributes:
        class_of: The class id of each sample.
    """

    class_of: Mapping[str, int]

    def describe(self, label: int) -> str:
        """Masks are only bright or dark."""
        return {0: "dark", IGNORE: "none"}.get(label, "bright")

    def labels(self, name: str) -> np.ndarray:
        """`(H, W)`: the sample's class id, or 0."""
        return read_binary(self.files[name][1]) * np.uint16(self.class_of[name])


@dataclass(frozen=True)
class Index:
    """What a split holds. Making one reads and checks every file.

    Attributes:
        split: The split.
        areas: For each name, in order, the pixels of each class that is present.
        images: For each name, the digest of its image file, and of the stretch if that applies to it.
        labels: For each name, the digest of its decoded labels.
        pixels: For each name, the digest of its decoded image, which a copy in another lossless format shares.
        others: For each name, its background pixels and its ignored pixels.
    """

    split: Split
    areas: Mapping[str, Mapping[int, int]]
    images: Mapping[str, str]
    labels: Mapping[str, str]
    pixels: Mapping[str, str]
    others: Mapping[str, tuple[int, int]]

    @cached_property
    def hash(self) -> str:
        """Identifies the split's content, wherever it lies."""
        return digest([self.images, self.labels])

    def groups(self, scenes: Mapping[str, str]) -> dict[str, str]:
        """Returns a key for each image, which it shares with its copies and the other tiles of their scenes."""
        parents: dict[str, str] = {}

        def root(key: str) -> str:
            while (parent := parents.get(key, key)) != key:
                parents[key] = parents.get(parent, parent)
                key = parent
            return key

        for name, pixels in self.pixels.items():
            if name in scenes:
                parents[root(pixels)] = root(f"scene {scenes[name]}")
        return {name: root(pixels) for name, pixels in self.pixels.items()}

    @classmethod
    def of(cls, split: Split, *, skip: bool = False) -> "Index":
        """Indexes the files that are new or have changed since the last run; the rest come from the cache folder.

        Labels of another size than their image are an error, unless such pairs are to be skipped.
        """
        memo = DiskCache("indexes", [INDEX_REVISION, str(split.folder.resolve()), split.reading])
        with bulk_loading():
            known, stamped = memo.get() or {}, cache(stamp)
            stamps = {name: [stamped(file) for file in split.files[name]] for name in sorted(split.files)}
        keys = {name: f"{name}\n{os.path.abspath(split.files[name][0])}" for name in stamps}  # noqa: PTH100
        if stale := [name for name, key in keys.items() if key not in known or known[key][0] != stamps[name]]:
            try:
                for name, entry in parallel_map(f"Indexing {split.folder}", stale, lambda name: _inspect(split, name)):
                    known[keys[name]] = [stamps[name], *entry]
            finally:
                memo.put(known)
        misfits = {name: known[key][1] for name, key in keys.items() if len(known[key]) == 2}
        unpaired(list(misfits.values()), skip=skip, remedy="Replace the one that is wrong")
        with bulk_loading():
            keys = {name: key for name, key in keys.items() if name not in misfits}
            areas, images, *rest = ({name: known[key][column] for name, key in keys.items()} for column in range(1, 6))
            areas = {name: dict(pairs) for name, pairs in areas.items()}
        if stretch := split.stretch:
            images |= {name: digest([own, stretch.identity]) for name, own in images.items() if CONVERTED in own}
        return cls(split, areas, images, *rest)


def unpaired(problems: list[str], *, skip: bool, option: str = SKIP_RULE, remedy: str = "Add the missing file") -> None:
    """Reports the files that lack a fitting partner: as an error, unless they are to be skipped."""
    if problems:
        fault = problems[0] + (f", like {len(problems) - 1} more" if problems[1:] else "")
        if not skip:
            raise UserError(f"{fault}. {remedy}, or leave such files out with {option}.")
        log_once(f"Left out: {fault}.")


def size_misfit(files: tuple[object, object], image: tuple[int, ...], labels: tuple[int, ...]) -> str:
    """Describes labels whose shape is not their image's; returns nothing if they fit."""
    sizes = f"{files[1]} is {labels[1]}×{labels[0]}, but its image is {image[1]}×{image[0]} ({files[0]})"
    return "" if labels == image[:2] else sizes


def count_classes(labels: np.ndarray, classes: Mapping[int, str], origin: Path) -> dict[int, int]:
    """The pixels of each class that is present. A label that is no class's is an error in the file `origin`."""
    areas = count_values(labels)
    if strays := [label for label in areas if label not in (0, IGNORE) and label not in classes]:
        raise UserError(
            f"{origin} holds the label {strays[0]}, but the data set has only 0 (background), "
            f"{min(classes)} to {max(classes)} and {IGNORE} (ignored). Repair the mask."
        )
    return {int(label): area for label, area in areas.items() if label in classes}


def _inspect(split: Split, name: str) -> list[Any]:
    """Returns a sample's entries in the index, or only the description of its misfit."""
    files = split.files[name]
    if split.stretch:
        shape, pixels, converted = split.stretch.inspect(files[0])
    else:
        shape, pixels, converted = (image := split.image(name)).shape, digest(image.tobytes()), False
    if misfit := size_misfit(files, shape, (labels := split.labels(name)).shape):
        turned = split.exif == "check" and labels.shape == shape[1::-1]
        return [misfit + ", as when 'exif: ignore' is missing from the YAML file" * turned]
    if split.exif == "check":
        check_same_orientation(*files, EXIF_REMEDY)
    areas, labels_digest = split.summary(name, labels)
    others = [int(np.count_nonzero(labels == label)) for label in (0, IGNORE)]
    file = pixels if split.exif == "ignore" else digest(files[0].read_bytes())  # one file then gives other pixels
    return [list(areas.items()), CONVERTED + file if converted else file, labels_digest, pixels, others]
