"""Writes tables as Markdown, as GitHub renders it."""

import re

from reports.tabular.table import Cell, Table

SIGNS = {"yes": "✓", "no": "✗"}


def escape(text: str) -> str:
    """Returns Markdown that shows the text as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def as_markdown(table: Table) -> str:
    """Returns the caption, the table and its footnotes."""
    table = table.printed
    titles = [column.full_title for column in table.columns]
    rows = [[*map(escape, [*table.headers, *titles])], ["---"] * len(table.headers) + ["---:"] * len(titles)]
    heading = ""
    for line in table.lines:
        if line.block != heading:
            rows.append([f"*{escape(line.block)}*" if line.block else "", *[""] * (len(rows[0]) - 1)])
        heading = line.block
        labels = [SIGNS.get(label) or escape(label) for label in line.labels]
        labels[table.footnote_column] += f"<sup>{table.marks(line)}</sup>" if line.notes else ""
        rows.append([*labels, *map(_cell, table.cells(line))])
    notes = " ".join(f"<sup>{mark}</sup>{escape(note)}" for note, mark in table.footnotes.items())
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [re.sub(r"^[#+=-]", r"\\\g<0>", escape(table.caption)), body, notes])) + "\n"


def _cell(cell: Cell) -> str:
    fonts = [cell.text or "–", f"**{cell.text}**", f"<ins>{cell.text}</ins>", f"*{cell.text}*"]
    return fonts[cell.rank] + cell.interval
