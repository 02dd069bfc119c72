"""Labels from a COCO instances file.

Vertices are truncated, and each polygon is filled by OpenCV. The COCO benchmark follows FPTrans's rule, the only one
that is published in full: a later annotation covers an earlier one, and crowds are background. In a user's file,
every class keeps all its pixels, so classes may overlap.
"""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from protocols.data.images import MAX_PIXELS
from protocols.data.layout import image_files, plain_name
from protocols.data.splits import Pairs, Split, unpaired
from registry import IGNORE, UserError
from registry.errors import cause_of
from registry.storage import DiskCache, digest, stamp

MAX_BYTES = 2 * 2**30
MAX_COORDINATE = 10**6
OTHER_FORMATS = "LabelMe, VIA, YOLO and GeoJSON labels are not supported. Export them as masks or as COCO instances."


class Shape(NamedTuple):
    """An annotation.

    Attributes:
        id: Its id, for messages.
        image: Its image's id.
        category: Its category's id.
        outline: Its polygons as the bytes of int32 x, y pairs, or else its run-length code.
        fault: Why it cannot be drawn, if it cannot.
    """

    id: Any
    image: Any
    category: Any
    outline: tuple[bytes, ...] | dict[str, Any]
    fault: str = ""


class Picture(NamedTuple):
    """An image's size, and its shapes in file order."""

    height: int
    width: int
    shapes: list[Shape]


class Instances:
    """An instances file. Its outline is kept in the cache folder, so it is parsed only when labels are needed.

    Only the `published` rule leaves crowds out, as annotation tools mark any run-length mask as a crowd.
    """

    def __init__(self, file: Path, *, published: bool = True) -> None:
        self.file, self.published = file, published
        self._lock = threading.Lock()
        self._parsed: tuple[dict[Any, str], dict[str, Picture]] | None = None

    @cached_property
    def _outline(self) -> dict[str, Any]:
        memo = DiskCache(
            "instances", [str(self.file.resolve()), stamp(self.file), "published" if self.published else "own"]
        )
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
        if not self.published:  # the classes that are left out erase nothing, and small shapes lie on large ones
            shapes = [shape for shape in shapes if categories[shape.category] in ids]
            if len(ids) > 1:  # an episode draws one class, and then the order does not matter
                shapes.sort(key=lambda shape: -self._area(shape, name, height, width))
        labels = np.zeros((height, width), np.uint16)
        for shape in shapes:
            label = ids.get(categories[shape.category], 0)
            if label and shape.fault:
                raise UserError(
                    f"{self.file}: annotation {shape.id}, a '{categories[shape.category]}' in {name}, {shape.fault}, "
                    "or leave that category out of the classes."
                )
            if isinstance(shape.outline, dict):
                labels[self._decode(shape.outline, name, height, width)] = label
            else:
                for polygon in shape.outline:
                    cv2.fillPoly(labels, [_vertices(polygon)], label)
        return labels

    def names_in(self, name: str) -> set[str]:
        """Returns the categories that have a shape in that image."""
        categories, pictures = self._contents()
        return {categories[shape.category] for shape in pictures[name].shapes}

    def _area(self, shape: Shape, name: str, height: int, width: int) -> float:
        if isinstance(shape.outline, dict):
            return float(self._decode(shape.outline, name, height, width).sum())
        return sum(cv2.contourArea(_vertices(polygon)) for polygon in shape.outline)

    def _decode(self, code: dict[str, Any], name: str, height: int, width: int) -> np.ndarray:
        from pycocotools import mask

        try:
            counts = code["counts"] if isinstance(code["counts"], list) else _run_lengths(code["counts"])
            if list(code["size"]) != [height, width] or sum(counts) != height * width or min(counts) < 0:
                raise ValueError  # pycocotools would leave the rest of the mask as it found the memory
            return mask.decode(mask.frPyObjects(code | {"counts": counts}, height, width)).astype(bool)
        except (KeyError, ValueError, TypeError, OverflowError):
            raise UserError(f"{self.file} has a run-length mask that does not fit {name}. Export it again.") from None

    def _contents(self) -> tuple[dict[Any, str], dict[str, Picture]]:
        with self._lock:
            self._parsed = self._parsed or self._parse()
            return self._parsed

    def _parse(self) -> tuple[dict[Any, str], dict[str, Picture]]:
        if self.file.stat().st_size > MAX_BYTES:
            raise UserError(f"{self.file} is larger than {MAX_BYTES // 2**30} GiB, which is the limit. Divide it.")
        if tuple(map(int, cv2.__version__.split(".")[:2])) < (4, 11):
            raise UserError(
                f"OpenCV {cv2.__version__} fills polygons differently from later releases, so the masks and the "
                "episodes would differ. Upgrade every opencv-python package in the environment to 4.11 or later."
            )
        try:
            whole = json.loads(self.file.read_bytes(), object_hook=self._compact)
            if not isinstance(whole, dict) or not whole.keys() & {"annotations", "categories"}:
                raise UserError(f"{self.file} is not a COCO instances file. {OTHER_FORMATS}")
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
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            remedy = "Export it again." if self.file.suffix.lower() == ".json" else OTHER_FORMATS
            raise UserError(f"{self.file} is not a whole COCO instances file ({cause}). {remedy}") from None
        return categories, {names[number]: picture for number, picture in pictures.items() if picture.shapes}

    def _compact(self, entry: dict[str, Any]) -> Any:
        """Packs each annotation as it is parsed. As lists of floats, COCO's would take several gigabytes."""
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        if entry.get("iscrowd") not in (None, 0, "0") and self.published:
            return None
        outline, fault = entry.get("segmentation") or [[]], ""
        if not isinstance(outline, dict):
            try:
                polygons = outline if isinstance(outline[0], list) else [outline]
                outline = tuple(self._packed(polygon) for polygon in polygons if polygon)
                fault = "" if outline else "has no segmentation. Export masks or polygons, not boxes"
            except (ValueError, TypeError, OverflowError) as error:
                outline, fault = (), f"has a malformed polygon ({cause_of(error)}). Correct or remove it"
        return Shape(entry.get("id", "without an id"), entry["image_id"], entry["category_id"], outline, fault)

    def _packed(self, polygon: list[Any]) -> bytes:
        numbers = np.array(polygon, float).ravel()
        if not (largest := np.abs(numbers).max()) <= MAX_COORDINATE:
            raise ValueError("a coordinate is null, or far outside any image")
        if len(numbers) % 2:
            raise ValueError("it has an odd number of coordinates")
        if not self.published and len(numbers) < 6:  # COCO itself has a few of these
            raise ValueError("it has fewer than three points")
        if not self.published and largest < 1.5:
            raise ValueError("its coordinates run from 0 to 1, and are not pixels")
        return numbers.astype(np.int32).tobytes()


def _run_lengths(text: str) -> list[int]:
    """Unpacks COCO's compressed runs: signed numbers, five bits to a letter, each less the run two before it."""
    lengths, number, bits = list[int](), 0, 0
    for letter in (ord(character) - 48 for character in text):
        number, bits = number | (letter & 31) << bits, bits + 5
        if not letter & 32:
            lengths.append(number - (bool(letter & 16) << bits) + (lengths[-2] if len(lengths) > 2 else 0))
            number = bits = 0
    return lengths


def _vertices(polygon: bytes) -> np.ndarray:
    return np.frombuffer(polygon, np.int32).reshape(-1, 2)


@dataclass(frozen=True)
class InstanceSplit(Split):
    """Images whose labels are drawn from an instances file, in which the classes go by name."""

    instances: Instances

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: label for label, name in self.classes.items()}

    @property
    def reading(self) -> list[Any]:
        """Includes the rule for drawing."""
        return [*super().reading, self.instances.published]

    def describe(self, label: int) -> str:
        """Classes are drawn from shapes."""
        return {0: "no shape", IGNORE: "none"}.get(label, "shapes")

    def labels(self, name: str) -> np.ndarray:
        """Returns `(H, W)` class ids."""
        return self.instances.draw(name, self._ids)

    def labels_of(self, name: str, classes: Collection[int]) -> np.ndarray:
        """Draws only those classes. Under the published rule, the others still cover them."""
        return self.instances.draw(name, {self.classes[label]: label for label in classes})

    def summary(self, name: str, labels: np.ndarray) -> tuple[dict[int, int], str]:
        """Counts each class's own pixels, those under another class included."""
        visible = super().summary(name, labels)
        present = sorted(self._ids[category] for category in self.instances.names_in(name) & self._ids.keys())
        if self.instances.published or len(present) < 2:
            return visible
        areas, digests = {}, [visible[1]]
        for label in present:
            if area := int(np.count_nonzero(layer := self.labels_of(name, [label]))):
                areas[label] = area
                digests.append(digest(layer.astype("<u2").tobytes()))
        return visible if areas == visible[0] else (areas, digest(digests))
