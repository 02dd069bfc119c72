"""Writes the tables of a results folder, from its result files alone."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from registry import UserError
from registry.command import exit_status
from registry.storage import bulk_loading
from reports.folder import Folder, read_folder
from reports.formats.latex import as_latex
from reports.formats.markdown import as_markdown
from reports.formats.spreadsheets import as_csv, classes_csv, components_csv, results_csv
from reports.formats.terminal import as_text
from reports.output import locked_output
from reports.tabular.comparison import Style, tables_of
from reports.tabular.costs import cost_tables
from reports.tabular.studies import study_tables
from reports.tabular.table import Table

FORMATS = {"csv": as_csv, "tex": as_latex, "md": as_markdown}


class Report(NamedTuple):
    """The tables that were written, and the records that they were made from."""

    tables: list[Table]
    folder: Folder

    def warn_of_errors(self) -> None:
        """Prints why any file was left out, for a command whose own work has succeeded."""
        for error in self.folder.errors:
            print(f"Left out of the tables: {error}", file=sys.stderr)

    def raise_errors(self) -> None:
        """Raises `UserError` if any file was left out."""
        if self.folder.errors:
            raise UserError("\n".join(["Some results were left out of the tables.", *self.folder.errors]))


@bulk_loading()
def write_tables(folder: str | Path, *, intervals: bool = False, published: bool = False) -> Report:
    """Writes `results.csv`, `classes.csv`, and in `tables/` each comparison, study and cost table.

    Args:
        folder: A run's output folder.
        intervals: Whether each mIoU comes with its 95 % interval, and with the spread of its training seeds.
        published: Whether the papers' scores are quoted under ours.
    """
    path, style = Path(folder), Style(intervals, published)
    if not any((path / name).is_dir() for name in ("results", "profiles")):
        read_folder(path)  # raises its error before the lock can create the folder
    with locked_output(path) as output:  # so that a slower process cannot replace newer tables with older ones
        records = read_folder(path)
        tables = tables_of(records.results, style, records.history)
        tables += study_tables(records, style) + cost_tables(records.profiles)
        files = table_files(tables)
        if records.results:
            files["results.csv"] = results_csv(records.results, records.history)
            files["classes.csv"] = classes_csv(records.results)
        if records.profiles:
            files["components.csv"] = components_csv(records.profiles)
        output.write(files, {table.key: table.name for table in tables})
    return Report(tables, records)


def table_files(tables: Sequence[Table]) -> dict[str, str]:
    """Returns each table in every format, by its path within the output folder."""
    return {f"tables/{table.name}.{suffix}": render(table) for table in tables for suffix, render in FORMATS.items()}


def folder_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser for the arguments of `write_tables`."""
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("folder", nargs="?", default="runs", type=Path, help="a run's --out folder (default: runs)")
    parser.add_argument("--intervals", action="store_true", help="show 95 percent intervals")
    parser.add_argument("--published", action="store_true", help="quote the published scores")
    return parser


def _command(arguments: argparse.Namespace) -> None:
    report = write_tables(**vars(arguments))
    print(*map(as_text, report.tables), f"Tables: {arguments.folder / 'tables'}", sep="\n\n")
    report.raise_errors()


def main(argv: Sequence[str] | None = None, program: str = "python -m reports.tables") -> int:
    """Runs the command, and returns its exit status."""
    arguments = folder_parser(program, __doc__).parse_args(argv)
    return exit_status(lambda: _command(arguments))


if __name__ == "__main__":
    sys.exit(main())
