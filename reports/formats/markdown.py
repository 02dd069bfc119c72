"""Tables as Markdown, as GitHub renders it."""

import re

from reports.tabular.table import Cell, Table

SIGNS = {"yes": "✓", "no": "✗"}


def escape(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def as_markdown(table: Table) -> str:
    """The caption, the table and its footnotes."""
    titles = [f"{column.group} {column.title}".strip() for column in table.columns]
    rows = [[*map(escape, [*table.headers, *titles])], ["---"] * len(table.headers) + ["---:"] * len(titles)]
    heading = ""
    for line in table.lines:
        if line.block != heading:
            rows.append([f"*{escape(heading := line.block)}*", *[""] * (len(rows[0]) - 1)])
        labels = [SIGNS.get(label) or escape(label) for label in line.labels]
        labels[table.marked] += f"<sup>{table.marks(line)}</sup>" if line.notes else ""
        rows.append([*labels, *map(_figure, table.cells(line))])
    notes = " ".join(f"<sup>{mark}</sup>{escape(note)}" for note, mark in table.footnotes.items())
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [re.sub(r"^[#+=-]", r"\\\g<0>", escape(table.caption)), body, notes])) + "\n"


def _figure(cell: Cell) -> str:
    return [cell.text or "–", f"**{cell.text}**", f"<ins>{cell.text}</ins>"][cell.rank] + cell.interval
