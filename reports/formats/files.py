"""A table's files, one in each format."""

from collections.abc import Sequence

from reports.formats.latex import as_latex
from reports.formats.markdown import as_markdown
from reports.formats.spreadsheets import as_csv
from reports.tabular.table import Table

FORMATS = {"csv": as_csv, "tex": as_latex, "md": as_markdown}


def table_files(tables: Sequence[Table], folder: str = "tables") -> dict[str, str]:
    """Returns each table in every format, by its path within the output folder."""
    return {f"{folder}/{table.name}.{suffix}": render(table) for table in tables for suffix, render in FORMATS.items()}
