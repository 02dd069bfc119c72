"""A split of a data set, and its index: which classes each image holds."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from protocols.console import progress
from protocols.images import Colours, read_image, read_labels
from registry import IGNORE, UserError
from registry.storage import Memo, digest, stamp

INDEX_REVISION = 1
"""Raise it when a reader decodes the same file differently, so that kept indexes are made again."""


@dataclass(frozen=True)
class Split:
    """Images with a mask file each.

    Attributes:
        dataset: The data set's name, by which checkpoints remember their classes.
        folder: Where the split lies.
        files: The image and the mask of each sample, by a name that does not depend on the machine.
        classes: The name of each class id. 0 is the background.
        colours: The id of each mask colour.
    """

    dataset: str
    folder: Path
    files: Mapping[str, tuple[Path, Path]]
    classes: Mapping[int, str]
    colours: Colours

    def image(self, name: str) -> np.ndarray:
        """`(H, W, 3)` uint8 RGB."""
        return read_image(self.files[name][0])

    def labels(self, name: str) -> np.ndarray:
        """`(H, W)` class ids; 255 is ignored."""
        return read_labels(self.files[name][1], self.colours)

    def mask(self, name: str, class_id: int) -> np.ndarray:
        """`(H, W)` uint8: 1 for the class, 255 ignored, and 0 for all else, other classes included."""
        labels = self.labels(name)
        return np.where(labels == IGNORE, np.uint8(IGNORE), labels == class_id)


@dataclass(frozen=True)
class Index:
    """What a split holds. Making one reads and checks every file.

    Attributes:
        split: The split.
        areas: For each name, in order, the pixels of each class that is present.
        images: For each name, the digest of its image file.
        labels: For each name, the digest of its decoded labels.
    """

    split: Split
    areas: Mapping[str, Mapping[int, int]]
    images: Mapping[str, str]
    labels: Mapping[str, str]

    @cached_property
    def hash(self) -> str:
        """Identifies the split's content, wherever it lies."""
        return digest([self.images, self.labels])

    @classmethod
    def of(cls, split: Split) -> "Index":
        """Indexes the files that are new or have changed since the last run; the rest come from the cache folder."""
        memo = Memo("indexes", [INDEX_REVISION, str(split.folder.resolve()), list(split.classes), str(split.colours)])
        known = memo.get() or {}
        stamps = {name: [stamp(file) for file in split.files[name]] for name in sorted(split.files)}
        stale = [name for name in stamps if name not in known or known[name][0] != stamps[name]]
        if stale:
            pool = ThreadPoolExecutor()
            try:
                with progress(f"Indexing {split.folder}", len(stale), "image") as bar:
                    for name, entry in zip(stale, pool.map(lambda name: _inspect(split, name), stale), strict=True):
                        known[name] = [stamps[name], *entry]
                        bar.update()
            finally:
                pool.shutdown(cancel_futures=True)
                memo.put({name: known[name] for name in stamps if name in known})
        return cls(
            split,
            areas={name: dict(known[name][1]) for name in stamps},
            images={name: known[name][2] for name in stamps},
            labels={name: known[name][3] for name in stamps},
        )


def _inspect(split: Split, name: str) -> tuple[list[tuple[int, int]], str, str]:
    image_file, mask_file = split.files[name]
    height, width, _ = split.image(name).shape
    labels = split.labels(name)
    if labels.shape != (height, width):
        raise UserError(
            f"{mask_file} is {labels.shape[1]}×{labels.shape[0]}, but its image is {width}×{height}. "
            "Replace the one that is wrong."
        )
    ids, areas = (array.tolist() for array in np.unique(labels, return_counts=True))
    if strays := [label for label in ids if label not in (0, IGNORE) and label not in split.classes]:
        raise UserError(
            f"{mask_file} holds the label {strays[0]}, but {split.dataset} has only 0 (background), "
            f"{min(split.classes)} to {max(split.classes)} and {IGNORE} (ignored). Repair the mask."
        )
    present = [(int(label), area) for label, area in zip(ids, areas, strict=True) if label in split.classes]
    return present, digest(image_file.read_bytes()), digest(labels.astype("<u2").tobytes())
