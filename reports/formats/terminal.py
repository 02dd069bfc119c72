"""Writes tables as plain text."""

from collections.abc import Sequence

from registry.results import Result
from reports.tabular.table import Table

MAX_LISTED = 20
"""The most results whose intervals are listed; `results.csv` has them all."""


def intervals_text(results: Sequence[Result]) -> str:
    """Returns a list of the results' intervals, or nothing if there are too many."""
    rows = [
        [result.model.title, result.protocol.name, str(result.protocol.fold), str(result.protocol.seed),
         f"{result.scores.miou:.2f}", "{:.2f} to {:.2f}".format(*result.scores.interval)]
        for result in results
    ]  # fmt: skip
    header = [["Method", "Protocol", "Fold", "Seed", "mIoU", "95 % interval"]]
    return "\n".join(aligned(header, rows)) if len(results) <= MAX_LISTED else ""


def as_text(table: Table) -> str:
    """Returns the caption, the aligned table and its footnotes."""
    table = table.printed
    groups = [cell for group, span in table.groups for cell in (group, *[""] * (span - 1))]
    header = [[""] * len(table.headers) + groups] if groups else []
    header.append([*table.headers, *(column.title for column in table.columns)])
    rows = [[*line.labels, *((cell.text or "-") + cell.interval for cell in table.cells(line))] for line in table.lines]
    for row, line in zip(rows, table.lines, strict=True):
        row[table.footnote_column] += f" [{table.marks(line)}]" if line.notes else ""
    text = aligned(header, rows, len(table.headers))
    for index in reversed(range(len(rows))):
        if table.lines[index].block != (table.lines[index - 1].block if index else ""):
            text.insert(len(header) + 1 + index, table.lines[index].block)
    return "\n".join([table.caption, "", *text, *(f"[{mark}] {note}" for note, mark in table.footnotes.items())])


def aligned(header: list[list[str]], rows: list[list[str]], labels: int = 2) -> list[str]:
    """Returns lines with the cells in columns: the first `labels` aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*header, *rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) if index < labels else cell.rjust(width)
                  for index, (cell, width) in enumerate(zip(row, widths, strict=True))).rstrip()
        for row in [*header, ["-" * width for width in widths], *rows]
    ]  # fmt: skip
