"""TIFF files that need rasterio: those with a place on the ground, no-data, many bands or deep samples."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from protocols.data.images import check_pixels
from protocols.runtime.console import log_once
from registry import UserError
from registry.extras import require

TIFF = (".tif", ".tiff")
GEO_TAGS = {33922, 34264, 34735, 42113}
"""The TIFF tags of tie points, a transformation, a coordinate system and a no-data value."""

_WARNING_FILTERS = threading.Lock()  # they are global, and the loading threads open files side by side


def needs_rasterio(file: Path) -> bool:
    """Returns whether the file is a TIFF that Pillow would misread, or strip of its place or its no-data."""
    if file.suffix.lower() not in TIFF or not file.is_file():
        return False
    with suppress(OSError, Image.DecompressionBombError), quietly(), Image.open(file) as image:
        tags = getattr(image, "tag_v2", {})
        simple = image.mode == "CMYK" or (
            set(tags.get(258, [8])) <= {1, 8} and tags.get(277, 1) == len(image.getbands())
        )
        if image.format != "TIFF" or (simple and not GEO_TAGS & set(tags)):
            upright_tiff = image.format == "TIFF" and image.mode != "CMYK" and tags.get(274, 1) == 1
            return upright_tiff and find_spec("rasterio") is not None  # a world file may still give it a place
    return True


@contextmanager
def open_tiff(file: Path, *mode: str, **options: Any) -> Iterator[Any]:
    """Calls `rasterio.open` with a bound on GDAL's block cache, and refuses complex samples."""
    try:
        rasterio = require("rasterio", "geo")
    except UserError as error:
        raise UserError(f"{file} is a GeoTIFF, or has many bands or bits. {error}") from None
    with rasterio.Env(GDAL_CACHEMAX=256 * 2**20):
        with naming_errors(file), quietly():
            dataset = rasterio.open(file.absolute(), *mode, driver="GTiff", **options)
        with dataset:
            if dataset.dtypes[0].startswith("complex"):
                raise UserError(f"{file} has complex samples, as radar does. Save their amplitude as real numbers.")
            yield dataset


@contextmanager
def naming_errors(file: object) -> Iterator[None]:
    """Turns an error of rasterio's into one that names the file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{file} cannot be used as a TIFF ({error.__cause__ or error}). Check that it is whole."
        ) from None


class LabelBands(NamedTuple):
    """A mask as a TIFF stores it.

    Attributes:
        samples: `(H, W, 1 or 3)` values.
        absent: `(H, W)` bool: the pixels without data.
        palette: Its colours, which are all black if it has none.
        nodata: NaN if the file marks no-data without a value, and None if the absent pixels are merely transparent.
        merged: Whether it has a band for each object.
    """

    samples: np.ndarray
    absent: np.ndarray
    palette: np.ndarray
    nodata: float | None
    merged: bool = False


def read_label_bands(file: Path, *, scene: bool) -> LabelBands:
    """Reads a mask of one band, of colours, or with a band for each object."""
    with open_tiff(file) as dataset, naming_errors(file):
        check_pixels(file, dataset.width * dataset.height, scene=scene)
        roles = [role.name for role in dataset.colorinterp]
        count = dataset.count - (roles[-1] == "alpha")
        if not dataset.subdatasets and (count == 1 or roles[:count] == ["red", "green", "blue"]):
            samples = dataset.read(list(range(1, count + 1))).transpose(1, 2, 0)
            absent = dataset.dataset_mask() == 0
            # Four bands are marked as RGBA by default. If labels lie under the "transparent" pixels, they are not that.
            if count == dataset.count or (samples[absent] == samples[absent][:1]).all():
                palette = [*dataset.colormap(1).values()] if roles[0] == "palette" else [[0] * 4]
                nodata = None if count < dataset.count else np.nan if dataset.nodata is None else dataset.nodata
                return LabelBands(samples, absent, np.array(palette, np.uint8)[:, :3], nodata)
        if not dataset.subdatasets and (merged := _merged(dataset)):
            log_once("Masks with several bands are read as having one for each object, and the bands are merged.")
            return merged
        raise UserError(
            f"{file} has {dataset.count * max(1, len(dataset.subdatasets))} bands or pages, which are not simply one "
            "for each object. Merge them into one band of class ids."
        )


def _merged(dataset: Any) -> LabelBands | None:
    """Lays the bands over each other. Returns None if they disagree, or cover all, as a band for each class does."""
    samples, absent = np.zeros(dataset.shape, dataset.dtypes[0]), np.ones(dataset.shape, bool)
    for band in map(dataset.read, dataset.indexes):
        missing = (band == dataset.nodata) | np.isnan(band)
        marked = (band != 0) & ~missing
        if (marked & (samples != 0) & (samples != band)).any():
            return None
        samples[marked] = band[marked]
        absent &= missing
    if samples.all(where=~absent if dataset.nodata != 0 else True) and samples.any():
        return None
    nodata = np.nan if dataset.nodata is None else dataset.nodata
    return LabelBands(samples[..., None], absent, np.zeros((1, 3), np.uint8), nodata, merged=True)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences warnings, one thread at a time."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        yield
