"""Labels from a COCO instances file.

They are drawn by FPTrans's rule, the only one that is published in full: vertices are truncated, each polygon is filled
by OpenCV, a later annotation covers an earlier one, and crowds are background.
"""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from protocols.data.layout import image_files, plain_name, unpaired
from protocols.images import MAX_PIXELS
from protocols.splits import Pairs, Split
from registry import UserError
from registry.storage import Memo, stamp

MAX_BYTES = 2 * 2**30


class Shape(NamedTuple):
    """An annotation: its polygons as the bytes of int32 x, y pairs, or else its run-length code."""

    image: Any
    category: Any
    outline: tuple[bytes, ...] | dict[str, Any]


class Picture(NamedTuple):
    """An image's size, and its shapes in file order."""

    height: int
    width: int
    shapes: list[Shape]


class Instances:
    """An instances file. Its outline is kept in the cache folder, so it is parsed only when labels are needed.

    Annotation tools mark any run-length mask as a crowd, so users' files are read with their `crowds`.
    """

    def __init__(self, file: Path, *, crowds: bool = False) -> None:
        self.file, self.crowds = file, crowds
        self._lock = threading.Lock()
        self._parsed: tuple[dict[Any, str], dict[str, Picture]] | None = None

    @cached_property
    def _outline(self) -> dict[str, Any]:
        memo = Memo("instances", [str(self.file.resolve()), stamp(self.file), self.crowds])
        if (outline := memo.get()) is None:
            categories, pictures = self._contents()
            used = {shape.category for picture in pictures.values() for shape in picture.shapes}
            names = [name for category, name in sorted(categories.items()) if category in used]
            memo.put(outline := {"categories": names, "images": list(pictures)})
        return outline

    @property
    def categories(self) -> list[str]:
        """The names of the categories that have a shape, in id order."""
        return self._outline["categories"]

    def files(self, folder: Path, *, skip: bool) -> Pairs:
        """The images in that folder that have a shape, by the name that the file gives them."""
        present = image_files(folder, deep=True)
        loose = defaultdict(list)  # tools write absolute paths, and copies change the case of extensions
        for name, file in present.items():
            loose[name.rpartition("/")[2].lower()].append(file)
        found, faults = {}, []
        for name in self._outline["images"]:
            matches = [present[name]] if name in present else loose.get(name.rpartition("/")[2].lower(), [])
            if len(matches) == 1:
                found[name] = matches[0], self.file
            else:
                faults.append(f"{self.file} has labels for {name}, but {folder} has no one image of that name")
        unpaired(faults, skip=skip)
        if not found:
            raise UserError(f"{self.file} has a segmentation for no image in {folder}. Check both paths.")
        if twice := [file for file, count in Counter(image for image, _ in found.values()).items() if count > 1]:
            raise UserError(f"{self.file} has two images that could be {twice[0]}. Give the folder above it.")
        return found

    def draw(self, name: str, ids: Mapping[str, int]) -> np.ndarray:
        """An image's `(H, W)` uint16 labels, given the id of each category's name. Other categories are background."""
        categories, pictures = self._contents()
        height, width, shapes = pictures[name]
        if not 0 < height * width <= MAX_PIXELS or height < 0:
            raise UserError(
                f"{self.file} gives {name} as {width}×{height}, but images may have from 1 to {MAX_PIXELS:,} pixels. "
                "Correct the size, or cut the image into tiles."
            )
        labels = np.zeros((height, width), np.uint16)
        for shape in shapes:
            label = ids.get(categories[shape.category], 0)
            if label and not shape.outline:
                raise UserError(
                    f"{self.file}: a '{categories[shape.category]}' in {name} has no segmentation. Export masks or "
                    "polygons, not boxes, or leave that category out of the classes."
                )
            if isinstance(shape.outline, dict):
                labels[self._decode(shape.outline, name, height, width)] = label
            else:
                for polygon in shape.outline:
                    cv2.fillPoly(labels, [np.frombuffer(polygon, np.int32).reshape(-1, 2)], label)
        return labels

    def _decode(self, code: dict[str, Any], name: str, height: int, width: int) -> np.ndarray:
        from pycocotools import mask

        try:
            if list(code["size"]) != [height, width]:
                raise ValueError
            if isinstance(code["counts"], list):
                if sum(code["counts"]) != height * width:
                    raise ValueError
                code = mask.frPyObjects(code, height, width)
            return mask.decode(code).astype(bool)
        except (KeyError, ValueError, TypeError, OverflowError):
            raise UserError(f"{self.file} has a run-length mask that does not fit {name}. Export it again.") from None

    def _contents(self) -> tuple[dict[Any, str], dict[str, Picture]]:
        with self._lock:
            self._parsed = self._parsed or self._parse()
            return self._parsed

    def _parse(self) -> tuple[dict[Any, str], dict[str, Picture]]:
        if self.file.stat().st_size > MAX_BYTES:
            raise UserError(f"{self.file} is larger than {MAX_BYTES // 2**30} GiB, which is the limit. Divide it.")
        try:
            whole = json.loads(self.file.read_bytes(), object_hook=self._compact)
            categories = {each["id"]: str(each["name"]) for each in whole["categories"]}
            names = {each["id"]: plain_name(each["file_name"]) for each in whole["images"]}
            if len(set(names.values())) < len(whole["images"]) or len(categories) < len(whole["categories"]):
                raise ValueError("two images or categories share an id or a file name")
            pictures = {each["id"]: Picture(int(each["height"]), int(each["width"]), []) for each in whole["images"]}
            for shape in filter(None, whole["annotations"]):
                if shape.image not in pictures or shape.category not in categories:
                    raise ValueError(f"it does not list image {shape.image!r} or category {shape.category!r}")
                pictures[shape.image].shapes.append(shape)
            sorted(categories)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{self.file} is not a whole COCO instances file ({cause}). Export it again.") from None
        return categories, {names[number]: picture for number, picture in pictures.items() if picture.shapes}

    def _compact(self, entry: dict[str, Any]) -> Any:
        """Packs each annotation as it is parsed. As lists of floats, COCO's would take several gigabytes."""
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        if entry.get("iscrowd") not in (None, 0, "0") and not self.crowds:
            return None
        outline = entry.get("segmentation") or [[]]
        if not isinstance(outline, dict):
            polygons = outline if isinstance(outline[0], list) else [outline]
            outline = tuple(
                np.array(each, float).astype(np.int32).reshape(-1, 2).tobytes() for each in polygons if each
            )
        return Shape(entry["image_id"], entry["category_id"], outline)


@dataclass(frozen=True)
class InstanceSplit(Split):
    """Images whose labels are drawn from an instances file, in which the classes go by name."""

    instances: Instances

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: label for label, name in self.classes.items()}

    def labels(self, name: str) -> np.ndarray:
        """`(H, W)` class ids."""
        return self.instances.draw(name, self._ids)
