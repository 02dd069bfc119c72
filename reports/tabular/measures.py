"""What a table's columns can show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reports.tabular.estimates import Estimate, mean_of


class Measure(NamedTuple):
    """Names one number of a row.

    Attributes:
        benchmark: On which benchmark; empty for the mean over the table's benchmarks.
        shots: K; 0 for the row's own.
        metric: `miou`, `fb_iou`, `false_positive_share`, `similarity`, `spread` (over training seeds), `gain` (over
            the reference row), or a cost.
        fold: Which fold; None for the mean over all of them.
        class_id: The class whose IoU it is, in place of the metric.
    """

    benchmark: str
    shots: int
    metric: str = "miou"
    fold: int | None = None
    class_id: int | None = None


Source = Callable[[Measure], Estimate | None]
"""Returns a row's value for a measure, or None if it has none. The row may be ours or a paper's."""


def fill_rows(
    sources: Sequence[Source], measures: Sequence[Measure], references: Sequence[int]
) -> list[list[Estimate | None]]:
    """Returns each row's value for each measure. A row's gain is over the row whose index `references` gives."""
    benchmarks = list(dict.fromkeys(measure.benchmark for measure in measures if measure.benchmark))

    def estimate(index: int, measure: Measure) -> Estimate | None:
        if not measure.benchmark:
            return mean_of([estimate(index, measure._replace(benchmark=name)) for name in benchmarks])
        if measure.metric != "gain":
            return sources[index](measure)
        own, reference = (sources[row](measure._replace(metric="miou")) for row in (index, references[index]))
        return own - reference if own and reference and index != references[index] else None

    return [[estimate(index, measure) for measure in measures] for index in range(len(sources))]
