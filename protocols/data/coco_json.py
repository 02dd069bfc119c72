"""Labels from a COCO instances file."""

import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from protocols.data.annotations.base import Annotations, read_json
from protocols.data.annotations.shapes import NoOutline, Outline, Picture, Shape, packed, traced
from protocols.data.layout import plain_name
from protocols.data.splits import Pairs
from registry import UserError
from registry.storage import DiskCache, stamp

FORMATS = "Shapes are read from COCO instances, LabelMe, YOLO segmentation, VIA 1 or 2, GeoJSON and shapefiles."


class Instances(Annotations):
    """An instances file. Its outline is kept in the cache folder, so it is parsed only when labels are needed.

    Only the `published` rule leaves crowds out, as annotation tools mark any run-length mask as a crowd.
    """

    FORMAT = "COCO instances"

    def __init__(self, path: Path, folder: Path = Path(), *, published: bool = True) -> None:
        super().__init__(path, folder, published=published)
        self._lock = threading.Lock()
        self._parsed: tuple[dict[Any, str], dict[str, Picture]] | None = None

    @cached_property
    def _outline(self) -> dict[str, Any]:
        memo = DiskCache(
            "instances", [str(self.path.resolve()), stamp(self.path), "published" if self.published else "own"]
        )
        if (outline := memo.get()) is None:
            categories, pictures = self._contents()
            used = {shape.category for picture in pictures.values() for shape in picture.shapes}
            names = [name for category, name in sorted(categories.items()) if category in used]
            memo.put(outline := {"categories": names, "images": list(pictures)})
        return outline

    @property
    def categories(self) -> list[str]:
        """They are in id order."""
        return self._outline["categories"]

    def matches(self) -> tuple[Pairs, list[str]]:
        """Images go by the name that the file gives them."""
        return self._match_listed(self._outline["images"])

    def picture(self, name: str) -> Picture:
        """Returns the image's annotations."""
        categories, pictures = self._contents()
        shapes = pictures[name].shapes
        named = [Shape(f"annotation {each.id}", categories[each.category], each.outline, each.fault) for each in shapes]
        return pictures[name]._replace(shapes=named)

    def _contents(self) -> tuple[dict[Any, str], dict[str, Picture]]:
        """Returns the name of each category id, and the pictures, whose shapes still go by those ids."""
        with self._lock:
            self._parsed = self._parsed or self._parse()
            return self._parsed

    def _parse(self) -> tuple[dict[Any, str], dict[str, Picture]]:
        with self._parsing(self.path):
            whole = read_json(self.path, object_hook=self._compact)
            if not isinstance(whole, dict) or not whole.keys() & {"annotations", "categories"}:
                raise UserError(f"{self.path} is in no known format. {FORMATS} Export one of those, or masks.")
            categories = {each["id"]: str(each["name"]) for each in whole["categories"]}
            pictures = {
                each["id"]: Picture(
                    self.path, plain_name(each["file_name"]), int(each["height"]), int(each["width"]), []
                )
                for each in whole["images"]
            }
            names = {picture.name for picture in pictures.values()}
            if len(names) < len(whole["images"]) or len(categories) < len(whole["categories"]):
                raise ValueError("two images or categories share an id or a file name")
            for entry in filter(None, whole["annotations"]):
                image, shape = entry if isinstance(entry, tuple) else (entry["image_id"], entry["category_id"])
                if image not in pictures or shape.category not in categories:
                    raise ValueError(f"it does not list image {image!r} or category {shape.category!r}")
                pictures[image].shapes.append(shape)
            sorted(categories)
        return categories, {picture.name: picture for picture in pictures.values() if picture.shapes}

    def _compact(self, entry: dict[str, Any]) -> Any:
        """Packs each annotation as it is parsed. As lists of floats, COCO's would take several gigabytes."""
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        if entry.get("iscrowd") not in (None, 0, "0") and self.published:
            return None
        outline = traced(self._trace, entry.get("segmentation") or [[]])
        return entry["image_id"], Shape(entry.get("id", "without an id"), entry["category_id"], *outline)

    def _trace(self, segmentation: Any) -> Outline:
        if isinstance(segmentation, dict):
            return segmentation
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        if not (outline := tuple(packed(polygon, strict=not self.published) for polygon in polygons if polygon)):
            raise NoOutline("has no segmentation. Export masks or polygons, not boxes")
        return outline
