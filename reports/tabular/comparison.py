"""A benchmark's main table: a row for each model, and columns for each K and fold."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from registry.results import ProtocolFacts, Result
from registry.storage import slug
from reports.frame import KEY, format_settings, grouped_by, new_frame, sorted_by, table_key, to_frame
from reports.history import NO_HISTORY, History
from reports.output import unique_names
from reports.tabular.measures import Measure
from reports.tabular.published import published_tables, quoted_lines
from reports.tabular.rows import Row, rows_of
from reports.tabular.table import Column, Line, Table

if TYPE_CHECKING:
    from pandas import DataFrame

INTERVALS = "Brackets hold 95 % bootstrap intervals over query images, which hold for these checkpoints only."


class Style(NamedTuple):
    """Whether tables show intervals, and whether they quote published scores."""

    intervals: bool = False
    published: bool = False

    def caption(self, lines: Sequence[Line]) -> list[str]:
        """Returns the sentences that this style adds to the caption of a table with those lines."""
        sentences = [INTERVALS] if self.intervals else []
        if self.published and not lines[-1].heading:
            return ["No published figure belongs in these columns.", *sentences]
        return sentences


PLAIN = Style()


def table_name(facts: ProtocolFacts) -> str:
    """Returns the file name of the table that such results go into, while it is the newest with that name."""
    benchmark = f"{facts.benchmark}-validation" if facts.validation else facts.benchmark
    return slug("-".join([benchmark, *format_settings(facts.changes)]))


def rows_by_table(results: Sequence[Result], history: History = NO_HISTORY) -> dict[str, list[Row]]:
    """Returns the rows for each benchmark, data and set of rules, by their table's file name."""
    groups = grouped_by(sorted_by(results), "table")
    names = unique_names(
        {key: table_name(group[0].protocol) for key, group in groups.items()},
        {key: max(map(history.last_used, group)) for key, group in groups.items()},
    )
    return {names[key]: rows_of(group, history) for key, group in groups.items()}


def tables_of(results: Sequence[Result], style: Style = PLAIN, history: History = NO_HISTORY) -> list[Table]:
    """Returns a table for each benchmark, data and set of rules."""
    return [_table(name, rows, style) for name, rows in rows_by_table(results, history).items()]


def labelled_frame(results: Sequence[Result], history: History = NO_HISTORY) -> "DataFrame":
    """Returns the results' frame, sorted by `KEY`, with the name of each one's table and the label of its row."""
    ordered, labels = sorted_by(results, *KEY), dict[int, tuple[str, str, str]]()
    for table, rows in rows_by_table(results, history).items():
        for row in sorted(rows, key=lambda row: not row.warnings):  # a result in two rows counts for the current one
            labels |= {id(result): (row.variant, table, row.label) for result in row.results}
    added = new_frame((labels[id(result)] for result in ordered), ["variant", "table", "label"])
    return to_frame(ordered).assign(variant=added["variant"], table=added["table"], label=added["label"])


def describe_data(facts: ProtocolFacts) -> str:
    """Returns a caption's words for the data. Only the benchmark's own test data gets its bare title."""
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


def _table(name: str, rows: Sequence[Row], style: Style) -> Table:
    facts, results = rows[0].protocol, [result for row in rows for result in row.results]
    several_trainings = any(len({result.model.train_seed for result in row.results}) > 1 for row in rows)
    columns: dict[Measure, Column] = {}
    for shots in sorted({result.protocol.shots for result in results}):
        measure, column = partial(Measure, facts.benchmark, shots), partial(Column, f"{shots}-shot")
        columns |= {measure("miou", fold): column(f"Fold-{fold}") for fold in range(facts.folds)}
        columns[measure("miou")] = column("Mean")
        if style.intervals and several_trainings:
            columns[measure("spread")] = column("Seed SD", 0)
        columns[measure("fb_iou")] = column("FB-IoU")
    caption = [f"mIoU and FB-IoU (%) on {describe_data(facts)}."]
    if same_episodes := len({row.episodes_note() for row in rows}) == 1:
        caption.append(rows[0].episodes_note())
    if facts.changes:
        caption.append(f"Changed rules: {', '.join(format_settings(facts.changes))}.")
    lines = []
    for row in rows:
        values = [row.estimate(measure, intervals=style.intervals) for measure in columns]
        notes = row.notes() if same_episodes else [*row.notes(), row.episodes_note()]
        lines.append(Line((row.backbone, row.label), values, notes))
    if style.published and not facts.definition:
        mains = [table for table in published_tables().values() if facts.benchmark in table.main_for]
        lines += [line for table in mains for line in quoted_lines(table, lines, list(columns), results)]
    text = " ".join(caption + style.caption(lines))
    return Table(name, text, table_key(facts), ("Backbone", "Method"), list(columns.values()), lines, grouped=True)
