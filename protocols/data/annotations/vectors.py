"""Labels from GeoJSON files and shapefiles: on the ground over GeoTIFFs, or in pixels over other images.

On the ground, a pixel belongs to a polygon that holds its centre, as GDAL and QGIS have it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from protocols.data.annotations.base import read_json
from protocols.data.annotations.shapes import Outline, Picture, encoded, line_width, packed, traced, vertices
from protocols.data.annotations.survey import Surveyed
from protocols.data.images import check_pixels
from protocols.data.layout import without_extension
from protocols.data.splits import Pairs
from protocols.data.tiffs import TIFF, open_tiff, quietly
from registry import UserError
from registry.extras import require
from registry.storage import stamp

SIDECARS = (".dbf", ".shx", ".prj", ".cpg")
SHAPEFILE_START = (9994).to_bytes(4)


class Layer(NamedTuple):
    """A file's features.

    Attributes:
        tree: Their geometries, in a spatial index.
        attributes: Those of each.
        crs: The coordinate system that the file declares, as text.
    """

    tree: Any
    attributes: list[Mapping[str, Any]]
    crs: str | None


class Vectors(Surveyed):
    """One file for all the images, which finds them by their place, or a folder with a file for each image."""

    FORMAT = "GeoJSON or shapefile"
    SUFFIXES = (".geojson", ".shp", ".json")

    def picture(self, name: str) -> Picture:
        """Each class is one run-length mask, as polygons may have holes."""
        size, placed, features = self._features(name)
        check_pixels(self.images[name], size[0] * size[1], scene=True)
        by_class = defaultdict(list)
        for attributes, geometry in features:
            for category in self._classes_of(attributes) or [""]:
                by_class[category].append(geometry)
        shapes = [
            ("a feature", [category] if category else [], traced(self._trace, geometries, size, placed))
            for category, geometries in by_class.items()
        ]
        return self._picture(name, size, shapes)

    def _attributes(self, name: str) -> list[Mapping[str, Any]]:
        return [attributes for attributes, _ in self._features(name)[2]]

    @cached_property
    def _pairing(self) -> tuple[Pairs, list[str]]:
        if self.path.is_dir():
            return super()._pairing
        tiffs = {name: (image, self.path) for name, image in self.images.items() if image.suffix.lower() in TIFF}
        return (tiffs, []) if tiffs else super()._pairing

    def _image_of(self, name: str, file: Path) -> str | None:
        return super()._image_of(name, file) or self._by_own_words.get(name)

    @cached_property
    def _by_own_words(self) -> dict[str, str]:
        """Pairs names by the words in which they differ from their fellows: `RGB_img7.tif` and `roofs_img7.geojson`."""
        images = _own_words({name: without_extension(name) for name in self.images})
        files = _own_words({name: name.rpartition(".")[0] for name in self._label_files})
        return {name: images[words] for words, name in files.items() if words in images}

    @cached_property
    def _other_stamps(self) -> Any:
        shapefiles = (file for file in self._label_files.values() if file.suffix.lower() == ".shp")
        return [stamp(part) for file in shapefiles for part in _sidecars(file).values()]

    def _features(self, name: str) -> tuple[tuple[int, int], bool, list[tuple[Mapping[str, Any], Any]]]:
        """Returns an image's size, whether it has a place, and the features on it with their geometries in pixels."""
        shapely, (image, file) = require("shapely", "geo"), self._pairing[0][name]
        layer, place = self._only_layer if self.path.is_file() else self._read(file), None
        if image.suffix.lower() in TIFF:
            with open_tiff(image) as dataset:
                place = None if dataset.transform.is_identity else (dataset.crs, dataset.transform)
                size = dataset.shape
        else:
            size = self._size(name)
        shared = self.path.is_file() and len(self._pairing[0]) > 1
        if not layer.attributes or (shared and not place and image.stem != file.stem):
            return size, False, []
        frame = shapely.box(0, 0, size[1], size[0])
        if place:
            numbers, geometries = _in_pixels(layer, file, frame, *place)
        else:
            numbers, geometries = np.arange(len(layer.attributes)), layer.tree.geometries
            left, top, right, bottom = shapely.total_bounds(geometries)
            if layer.crs or 0 < max(right - left, bottom - top) < 1.5:
                raise UserError(f"{file} has map coordinates, but {image} has no place. Save the image as a GeoTIFF.")
        inside = shapely.intersects(shapely.envelope(geometries), frame)
        if not (shared or inside.any()):
            raise UserError(
                f"No feature of {file} lies on {image}. Check that they belong together, and that each names its "
                "coordinate system."
            )
        features = zip(numbers[inside], geometries[inside], strict=True)
        return size, bool(place), [(layer.attributes[number], geometry) for number, geometry in features]

    def _trace(self, geometries: list[Any], size: tuple[int, int], placed: bool) -> Outline:
        shapely, polygons = require("shapely", "geo"), []
        for part in shapely.get_parts(shapely.get_parts(geometries)):  # a collection may hold multipolygons
            if part.geom_type == "Polygon":
                polygons.append(part)
            elif part.geom_type == "LineString" and self.options.lines == "fill":
                polygons.append(shapely.Polygon(part.coords))
            else:
                polygons.append(part.buffer(line_width(self.options.lines) / 2))
        mask = np.zeros(size, np.uint8)
        if placed:
            with quietly():
                require("rasterio.features", "geo").rasterize(polygons, out=mask)
        else:
            for rings in map(shapely.get_rings, polygons):
                cv2.fillPoly(mask, [vertices(packed(shapely.get_coordinates(ring))) for ring in rings], 1)
        return encoded(mask)

    @cached_property
    def _only_layer(self) -> Layer:
        return self._read(self.path)

    def _read(self, file: Path) -> Layer:
        shapely = require("shapely", "geo")
        with self._parsing(file):
            try:
                features, crs = _read_shapefile(file) if file.suffix.lower() == ".shp" else _read_geojson(file)
                drawn = [(row, geometry) for row, geometry in features if geometry and not geometry.is_empty]
            except shapely.errors.ShapelyError as error:
                raise ValueError(error) from None
            geometries = shapely.force_2d(np.array([geometry for _, geometry in drawn], object))
            if not np.isfinite(shapely.get_coordinates(geometries)).all():
                raise ValueError("a coordinate is null")
        return Layer(shapely.STRtree(geometries), [row for row, _ in drawn], crs)


def _read_geojson(file: Path) -> tuple[list[tuple[Mapping[str, Any], Any]], str | None]:
    shape = require("shapely.geometry", "geo").shape

    def compact(entry: dict[str, Any]) -> Any:
        if entry.get("type") != "Feature":
            return entry
        return dict(entry.get("properties") or {}), entry["geometry"] and shape(entry["geometry"])

    whole = read_json(file, object_hook=compact)
    features = whole["features"] if isinstance(whole, dict) else whole if isinstance(whole, list) else [whole]
    if not all(isinstance(feature, tuple) for feature in features):
        raise ValueError("an entry is no Feature")
    if not (crs := isinstance(whole, dict) and whole.get("crs")):
        return features, None
    # Only a code is handed on, as GDAL would follow a path or a link.
    if not (code := re.search(r"CRS:?84$|(EPSG|ESRI)\b.*?(\d+)$", name := crs["properties"]["name"], re.I)):
        raise UserError(f"{file} has the coordinate system '{name}'. Export it with an EPSG code.")
    return features, f"{code[1].upper()}:{code[2]}" if code[1] else "EPSG:4326"


def _read_shapefile(file: Path) -> tuple[list[tuple[Mapping[str, Any], Any]], str | None]:
    pyogrio, shapely = require("pyogrio", "geo"), require("shapely", "geo")
    if missing := [suffix for suffix in SIDECARS[:2] if suffix not in _sidecars(file)]:
        raise UserError(f"{file} has no {missing[0]} file beside it. Copy all the files of its name.")
    with file.open("rb") as stream:
        if stream.read(4) != SHAPEFILE_START:  # GDAL would try its other formats, some of which follow links
            raise ValueError("it does not start as a shapefile does")
    try:
        with quietly():
            header, _, geometries, columns = pyogrio.raw.read(file.absolute())
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(error) from None
    table = dict(zip(header["fields"], (column.tolist() for column in columns), strict=True))
    rows = ({key: column[number] for key, column in table.items()} for number in range(len(geometries)))
    return list(zip(rows, shapely.from_wkb(geometries, on_invalid="fix"), strict=True)), header["crs"]


def _sidecars(file: Path) -> dict[str, Path]:
    """Returns the other files of a shapefile, by their extension in lower case."""
    files = {suffix: file.with_suffix(suffix.upper() if file.suffix.isupper() else suffix) for suffix in SIDECARS}
    return {suffix: part for suffix, part in files.items() if part.is_file()}


def _in_pixels(layer: Layer, file: Path, frame: Any, crs: Any, transform: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of the features near an image with that place, and their geometries in its pixels."""
    shapely, rasterio, warp = (require(module, "geo") for module in ("shapely", "rasterio", "rasterio.warp"))

    def moved(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
        return points if source == target or not len(points) else np.array(warp.transform(source, target, *points.T)).T

    def mapped(points: np.ndarray, affine: Any) -> np.ndarray:
        matrix = np.reshape(affine[:6], (2, 3))
        return points @ matrix[:, :2].T + matrix[:, 2]

    try:
        with rasterio.Env():
            own = crs
            if crs and layer.crs:
                coded = re.fullmatch(r"(EPSG|ESRI):(\d+)", layer.crs)
                own = rasterio.CRS.from_authority(*coded.groups()) if coded else rasterio.CRS.from_wkt(layer.crs)
            elif crs and file.suffix.lower() != ".shp" and np.abs(layer.tree.geometries[0].bounds).max() <= 360:
                own = rasterio.CRS.from_epsg(4326)  # GeoJSON's standard, which writers of metres do not keep to
            border = shapely.get_coordinates(shapely.segmentize(frame, frame.length / 32))
            numbers = np.sort(layer.tree.query(shapely.multipoints(moved(mapped(border, transform), crs, own))))
            geometries = layer.tree.geometries[numbers]
            return numbers, shapely.transform(geometries, lambda xy: mapped(moved(xy, own, crs), ~transform).round(6))
    except (rasterio.errors.CRSError, require("rasterio._err", "geo").CPLE_BaseError) as error:
        raise UserError(f"{file} cannot be put on its images ({error}). Export it in their coordinates.") from None


def _own_words(stems: Mapping[str, str]) -> dict[Collection[str], str]:
    """Returns the names by the words of their stems that not all share; nothing unless those tell them apart."""
    words = {name: re.split(r"[\W_]+", stem) for name, stem in stems.items()}
    common = set.intersection(*map(set, words.values())) if words else set()
    found: dict[Collection[str], str] = {tuple(w for w in own if w not in common): name for name, own in words.items()}
    return found if len(found) == len(stems) else {}
