"""Counts what a set of masks holds, so that their meaning can be decided once for all of them."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from protocols.data.label_map import NEAR, has_shades, regions, rims_and_peaks
from protocols.data.masks import Mask, count_values, decode, to_channels
from protocols.runtime.parallel import parallel_map
from registry import IGNORE
from registry.storage import DiskCache, stamp


class MaskStats(NamedTuple):
    """Sums over some masks.

    Attributes:
        values: The pixels of each value.
        regions: In masks with shades, the pixels of each value that fills a region.
        nodata: The pixels of each value that is declared to be no data.
        palettes: The masks that show each index as each colour, by `"index colour"`.
        rims: The runs of each value that line an edge, in masks without shades. See `rims_and_peaks`.
        peaks: Likewise, the runs whose value exceeds both neighbours', as an object's does.
        means: Averages over the masks of the measures that `_inspect` names.
        indexed: Whether palettes are read by index.
    """

    values: Counter[int]
    regions: Counter[int]
    nodata: Counter[int]
    palettes: Counter[str]
    rims: Counter[int]
    peaks: Counter[int]
    means: Counter[str]
    indexed: bool = False

    @classmethod
    def of(
        cls, masks: Sequence[Any], declared: Collection[int], ids: Collection[int] = (), black: bool = False
    ) -> Self:
        """Reads the masks, and adds each region to the values, as the nearest known one.

        Args:
            masks: Decoded masks, or files, which are read again only after a change.
            declared: The values that the user has named.
            ids: Those that the user's list of names may stand for.
            black: Whether black is declared to be a class.
        """
        stats, named = cls._summed(masks, False, black), {*declared, *ids} - {0}
        pairs = [(int(index), int(colour)) for index, colour in map(str.split, stats.palettes)]
        palette, colours = dict(pairs), {colour for _, colour in pairs}
        if named:  # whichever of the indices and the colours the user means
            indexed = len(named & palette.keys()) > len(named & colours)
        else:  # a table of ids starts with black, whereas a picture has any colour first, and may be white or shaded
            greys_with_white = IGNORE in colours and min(colours) >= 0
            picture = greys_with_white or max(stats.means["shaded"], stats.means["white"]) > 0.5
            indexed = palette.get(0, 0) == 0 and not picture
        if pairs and indexed and (declared or len(palette) == len(pairs)):
            stats = cls._summed(masks, True, black)
        for value, count in stats.regions.most_common():
            known = [*declared, *stats.values, 0, IGNORE, value]
            points = to_channels(np.array(known)).astype(float)
            gaps = np.linalg.norm(points[:-1] - points[-1], axis=1)
            stats.values[known[gaps.argmin()] if gaps.min() <= NEAR else value] += count
        if stats.regions:  # some objects may be too thin to fill a region
            stats.values.update([*declared] if declared or len(stats.values) > 1 else {0, IGNORE} - {*stats.values})
        return stats

    def interpolated(self, declared: bool) -> bool:
        """Returns whether edges are lined with the ids in between. A `declared` outline class never stands alone."""
        lined = sum(count for value, count in self.rims.items() if not declared or self.peaks[value] > count / 8)
        return lined > 16 + self.peaks.total() / 5 and self.means["speckled"] < 0.5

    @classmethod
    def _summed(cls, masks: Sequence[Any], indexed: bool, black: bool) -> Self:
        files = [[str(mask.absolute()), stamp(mask)] for mask in masks if isinstance(mask, Path)]
        if files and (kept := (cache := DiskCache("masks", [files, indexed, black])).get()):
            return cls._make([*(Counter(dict(pairs)) for pairs in kept), indexed])
        sums: Any = [Counter() for _ in cls._fields[:-1]]
        label = "Reading the masks" if files else ""
        for _, counts in parallel_map(label, masks, lambda m: _inspect(decode(m) if files else m, indexed, black)):
            for total, more in zip(sums, counts, strict=True):
                total.update(more)
        sums[-1] = Counter({name: total / len(masks) for name, total in sums[-1].items()})
        if files:
            cache.put([list(total.items()) for total in sums])
        return cls._make([*sums, indexed])


def _inspect(mask: Mask, indexed: bool, black: bool) -> tuple[dict[Any, Any], ...]:
    """Returns one mask's share of the fields of `MaskStats`."""
    values = mask.values(indexed, black)
    rims, peaks, edges = rims_and_peaks(values)
    counts, shaded = count_values(values), has_shades(values, mask.lossy, (rims, peaks, edges))
    nodata = {value: counts.pop(value) for value in counts.keys() & {mask.nodata} if value is not None}
    palette = {} if mask.palette is None else {f"{n} {mask.palette[n]}": 1 for n in count_values(mask.pixels)}
    border = to_channels(np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]]))
    means = {
        "shaded": float(shaded),
        "merged": float(mask.merged),
        "speckled": float(edges > values.size / 2),
        "black": (border.max(axis=1) <= NEAR * shaded).mean(),  # of the border
        "white": 0 if nodata else (border.min(axis=1) >= IGNORE - NEAR * shaded).mean(),
        "255 alone": (IGNORE in counts) * (1 if counts.keys() <= {0, IGNORE} else -1),  # or beside another label
        "black paint": float(mask.clear is not None and 0 < (values[~mask.clear] == 0).sum() < mask.clear.sum()),
    }
    if not shaded:
        return counts, {}, nodata, palette, count_values(rims), count_values(peaks), means
    filled = count_values(values[regions(values)]) or {max(counts, key=counts.__getitem__): 1}
    if mask.lossy or np.ptp(to_channels(np.array([*filled]))) <= NEAR:  # an object that fills a region may be blurred
        marks = np.abs(to_channels(values).astype(np.float32) - IGNORE * (means["white"] > 0.5))
        peak = cv2.dilate(marks.min(axis=2), np.ones((5, 5), np.uint8))[marks.max(axis=2) > min(NEAR, marks.max() / 2)]
        means["faint"] = float((peak <= (200 if mask.lossy else 128)).sum() > peak.size / 8)
    return {}, filled, nodata, palette, {}, {}, means
