"""Reads an image of any size, bit depth and number of bands, window by window, as 8-bit RGB."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
from pydantic import PositiveInt

from protocols.data.images import plain_size, read_image
from protocols.data.tiffs import naming_errors, needs_rasterio, open_tiff
from registry import UserError
from registry.extras import require
from registry.records import Record

MAX_SIDE = 200_000


class Window(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The slices of its rows and its columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Reading(Record):
    """Options for converting a raster's samples to 8-bit RGB.

    Attributes:
        bands: The three bands to show as red, green and blue, or the one to show as grey, counting from 1.
        range: The values that become black and white. By default, 8-bit samples stay as they are, and each band of a
            deeper image is stretched between its 2nd and 98th percentiles.
    """

    bands: tuple[PositiveInt, ...] | None = None
    range: tuple[float, float] | None = None

    SPELLED: ClassVar[tuple[str, str]] = "--bands RED GREEN BLUE", "--range"
    """How the user gives the two options, for messages."""


class Raster(ABC):
    """An image that is read by window, with a mask of the pixels that hold data.

    Attributes:
        name: Its name in messages.
        shape: Its height and width.
        geo: The georeferencing that rasterio needs to write an aligned file; empty if it has none.
        deep: Whether its samples are other than 8-bit, and so need stretching.
    """

    def __init__(self, name: str, shape: tuple[int, int], reading: Reading, depth: np.dtype) -> None:
        self.name, self.shape, self.geo = name, shape, dict[str, Any]()
        self._range, self.deep = reading.range, bool(depth != np.uint8)
        self._unstretched = not self.deep and reading.range is None
        if reading.range and reading.range[0] >= reading.range[1]:
            raise UserError(f"{reading.SPELLED[1]} takes the value of black, then a higher one for white. Swap them.")

    @property
    def whole(self) -> Window:
        """The window that covers the whole image."""
        return Window(0, 0, *self.shape)

    def read(self, window: Window, longest: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(H, W, 3)` uint8 pixels and `(H, W)` bool validity, at most `longest` a side. No data is black."""
        samples, present = self._valid_samples(window, longest)
        valid = np.asarray(present.any(axis=-1))
        if not self._unstretched:
            low, high = self.limits
            stretched = np.nan_to_num((samples.astype(np.float32) - low) * (255 / (high - low)))
            samples = (stretched.clip(0, 255) + 0.5).astype(np.uint8)
        pixels = samples * (valid[..., None] if self._unstretched else present)
        return np.ascontiguousarray(np.broadcast_to(pixels, (*valid.shape, 3))), valid

    def _valid_samples(self, window: Window, longest: int | None) -> tuple[np.ndarray, np.ndarray]:
        scale = min(1, (longest or MAX_SIDE) / max(window.height, window.width))
        shape = max(1, round(window.height * scale)), max(1, round(window.width * scale))
        samples, present = self._read_samples(window, shape)
        return samples, present & np.isfinite(samples) if samples.dtype.kind == "f" else present

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples that become black and white in each band. A data set assigns its own."""
        if self._range:
            return np.float32(self._range[:1]), np.float32(self._range[1:])  # type: ignore[arg-type,return-value]
        return percentile_limits(self.band_samples())

    def band_samples(self) -> list[np.ndarray]:
        """Returns the samples that hold data in each shown band, from a view of at most 1,024 pixels a side."""
        samples, present = (np.moveaxis(array, 2, 0) for array in self._valid_samples(self.whole, 1024))
        return [band[valid] for band, valid in zip(samples, present, strict=True)]

    @abstractmethod
    def stored_bands(self) -> Iterator[np.ndarray]:
        """Yields the `(H, W)` samples of every band, shown or not."""

    @abstractmethod
    def _read_samples(self, window: Window, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the window's one or three bands at that shape, and where each of them holds data."""


class ArrayRaster(Raster):
    """An image in memory."""

    def __init__(self, name: str, samples: np.ndarray, reading: Reading) -> None:
        if samples.ndim not in (2, 3) or not samples.size or samples.dtype.kind not in "uif":
            raise UserError(f"{name} has the shape {samples.shape} and the type {samples.dtype}. Give (H, W, 3) RGB.")
        super().__init__(name, (samples.shape[0], samples.shape[1]), reading, samples.dtype)
        self._stored = samples = np.atleast_3d(samples)
        bands = _choose_bands(name, samples.shape[2], reading, ())
        self.samples = samples if bands == list(range(1, samples.shape[2] + 1)) else samples[..., np.array(bands) - 1]

    def stored_bands(self) -> Iterator[np.ndarray]:
        """Yields the array's bands."""
        yield from np.moveaxis(self._stored, 2, 0)

    def _read_samples(self, window: Window, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        samples = self.samples[window.slices]
        if shape != samples.shape[:2]:
            samples = samples if samples.dtype in (np.uint8, np.uint16) else samples.astype(np.float32)
            samples = np.atleast_3d(cv2.resize(samples, shape[::-1], interpolation=cv2.INTER_AREA))
        return samples, np.ones(samples.shape, bool)


class TiffRaster(Raster):
    """A TIFF that rasterio reads from disk, window by window."""

    def __init__(self, dataset: Any, reading: Reading) -> None:
        super().__init__(dataset.name, (dataset.height, dataset.width), reading, np.dtype(dataset.dtypes[0]))
        if max(self.shape) > MAX_SIDE:
            raise UserError(f"{self.name} has a side of more than {MAX_SIDE:,} pixels. Cut it into parts.")
        self.dataset, roles = dataset, [role.name for role in dataset.colorinterp]
        self.bands = _choose_bands(self.name, dataset.count, reading, roles)
        self.palette = None
        if roles == ["palette"]:
            self.palette = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
            self.deep, self._unstretched = False, True
        points, points_crs = dataset.gcps
        if dataset.crs or not dataset.transform.is_identity:
            self.geo = {"crs": dataset.crs, "transform": dataset.transform}
        elif points:
            self.geo = {"crs": points_crs or require("rasterio", "geo").CRS(), "gcps": points}
        self.geo |= {"rpcs": dataset.rpcs} if dataset.rpcs else {}

    def stored_bands(self) -> Iterator[np.ndarray]:
        """Reads the file's bands one at a time."""
        with naming_errors(self.name):
            yield from map(self.dataset.read, self.dataset.indexes)

    def _read_samples(self, window: Window, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        spans = tuple((span.start, span.stop) for span in window.slices)
        request = {"indexes": self.bands, "window": spans, "out_shape": (len(self.bands), *shape)}
        with naming_errors(self.name):
            samples = self.dataset.read(**request).transpose(1, 2, 0)
            masks = self.dataset.read_masks(**request).transpose(1, 2, 0)
        samples = samples if self.palette is None else self.palette[samples[..., 0]]
        return samples, np.broadcast_to(masks > 0, samples.shape)


@contextmanager
def opened(image: Path | np.ndarray, reading: Reading, *, exif: bool = True) -> Iterator[Raster]:
    """Yields the raster of a file or of an array, and closes the file afterwards."""
    if isinstance(image, np.ndarray):
        yield ArrayRaster("The array", image, reading)
    elif not image.is_file():
        raise UserError(f"There is no file {image}. Check the path.")
    elif needs_rasterio(image):
        with open_tiff(image) as dataset:
            yield TiffRaster(dataset, reading)
    else:
        yield ArrayRaster(str(image), read_image(image, scene=True, deep=True, exif=exif), reading)


def size_of(image: Path, *, exif: bool = True) -> tuple[int, int]:
    """Returns an image's height and width, from its header."""
    if size := plain_size(image, exif=exif):
        return size
    with opened(image, Reading(bands=(1,)), exif=exif) as raster:
        return raster.shape


def percentile_limits(bands: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the 2nd and the 98th percentile of each band's samples, as float32."""
    low, high = np.array([np.percentile(band if len(band) else [0], [2, 98]) for band in bands], np.float32).T
    return low, np.where(high > low, high, low + 1)


def _choose_bands(name: str, count: int, reading: Reading, roles: Any) -> list[int]:
    if reading.bands:
        if len(reading.bands) not in (1, 3) or max(reading.bands) > count:
            raise UserError(f"{name} has {count} bands. Give one or three of them, from 1, as {reading.SPELLED[0]}.")
        return list(reading.bands)
    if {"red", "green", "blue"} <= set(roles):
        return [roles.index(role) + 1 for role in ("red", "green", "blue")]
    if (shown := count - ("alpha" in roles[-1:])) not in (1, 3):
        raise UserError(
            f"{name} has {count} bands, and does not say which are colours. Give {reading.SPELLED[0]}, counting from 1."
        )
    return list(range(1, shown + 1))
