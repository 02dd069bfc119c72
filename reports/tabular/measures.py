"""What a table's columns can show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reports.tabular.estimates import Estimate, mean_of


class Measure(NamedTuple):
    """One figure of a row.

    Attributes:
        benchmark: On which benchmark; empty for the mean over the table's benchmarks.
        shots: K; 0 for the row's own.
        metric: `miou`, `fb_iou`, `similarity`, `spread` (over training seeds), `gain` (over the reference row),
            or a cost.
        fold: Which fold; None for the mean over all of them.
    """

    benchmark: str
    shots: int
    metric: str = "miou"
    fold: int | None = None


Source = Callable[[Measure], Estimate | None]
"""A row, ours or quoted, as the figures that it has."""


def fill_rows(
    sources: Sequence[Source], measures: Sequence[Measure], references: Sequence[int]
) -> list[list[Estimate | None]]:
    """Each row's figures, the derived ones included. A row's gain is over the row whose place `references` gives."""
    benchmarks = list(dict.fromkeys(measure.benchmark for measure in measures if measure.benchmark))

    def figure(place: int, measure: Measure) -> Estimate | None:
        if not measure.benchmark:
            return mean_of([figure(place, measure._replace(benchmark=name)) for name in benchmarks])
        if measure.metric != "gain":
            return sources[place](measure)
        own, reference = (sources[each](measure._replace(metric="miou")) for each in (place, references[place]))
        return own - reference if own and reference and place != references[place] else None

    return [[figure(place, measure) for measure in measures] for place in range(len(sources))]
