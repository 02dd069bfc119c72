"""Counts what a set of masks holds, so that their meaning can be decided once for all of them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from protocols.data.label_map import NEAR, has_shades, regions, run_roles
from protocols.data.masks import Mask, count_values, decode, to_channels
from protocols.runtime.parallel import parallel_map
from registry import IGNORE
from registry.storage import DiskCache, stamp


class MaskStats(NamedTuple):
    """What some masks hold.

    Attributes:
        values: The pixels of each value. Of a mask with shades, only regions count, each as the nearest known value.
        nodata: The pixels of each value that is declared to be no data.
        indexed: Whether palettes are read by index.
        shares: The share of the masks that are `shaded`, that hold 255 `beside` another label, or whose marks are
            too `faint` to be white; and the share of their borders that is `black` and `white`.
        interpolated: Whether the edges between ids are lined with the ids in between.
    """

    values: Counter[int]
    nodata: Counter[int]
    indexed: bool
    shares: Counter[str]
    interpolated: bool

    @classmethod
    def of(cls, masks: Sequence[Path] | Sequence[Mask], declared: Collection[int], ids: Collection[int] = ()) -> Self:
        """Reads the masks, or the files unless none has changed.

        Args:
            masks: Files, or decoded masks.
            declared: The values that the user has named.
            ids: Those that the user's list of names may stand for.
        """
        sums, named = _sums(masks, indexed=False), {*declared, *ids} - {0}
        palette, colours = dict(sums["pairs"].keys()), {colour for _, colour in sums["pairs"]}
        if named:  # whichever of the indices and the colours the user means
            indexed = len(named & palette.keys()) > len(named & colours)
        else:  # a table of ids starts with black, whereas an editor puts any colour first
            picture = max(sums["shares"]["shaded"], sums["shares"]["white"]) > 0.5 or (
                IGNORE in colours and min(colours) >= 0
            )
            indexed = palette.get(0, 0) == 0 and not picture
        if indexed := indexed and len(palette) == len(sums["pairs"]) > 0:
            sums = _sums(masks, indexed=True)
        values = sums["values"]
        for value, count in sums["regions"].most_common():
            known = [*declared, *values, 0, IGNORE, value]
            points = to_channels(np.array(known)).astype(float)
            gaps = np.linalg.norm(points[:-1] - points[-1], axis=1)
            values[known[gaps.argmin()] if gaps.min() <= NEAR else value] += count
        if sums["shares"]["shaded"] and len(values) < 2:  # the objects are too thin to fill a region
            values.update({*declared} - values.keys() or {0, IGNORE} - values.keys())
        # A declared class may be an outline, but then it does not also stand alone.
        lined = sum(count for value, count in sums["rims"].items() if not declared or sums["peaks"][value] > count / 8)
        return cls(values, sums["nodata"], indexed, sums["shares"], lined > 16 + sums["edges"].total() / 16)


def _sums(masks: Sequence[Any], *, indexed: bool) -> dict[str, Counter[Any]]:
    """Returns the sums of `_inspect` over the masks. Those of files are kept in the cache folder."""
    files, sums = [[str(m.absolute()), stamp(m)] for m in masks if isinstance(m, Path)], defaultdict[str, Any](Counter)
    if files and (kept := (memo := DiskCache("masks", [files, indexed])).get()):
        return sums | {name: Counter({tuple(k) if name == "pairs" else k: n for k, n in kept[name]}) for name in kept}
    label = "Reading the masks" if files else ""
    for _, counts in parallel_map(label, masks, lambda mask: _inspect(decode(mask) if files else mask, indexed)):
        for name, counter in counts.items():
            sums[name].update({key: n / len(masks) for key, n in counter.items()} if name == "shares" else counter)
    if files:
        memo.put({name: list(counter.items()) for name, counter in sums.items()})
    return sums


def _inspect(mask: Mask, indexed: bool) -> dict[str, dict[Any, Any]]:
    values = mask.pixels if indexed else mask.shown
    counts, shaded, (rims, peaks, edges) = count_values(values), has_shades(values, mask.lossy), run_roles(values)
    nodata = {} if mask.nodata is None else {mask.nodata: counts.pop(mask.nodata, 0)}
    border = to_channels(np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]]))
    black, white = (border.max(1) <= NEAR * shaded).mean(), (border.min(1) >= IGNORE - NEAR * shaded).mean()
    shares = {"shaded": shaded, "beside": IGNORE in counts and len(counts.keys() - {0}) > 1, "black": black}
    if shaded:
        marks = np.abs(to_channels(values).astype(np.float32) - IGNORE * (white > 0.5))
        peak = cv2.dilate(marks.min(axis=2), np.ones((5, 5), np.uint8))[marks.max(axis=2) > min(NEAR, marks.max() / 2)]
        shares["faint"] = (peak <= (200 if mask.lossy else 128)).sum() > peak.size / 8
        counts = count_values(values[regions(values)]) or {max(counts, key=counts.__getitem__): 1}
    return {
        "regions" if shaded else "values": counts,
        "nodata": nodata,
        "pairs": {} if mask.palette is None else {(n, int(mask.palette[n])): 1 for n in count_values(mask.pixels)},
        "shares": {name: float(share) for name, share in shares.items()} | {"white": white * (not nodata)},
        **({} if shaded else {"rims": count_values(rims), "peaks": count_values(peaks), "edges": {0: edges}}),
    }
