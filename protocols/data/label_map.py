"""Turns a mask's values into class ids, and the shades that JPEG or resizing leave into the nearest of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from protocols.data.masks import Colours, Mask, parse_value, runs, spell_value, to_channels
from registry import IGNORE, UserError

NEAR = 32
"""Values that are closer than this, in grey levels or in RGB, cannot be told apart once a mask has shades."""
WINDOW = np.ones((11, 11), np.uint8)


class LabelMap(NamedTuple):
    """Maps the pixel values of a data set's masks to class ids.

    Attributes:
        ids: The class id of each value. 0 is the background, and 255 is ignored, as is a file's no-data.
        indexed: Whether a palette's indices are the values, and not its colours. If None, they are unless all its
            colours are among the values, as after an editor has renumbered them.
    """

    ids: Mapping[int, int]
    indexed: bool | None = None

    @classmethod
    def of(cls, classes: Sequence[int], colours: Colours) -> "LabelMap":
        """Returns the map of a benchmark whose masks hold those class ids, or their colours."""
        painted = {parse_value(colour) or 0: label for colour, label in colours.items()}
        return cls({label: label for label in (0, *classes, IGNORE)} | painted)

    def labels(self, mask: Mask, origin: object) -> np.ndarray:
        """Returns the `(H, W)` class ids. An error names the `origin`."""
        indexed = self.indexed
        if indexed is None and mask.palette is not None:
            colours = mask.palette[runs(mask.pixels)[0]].tolist()
            renumbered = self.ids.keys() >= {*mask.palette.tolist()} and len({*colours}) == len(colours)
            indexed = len(mask.palette) == 2 or not renumbered  # a mask of one bit holds 0 and 1
        values = mask.values(indexed, black=self.ids.get(0, 0) != 0)
        ids = ({} if mask.nodata is None else {mask.nodata: IGNORE}) | dict(self.ids)
        distinct, indices, lengths = runs(values)
        table = np.array(list(ids.values()), np.min_scalar_type(max(ids.values())))
        if not (strays := {*distinct.tolist()} - ids.keys()) and not mask.lossy:
            by_run = np.array([ids[value] for value in distinct], table.dtype)[indices]
            return by_run.repeat(lengths).reshape(values.shape)
        if not has_shades(values, mask.lossy):
            raise _stray(origin, min(strays, key=abs))
        return table[_nearest(values, np.array(list(ids)), origin)]


def flat(values: np.ndarray, noise: int = 0) -> np.ndarray:
    """Returns `(H, W)` bool: the pixels in the middle of a 5 × 5 patch of one value, give or take the `noise`."""
    spread = cv2.morphologyEx(to_channels(values), cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    return np.atleast_3d(spread).max(axis=2) <= noise


def regions(values: np.ndarray) -> np.ndarray:
    """Returns `(H, W)` bool: the pixels inside a region of one value, whatever noise a JPEG has added."""
    return cv2.erode(flat(values, 8).view(np.uint8), None) > 0


def rims_and_peaks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the values of the rims and of the peaks among the runs along rows and columns, and the number of edges.

    A rim is one or two pixels whose value lies between its neighbours', as interpolation leaves along most edges.
    """
    distinct, indices, lengths = runs(np.concatenate([values.ravel(), values.T.ravel()]))
    rises = np.diff(np.where(distinct < 0, -distinct, distinct * 0x010101)[indices]) > 0
    inner = distinct[indices[1:-1]]
    return inner[(rises[1:] == rises[:-1]) & (lengths[1:-1] <= 2)], inner[rises[:-1] & ~rises[1:]], len(rises)


def has_shades(values: np.ndarray, lossy: bool, known: tuple[np.ndarray, np.ndarray, int] | None = None) -> bool:
    """Returns whether a mask is or was a JPEG, or has many rims whose values are no small ids and fill no patch.

    A caller that already has its `rims_and_peaks` passes them as `known`.
    """
    distinct = runs(values)[0]
    offsets = np.minimum(np.abs(distinct), np.abs(distinct - IGNORE))
    if lossy or (offsets.max() <= 8 and offsets[distinct > 8].any() and len(distinct) > 3):  # black, white and noise
        return True
    if len(distinct) == 3 and _is_outline(values, distinct):
        return False
    rims, _, edges = known or rims_and_peaks(values)
    if len(rims) <= (many := 4 + edges / 20):
        return False
    shades = rims[~np.isin(rims, values[flat(values)])]
    return bool(len(shades) > many and np.abs(shades).max() > NEAR)


def _is_outline(values: np.ndarray, distinct: np.ndarray) -> bool:
    """Returns whether one of three values parts the other two along both axes, as a trimap's band does.

    Interpolation along both axes would also leave other shades, at the corners.
    """
    ranks = np.searchsorted(distinct, values).astype(np.int8)
    return all(np.abs(np.diff(ranks, axis=axis)).max(initial=0) == 1 for axis in (0, 1))


def _nearest(values: np.ndarray, known: np.ndarray, origin: object) -> np.ndarray:
    """Returns each pixel's index in `known`. At an edge, it is the nearer of the two values that the pixel blends."""
    from scipy.spatial.distance import cdist

    distinct, indices, lengths = runs(values)
    points = to_channels(np.concatenate([known, distinct])).astype(np.float32)
    gaps, distances = np.split(cdist(points, points[: len(known)]), [len(known)])
    rows = indices.repeat(lengths).reshape(values.shape)
    nearest, near = distances.argmin(axis=1).astype(np.uint16)[rows], (distances.min(axis=1) <= NEAR)[rows]
    if (strays := values[regions(values) & ~near]).size:
        raise _stray(origin, int(strays[0]))
    if len(known) < 2 or (half_gap := gaps[gaps > 0].min() / 2) < NEAR / 2:
        raise _blurred(origin)
    if points.shape[1] == 1 and {*known} == {0, IGNORE}:  # every grey is a blend of black and white
        return nearest

    edge = ~(near & flat(nearest))
    beside = np.stack([cv2.dilate(((nearest == n) & ~edge).view(np.uint8), WINDOW)[edge] for n in range(len(known))], 1)
    distances, pixels = distances[rows[edge]], np.arange(len(beside))
    # A blend p lies on the line between two values, so the pair a, b with the least detour d(p, a) + d(p, b) - d(a, b)
    # is taken. One of them fills a region nearby, and the other is likelier if it does too.
    costs = distances + half_gap / 2 * (1 - beside)
    first = np.stack([(costs + costs[:, [n]] - gaps[n]).min(axis=1) for n in range(len(known))], 1)
    first = (first + 1e-3 * distances + 1e5 * (1 - beside)).argmin(axis=1)
    detours = costs + distances[pixels, first, None] - gaps[first]
    detours[pixels, first] = np.inf
    second = detours.argmin(axis=1)
    nearest[edge] = chosen = np.where(distances[pixels, second] < distances[pixels, first], second, first)
    best, away = detours[pixels, second], distances[pixels, first] > half_gap
    foreign = (best > 1.2 * half_gap) & (distances[pixels, chosen] > half_gap)
    tied = away & (beside[pixels, second] == 0) & ((detours < best[:, None] + 1).sum(axis=1) > 1)  # grey, or faded?
    if (foreign | tied).sum() > max(16, (nearest != np.bincount(nearest.ravel()).argmax()).sum() / 20):
        raise _blurred(origin)
    return nearest


def _stray(origin: object, value: int) -> UserError:
    what = f"has the colour {spell_value(value)}" if value < 0 else f"holds the label {value}"
    return UserError(f"{origin} {what}, which is no class's. Add it to the classes, or repair the mask.")


def _blurred(origin: object) -> UserError:
    return UserError(
        f"{origin} has shades, as from JPEG or resizing, that could belong to more than one class or to none. Save "
        "the masks as PNG, and resize them by nearest neighbour. In a YAML file, check that every class is declared."
    )
