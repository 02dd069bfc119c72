"""Tables as plain text."""

from collections.abc import Sequence

from registry.results import Result
from reports.comparison import Table, tables_of

DETAILED = 20
"""The most results whose intervals are listed; `results.csv` has them all."""


def summary(results: Sequence[Result]) -> str:
    """The results' tables, and each one's interval if they are few."""
    parts = [comparison_text(table) for table in tables_of(results)]
    if len(results) <= DETAILED:
        rows = [
            [result.model.title, result.protocol.name, str(result.protocol.fold), str(result.protocol.seed),
             f"{result.scores.miou:.2f}", "{:.2f} to {:.2f}".format(*result.scores.interval)]
            for result in results
        ]  # fmt: skip
        parts.append("\n".join(aligned([["Method", "Protocol", "Fold", "Seed", "mIoU", "95 % interval"]], rows)))
    return "\n" + "\n\n".join(parts)


def comparison_text(table: Table) -> str:
    """The caption, the aligned table and its footnotes."""
    groups = [cell for shots in table.shots for cell in (shots, *[""] * (len(table.columns) - 1))]
    header = [["", "", *groups], ["Backbone", "Method", *table.columns * len(table.shots)]]
    rows = [
        [
            line.backbone,
            line.label + f" [{table.marks(line)}]" * bool(line.notes),
            *(score or "-" for score in line.scores),
        ]
        for line in table.lines
    ]
    notes = (f"[{mark}] {note}" for note, mark in table.footnotes.items())
    return "\n".join([table.caption, "", *aligned(header, rows), *notes])


def aligned(header: list[list[str]], rows: list[list[str]]) -> list[str]:
    """The first two columns are text, and the rest are numbers."""
    widths = [max(map(len, column)) for column in zip(*header, *rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) if place < 2 else cell.rjust(width)
                  for place, (cell, width) in enumerate(zip(row, widths, strict=True))).rstrip()
        for row in [*header, ["-" * width for width in widths], *rows]
    ]  # fmt: skip
