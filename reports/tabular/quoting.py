"""Published figures under ours: marked as quoted, never ranked, and subtracted only where the data is the same."""

from collections.abc import Mapping, Sequence

from registry.results import Result
from reports.published import SOURCE, quoted
from reports.tabular.estimates import Estimate
from reports.tabular.measures import Measure, Source, figures
from reports.tabular.table import Line

NOT_PUBLISHED = "No published figure belongs in these columns."
OTHER_DATA = " Our rows were measured on other data or under other rules, so no difference is taken."


def quoted_lines(
    number: int, ours: Sequence[Line], measures: Sequence[Measure], results: Sequence[Result]
) -> list[Line]:
    """The lines of that published table, then ours minus theirs for the rows with the same labels."""
    rows, width = quoted(number), len(ours[0].labels)
    sources = [_source(row) for row in rows.values()]
    theirs = {
        ("", *labels)[-width:]: found
        for labels, found in zip(rows, figures(sources, measures, [0] * len(rows)), strict=True)
        if any(found) and width - len(labels) in (0, 1)
    }
    comparable = all(
        facts.data == "official" and not (facts.changes or facts.validation)
        for facts in (result.protocol for result in results)
    )
    heading = f"Quoted from Table {number} of {SOURCE}, not measured here." + OTHER_DATA * (not comparable)
    lines = [Line(labels, found, block=heading) for labels, found in theirs.items()]
    for line in ours if comparable else ():
        if match := theirs.get(line.labels) or theirs.get(("", *line.labels[1:])):  # Table 13 names no backbones
            pairs = zip(line.figures, match, measures, strict=True)
            # Speeds were measured on different devices, and gains may be over different rows.
            gaps = [
                own - other if own and other and measure.metric not in ("fps", "gain") else None
                for own, other, measure in pairs
            ]
            lines.append(Line(line.labels, gaps, block="Ours minus quoted.", signed=True))
    return lines


def _source(row: Mapping[Measure, float]) -> Source:
    return lambda measure: Estimate(row[measure]) if measure in row else None
