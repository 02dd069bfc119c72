"""Boxes and scribbles from dense support masks, as AgMTR's release makes them.

Masks are `(H, W)` uint8 at the original size. Every pixel outside the weak label is background.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph
from skimage.morphology import medial_axis

STROKE = 20
SAMPLES = 1000


def weaken(target: np.ndarray, kind: str, seed: int) -> np.ndarray:
    """Returns the weak label of a non-empty target mask. `kind` is `bbox` or `scribble`."""
    target = target.astype(np.uint8)
    return boxes(target) if kind == "bbox" else scribble(target, seed)


def boxes(target: np.ndarray) -> np.ndarray:
    """Returns the filled box of each 8-connected component, a pixel too large to the right and below, as released."""
    filled = np.zeros_like(target)
    for left, top, width, height, _ in cv2.connectedComponentsWithStats(target, connectivity=8)[2][1:]:
        filled[top : top + height + 1, left : left + width + 1] = 1
    return filled


def scribble(target: np.ndarray, seed: int) -> np.ndarray:
    """Returns a thick, smooth stroke along each part of the medial axis. It is not clipped to the object."""
    core = _remove_thin_parts(target)
    left, top, width, height = cv2.boundingRect(core)
    axis = medial_axis(np.pad(core[top : top + height, left : left + width], 1), rng=seed)[1:-1, 1:-1]
    strokes, sides = np.zeros_like(target), np.array(target.shape[::-1])
    for path in _longest_paths(axis):
        points = bezier(path + np.array([left, top])) * (sides - 1) / sides
        cv2.polylines(strokes, [points.astype(np.int32)], isClosed=False, color=1)
    if not strokes.any():  # the release fails, or leaves the support empty
        depth = cv2.distanceTransform(np.pad(target, 1), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
        strokes.flat[np.square(depth).round().argmax()] = 1
    return cv2.dilate(strokes, np.ones((STROKE, STROKE), np.uint8))


def bezier(controls: np.ndarray) -> np.ndarray:
    """Returns 1,000 points of the Bézier curve with these `(n, 2)` control points; the controls if n is larger."""
    if len(controls) > SAMPLES:
        return controls
    steps, times = np.arange(len(controls)), np.linspace(0, 1, SAMPLES)[:, None]
    binomials = special.gammaln(len(controls)) - special.gammaln(steps + 1) - special.gammaln(steps[::-1] + 1)
    return np.exp(binomials + special.xlogy(steps, times) + special.xlogy(steps[::-1], 1 - times)) @ controls


def _remove_thin_parts(target: np.ndarray) -> np.ndarray:
    """Returns the mask's morphological opening by a disc, which shrinks until the result is not empty."""
    radius = min(0.075 * np.sqrt(np.count_nonzero(target)), 16)
    while radius > 1:
        offsets = np.arange(-int(radius), int(radius) + 1) ** 2
        disc = (offsets[:, None] + offsets <= radius**2).astype(np.uint8)
        if (core := cv2.morphologyEx(target, cv2.MORPH_OPEN, disc)).any():
            return core
        radius *= 0.9
    return target


def _longest_paths(axis: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the `(n, 2)` x, y pixels of the longest path in each component of four pixels or more."""
    rows, columns = np.nonzero(axis)
    nodes = np.full((axis.shape[0] + 1, axis.shape[1] + 1), -1)  # the spare row and column catch every step outside
    nodes[rows, columns] = np.arange(len(rows))
    steps = np.array([(0, 1), (1, 0), (1, 1), (1, -1)])
    neighbours = nodes[rows[:, None] + steps[:, 0], columns[:, None] + steps[:, 1]]
    starts, directions = np.nonzero(neighbours >= 0)
    # The tiny ramp settles ties, so that the tree does not depend on a library's sorting.
    lengths = np.hypot(*steps.T)[directions] + np.linspace(0, 0.1, len(starts))
    graph = sparse.csr_matrix((lengths, (starts, neighbours[starts, directions])), (len(rows), len(rows)))
    forest = csgraph.minimum_spanning_tree(graph)  # which breaks each cycle at its longest edge
    forest = (forest + forest.T).tocsr().sorted_indices()
    _, firsts, sizes = np.unique(csgraph.connected_components(forest)[1], return_index=True, return_counts=True)
    for first in firsts[sizes >= 4]:
        end = csgraph.breadth_first_order(forest, first, return_predecessors=False)[-1]
        order, predecessors = csgraph.breadth_first_order(forest, end)
        path = [order[-1]]
        while path[-1] != end:
            path.append(predecessors[path[-1]])
        yield np.stack([columns[path], rows[path]], axis=1)
