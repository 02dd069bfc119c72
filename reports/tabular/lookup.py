"""Finds the rows that a user names."""

from collections.abc import Iterable, Sequence

from registry import UserError
from reports.tabular.rows import Row
from reports.tabular.variants import least_changed


def rows_called(name: str, rows: Sequence[Row]) -> list[Row]:
    """Returns the rows with that `--name`, or else with that whole label, or else those of that method."""
    for key in (lambda row: [row.name], lambda row: [row.label], lambda row: [row.model.method, row.model.title]):
        if found := [row for row in rows if name in key(row)]:
            return found
    return []


def names_of(rows: Iterable[Row]) -> set[str]:
    """Returns the names by which `rows_called` finds any of the rows."""
    return {name for row in rows for name in (row.title, row.label, row.model.method)}


def one_row(name: str, rows: Sequence[Row]) -> Row:
    """Returns the one row that is meant among those called `name`: the one with dense supports and no extra change."""
    plain = least_changed([row for row in rows if row.protocol.supports == "dense"] or rows)
    if len(plain) > 1:
        choices = "; ".join(f"'{row.label}' on {row.backbone}" for row in plain)
        raise UserError(f"'{name}' may be any of: {choices}. Give its whole label, or run it again with a --name.")
    return plain[0]
