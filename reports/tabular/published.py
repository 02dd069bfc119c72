"""Published scores under ours: marked as quoted, never ranked, and subtracted only where the data is the same.

They come from the CSV files in `reports/published`, one for each paper, which docs/results.md describes.
"""

import csv
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from registry import UserError
from registry.results import Result
from reports.tabular.estimates import Estimate
from reports.tabular.measures import Measure, fill_rows
from reports.tabular.table import Line

FOLDER = Path(__file__).parent.parent / "published"
COLUMNS = "table,row,benchmark,shots,metric,value,folds,main,source"


class PublishedTable(NamedTuple):
    """A table as a paper prints it.

    Attributes:
        number: Its number in the paper.
        source: How a heading cites the paper.
        main_for: The benchmarks for which it is the paper's main comparison.
        rows: Each row's scores, by the cells that describe the row.
    """

    number: int
    source: str
    main_for: set[str]
    rows: dict[tuple[str, ...], dict[Measure, Estimate]]


@cache
def published_tables() -> Mapping[str, PublishedTable]:
    """Returns every paper's tables by `<paper>:<number>`, where the paper is its file's stem."""
    tables: dict[str, PublishedTable] = {}
    for file in sorted(FOLDER.glob("*.csv")):
        lines = csv.DictReader(file.read_text("utf-8-sig", "replace").splitlines(), restval="")
        try:
            for line in lines:
                number = int(line["table"])
                table = tables.setdefault(f"{file.stem}:{number}", PublishedTable(number, line["source"], set(), {}))
                if line["main"] == "yes":
                    table.main_for.add(line["benchmark"])
                for fold, value in [(None, line["value"]), *enumerate(line["folds"].split())]:
                    measure = Measure(line["benchmark"], int(line["shots"]), line["metric"], fold)
                    table.rows.setdefault(tuple(line["row"].split("|")), {})[measure] = Estimate(float(value))
        except (KeyError, ValueError):
            raise UserError(
                f"{file}, line {lines.line_num}, cannot be read. Give it the columns {COLUMNS}, with numbers under "
                "table, shots, value and folds."
            ) from None
    return tables


def quoted_lines(
    table: PublishedTable, ours: Sequence[Line], measures: Sequence[Measure], results: Sequence[Result]
) -> list[Line]:
    """Returns the published table's lines for these columns, then ours minus theirs for rows with the same labels."""
    if any(result.protocol.absent for result in results):
        return []  # every published query holds its class
    width, sources = len(ours[0].labels), [row.get for row in table.rows.values()]
    theirs = {
        ("", *labels)[-width:]: values  # a paper's row may lack our first label, the backbone
        for labels, values in zip(table.rows, fill_rows(sources, measures, [0] * len(sources)), strict=True)
        if any(values) and width - len(labels) in (0, 1)
    }
    comparable = all(
        facts.data == "official" and not (facts.changes or facts.validation)
        for facts in (result.protocol for result in results)
    )
    heading = f"Quoted from Table {table.number} of {table.source}, not measured here."
    if not comparable:
        heading += " Our rows were measured on other data or under other rules, so no difference is taken."
    lines = [Line(labels, values, heading=heading) for labels, values in theirs.items()]
    for line in ours if comparable else ():
        if match := theirs.get(line.labels) or theirs.get(("", *line.labels[1:])):
            # Speeds were measured on different devices, and gains may be over different rows.
            gaps = [
                own - other if own and other and measure.metric not in ("fps", "gain") else None
                for own, other, measure in zip(line.values, match, measures, strict=True)
            ]
            lines.append(Line(line.labels, gaps, heading="Ours minus quoted.", signed=True))
    return lines
