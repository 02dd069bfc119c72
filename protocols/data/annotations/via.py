"""Labels from the VGG Image Annotator, versions 1 and 2: a project, or its export as JSON or CSV."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from protocols.data.annotations.base import MAX_BYTES, read_json
from protocols.data.annotations.shapes import (
    NoOutline,
    Outline,
    Picture,
    ellipse,
    packed,
    rectangle,
    stroke,
    traced,
    vertices,
)
from protocols.data.annotations.survey import Surveyed
from protocols.data.images import orientation
from protocols.data.layout import plain_name
from protocols.data.splits import EXIF_REMEDY, Pairs
from registry import UserError

Region = tuple[Mapping[str, Any], tuple[Outline, str]]
"""A region's attributes, and its outline with its fault."""


class Via(Surveyed):
    """A VIA file. It has no image sizes, so those are read from the images."""

    FORMAT = "VIA"

    def picture(self, name: str) -> Picture:
        """Refuses regions that were evidently drawn on a larger image, or that EXIF may have turned."""
        image, size = self._pairing[0][name][0], self._size(name)
        if self.options.exif == "check" and orientation(image)[0] > 1:  # only newer browsers turn images
            raise UserError(f"An EXIF tag turns {image}, and {self.path} does not say if VIA did. {EXIF_REMEDY}")
        shapes = []
        for number, (attributes, (outline, fault)) in enumerate(self._regions[name], 1):
            polygons = outline if isinstance(outline, tuple) else ()
            if polygons and all((vertices(polygon).min(axis=0) > size[::-1]).any() for polygon in polygons):
                fault = f"lies outside the image, which is {size[1]}×{size[0]}. Use the image that was labelled"
            shapes.append((f"region {number}", self._classes_of(attributes), (outline, fault)))
        return self._picture(name, size, shapes)

    def _attributes(self, name: str) -> list[Mapping[str, Any]]:
        return [attributes for attributes, _ in self._regions[name]]

    @cached_property
    def _pairing(self) -> tuple[Pairs, list[str]]:
        return self._match_listed(self._regions)

    @cached_property
    def _regions(self) -> dict[str, list[Region]]:
        regions, sizes = defaultdict(list), dict[str, Any]()
        with self._parsing(self.path):
            for name, size, region in self._csv_rows() if self.path.suffix.lower() == ".csv" else self._json_rows():
                if sizes.setdefault(name, size) != size:
                    raise UserError(f"{self.path} labels two different files called {name}. Rename or remove one.")
                regions[plain_name(name)].append(region)
        return dict(regions)

    def _json_rows(self) -> Iterator[tuple[str, Any, Region]]:
        def compact(entry: dict[str, Any]) -> Any:
            return self._region(entry["shape_attributes"], entry) if "shape_attributes" in entry else entry

        whole = read_json(self.path, object_hook=compact)
        for entry in whole if isinstance(whole, list) else whole.get("_via_img_metadata", whole).values():
            regions = entry["regions"]
            for region in regions.values() if isinstance(regions, dict) else regions:
                if not isinstance(region, tuple):
                    raise KeyError("shape_attributes")
                yield entry["filename"], entry.get("size"), region

    def _csv_rows(self) -> Iterator[tuple[str, Any, Region]]:
        csv.field_size_limit(MAX_BYTES - 1)  # one cell holds a whole polygon
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            if "region_shape_attributes" not in ((rows := csv.DictReader(file)).fieldnames or ()):
                raise ValueError("its first line does not name the columns, with commas between them")
            for row in rows:
                if shape := json.loads(row["region_shape_attributes"] or "{}"):
                    entry = {"region_attributes": json.loads(row["region_attributes"] or "{}")}
                    yield row.get("#filename") or row["filename"], row.get("file_size"), self._region(shape, entry)

    def _region(self, shape: dict[str, Any], entry: dict[str, Any]) -> Region:
        return dict(entry.get("region_attributes") or {}), traced(self._trace, shape)

    def _trace(self, shape: dict[str, Any]) -> Outline:
        if (kind := shape["name"]) in ("polygon", "polyline"):
            points = np.column_stack([shape["all_points_x"], shape["all_points_y"]])
            return (packed(points),) if kind == "polygon" else stroke(points, self.options.lines)
        if kind == "rect":
            left, top, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
            return rectangle(left, top, left + width - 1, top + height - 1)
        if kind == "circle":
            return ellipse(shape["cx"], shape["cy"], shape["r"], shape["r"])
        if kind == "ellipse":
            return ellipse(shape["cx"], shape["cy"], shape["rx"], shape["ry"], shape.get("theta", 0))
        if kind == "point":
            return stroke([(shape["cx"], shape["cy"])], self.options.lines)
        raise NoOutline(f"is of the type '{kind}', which VIA does not have. Draw it as a polygon")
