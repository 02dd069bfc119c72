"""Labels from LabelMe, which writes a JSON file for each image. AnyLabeling writes the same."""

import base64
import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from protocols.data.annotations.base import read_json
from protocols.data.annotations.shapes import (
    NoOutline,
    Outline,
    Picture,
    ellipse,
    encoded,
    packed,
    rectangle,
    stroke,
    traced,
)
from protocols.data.annotations.survey import Surveyed
from protocols.data.images import check_pixels
from protocols.data.layout import plain_name

LINE_WIDTH = 10
"""The width at which LabelMe's own converters draw lines and points."""


class LabelMe(Surveyed):
    """A folder of LabelMe files, or one of them."""

    FORMAT = "LabelMe"
    SUFFIXES = (".json",)

    def picture(self, name: str) -> Picture:
        """The size is the one that was labelled, so that an image which was resized since is noticed."""
        with self._parsing(file := self._pairing[0][name][1]):
            content = read_json(file)
            size = int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0)
            size = size if all(size) else self._size(name)
            check_pixels(file, size[0] * size[1], scene=True)
            shapes = [
                (f"shape {number}", self._classes_of(shape), traced(self._trace, shape, size))
                for number, shape in enumerate(content["shapes"], 1)
            ]
        return self._picture(name, size, shapes)

    def _attributes(self, name: str) -> list[Mapping[str, Any]]:
        with self._parsing(file := self._pairing[0][name][1]):
            return [{"label": shape["label"]} for shape in read_json(file)["shapes"]]

    def _image_of(self, name: str, file: Path) -> str | None:
        # The file's name comes first: renaming both files leaves the old name in imagePath.
        return super()._image_of(name, file) or self._find(plain_name(str(self._entry(file, "imagePath"))))

    def _holds_labels(self, file: Path) -> bool:
        return bool(self._entry(file, "shapes"))

    def _entry(self, file: Path, key: str) -> Any:
        with self._parsing(file):
            return content.get(key) if isinstance(content := read_json(file), dict) else None

    def _trace(self, shape: dict[str, Any], size: tuple[int, int]) -> Outline:
        kind, points = shape.get("shape_type") or "polygon", shape["points"]
        if kind == "rectangle" and len(points) == 2:
            return rectangle(*points[0], *points[1])
        if kind in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
            return (packed(points),)
        if kind == "circle":
            centre, rim = points
            return ellipse(centre[0], centre[1], radius := math.dist(centre, rim), radius)
        if kind in ("line", "linestrip", "point"):
            return stroke(points, self.options.lines or LINE_WIDTH)
        if kind == "mask":
            canvas = Image.new("L", size[::-1])
            with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
                canvas.paste(patch.convert("L"), (int(points[0][0]), int(points[0][1])))
            return encoded((np.asarray(canvas) > 0).view(np.uint8))
        raise NoOutline(f"is of the type '{kind}', which has no area. Draw it as a polygon")
