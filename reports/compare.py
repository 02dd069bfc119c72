"""Is A really better than B? Their difference on the episodes that they share, with a paired bootstrap interval."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from registry import UserError
from registry.command import exit_status
from registry.errors import unknown
from registry.results import ProtocolFacts
from registry.storage import digest, slug
from reports.folder import read_folder
from reports.formats.files import table_files
from reports.formats.terminal import as_text
from reports.frame import table_key
from reports.output import locked_output
from reports.tables import Report
from reports.tabular.comparison import FALSE_POSITIVES, INTERVALS, describe_data, rows_by_table
from reports.tabular.estimates import Estimate
from reports.tabular.lookup import names_of, rows_called
from reports.tabular.measures import Measure
from reports.tabular.rows import Row, row_name
from reports.tabular.table import Column, Line, Table

HEADERS = ("A", "B", "K", "Fold", "Verdict")
SCORE_COLUMNS = [Column("", "mIoU of A", 0), Column("", "mIoU of B", 0), Column("", "A − B", 0, "+.2f")]
ABSENT_COLUMNS = [Column("", "FP of A", 0), Column("", "FP of B", 0), Column("", "FP, A − B", 0, "+.2f")]
SPREAD_COLUMNS = [Column("", "Seed SD of A", 0), Column("", "Seed SD of B", 0)]


def compare(folder: str | Path, first: str, second: str) -> Report:
    """Writes a table of the paired differences between two models, for each benchmark table that holds both.

    `first` and `second` are each a run's `--name`, a method's name or a row's whole label.
    """
    records = read_folder(Path(folder))
    groups, tables = rows_by_table(records.results, records.history), []
    everything = [row for rows in groups.values() for row in rows]
    for wanted in (first, second):
        if not rows_called(wanted, everything):
            raise unknown("method or row", wanted, names_of(everything))
    pair = f"{slug(f'{first}-vs-{second}')}-{digest([first, second])[:4]}"
    for name, rows in groups.items():
        pairs = product(rows_called(first, rows), rows_called(second, rows))
        if lines := [line for one, other in pairs if one is not other for line in _lines(one, other)]:
            tables.append(_table(f"{name}-{pair}", lines, rows[0].protocol))
    if not tables:
        raise UserError(
            f"'{first}' and '{second}' share no episodes. Run both with one protocol, --seeds and --episodes."
        )
    with locked_output(records.path) as output:
        output.write(table_files(tables), {table_key(rows[0].protocol): name for name, rows in groups.items()})
    return Report(tables, records)


def _table(name: str, lines: Sequence[Line], facts: ProtocolFacts) -> Table:
    caption = f"mIoU (%) on shared episodes of {describe_data(facts)}. {INTERVALS}"
    columns = SCORE_COLUMNS
    if facts.absent:
        caption, columns = f"{caption} {FALSE_POSITIVES} The verdict is on mIoU.", SCORE_COLUMNS + ABSENT_COLUMNS
    if any(any(line.values[len(columns) :]) for line in lines):
        return Table(name, caption, name, HEADERS, columns + SPREAD_COLUMNS, lines)
    caption += " Use several training seeds to see how far checkpoints differ."
    lines = [line._replace(values=line.values[: len(columns)]) for line in lines]
    return Table(name, caption, name, HEADERS, columns, lines)


def _lines(one: Row, other: Row) -> Iterator[Line]:
    """Yields a line for each K and fold on whose episodes both rows were scored, and for the mean over folds."""
    pair, facts = (one, other), one.protocol
    if not (lists := set.intersection(*({result.protocol.episodes_hash for result in row.results} for row in pair))):
        return
    shared = [Row(tuple(result for result in row.results if result.protocol.episodes_hash in lists)) for row in pair]
    notes = [
        f"{name}: {note}"
        for name, row in zip("AB", shared, strict=True)
        for note in (*row.notes(), row.episodes_note())
    ]
    folds = [*range(facts.folds), None] if facts.folds > 1 else [0]
    for shots, fold in product(sorted({result.protocol.shots for result in shared[0].results}), folds):
        a, b = (row.estimate(Measure(facts.benchmark, shots, "miou", fold), intervals=True) for row in shared)
        if a and b:
            low, high = (a - b).interval or (0, 0)
            verdict = "A is better" if low > 0 else "B is better" if high < 0 else "undecided"
            spreads = [row.estimate(Measure(facts.benchmark, shots, "spread", fold)) for row in shared]
            labels = (
                *(row_name(row, pair) for row in pair),
                str(shots),
                "Mean" if fold is None else str(fold),
                verdict,
            )
            measure, values = Measure(facts.benchmark, shots, "false_positive_share", fold), _difference(a, b)
            share_a, share_b = (row.estimate(measure, intervals=True) for row in shared)
            if share_a and share_b:
                values += _difference(share_a, share_b)
            yield Line(labels, [*values, *spreads], notes)


def _difference(a: Estimate, b: Estimate) -> list[Estimate]:
    """Returns both values without their intervals, and their difference with its own."""
    return [Estimate(a.value), Estimate(b.value), a - b]


def _command(folder: Path, first: str, second: str) -> None:
    report = compare(folder, first, second)
    for table in report.tables:
        print(as_text(table), f"Table: {folder / 'tables' / table.name}.csv, .tex and .md", sep="\n\n")
    report.raise_errors()


def main(argv: Sequence[str] | None = None, program: str = "python -m reports.compare") -> int:
    """Runs the command, and returns its exit status."""
    parser = argparse.ArgumentParser(program, description=__doc__)
    parser.add_argument("folder", type=Path, help="a run's --out folder")
    parser.add_argument("first", metavar="A", help="a run's --name, a method's name, or a row's whole label")
    parser.add_argument("second", metavar="B", help="likewise")
    arguments = parser.parse_args(argv)
    return exit_status(lambda: _command(**vars(arguments)))


if __name__ == "__main__":
    sys.exit(main())
