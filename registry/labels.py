"""Label arrays: resizing them, and showing them on their image. Nothing here imports torch."""

import numpy as np

BLUE, GREEN, RED = (40, 110, 255), (30, 220, 60), (255, 40, 40)
"""The papers' colours for a support's label, a query's truth and a prediction."""


def resize_labels(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Returns `(H, W)` integer labels resized by nearest neighbour."""
    import cv2

    return cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST)


def overlay(pixels: np.ndarray, mask: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    """Returns `(H, W, 3)` uint8 pixels with label 1 of an `(H, W)` mask tinted and outlined."""
    target = mask == 1
    padded = np.pad(target, 1, mode="edge")
    interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    shown = np.where(target[..., None], pixels // 2 + np.array(colour, np.uint8) // 2, pixels)
    shown[target & ~interior] = colour
    return shown
