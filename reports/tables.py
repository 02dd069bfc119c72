"""Writes the tables of a results folder, from its result files alone."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from registry import UserError
from registry.command import exit_status
from registry.results import Result
from registry.storage import write_text
from reports.comparison import Table, tables_of
from reports.latex import comparison_latex
from reports.spreadsheets import classes_csv, comparison_csv, results_csv
from reports.terminal import comparison_text


class Report(NamedTuple):
    """The tables that were written, and why any result file was left out of them."""

    tables: list[Table]
    faults: list[str]


def read_results(folder: Path) -> tuple[list[Result], list[str]]:
    """Every readable result under `folder/results`, once for each identity, and a message for each unreadable one."""
    results, faults = {}, []
    for file in sorted((folder / "results").rglob("[!.]*.json")):
        try:
            result = Result.load(file)
        except UserError as error:
            faults.append(str(error))
        else:
            results[result.identity, result.protocol.fold, result.protocol.seed] = result
    return list(results.values()), faults


def write_tables(folder: str | Path) -> Report:
    """Writes `results.csv`, `classes.csv`, and a CSV and a LaTeX file in `tables/` for each benchmark."""
    folder = Path(folder)
    nothing = f"{folder / 'results'} holds no readable result. Give the --out folder of a finished run."
    if not (folder / "results").is_dir():
        raise UserError(nothing)
    with FileLock(folder / ".lock"):  # so that a slower process cannot replace newer tables with older ones
        results, faults = read_results(folder)
        if not results:
            raise UserError(" ".join([nothing, *faults]))
        write_text(folder / "results.csv", results_csv(results))
        write_text(folder / "classes.csv", classes_csv(results))
        tables = tables_of(results)
        for table in tables:
            write_text(folder / "tables" / f"{table.name}.csv", comparison_csv(table))
            write_text(folder / "tables" / f"{table.name}.tex", comparison_latex(table))
    return Report(tables, faults)


def _command(folder: Path) -> None:
    report = write_tables(folder)
    print(*map(comparison_text, report.tables), f"Tables: {folder / 'tables'}", sep="\n\n")
    if report.faults:
        raise UserError("\n".join(["Some results were left out of the tables.", *report.faults]))


def main(argv: Sequence[str] | None = None, program: str = "python -m reports.tables") -> int:
    """The command line."""
    parser = argparse.ArgumentParser(program, description=__doc__)
    parser.add_argument("folder", nargs="?", default="runs", type=Path, help="a run's --out folder (default: runs)")
    folder = parser.parse_args(argv).folder
    return exit_status(lambda: _command(folder))


if __name__ == "__main__":
    sys.exit(main())
