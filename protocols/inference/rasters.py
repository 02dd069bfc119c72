"""An image of any size, depth and number of bands, read by window as 8-bit RGB."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image
from pydantic import PositiveInt

from protocols.images import read_image
from registry import UserError
from registry.extras import require
from registry.records import Record

MAX_SIDE = 200_000
GEO_TAGS = {33922, 34264, 34735, 42113}
"""The TIFF tags of tie points, a transformation, a coordinate system and a no-data value."""


class Window(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Reading(Record):
    """How samples become colours.

    Attributes:
        bands: Those to show as red, green and blue, from 1; or the one to show as grey.
        range: The values that become black and white. By default, 8-bit samples stay as they are, and each band of a
            deeper image is stretched between its 2nd and 98th percentiles.
    """

    bands: tuple[PositiveInt, ...] | None = None
    range: tuple[float, float] | None = None


class Raster(ABC):
    """Pixels, and which of them hold data.

    Attributes:
        name: For messages.
        shape: Its height and width.
        geo: What rasterio needs to place another file on the same ground; empty if it has no place.
    """

    def __init__(self, name: str, shape: tuple[int, int], reading: Reading, depth: np.dtype) -> None:
        self.name, self.shape, self.geo = name, shape, dict[str, Any]()
        self._range, self._plain = reading.range, depth == np.uint8 and reading.range is None
        if reading.range and reading.range[0] >= reading.range[1]:
            raise UserError("--range takes the value of black, then a higher one for white. Swap them.")

    @property
    def whole(self) -> Window:
        """All of it."""
        return Window(0, 0, *self.shape)

    def read(self, window: Window, longest: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """`(H, W, 3)` uint8 pixels, black where the `(H, W)` bool is false; shrunk to the `longest` side, if any."""
        samples, valid = self._valid_samples(window, longest)
        if not self._plain:
            low, high = self._limits
            samples = (
                np.nan_to_num((samples.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255) + 0.5
            ).astype(np.uint8)
        return np.ascontiguousarray(np.broadcast_to(samples * valid[..., None], (*valid.shape, 3))), valid

    def _valid_samples(self, window: Window, longest: int | None) -> tuple[np.ndarray, np.ndarray]:
        scale = min(1, (longest or MAX_SIDE) / max(window.height, window.width))
        samples, valid = self._samples(
            window, (max(1, round(window.height * scale)), max(1, round(window.width * scale)))
        )
        return samples, valid & np.isfinite(samples).all(axis=-1) if samples.dtype.kind == "f" else valid

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        if self._range:
            return np.float32(self._range[:1]), np.float32(self._range[1:])  # type: ignore[arg-type,return-value]
        samples, valid = self._valid_samples(self.whole, 1024)
        low, high = np.percentile(samples[valid] if valid.any() else [[0]], [2, 98], axis=0).astype(np.float32)
        return low, np.where(high > low, high, low + 1)

    @abstractmethod
    def _samples(self, window: Window, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The window's one or three bands at that shape, and where they hold data."""


class ArrayRaster(Raster):
    """An image in memory."""

    def __init__(self, name: str, samples: np.ndarray, reading: Reading) -> None:
        if samples.ndim not in (2, 3) or not samples.size or samples.dtype.kind not in "uif":
            raise UserError(f"{name} has the shape {samples.shape} and the type {samples.dtype}. Give (H, W, 3) RGB.")
        super().__init__(name, (samples.shape[0], samples.shape[1]), reading, samples.dtype)
        samples = np.atleast_3d(samples)
        bands = _chosen_bands(name, samples.shape[2], reading, ())
        self.samples = samples if bands == list(range(1, samples.shape[2] + 1)) else samples[..., np.array(bands) - 1]

    def _samples(self, window: Window, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        samples = self.samples[window.slices]
        if shape != samples.shape[:2]:
            samples = samples if samples.dtype in (np.uint8, np.uint16) else samples.astype(np.float32)
            samples = np.atleast_3d(cv2.resize(samples, shape[::-1], interpolation=cv2.INTER_AREA))
        return samples, np.ones(shape, bool)


class TiffRaster(Raster):
    """A TIFF that rasterio reads from disk, window by window."""

    def __init__(self, dataset: Any, reading: Reading) -> None:
        super().__init__(dataset.name, (dataset.height, dataset.width), reading, np.dtype(dataset.dtypes[0]))
        if max(self.shape) > MAX_SIDE:
            raise UserError(f"{self.name} has a side of more than {MAX_SIDE:,} pixels. Cut it into parts.")
        self.dataset, roles = dataset, [role.name for role in dataset.colorinterp]
        self.bands = _chosen_bands(self.name, dataset.count, reading, roles)
        self.palette = None
        if roles == ["palette"]:
            self.palette, self._plain = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3], True
        points, points_crs = dataset.gcps
        if dataset.crs or not dataset.transform.is_identity:
            self.geo = {"crs": dataset.crs, "transform": dataset.transform}
        elif points:
            self.geo = {"crs": points_crs, "gcps": points}
        self.geo |= {"rpcs": dataset.rpcs} if dataset.rpcs else {}

    def _samples(self, window: Window, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        spans = tuple((each.start, each.stop) for each in window.slices)
        place = {"indexes": self.bands, "window": spans, "out_shape": (len(self.bands), *shape)}
        with explaining(self.name):
            samples, valid = self.dataset.read(**place).transpose(1, 2, 0), self.dataset.read_masks(**place).any(axis=0)
        return samples if self.palette is None else self.palette[samples[..., 0]], valid


@contextmanager
def opened(image: Path | np.ndarray, reading: Reading) -> Iterator[Raster]:
    """The raster of a file or of an array."""
    if isinstance(image, np.ndarray):
        yield ArrayRaster("The array", image, reading)
    elif not image.is_file():
        raise UserError(f"There is no file {image}. Check the path.")
    elif needs_rasterio(image):
        with tiff(image) as dataset:
            yield TiffRaster(dataset, reading)
    else:
        yield ArrayRaster(str(image), read_image(image, scene=True, deep=True), reading)


def needs_rasterio(file: Path) -> bool:
    """Whether it is a TIFF that Pillow would misread, or strip of its place or its no-data."""
    if file.suffix.lower() not in (".tif", ".tiff"):
        return False
    with (
        suppress(OSError, Image.DecompressionBombError),
        warnings.catch_warnings(action="ignore"),
        Image.open(file) as image,
    ):
        tags = getattr(image, "tag_v2", {})
        simple = image.mode == "CMYK" or (
            set(tags.get(258, [8])) <= {1, 8} and tags.get(277, 1) == len(image.getbands())
        )
        if simple and not GEO_TAGS & set(tags):  # a world file beside it may still give it a place
            return image.mode != "CMYK" and tags.get(274, 1) == 1 and find_spec("rasterio") is not None
    return True


@contextmanager
def tiff(file: Path, *mode: str, **options: Any) -> Iterator[Any]:
    """`rasterio.open`, with a bound on GDAL's block cache."""
    try:
        rasterio = require("rasterio", "geo")
    except UserError as error:
        raise UserError(f"{file} is a GeoTIFF, or has many bands or bits. {error}") from None
    with rasterio.Env(GDAL_CACHEMAX=256 * 2**20), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with explaining(str(file)):
            dataset = rasterio.open(file.absolute(), *mode, driver="GTiff", **options)
        with dataset:
            yield dataset


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Names the file behind an error of rasterio's."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{name} cannot be used as a TIFF ({error.__cause__ or error}). Check that it is whole."
        ) from None


def _chosen_bands(name: str, count: int, reading: Reading, roles: Any) -> list[int]:
    if reading.bands:
        if len(reading.bands) not in (1, 3) or max(reading.bands) > count:
            raise UserError(f"{name} has {count} bands. Give one or three of them as --bands, counting from 1.")
        return list(reading.bands)
    if {"red", "green", "blue"} <= set(roles):
        return [roles.index(role) + 1 for role in ("red", "green", "blue")]
    if (shown := count - ("alpha" in roles[-1:])) not in (1, 3):
        raise UserError(f"{name} has {count} bands, and does not say which are colours. Give --bands RED GREEN BLUE.")
    return list(range(1, shown + 1))
