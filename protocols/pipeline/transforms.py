"""Training augmentations.

Each takes `(H, W, 3)` uint8 pixels and `(H, W)` labels in the original frame, and returns both at the frame's size.
Its randomness comes from one integer seed, `draw`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from registry import IGNORE, UserError
from registry.frame import Frame
from registry.labels import resize_labels

MEAN_COLOUR = (124, 116, 104)
Pair = tuple[np.ndarray, np.ndarray]


class View(NamedTuple):
    """An augmented image and its labels in the frame, with the image's height and width there, without padding."""

    pixels: np.ndarray
    labels: np.ndarray
    size: tuple[int, int]


@dataclass(frozen=True)
class Augmentation:
    """A training stage's augmentation, chosen by name.

    Attributes:
        frame: The network's input.
        name: `none` only fits the frame. `flips` adds one of the square's eight symmetries. `fptrans` and `pfenet` are
            those papers': rescale, rotate, blur, mirror, pad and crop. They differ in their borders and their crops.
            `hdmnet` is `pfenet` without the padding and the crop: the whole view is fitted to the frame.
        scale: The range of the rescaling.
        own: The network's `augment`, which the name `own` stands for.
    """

    frame: Frame
    name: str = "none"
    scale: tuple[float, float] = (1.0, 1.0)
    own: Callable[[np.ndarray, np.ndarray, np.random.Generator], Pair] | None = None

    @property
    def views(self) -> int | None:
        """The number of different views of an image, or None if there are too many to cache."""
        return {"none": 1, "flips": 8}.get(self.name)

    def __call__(self, pixels: np.ndarray, labels: np.ndarray, draw: int, *, keep_target: bool) -> View:
        """Returns one view. With `keep_target`, as for a support, it keeps some of label 1, unaugmented if need be."""
        frame = self.frame
        if self.views is None:
            augment = self._own_view if self.name == "own" else self._paper_view
            view, draw = augment(pixels, labels, np.random.default_rng(draw)), 0
            if not keep_target or (view[1] == 1).any():
                if view[1].shape == (frame.size, frame.size):
                    return View(*view, (frame.size, frame.size))
                pixels, labels = view
        height, width = frame.inner(labels.shape)
        labels = frame.mask(labels) if keep_target else frame.labels(labels)
        size = (width, height) if draw & 1 else (height, width)
        return View(_symmetry(frame.image(pixels), draw), _symmetry(labels, draw), size)

    def carrying(self, pixels: np.ndarray, regions: np.ndarray, draw: int) -> View:
        """Returns the view of an image with an `(S, S)` map of its regions, which was made in the frame."""
        height, width = self.frame.inner(pixels.shape)
        view = self(pixels, resize_labels(regions[:height, :width], *pixels.shape[:2]), draw, keep_target=False)
        # Resizing to the original and back would move the regions' edges.
        return view._replace(labels=_symmetry(regions, draw)) if self.views else view

    def _own_view(self, pixels: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Pair:
        match self.own and self.own(pixels.copy(), labels.copy(), random):
            case (np.ndarray() as image, np.ndarray() as moved) if image.shape == (*moved.shape, 3):
                if image.dtype == np.uint8:
                    return np.ascontiguousarray(image), np.ascontiguousarray(moved, labels.dtype)
        raise UserError("A method's `augment` must return (H, W, 3) uint8 pixels and (H, W) labels, as numpy arrays.")

    def _paper_view(self, pixels: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Pair:
        border = cv2.BORDER_REFLECT_101 if self.name == "fptrans" else cv2.BORDER_CONSTANT
        zoom = random.uniform(*self.scale)
        height, width = (max(1, round(side * zoom)) for side in labels.shape)
        pixels, labels = cv2.resize(pixels, (width, height)), resize_labels(labels, height, width)
        if random.random() < 0.5:
            rotation = cv2.getRotationMatrix2D((width / 2, height / 2), random.uniform(-10, 10), 1)
            common: dict[str, Any] = {"M": rotation, "dsize": (width, height), "borderMode": border}
            pixels = cv2.warpAffine(pixels, flags=cv2.INTER_LINEAR, borderValue=MEAN_COLOUR, **common)
            labels = cv2.warpAffine(labels, flags=cv2.INTER_NEAREST, borderValue=IGNORE, **common)
        if random.random() < 0.5:
            pixels = cv2.GaussianBlur(pixels, (5, 5), 0)
        if random.random() < 0.5:
            pixels, labels = cv2.flip(pixels, 1), cv2.flip(labels, 1)
        if self.name == "hdmnet":
            return pixels, labels
        rows, columns = (max(0, self.frame.size - side) for side in (height, width))
        margins = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
        pixels = cv2.copyMakeBorder(pixels, *margins, border, value=MEAN_COLOUR)
        labels = cv2.copyMakeBorder(labels, *margins, border, value=IGNORE)
        window = self._crop(labels, random, tries=2 if self.name == "fptrans" else 32)
        return pixels[window], labels[window]

    def _crop(self, labels: np.ndarray, random: np.random.Generator, *, tries: int) -> tuple[slice, slice]:
        """Returns the first random square that keeps 85 % of label 1, or else the last one tried."""
        size, target = self.frame.size, labels == 1
        for _ in range(tries):
            top, left = (int(random.integers(side - size + 1)) for side in labels.shape)
            window = np.s_[top : top + size, left : left + size]
            if np.count_nonzero(target[window]) >= 0.85 * np.count_nonzero(target):
                break
        return window


def _symmetry(array: np.ndarray, draw: int) -> np.ndarray:
    return np.rot90(array[:, ::-1] if draw & 4 else array, draw & 3)
