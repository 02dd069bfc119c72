"""A benchmark's main table: a row for each model, and columns for each K and fold."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from registry.results import ProtocolFacts, Result
from registry.storage import slug
from reports.frame import KEY, format_settings, grouped_by, new_frame, sorted_by, table_key, to_frame
from reports.history import NO_HISTORY, History
from reports.output import unique_names
from reports.tabular.measures import Measure, fill_rows
from reports.tabular.published import published_tables, quoted_lines
from reports.tabular.rows import Row, rows_of
from reports.tabular.table import Column, Line, Table

if TYPE_CHECKING:
    from pandas import DataFrame

INTERVALS = "Brackets hold 95 % bootstrap intervals over query images, which hold for these checkpoints only."


class Style(NamedTuple):
    """Whether tables show intervals, and whether they quote published figures."""

    intervals: bool = False
    published: bool = False

    def caption(self, lines: Sequence[Line]) -> list[str]:
        """Returns the sentences that this style adds to the caption of a table with those lines."""
        sentences = [INTERVALS] if self.intervals else []
        if self.published and not lines[-1].block:
            return ["No published figure belongs in these columns.", *sentences]
        return sentences


PLAIN = Style()


def table_name(facts: ProtocolFacts) -> str:
    """Returns the file name of the table that such results go into, while it is the newest with that name."""
    return slug("-".join([facts.benchmark, *["validation"] * facts.validation, *format_settings(facts.changes)]))


def by_table(results: Sequence[Result], history: History = NO_HISTORY) -> dict[str, list[Result]]:
    """Returns the results of each benchmark, data and set of rules, by their table's file name."""
    groups = grouped_by(sorted_by(results), "table")
    names = unique_names(
        {key: table_name(group[0].protocol) for key, group in groups.items()},
        {key: max(map(history.last_used, group)) for key, group in groups.items()},
    )
    return {names[key]: group for key, group in groups.items()}


def tables_of(results: Sequence[Result], style: Style = PLAIN, history: History = NO_HISTORY) -> list[Table]:
    """One table for each benchmark, data and set of rules."""
    return [_table(name, group, style, history) for name, group in by_table(results, history).items()]


def labelled_frame(results: Sequence[Result], history: History = NO_HISTORY) -> "DataFrame":
    """Returns the results' frame, sorted by `KEY`, with the name of each one's table and the label of its row."""
    ordered = sorted_by(results, *KEY)
    rows: dict[int, tuple[str, str, str]] = {}
    for table, group in by_table(results, history).items():
        # A result that two rows share counts for the one that no later run has superseded.
        for row in sorted(rows_of(group, history), key=lambda row: not row.warnings):
            rows |= {id(result): (row.variant, table, row.label) for result in row.results}
    labels = new_frame((rows[id(result)] for result in ordered), ["variant", "table", "label"])
    return to_frame(ordered).assign(variant=labels["variant"], table=labels["table"], label=labels["label"])


def describe_data(facts: ProtocolFacts) -> str:
    """What the scores were measured on, in a way that cannot be mistaken for the benchmark unless it is that."""
    if facts.validation:
        images = "generated scenes" if facts.data == "generated" else "training images"
        return f"held-out base classes of {facts.title} ({images}; not test scores)"
    if facts.data == "generated":
        return f"{facts.title} (generated scenes, not real imagery)"
    if facts.definition:
        return f"{facts.title} ({facts.images:,} test images; a user's protocol)"
    if facts.data == "other":
        return f"{facts.images:,} images under the {facts.title} protocol (not comparable with published scores)"
    return facts.title


def _table(name: str, results: Sequence[Result], style: Style, history: History) -> Table:
    facts, rows = results[0].protocol, rows_of(results, history)
    spread = style.intervals and any(row.averaged() for row in rows)
    columns: dict[Measure, Column] = {}
    for shots in sorted({result.protocol.shots for result in results}):
        measure, column = partial(Measure, facts.benchmark, shots), partial(Column, f"{shots}-shot")
        columns |= {measure("miou", fold): column(f"Fold-{fold}") for fold in range(facts.folds)}
        columns |= {measure(): column("Mean"), **({measure("spread"): column("Seed SD", 0)} if spread else {})}
        columns[measure("fb_iou")] = column("FB-IoU")
    samples = [row.sample() for row in rows]
    shared = len(set(samples)) == 1
    sources = [partial(Row.figure, row, intervals=style.intervals) for row in rows]
    lines = [
        Line((row.backbone, row.label), found, row.notes() + row.averaged() + [sample] * (not shared))
        for row, sample, found in zip(rows, samples, fill_rows(sources, list(columns), []), strict=True)
    ]
    papers = published_tables().values() if style.published and not facts.definition else ()
    mains = [table for table in papers if facts.benchmark in table.main_for]
    lines += [line for table in mains for line in quoted_lines(table, lines, list(columns), results)]
    caption = [f"mIoU and FB-IoU (%) on {describe_data(facts)}.", *samples[:shared]]
    caption += [f"Changed rules: {', '.join(format_settings(facts.changes))}."] if facts.changes else []
    caption += style.caption(lines)
    headers = ("Backbone", "Method")
    return Table(name, " ".join(caption), table_key(facts), headers, list(columns.values()), lines, grouped=True)
