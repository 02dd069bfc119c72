"""The table of a study."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from registry.profiles import Profile
from registry.results import Result
from registry.studies import Layout, StudyRun, study_name
from reports.folder import Folder
from reports.frame import format_settings, grouped_by
from reports.output import unique_names
from reports.tabular.comparison import Style, absent_note, describe_data
from reports.tabular.costs import COSTS
from reports.tabular.estimates import Estimate
from reports.tabular.measures import Measure, fill_rows
from reports.tabular.published import published_tables, quoted_lines
from reports.tabular.rows import Row, backbone_name, rows_of
from reports.tabular.table import Column, Line, Table

MEAN_COLUMNS = {
    "mean": ("miou", Column("", "mIoU")),
    "fb_iou": ("fb_iou", Column("", "FB-IoU")),
    "gain": ("gain", Column("", "Δ", 0, "+.2f")),
}
"""The metric and the column for each kind of column that shows a mean over folds."""


class Entry(NamedTuple):
    """A row of a study: the cells that describe it, and its results and its profile for each benchmark and K."""

    cells: tuple[str, ...]
    rows: dict[tuple[str, int], Row]
    profiles: dict[tuple[str, int], Profile]

    def estimate(self, measure: Measure, *, intervals: bool) -> Estimate | None:
        """Returns a score or a cost, or None if it was not measured."""
        measure = measure._replace(shots=measure.shots or min((shots for _, shots in self.rows), default=0))
        key = measure.benchmark, measure.shots
        if measure.metric in COSTS:
            return Estimate(COSTS[measure.metric][1](self.profiles[key])) if key in self.profiles else None
        return self.rows[key].estimate(measure, intervals=intervals) if key in self.rows else None

    def notes(self) -> list[str]:
        """Returns its footnotes, including any weak labels or changed rules."""
        notes = [note for row in self.rows.values() for note in (*row.notes(), row.episodes_note())]
        weak = {row.protocol.supports for row in self.rows.values()} - {"dense"}
        notes += [f"With {kind} supports." for kind in weak if kind not in " ".join(self.cells).lower()]
        if rules := {key: value for row in self.rows.values() for key, value in row.protocol.changes.items()}:
            notes.append(f"Changed rules: {', '.join(format_settings(rules))}.")
        return list(dict.fromkeys(notes))


def study_tables(folder: Folder, style: Style) -> list[Table]:
    """Returns a table for each of the folder's studies that has any result."""
    groups = defaultdict(list)
    for run in sorted(folder.studies, key=lambda run: run.created):
        groups[run.key].append(run)
    entries = {key: list(_entries(runs, folder)) for key, runs in groups.items()}
    names = unique_names(
        {key: study_name(runs[0].name) for key, runs in groups.items() if any(entry.rows for entry in entries[key])},
        {key: max(run.repeated for run in runs) for key, runs in groups.items()},
    )
    return [_table(name, key, groups[key][0].layout, entries[key], style) for key, name in names.items()]


def _entries(runs: Sequence[StudyRun], folder: Folder) -> Iterator[Entry]:
    """Yields the study's rows. If its runs scored different models for a cell, as after an edit, the latest counts."""
    results = {result.identity: result for result in folder.results}
    profiles = {profile.identity: profile for profile in folder.profiles}
    runs = sorted(runs, key=lambda run: run.repeated)
    for versions in zip(*(run.rows for run in runs), strict=False):
        last_run = {identity: number for number, version in enumerate(versions) for identity in version.results}
        scored, rows = [results[identity] for identity in last_run if identity in results], {}
        for key, group in grouped_by(scored, "benchmark", "shots").items():
            models = rows_of(group, folder.history)
            recency = [sorted((last_run[result.identity] for result in row.results), reverse=True) for row in models]
            rows[key] = models[recency.index(max(recency))]
        costs = [profiles[identity] for version in versions for identity in version.profiles if identity in profiles]
        yield Entry(versions[0].cells, rows, {(profile.benchmark, profile.shots): profile for profile in costs})


def _table(name: str, key: str, layout: Layout, entries: Sequence[Entry], style: Style) -> Table:
    """Returns the table, with a group of columns for each benchmark and K. Notes on every row go in the caption."""
    results = [result for entry in entries for row in entry.rows.values() for result in row.results]
    own_shots = all(len({shots for _, shots in entry.rows}) < 2 for entry in entries)
    columns = dict(layout_columns(layout, results, own_shots=own_shots))
    sources = [partial(entry.estimate, intervals=style.intervals) for entry in entries]
    groups = [entry.cells[: layout.grouped] for entry in entries]
    values = fill_rows(sources, list(columns), references=list(map(groups.index, groups)))
    notes = [entry.notes() for entry in entries]
    shared = [note for note in notes[0] if all(note in others for others in notes)]
    lines = [
        Line(entry.cells, own_values, [note for note in own_notes if note not in shared])
        for entry, own_values, own_notes in zip(entries, values, notes, strict=True)
    ]
    if style.published and (quoted := published_tables().get(layout.quoted_table)):
        lines += quoted_lines(quoted, lines, list(columns), results)
    caption = [f"{layout.title.rstrip('.') or name}.", *_common_facts(results), *shared, *style.caption(lines)]
    caption += absent_note(results) + speed_note(layout, entries)
    ranked = all(result.protocol.changes == results[0].protocol.changes for result in results)
    return Table(name, " ".join(caption), key, layout.headers, list(columns.values()), lines, layout.grouped, ranked)


def speed_note(layout: Layout, entries: Sequence[Entry]) -> list[str]:
    """Returns the caption's sentence on how FPS was measured, if the table shows it."""
    if "fps" not in layout.columns:
        return []
    devices = {f"{cost.device}, in {cost.precision}" for entry in entries for cost in entry.profiles.values()}
    return [f"FPS: one uncached episode at a time on {' and '.join(sorted(devices))}."]


def _common_facts(results: Sequence[Result]) -> list[str]:
    """Returns sentences on the data, and on the method, K and the backbone where all results share them."""
    data = dict.fromkeys(describe_data(result.protocol) for result in results)
    facts = (
        {f"Method: {result.model.title}." for result in results},
        {f"{result.protocol.shots}-shot." for result in results},
        {f"Backbone: {backbone_name(result.model.settings)}." for result in results},
    )
    return [f"Measured on {'; '.join(data)}.", *(sentences.pop() for sentences in facts if len(sentences) == 1)]


def layout_columns(
    layout: Layout, results: Sequence[Result], *, own_shots: bool = False
) -> Iterator[tuple[Measure, Column]]:
    """Yields the layout's columns for the benchmarks and each K of the results, or once if rows have `own_shots`."""
    benchmarks = grouped_by(results, "benchmark")
    all_shots = sorted({result.protocol.shots for result in results})
    if len(all_shots) > 1 and own_shots:
        all_shots = [0]  # each row has its own K, so they share their columns
    if "benchmarks" in layout.columns:
        for shots in all_shots:
            for name, scored in benchmarks.items():
                column = Column(f"{shots}-shot", scored[0].protocol.title.removeprefix("PASCAL to "))
                yield from _mean_columns(Measure(name, shots), column, scored)
                yield from _absent_columns(Measure(name, shots), column._replace(title=f"{column.title} FP"), scored)
            yield Measure("", shots), Column(f"{shots}-shot", "Average")
        return
    for (name, scored), shots in product(benchmarks.items(), all_shots):
        varying = [scored[0].protocol.title] if len(benchmarks) > 1 else []
        group = ", ".join([*varying, f"{shots}-shot"] if len(all_shots) > 1 else varying)
        for measure, column in _column_group(layout, partial(Measure, name, shots), scored):
            yield measure, column._replace(group=group)
        yield from _absent_columns(Measure(name, shots), Column(group, "FP"), scored)


def _absent_columns(measure: Measure, column: Column, scored: Sequence[Result]) -> Iterator[tuple[Measure, Column]]:
    """Yields the columns of the false-positive share, if the results have one."""
    if scored[0].protocol.absent:
        yield from _mean_columns(measure._replace(metric="false_positive_share"), column._replace(better=-1), scored)


def _column_group(
    layout: Layout, measure: Callable[..., Measure], scored: Sequence[Result]
) -> Iterator[tuple[Measure, Column]]:
    """Yields the layout's columns for one benchmark and K."""
    folds = range(scored[0].protocol.folds)
    for kind in layout.columns:
        if kind in COSTS:
            yield measure(kind), COSTS[kind][0]
        elif kind == "folds":
            yield from ((measure("miou", fold), Column("", f"Fold-{fold}")) for fold in folds)
        elif kind == "similarity":
            yield from ((measure(kind, fold), Column("", f"Fold-{fold}", style=".4f")) for fold in folds)
            yield measure(kind), Column("", "Mean", style=".4f")
        else:
            metric, column = MEAN_COLUMNS[kind]
            if "folds" in layout.columns:
                yield measure(metric), column._replace(title=column.title.replace("mIoU", "Mean"))
            else:
                yield from _mean_columns(measure(metric), column, scored)


def _mean_columns(measure: Measure, column: Column, scored: Sequence[Result]) -> list[tuple[Measure, Column]]:
    """Returns the column of the mean over folds, or, while a fold is missing, a column for each one that was run."""
    folds = sorted({result.protocol.fold for result in scored})
    if len(folds) == scored[0].protocol.folds:
        return [(measure, column)]
    return [(measure._replace(fold=fold), column._replace(title=f"{column.title}, fold {fold}")) for fold in folds]
