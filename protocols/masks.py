"""Mask files to labels. One decoder serves every reader, so a mask means the same wherever it is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protocols.images import deep_samples, opened
from registry import IGNORE, UserError

Colour = tuple[int, int, int]
Value = int | Colour
"""What a mask's pixel holds: an id, or a colour that is not grey."""
Colours = Mapping[Colour, int]


class Mask(NamedTuple):
    """What a file holds.

    Attributes:
        pixels: `(H, W)` ids or indices, or `(H, W, 3)` uint8 colours. What is transparent is 0.
        palette: `(256, 3)` colours of the indices, unless there are none but black.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None

    @property
    def shown(self) -> np.ndarray:
        """The pixels as a viewer shows them: `(H, W)` if they are all grey."""
        pixels = self.pixels if self.palette is None else self.palette[self.pixels]
        return pixels[..., 0] if pixels.ndim == 3 and (pixels[..., 1:] == pixels[..., :1]).all() else pixels


def decode(path: Path, *, scene: bool = False) -> Mask:
    """Reads a grey, 16-bit, floating-point, palette or colour mask."""
    with opened(path, scene=scene) as image:
        if (samples := deep_samples(image, path)) is not None:
            return Mask(_whole_numbers(Mask(samples).shown, path))
        if image.mode == "P" and not image.info.get("transparency"):  # at most the background, 0, is transparent
            colours = np.array([*(image.getpalette() or []), *[0] * 768][:768], np.uint8)
            colours[:3] *= "transparency" not in image.info
            return Mask(np.asarray(image), colours.reshape(256, 3) if colours.any() else None)
        if image.mode in ("1", "L", "RGB"):
            return Mask(np.asarray(image, np.uint8))
        layers = np.asarray(image.convert("RGBA"))
    colours, alpha = layers[..., :3], layers[..., 3]
    if (solid := alpha >= (int(alpha.max()) + 1) // 2).all():
        return Mask(colours)
    colours = colours * solid[..., None]
    return Mask(colours if colours.any() else solid * np.uint8(255))  # black strokes on a clear layer


def read_labels(path: Path, colours: Colours, *, scene: bool = False, painted: bool = False) -> np.ndarray:
    """`(H, W)` class ids.

    Args:
        path: The mask. Its pixels hold ids, or the classes' colours.
        colours: The id of each colour, background included. Grey stands for the id of that value.
        scene: Whether the limit for scenes applies.
        painted: Whether only those colours count, and no index or grey stands for an id.
    """
    mask = decode(path, scene=scene)
    if mask.palette is not None and not painted:
        return _from_palette(mask.pixels, mask.palette, colours)
    if mask.pixels.ndim == 2 and not painted:
        return mask.pixels
    labels = np.empty(mask.pixels.shape[:2], np.uint8)
    for top in range(0, len(labels), 512):
        band = mask.pixels[top : top + 512] if mask.palette is None else mask.palette[mask.pixels[top : top + 512]]
        labels[top : top + 512] = _from_colours(
            band if band.ndim == 3 else np.dstack([band] * 3), colours, path, painted
        )
    return labels


def read_binary(path: Path) -> np.ndarray:
    """`(H, W)` bool, by `bright`."""
    return bright(decode(path).shown)


def bright(pixels: np.ndarray) -> np.ndarray:
    """Where a mask is over half as bright as its brightest pixel: that reads 0 and 1, and 0 and 255 with soft edges."""
    grey = _brightness(pixels)
    return grey > grey.max() / 2


def is_soft(pixels: np.ndarray) -> bool:
    """Whether a mask is black and white but for shades from resizing or JPEG. Unlike classes, those fill no patch."""
    import cv2

    grey = _brightness(pixels)
    if (top := int(grey.max())) not in (*range(250, 256), 2**16 - 1) or (shades := len(count_labels(grey))) < 3:
        return False
    grey = grey.astype(np.uint16)
    flat = grey[cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) == 0]
    noise = 0.03 * top * (shades > 16)
    white = np.count_nonzero(grey >= top - noise)
    return bool(not ((flat > noise) & (flat < top - noise)).any() and 2 * white > np.count_nonzero(grey > noise))


def codes_of(pixels: np.ndarray) -> tuple[np.ndarray, dict[Value, int]]:
    """`(H, W)` numbers for a mask's ids or colours, and the number of each value that is present."""
    if pixels.ndim == 2:
        return pixels, {value: value for value in count_labels(pixels)}
    codes = _pack(pixels)
    return codes, {value_of(_unpack(code)): code for code in count_labels(codes)}


def value_of(colour: Colour) -> Value:
    """A grey counts as its one value."""
    return colour[0] if len(set(colour)) == 1 else colour


def count_labels(labels: np.ndarray) -> dict[int, int]:
    """The pixels of each value that is present, in ascending order."""
    values, places, lengths = _runs(labels)
    return dict(zip(values, np.bincount(places, lengths).astype(np.int64).tolist(), strict=True))


def _brightness(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 else pixels.max(axis=2)


def _runs(labels: np.ndarray) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The values present, and each run's place among them and its length. Runs are few, and so are quick to sort."""
    flat = labels.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    values, places = np.unique(flat[starts], return_inverse=True)
    return values.tolist(), places, np.diff(starts, append=len(flat))


def _whole_numbers(samples: np.ndarray, path: Path) -> np.ndarray:
    if samples.ndim == 3 or not ((samples >= 0) & (samples < 2**16) & (samples == samples.round())).all():
        raise UserError(f"{path} holds deep colours, fractions or negative values. Save it with whole class ids.")
    return samples.astype(np.uint16)


def _pack(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0].astype(np.uint32) << 16 | pixels[..., 1].astype(np.uint32) << 8 | pixels[..., 2]


def _unpack(packed: int) -> Colour:
    return packed >> 16, packed >> 8 & 255, packed & 255


def _from_colours(pixels: np.ndarray, colours: Colours, path: Path, painted: bool) -> np.ndarray:
    (used, places, lengths), ids = _runs(_pack(pixels)), []
    for colour in map(_unpack, used):
        if (label := colours.get(colour) if painted else _label(colour, colours)) is None:
            raise UserError(
                f"{path} has the colour {colour}, which is no class's. Repair the mask, and save it "
                "without smoothing or lossy compression."
            )
        ids.append(label)
    return np.array(ids, dtype=np.uint8)[places].repeat(lengths).reshape(pixels.shape[:2])


def _label(colour: Colour, colours: Colours) -> int | None:
    value = value_of(colour)
    return colours.get(colour, value if isinstance(value, int) else None)


def _from_palette(indices: np.ndarray, palette: np.ndarray, colours: Colours) -> np.ndarray:
    """The indices are the ids, unless every colour in the palette stands for a label, as after an editor renumbers."""
    ids = [_label((red, green, blue), colours) for red, green, blue in palette.tolist()]
    if not {*colours.values(), IGNORE}.issuperset(ids):
        return indices
    table, used = np.array([*ids[:IGNORE], IGNORE], np.uint8), list(count_labels(indices))
    return table[indices] if len(set(table[used])) == len(used) else indices
