"""Large scenes: the scale at which to look, crops of a support, and overlapping tiles blended into one mask."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np

from protocols.data.preparation import tile_origins
from protocols.inference.rasters import Raster, Window
from protocols.runtime.parallel import chunks
from registry import IGNORE

SMALLEST_TILE = 256
OBJECTS_ACROSS = 5
"""A tile is about this many typical objects wide, as in iSAID-5i."""


def natural_tile(labels: np.ndarray) -> int | None:
    """The tile side that suits a support's objects; None if they are large enough to see the support whole."""
    areas = np.sort(cv2.connectedComponentsWithStats((labels == 1).view(np.uint8))[2][1:, cv2.CC_STAT_AREA])
    typical = areas[np.searchsorted(areas.cumsum(), areas.sum() / 2)]  # that of the object that the median pixel is in
    tile = max(SMALLEST_TILE, round(OBJECTS_ACROSS * typical**0.5))
    return tile if max(labels.shape) > 2.5 * tile else None


def tile_windows(shape: tuple[int, ...], tile: int, overlap: float) -> list[list[Window]]:
    """Rows of tiles that cover the shape. A side shorter than a tile has one, which is short."""
    tops, lefts = (tile_origins(length, tile, max(1, round(tile * (1 - overlap)))) for length in shape)
    return [[Window(top, left, min(tile, shape[0]), min(tile, shape[1])) for left in lefts] for top in tops]


def best_crops(labels: np.ndarray, tile: int, count: int) -> list[Window]:
    """Up to `count` tiles, each with the most target that no earlier one has."""
    left = (labels == 1).view(np.uint8).copy()
    windows = [window for row in tile_windows(labels.shape, tile, 0.75) for window in row]
    areas = {window: area for window in windows if (area := np.count_nonzero(left[window.slices]))}
    crops: list[Window] = []
    while areas and len(crops) < count:
        best = max(areas, key=areas.__getitem__)
        if crops and areas[best] < np.count_nonzero(labels[crops[0].slices] == 1) / 10:
            break
        crops.append(best)
        left[best.slices] = 0
        near = (each for each in areas if abs(each.top - best.top) < tile and abs(each.left - best.left) < tile)
        areas |= {window: np.count_nonzero(left[window.slices]) for window in list(near)}
    return crops


def squared(array: np.ndarray, tile: int) -> np.ndarray:
    """Mirrors a short tile out to the full square, so that it keeps its scale."""
    return np.pad(
        array, [(0, tile - array.shape[0]), (0, tile - array.shape[1]), *[(0, 0)] * (array.ndim - 2)], "symmetric"
    )


def blended(
    raster: Raster,
    rows: Sequence[Sequence[Window]],
    tile: int,
    margins: Callable[[list[np.ndarray]], np.ndarray],
    batch: int,
    done: Callable[[int], object],
) -> Iterator[np.ndarray]:
    """The mask, strip by strip from the top: 0 background, 1 target, 255 no data. Only one row of tiles is held.

    Args:
        raster: The scene.
        rows: From `tile_windows`.
        tile: Their side.
        margins: By how much the target wins at each pixel of some tiles.
        batch: How many tiles it takes at once.
        done: Is told of each number of tiles that is finished.
    """
    # Weights fall to nothing at a tile's edge, so no edge shows. Their sum is positive, and only the sign is kept.
    ramp = np.sin(np.pi * (np.arange(tile, dtype=np.float32) + 0.5) / tile) ** 2
    weights, height = ramp[:, None] * ramp, rows[0][0].height
    total = np.zeros((height, raster.shape[1]), np.float32)
    for row, next_top in zip(rows, [*(row[0].top for row in rows[1:]), raster.shape[0]], strict=True):
        strip, valid = raster.read(Window(row[0].top, 0, height, raster.shape[1]))
        wanted = [window.slices[1] for window in row if valid[:, window.slices[1]].any()]
        done(len(row) - len(wanted))
        for some in chunks(wanted, batch):
            for columns, margin in zip(some, margins([squared(strip[:, each], tile) for each in some]), strict=True):
                total[:, columns] += (margin * weights)[:height, : row[0].width]
            done(len(some))
        finished = next_top - row[0].top
        yield np.where(valid[:finished], total[:finished] > 0, np.uint8(IGNORE))
        total = np.pad(total[finished:], [(0, finished), (0, 0)])
