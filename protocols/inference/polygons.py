"""Traces a georeferenced class map into GeoJSON features, as RFC 7946 has them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from protocols.data.rasters import Raster
from protocols.data.tiffs import open_tiff
from protocols.inference.classes import MapClass
from registry import UserError

LONGITUDE_LATITUDE = "EPSG:4326"
LONGEST_EDGE = 256
"""In pixels. A straight edge bends in longitude and latitude, and a long one would cut across its neighbours."""


def check_place(raster: Raster) -> None:
    """Refuses a scene whose pixels have no longitude and latitude."""
    crs = raster.geo.get("crs")
    if not (crs and "transform" in raster.geo and (crs.is_geographic or crs.is_projected)):
        raise UserError(
            f"{raster.name} has no map CRS with a geotransform, which polygons need. Give a GeoTIFF that has both "
            "(gdalwarp makes one from control points), or drop --polygons."
        )


def features(file: Path, classes: Sequence[MapClass]) -> Iterator[dict[str, Any]]:
    """Yields a feature for each region of a class in a GeoTIFF map. Pixels that share only a corner are apart."""
    import rasterio.features
    import rasterio.warp
    from rasterio._err import CPLE_BaseError

    names = {each.value: each.name for each in classes}
    with open_tiff(file) as dataset:
        band, longest = rasterio.band(dataset, 1), LONGEST_EDGE * min(dataset.res)
        traced = rasterio.features.shapes(band, mask=band, connectivity=4)  # a band is read line by line
        regions = ((shape["coordinates"], int(value)) for shape, value in traced if value in names)
        while batch := list(islice(regions, 1000)):
            shapes = [
                {"type": "Polygon", "coordinates": [_densified(ring, longest) for ring in rings]} for rings, _ in batch
            ]
            try:
                placed = rasterio.warp.transform_geom(dataset.crs, LONGITUDE_LATITUDE, shapes)
            except CPLE_BaseError as error:
                raise UserError(f"{file} has no longitude and latitude ({error}). Drop --polygons.") from None
            for shape, (_, value) in zip(placed, batch, strict=True):
                properties = {"value": value, "class": names[value]}
                yield {"type": "Feature", "properties": properties, "geometry": _right_handed(shape)}


def _densified(ring: Sequence[Sequence[float]], longest: float) -> list[list[float]]:
    points = np.array(ring)
    parts = np.ceil(np.hypot(*np.diff(points, axis=0).T) / longest)
    corners = np.concatenate([[0], parts.cumsum()])
    return np.column_stack([np.interp(np.arange(corners[-1] + 1), corners, axis) for axis in points.T]).tolist()


def _right_handed(shape: dict[str, Any]) -> dict[str, Any]:
    """Turns outlines anticlockwise and holes clockwise. A polygon that crosses the antimeridian comes in parts."""
    for rings in shape["coordinates"] if shape["type"] == "MultiPolygon" else [shape["coordinates"]]:
        for index, ring in enumerate(rings):
            x, y = (np.array(ring) - ring[0]).T
            if (x[:-1] @ y[1:] > x[1:] @ y[:-1]) != (index == 0):
                rings[index] = ring[::-1]
    return shape
