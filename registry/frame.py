"""Resizing to a network's input, and its inverse."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from registry import IGNORE
from registry.labels import resize_labels


@dataclass(frozen=True)
class Frame:
    """The square input that a method sees, with the resizing of images and labels to it, and of scores back.

    Attributes:
        size: Its side S, in pixels.
        fit: `stretch` ignores the aspect ratio. `pad` is PFENet's and BAM's rule: the long side is scaled to S, both
            sides are rounded down to a multiple of 8, and the result lies top-left on a black canvas.
        align_corners: Whether the method's outermost scores belong to the frame's corners or to its cells' centres.
        antialias: Whether images are resized by Pillow, which averages as it shrinks, or by OpenCV, which does not.
    """

    size: int
    fit: Literal["stretch", "pad"] = "stretch"
    align_corners: bool = True
    antialias: bool = False

    def image(self, pixels: np.ndarray) -> np.ndarray:
        """Returns an original `(H, W, 3)` uint8 image resized to `(S, S, 3)`."""
        height, width = self.inner(pixels.shape)
        if self.antialias:
            return self._pad(np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)), 0)
        return self._pad(cv2.resize(pixels, (width, height)), 0)

    def labels(self, labels: np.ndarray) -> np.ndarray:
        """Returns original `(H, W)` integer labels resized to `(S, S)`. Padding gets the ignored label."""
        return self._pad(resize_labels(labels, *self.inner(labels.shape)), IGNORE)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """Resizes a mask of 0, 1 and 255 like `labels`, but a target that would vanish gets the pixels it touches."""
        resized = self.labels(mask)
        if not (resized == 1).any():
            height, width = self.inner(mask.shape)
            rows, columns = np.nonzero(mask == 1)
            resized[rows * height // mask.shape[0], columns * width // mask.shape[1]] = 1
        return resized

    def restore(self, scores: Tensor, original: tuple[int, int], size: tuple[int, int] | None = None) -> Tensor:
        """Undoes the resizing and the padding.

        Args:
            scores: `(N, C, h, w)` float, on any grid that spans the frame.
            original: The image's height and width.
            size: The height and width to return, if not the original's.

        Returns:
            `(N, C, H, W)`, spanning the original image.
        """
        if self.fit == "pad":  # as published, the rounding to a multiple of 8 is not undone
            canvas = self._resize(scores, (self.size, self.size))
            scores = self._resize(canvas, (max(original),) * 2)[..., : original[0], : original[1]]
        return self._resize(scores, size or original)

    def _resize(self, scores: Tensor, size: tuple[int, int]) -> Tensor:
        if scores.shape[-2:] == size:
            return scores
        return interpolate(scores, size, mode="bilinear", align_corners=self.align_corners)

    def inner(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the height and width that an image of this shape has in the frame, without its padding."""
        if self.fit == "stretch":
            return self.size, self.size
        height, width = (max(8, side * self.size // max(shape[:2]) // 8 * 8) for side in shape[:2])
        return height, width

    def _pad(self, array: np.ndarray, value: int) -> np.ndarray:
        bottom, right = self.size - array.shape[0], self.size - array.shape[1]
        return cv2.copyMakeBorder(array, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(value,) * 3)
