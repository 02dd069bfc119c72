"""Decodes mask files into one value for each pixel. `label_map` says what the values mean.

A value is a class id or a grey level. A colour is stored as the negative number -0xRRGGBB, so both fit in one array.
"""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from protocols.data.images import deep_samples, opened
from protocols.data.tiffs import needs_rasterio, read_label_bands
from registry import UserError

Colour = tuple[int, int, int]
Colours = Mapping[Colour, int]
NO_DATA = 2**16 - 1
"""The value of no-data pixels whose own value is negative, NaN or not given."""
CLEAR = NO_DATA - 1
"""The value of transparent pixels, where 0 cannot stand for them because black is a class."""


class Mask(NamedTuple):
    """A decoded mask.

    Attributes:
        pixels: `(H, W)` values, or indices into the palette.
        palette: The value of each index, unless the file has no palette or an all-black one.
        nodata: The value that the file declares to be no data.
        lossy: Whether the file is a JPEG.
        clear: `(H, W)` bool: the transparent pixels, if there are any.
        merged: Whether the file has a band for each object.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None
    nodata: int | None = None
    lossy: bool = False
    clear: np.ndarray | None = None
    merged: bool = False

    def values(self, indexed: bool | None = False, black: bool = False) -> np.ndarray:
        """Returns the `(H, W)` palette indices if `indexed`, else the values that a viewer shows.

        Transparent pixels are 0, and black strokes alone on a clear layer are 255, unless `black` is a class.
        """
        values = self.pixels
        if self.palette is not None and not indexed:
            values = np.where(values == self.nodata, values, self.palette.take(values, mode="clip"))
        if self.clear is None:
            return values
        if black:
            return np.where(self.clear, np.int32(CLEAR), values)
        return values * ~self.clear if values[~self.clear].any() else ~self.clear * np.uint8(255)


def decode(path: Path, *, scene: bool = False, exif: bool = True) -> Mask:
    """Reads a grey, 16-bit, floating-point, palette or colour mask. The options are those of `images.opened`."""
    if find_spec("rasterio") and needs_rasterio(path):
        samples, absent, palette, nodata, merged = read_label_bands(path, scene=scene)
        samples[absent] = 0
        mask = Mask(to_values(samples, path), _palette(palette, path), merged=merged)
        if nodata is None or not absent.any():
            return mask._replace(clear=absent if absent.any() else None)
        value = int(nodata) if 0 <= nodata < NO_DATA else NO_DATA
        return mask._replace(pixels=np.where(absent, np.uint16(value), mask.pixels), nodata=value)
    with opened(path, scene=scene, exif=exif, labels=True) as image:
        if (deep := deep_samples(image, path)) is not None:
            return Mask(to_values(deep, path))
        if image.mode == "P" and not image.info.get("transparency"):  # at most the background, 0, is transparent
            colours = np.array([*(image.getpalette() or []), *[0] * 768][:768], np.uint8).reshape(256, 3)
            colours[0] *= "transparency" not in image.info
            return Mask(np.asarray(image), _palette(colours, path))
        if image.mode == "1":
            return Mask(np.asarray(image, np.uint8), np.array([0, 255], np.uint8))
        if image.mode in ("L", "RGB"):
            return Mask(to_values(np.asarray(image), path), lossy=image.format in ("JPEG", "MPO"))
        layers = np.asarray(image.convert("RGBA"))
    alpha = np.ascontiguousarray(layers[..., 3])
    even = (cv2.morphologyEx(alpha, cv2.MORPH_GRADIENT, None) == 0) & (alpha > 0)  # a translucent fill, not a soft edge
    clear = (alpha < (int(alpha.max()) + 1) // 2) & ((alpha == 0) | (cv2.dilate(even.view(np.uint8), None) == 0))
    return Mask(to_values(layers[..., :3], path), clear=clear if clear.any() else None)


def to_values(samples: np.ndarray, origin: object) -> np.ndarray:
    """Returns the `(H, W)` values of an array of ids, or of `(H, W, 3)` colours. An error names the `origin`."""
    first, *others = np.ascontiguousarray(np.moveaxis(np.atleast_3d(samples), 2, 0))
    grey = np.all([band == first for band in others], axis=0)
    limit = 2**16 if grey.all() else 256
    if samples.dtype != np.uint8 and not ((samples >= 0) & (samples < limit) & (samples % 1 == 0)).all():
        raise UserError(f"{origin} holds deep colours, fractions or negative values. Save it with whole class ids.")
    if grey.all():
        return first if first.dtype == np.uint8 else first.astype(np.uint16)
    values = first.astype(np.int32)
    for band in others:
        values <<= 8
        values |= band.astype(np.uint8, copy=False)
    np.negative(values, out=values)
    np.copyto(values, first, "unsafe", where=grey)
    return values


def to_channels(values: np.ndarray) -> np.ndarray:
    """Undoes `to_values`: adds an axis with one grey channel, or with three if any value is a colour."""
    if values.min() >= 0:
        return values[..., None].astype(np.uint16)
    return np.stack([np.where(values < 0, -values >> shift & 255, values) for shift in (16, 8, 0)], -1).astype("u2")


def parse_value(text: str | Sequence[object]) -> int | None:
    """Returns the value of an id, of `red,green,blue` or of `#rrggbb`; None if the text is none of those."""
    text = text if isinstance(text, str) else ",".join(map(str, text))
    numbers = [int(part) if part.strip().isdecimal() else -1 for part in text.strip("()[]").split(",")]
    numbers = list(bytes.fromhex(text[1:])) if re.fullmatch(r"#[0-9a-fA-F]{6}", text) else numbers
    valid = min(numbers) >= 0 and max(numbers) < {1: 2**16, 3: 256}.get(len(numbers), 0)
    return int(to_values(np.array([[numbers]]), text)[0, 0]) if valid else None


def spell_value(value: int) -> str:
    """Returns an id, or a colour as `red,green,blue`."""
    return ",".join(map(str, to_channels(np.array(value))))


def read_binary(path: Path) -> np.ndarray:
    """Returns `(H, W)` bool: where a mask is over half as bright as its brightest pixel, as the papers read it."""
    grey = to_channels(decode(path).values()).max(axis=2)
    return grey > grey.max() / 2


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct values, and each run's index among them and its length. Runs are few, so this is quick."""
    flat = values.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])[: len(flat)]
    distinct, indices = np.unique(flat[starts], return_inverse=True)
    return distinct.astype(np.int64), indices, np.diff(starts, append=len(flat))


def count_values(values: np.ndarray) -> dict[int, int]:
    """Returns the number of pixels with each value, in ascending order."""
    distinct, indices, lengths = runs(values)
    return dict(zip(distinct.tolist(), np.bincount(indices, lengths).astype(np.int64).tolist(), strict=True))


def _palette(colours: np.ndarray, path: Path) -> np.ndarray | None:
    return to_values(colours[None], path)[0] if colours.any() else None
