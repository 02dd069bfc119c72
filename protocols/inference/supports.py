"""A user's labelled examples, as masks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from protocols.inference.rasters import needs_rasterio, tiff
from protocols.masks import bright, codes_of, decode, is_soft
from registry import IGNORE, UserError

Source = str | os.PathLike[str] | np.ndarray


@dataclass(frozen=True)
class Support:
    """An image with a mask, with boxes, or with a scribble.

    Attributes:
        image: A file, or an `(H, W, 3)` RGB array.
        mask: A file or an `(H, W)` array of the same size.
        boxes: The left, top, right and bottom of each, in pixels; the right and the bottom lie outside.
        scribble: As a mask, but strokes are widened to the 20 pixels that the weak-label protocol has.
    """

    image: Source
    mask: Source | None = None
    boxes: Sequence[Sequence[float]] = ()
    scribble: Source | None = None

    def labels(self, shape: tuple[int, int], label: str | None, name: str) -> np.ndarray:
        """`(H, W)` uint8: 0 background, 1 target, 255 ignored.

        Args:
            shape: The image's.
            label: Which values or colours of a mask are the target, if it has several.
            name: The image's, for messages.
        """
        if (self.mask is not None) + bool(len(self.boxes)) + (self.scribble is not None) != 1:
            raise UserError(f"{name} needs exactly one of a mask, boxes and a scribble. Give one.")
        source = self.scribble if self.mask is None else self.mask
        if source is None:
            return _filled(self.boxes, shape, name)
        origin = f"The mask of {name}" if isinstance(source, np.ndarray) else str(source)
        labels = _target(*_values(source), label, origin)
        if labels.shape != shape:
            raise UserError(
                f"{origin} is {labels.shape[1]}×{labels.shape[0]}, but {name} is {shape[1]}×{shape[0]}. "
                "Give a mask of the image's size."
            )
        if not (labels == 1).any():
            raise UserError(f"{origin} is empty: it marks no target. Paint the target white on black, or use --box.")
        return labels if self.scribble is None else _widened((labels == 1).view(np.uint8))


def _values(source: Source) -> tuple[np.ndarray, np.ndarray | None]:
    """A mask's `(H, W)` values or `(H, W, 3)` colours, and where it holds no data."""
    if isinstance(source, np.ndarray):
        if source.ndim != 2 and source.shape[2:] != (3,):
            raise UserError(f"A mask has the shape {source.shape}. Give (H, W).")
        return source.view(np.uint8) if source.dtype == bool else source, None
    if (file := Path(source)).is_file() and needs_rasterio(file):
        with tiff(file) as dataset:
            if dataset.count == 1:
                values, absent = dataset.read(1), dataset.read_masks(1) == 0
                # Where no valid pixel is 0, a GIS has declared the background to be no data.
                return np.where(absent, 0, np.nan_to_num(values)), absent if (values[~absent] == 0).any() else None
    mask = decode(file, scene=True)
    # An editor may put any colour first. A palette that starts with black is taken for a table of class ids.
    return mask.pixels if mask.palette is None or not mask.palette[0].any() else mask.shown, None


def _target(values: np.ndarray, absent: np.ndarray | None, label: str | None, origin: str) -> np.ndarray:
    if label in (None, "any") and is_soft(values):
        return bright(values).view(np.uint8)
    codes, present = codes_of(values)
    present.pop(0, None)
    classes = [value for value in present if value != IGNORE or len(present) == 1 or label == str(IGNORE)]
    spelled = {",".join(map(str, value)) if isinstance(value, tuple) else f"{value:g}": value for value in classes}
    wanted = list(spelled) if label == "any" or (label is None and len(classes) < 2) else (label or "").split("+")
    if spelled and not spelled.keys() & wanted:
        raise UserError(
            f"{origin} holds {' and '.join(list(spelled)[:12])} besides 0. Choose the target with --label "
            f"{next(iter(spelled))}, or take them all with --label any."
        )
    labels = np.isin(codes, [present[spelled[each]] for each in wanted if each in spelled]).view(np.uint8)
    if IGNORE in present and IGNORE not in classes:
        labels[codes == present[IGNORE]] = IGNORE
    return labels if absent is None else np.where(absent, np.uint8(IGNORE), labels)


def _filled(boxes: Sequence[Sequence[float]], shape: tuple[int, int], name: str) -> np.ndarray:
    labels = np.zeros(shape, np.uint8)
    for box in boxes:
        left, top, right, bottom = (
            (round(each) for each in box) if np.shape(box) == (4,) and np.isfinite(box).all() else [0] * 4
        )
        if not (0 <= left < right <= shape[1] and 0 <= top < bottom <= shape[0]):
            raise UserError(
                f"The box {list(box)} is empty, or does not lie in {name}, which is {shape[1]}×{shape[0]}. Give its "
                "left, top, right and bottom in pixels."
            )
        labels[top:bottom, left:right] = 1
    return labels


def _widened(strokes: np.ndarray) -> np.ndarray:
    from protocols.data.weak import STROKE

    width = 2 * int(cv2.distanceTransform(strokes, cv2.DIST_C, 3).max()) - 1
    return cv2.dilate(strokes, np.ones((max(1, STROKE + 1 - width),) * 2, np.uint8))
