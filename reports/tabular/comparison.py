"""A benchmark's tables: the main one, the ablation that holds its variants, and each class's IoU."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from registry import UserError
from registry.results import ProtocolFacts, Result
from registry.storage import slug
from registry.studies import StudyRun
from reports.frame import KEY, format_settings, grouped_by, new_frame, sorted_by, table_key, to_frame
from reports.history import NO_HISTORY, History
from reports.output import unique_names
from reports.tabular.measures import Measure
from reports.tabular.published import published_tables, quoted_lines
from reports.tabular.rows import Row, rows_of
from reports.tabular.table import Column, Line, Table
from reports.tabular.variants import ablation_rows, main_rows, shortened

if TYPE_CHECKING:
    from pandas import DataFrame

INTERVALS = "Brackets hold 95 % bootstrap intervals over query images, which hold for these checkpoints only."
FALSE_POSITIVES = "FP is the percentage of the target-free queries' pixels that are marked; lower is better."
MAX_CLASSES = 30
"""The most classes that fit a table. `classes.csv` has them all."""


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
    absent = ["absent"] if facts.absent else []
    return slug("-".join([benchmark, *absent, *format_settings(facts.changes)]))


def rows_by_table(results: Sequence[Result], history: History = NO_HISTORY) -> dict[str, list[Row]]:
    """Returns the rows for each benchmark, data and set of rules, by their table's file name."""
    groups = grouped_by(sorted_by(results), "table")
    names = unique_names(
        {key: table_name(group[0].protocol) for key, group in groups.items()},
        {key: max(map(history.last_used, group)) for key, group in groups.items()},
    )
    return {names[key]: rows_of(group, history) for key, group in groups.items()}


def tables_of(
    results: Sequence[Result], style: Style = PLAIN, history: History = NO_HISTORY, studies: Sequence[StudyRun] = ()
) -> list[Table]:
    """Returns a main table for each benchmark, data and set of rules, and after it an ablation if it has variants."""
    return list(comparison_tables(rows_by_table(results, history), style, studies))


def comparison_tables(
    groups: Mapping[str, Sequence[Row]], style: Style, studies: Sequence[StudyRun]
) -> Iterator[Table]:
    """Yields the tables of `tables_of`, from the output of `rows_by_table`."""
    for name, rows in groups.items():
        main = main_rows(rows, studies)
        yield _table(name, main, style)
        if variants := ablation_rows(rows, main):
            table = _table(f"{name}-ablation", variants, style._replace(published=False))
            if table.name in groups:
                raise UserError(f"A benchmark is called {table.name}, as is {name}'s table of variants. Rename it.")
            yield replace(table, caption=f"Ablation: {table.caption}")


def class_tables(groups: Mapping[str, Sequence[Row]], studies: Sequence[StudyRun]) -> Iterator[Table]:
    """Yields each class's IoU for the rows of each main table, with a table for each K."""
    for name, all_rows in groups.items():
        main = main_rows(all_rows, studies)
        for shots in sorted({result.protocol.shots for row in main for result in row.results}):
            rows = [replace(row, results=tuple(results)) for row in main if (results := row.with_shots(shots))]
            if len(columns := class_columns([result for row in rows for result in row.results])) <= MAX_CLASSES + 1:
                subject = f"{shots}-shot IoU (%) of each class"
                yield replace(_filled(f"{name}-{shots}shot-classes", subject, rows, columns), rotated=True)


def class_columns(results: Sequence[Result]) -> dict[Measure, Column]:
    """Returns a column for each class of each fold that was scored, and the mean, for one benchmark and K."""
    facts, classes = results[0].protocol, defaultdict[int, dict[int, str]](dict)
    for result in results:
        classes[result.protocol.fold] |= result.protocol.classes
    measure = partial(Measure, facts.benchmark, facts.shots, "miou")
    columns = {
        measure(fold, class_id): Column(f"Fold-{fold}" if facts.folds > 1 else "", title)
        for fold in sorted(classes)
        for class_id, title in sorted(classes[fold].items())
    }
    return columns | {measure(None): Column("", "Mean")}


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
    return _describe_images(facts) + (", with half of the queries lacking the class" if facts.absent else "")


def absent_note(results: Sequence[Result]) -> list[str]:
    """Returns the caption's sentence on the false-positive share, if any of the results has one."""
    return [FALSE_POSITIVES] if any(result.protocol.absent for result in results) else []


def _describe_images(facts: ProtocolFacts) -> str:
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
        if facts.absent:
            titles = {fold: f"Fold-{fold}" for fold in range(facts.folds)} | {None: "Mean"}
            for fold, title in titles.items():
                columns[measure("false_positive_share", fold)] = Column(f"{shots}-shot FP", title, -1)
    table = _filled(name, "mIoU and FB-IoU (%)", rows, columns, intervals=style.intervals)
    lines = list(table.lines)
    if style.published and not facts.definition:
        mains = [paper for paper in published_tables().values() if facts.benchmark in paper.main_for]
        lines += [line for paper in mains for line in quoted_lines(paper, lines, list(columns), results)]
    caption = [table.caption, *absent_note(results), *style.caption(lines)]
    return replace(table, caption=" ".join(caption), lines=lines)


def _filled(
    name: str, subject: str, rows: Sequence[Row], columns: Mapping[Measure, Column], *, intervals: bool = False
) -> Table:
    """Returns the table of the rows' values for those columns, whose caption starts with `subject`."""
    facts, episodes = rows[0].protocol, [row.episodes_note() for row in rows]
    caption = [f"{subject} on {describe_data(facts)}."]
    if same_episodes := len(set(episodes)) == 1:
        caption.append(episodes[0])
    if facts.changes:
        caption.append(f"Changed rules: {', '.join(format_settings(facts.changes))}.")
    lines = []
    for row, short, note in zip(rows, shortened(rows), episodes, strict=True):
        values = [row.estimate(measure, intervals=intervals) for measure in columns]
        whole, printed = (
            Line((each.backbone, each.label), values, each.notes() if same_episodes else [*each.notes(), note])
            for each in (row, short)
        )
        lines.append(whole._replace(short=printed))
    headers = ("Backbone", "Method")
    return Table(name, " ".join(caption), table_key(facts), headers, list(columns.values()), lines, grouped=True)
