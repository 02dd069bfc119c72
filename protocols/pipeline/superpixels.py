"""SLIC superpixels of unlabelled images. They take longer than all other loading, so each map is kept on disk."""

import zlib
from contextlib import suppress

import numpy as np
import skimage
from skimage import segmentation

from registry import IGNORE
from registry.storage import atomic, cache_folder, digest

FIRST_ID = IGNORE + 1
"""Ids start above every mask value, so that an augmentation takes no superpixel for the target or for padding."""


def superpixel_map(pixels: np.ndarray, count: int) -> np.ndarray:
    """Returns the `(H, W)` int16 ids of about `count` superpixels of an `(H, W, 3)` uint8 image."""
    labels = segmentation.slic(pixels.astype(np.float32) / 255, n_segments=count, compactness=10, start_label=0)
    return (labels + FIRST_ID).astype(np.int16)


def cached_superpixel_map(pixels: np.ndarray, count: int) -> np.ndarray:
    """Returns `superpixel_map`, from the cache folder if any process or run has seen the same pixels."""
    key = digest([digest(pixels.tobytes()), pixels.shape, count, skimage.__version__])
    path = cache_folder() / "superpixels" / key[:2] / key
    with suppress(OSError, zlib.error, ValueError):
        return np.frombuffer(zlib.decompress(path.read_bytes()), np.int16).reshape(pixels.shape[:2])
    labels = superpixel_map(pixels, count)
    with suppress(OSError), atomic(path) as scratch:
        scratch.write_bytes(zlib.compress(labels.tobytes(), 3))
    return labels
