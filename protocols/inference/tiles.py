"""Tiling of large scenes: choosing the tile size, cropping supports, and blending overlapping tiles into scores."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np

from protocols.data.preparation import tile_origins
from protocols.data.rasters import Raster, Window
from protocols.runtime.parallel import chunks

SMALLEST_TILE = 256
OBJECTS_ACROSS = 5
"""A tile is about this many typical objects wide, as in iSAID-5i."""


def natural_tile(labels: np.ndarray) -> int | None:
    """Returns the tile side that suits a support's objects; None if they are large enough to need no tiling."""
    areas = np.sort(cv2.connectedComponentsWithStats((labels == 1).view(np.uint8))[2][1:, cv2.CC_STAT_AREA])
    typical = areas[np.searchsorted(areas.cumsum(), areas.sum() / 2)]  # the median object area, weighted by area
    tile = max(SMALLEST_TILE, round(OBJECTS_ACROSS * typical**0.5))
    return tile if max(labels.shape) > 2.5 * tile else None


def tile_windows(shape: tuple[int, ...], tile: int, overlap: float) -> list[list[Window]]:
    """Returns rows of tiles that cover the shape. Along a side shorter than `tile` there is one, cut to that side."""
    tops, lefts = (tile_origins(length, tile, max(1, round(tile * (1 - overlap)))) for length in shape)
    return [[Window(top, left, min(tile, shape[0]), min(tile, shape[1])) for left in lefts] for top in tops]


def best_crops(labels: np.ndarray, tile: int, count: int) -> list[Window]:
    """Returns up to `count` tiles, chosen greedily for the most target pixels that no earlier one covers."""
    uncovered = (labels == 1).view(np.uint8).copy()
    windows = [window for row in tile_windows(labels.shape, tile, 0.75) for window in row]
    areas = {window: area for window in windows if (area := np.count_nonzero(uncovered[window.slices]))}
    crops: list[Window] = []
    while areas and len(crops) < count:
        best = max(areas, key=areas.__getitem__)
        if crops and areas[best] < np.count_nonzero(labels[crops[0].slices] == 1) / 10:
            break
        crops.append(best)
        uncovered[best.slices] = 0
        near = [other for other in areas if abs(other.top - best.top) < tile and abs(other.left - best.left) < tile]
        areas |= {window: np.count_nonzero(uncovered[window.slices]) for window in near}
    return crops


def pad_to_square(array: np.ndarray, tile: int) -> np.ndarray:
    """Returns the array mirror-padded to `tile` × `tile`, so that resizing a short tile keeps its scale."""
    padding = [(0, tile - length if axis < 2 else 0) for axis, length in enumerate(array.shape)]
    return np.pad(array, padding, "symmetric")


def blend_tiles(
    raster: Raster,
    rows: Sequence[Sequence[Window]],
    tile: int,
    margins: Callable[[list[np.ndarray]], np.ndarray],
    batch_size: int,
    on_progress: Callable[[int], object],
    classes: int = 1,
) -> Iterator[np.ndarray]:
    """Yields `(C, H, W)` float32 scores in strips from the top, NaN for no data. It holds one row of tiles.

    Args:
        raster: The scene.
        rows: The rows of tiles, from `tile_windows`.
        tile: The side of a tile.
        margins: Returns by how much each class's score beats the background's in a batch of tiles, as `(N, C, H, W)`.
        batch_size: The most tiles that `margins` is given at once.
        on_progress: Called with the number of tiles that have just been finished.
        classes: C.
    """
    # Weights fall to nothing at a tile's edge, so no edge shows.
    ramp = np.sin(np.pi * (np.arange(tile, dtype=np.float32) + 0.5) / tile) ** 2
    weights, height = ramp[:, None] * ramp, rows[0][0].height
    down, across = (np.zeros(length, np.float32) for length in raster.shape)  # the weights' sum is their product
    for row in rows:
        down[row[0].slices[0]] += ramp[:height]
    for window in rows[0]:
        across[window.slices[1]] += ramp[: window.width]
    total = np.zeros((classes, height, raster.shape[1]), np.float32)
    for row, next_top in zip(rows, [*(row[0].top for row in rows[1:]), raster.shape[0]], strict=True):
        strip, valid = raster.read(Window(row[0].top, 0, height, raster.shape[1]))
        with_data = [window.slices[1] for window in row if valid[:, window.slices[1]].any()]
        on_progress(len(row) - len(with_data))
        for batch in chunks(with_data, batch_size):
            tiles = [pad_to_square(strip[:, columns], tile) for columns in batch]
            for columns, margin in zip(batch, margins(tiles), strict=True):
                total[..., columns] += (margin * weights)[..., :height, : row[0].width]
            on_progress(len(batch))
        finished = next_top - row[0].top
        scores = total[:, :finished] / down[row[0].top : next_top, None]
        scores /= across
        scores[:, ~valid[:finished]] = np.nan
        yield scores
        total[:, : height - finished], total[:, height - finished :] = total[:, finished:], 0
