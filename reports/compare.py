"""Is A really better than B? Their difference on the episodes that they share, with a paired bootstrap interval."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from registry import UserError
from registry.command import exit_status
from registry.errors import unknown
from registry.storage import digest, slug
from reports.folder import read_folder
from reports.formats.terminal import as_text
from reports.frame import table_key
from reports.output import locked_output
from reports.tables import Report, table_files
from reports.tabular.comparison import INTERVALS, by_table, describe_data
from reports.tabular.estimates import Estimate
from reports.tabular.measures import Measure
from reports.tabular.rows import Row, row_name, rows_of
from reports.tabular.table import Column, Line, Table

HEADERS = ("A", "B", "K", "Fold", "Verdict")
COLUMNS = [Column("", "mIoU of A", 0), Column("", "mIoU of B", 0), Column("", "A − B", 0, "+.2f")]
SPREADS = [Column("", "Seed SD of A", 0), Column("", "Seed SD of B", 0)]


def compare(folder: str | Path, first: str, second: str) -> Report:
    """Writes, for each comparison table, the paired differences between the rows of those two names.

    A name is a method's, or a row's whole label.
    """
    found, tables, names = read_folder(Path(folder)), [], set()
    groups = by_table(found.results, found.history)
    for name, results in groups.items():
        rows = rows_of(results, found.history)
        names |= {each for row in rows for each in (row.label, row.results[0].model.method)}
        pairs = product(*(_named(rows, wanted) for wanted in (first, second)))
        if lines := [line for one, other in pairs if one is not other for line in _lines(one, other)]:
            spreads = any(line.figures[3] or line.figures[4] for line in lines)
            columns = COLUMNS + SPREADS * spreads
            caption = f"mIoU (%) on shared episodes of {describe_data(results[0].protocol)}. {INTERVALS}"
            caption += "" if spreads else " Use several training seeds to see how far checkpoints differ."
            lines = [line._replace(figures=line.figures[: len(columns)]) for line in lines]
            key = digest([first, second])
            tables.append(
                Table(f"{name}-{slug(f'{first}-vs-{second}')}-{key[:4]}", caption, key, HEADERS, columns, lines)
            )
    for wanted in (first, second):
        if wanted not in names:
            raise unknown("method or row", wanted, names)
    if not tables:
        raise UserError(
            f"'{first}' and '{second}' share no episodes. Run both with one protocol, --seeds and --episodes."
        )
    with locked_output(found.path) as output:
        output.write(table_files(tables), {table_key(results[0].protocol): name for name, results in groups.items()})
    return Report(tables, found)


def _named(rows: Sequence[Row], name: str) -> list[Row]:
    return [row for row in rows if row.label == name] or [row for row in rows if row.results[0].model.method == name]


def _lines(one: Row, other: Row) -> Iterator[Line]:
    lists = [{result.protocol.episodes_hash for result in row.results} for row in (one, other)]
    shared = [
        Row(tuple(result for result in row.results if result.protocol.episodes_hash in lists[0] & lists[1]))
        for row in (one, other)
    ]
    facts = one.results[0].protocol
    labels = [row_name(row, (one, other)) for row in (one, other)]
    notes = [
        f"{name}: {note}"
        for name, row in zip("AB", shared, strict=True)
        for note in ((*row.notes(), *row.averaged(), row.sample()) if row.results else ())
    ]
    for shots in sorted({result.protocol.shots for result in shared[0].results}):
        for fold in [*range(facts.folds), *[None] * (facts.folds > 1)]:
            a, b = (row.figure(Measure(facts.benchmark, shots, "miou", fold), intervals=True) for row in shared)
            if a and b:
                low, high = (a - b).interval or (0, 0)
                verdict = "A is better" if low > 0 else "B is better" if high < 0 else "undecided"
                spreads = [row.figure(Measure(facts.benchmark, shots, "spread", fold)) for row in shared]
                where = "Mean" if fold is None else str(fold)
                yield Line(
                    (*labels, str(shots), where, verdict),
                    [Estimate(a.value), Estimate(b.value), a - b, *spreads],
                    notes,
                )


def _command(folder: Path, first: str, second: str) -> None:
    report = compare(folder, first, second)
    for table in report.tables:
        print(as_text(table), f"Table: {folder / 'tables' / table.name}.csv, .tex and .md", sep="\n\n")
    report.raise_errors()


def main(argv: Sequence[str] | None = None, program: str = "python -m reports.compare") -> int:
    """The command line."""
    parser = argparse.ArgumentParser(program, description=__doc__)
    parser.add_argument("folder", type=Path, help="a run's --out folder")
    parser.add_argument("first", metavar="A", help="a method's name, or a row's whole label")
    parser.add_argument("second", metavar="B", help="likewise")
    arguments = parser.parse_args(argv)
    return exit_status(lambda: _command(**vars(arguments)))


if __name__ == "__main__":
    sys.exit(main())
