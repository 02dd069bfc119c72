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
from reports.formats.files import table_files
from reports.formats.spreadsheets import classes_csv, components_csv, results_csv
from reports.formats.terminal import as_text
from reports.output import REFERENCES, locked_output
from reports.references import bibliography, used_keys
from reports.tabular.comparison import Style, class_tables, comparison_tables, rows_by_table
from reports.tabular.costs import cost_tables
from reports.tabular.studies import study_tables
from reports.tabular.table import Table


class Report(NamedTuple):
    """The tables that were written, and the records that they were made from. Per-class tables are kept apart."""

    tables: list[Table]
    folder: Folder
    by_class: Sequence[Table] = ()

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
    """Writes `results.csv`, `classes.csv`, and in `tables/` every table, and `references.bib`.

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
        groups = rows_by_table(records.results, records.history)
        tables = list(comparison_tables(groups, style, records.studies))
        tables += study_tables(records, style) + cost_tables(records.profiles)
        by_class = list(class_tables(groups, records.studies))
        files = table_files([*tables, *by_class])
        if references := bibliography(used_keys(records)):
            files[REFERENCES] = references
        if records.results:
            files["results.csv"] = results_csv(records.results, records.history)
            files["classes.csv"] = classes_csv(records.results)
        if records.profiles:
            files["components.csv"] = components_csv(records.profiles)
        names: dict[str, str] = {}
        for table in tables:  # an ablation has the key of the main table before it, whose name it follows
            names.setdefault(table.key, table.name)
        output.write(files, names)
        output.remove(path for path in output.rewritten(groups) if path not in files)  # as when no variant is left
    return Report(tables, records, by_class)


def folder_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser for the arguments of `write_tables`."""
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("folder", nargs="?", default="runs", type=Path, help="a run's --out folder (default: runs)")
    parser.add_argument("--intervals", action="store_true", help="show 95 percent intervals")
    parser.add_argument("--published", action="store_true", help="quote the published scores")
    return parser


def _command(folder: Path, *, paper: bool, spec: Path | None, **flags: bool) -> None:
    if not (paper or spec):
        report = write_tables(folder, **flags)
        print(*map(as_text, report.tables), f"Tables: {folder / 'tables'}", sep="\n\n")
    else:
        from reports.paper.document import write_paper
        from reports.paper.preview import write_preview

        report = write_tables(folder, **flags)
        written = write_paper(report.folder, [*report.tables, *report.by_class], spec, intervals=flags["intervals"])
        print(*map(as_text, written.tables), f"Paper: {folder / 'paper' / 'main.tex'}", sep="\n\n")
        print(write_preview(folder, written.files))
    report.raise_errors()


def main(argv: Sequence[str] | None = None, program: str = "python -m reports.tables") -> int:
    """Runs the command, and returns its exit status."""
    parser = folder_parser(program, __doc__)
    parser.add_argument("--paper", action="store_true", help="also write paper/: LaTeX with citations, and a PDF")
    parser.add_argument("--spec", type=Path, metavar="FILE", help="as --paper, with the tables in this YAML file")
    arguments = parser.parse_args(argv)
    return exit_status(lambda: _command(**vars(arguments)))


if __name__ == "__main__":
    sys.exit(main())
