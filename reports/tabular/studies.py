"""The table of a study."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from registry.profiles import Profile
from registry.results import ProtocolFacts, Result
from registry.studies import Layout, StudyRun, study_name
from reports.folder import Folder
from reports.frame import format_settings, grouped_by
from reports.history import History
from reports.output import unique_names
from reports.tabular.comparison import Style, describe_data
from reports.tabular.costs import COSTS
from reports.tabular.estimates import Estimate
from reports.tabular.measures import Measure, fill_rows
from reports.tabular.published import published_tables, quoted_lines
from reports.tabular.rows import Row, rows_of
from reports.tabular.table import Column, Line, Table

POOLED = {
    "mean": ("miou", Column("", "mIoU")),
    "fb_iou": ("fb_iou", Column("", "FB-IoU")),
    "gain": ("gain", Column("", "Δ", 0, "+.2f")),
}
"""The columns that show a mean over folds, with their metric."""


class Entry(NamedTuple):
    """A study's row: its model and its profile for each benchmark and K."""

    cells: tuple[str, ...]
    rows: dict[tuple[str, int], Row]
    profiles: dict[tuple[str, int], Profile]

    def figure(self, measure: Measure, *, intervals: bool) -> Estimate | None:
        """A score or a cost."""
        key = measure.benchmark, measure.shots or min((shots for _, shots in self.rows), default=0)
        measure = measure._replace(shots=key[1])
        if measure.metric in COSTS:
            return Estimate(COSTS[measure.metric][1](self.profiles[key])) if key in self.profiles else None
        return self.rows[key].figure(measure, intervals=intervals) if key in self.rows else None

    def notes(self) -> list[str]:
        """What a reader must know about it."""
        rules = {key: value for row in self.rows.values() for key, value in row.results[0].protocol.changes.items()}
        notes = [note for row in self.rows.values() for note in (*row.notes(), *row.averaged(), row.sample())]
        kinds = {row.results[0].protocol.supports for row in self.rows.values()} - {"dense"}
        notes += [f"With {kind} supports." for kind in kinds if kind not in " ".join(self.cells).lower()]
        return list(dict.fromkeys(notes + [f"Changed rules: {', '.join(format_settings(rules))}."] * bool(rules)))


class Study(NamedTuple):
    """All the runs that fill one table."""

    name: str
    key: str
    layout: Layout
    entries: list[Entry]


def studies_of(folder: Folder) -> list[Study]:
    """The folder's studies that have any result."""
    groups = defaultdict(list)
    for run in sorted(folder.studies, key=lambda run: run.created):
        groups[run.key].append(run)
    results = {each.identity: each for each in folder.results}
    profiles = {each.identity: each for each in folder.profiles}
    entries = {
        key: [_entry(runs, place, results, profiles, folder.history) for place in range(len(runs[0].rows))]
        for key, runs in groups.items()
    }
    names = unique_names(
        {key: study_name(runs[0].name) for key, runs in groups.items() if any(entry.rows for entry in entries[key])},
        {key: max(run.repeated for run in runs) for key, runs in groups.items()},
    )
    return [Study(name, key, groups[key][0].layout, entries[key]) for key, name in names.items()]


def study_table(study: Study, style: Style) -> Table:
    """Its rows, with a group of columns for each benchmark and K. What holds for every row goes in the caption."""
    layout, entries = study.layout, study.entries
    results = [result for entry in entries for row in entry.rows.values() for result in row.results]
    columns = dict(_columns(layout, entries, results))
    sources = [partial(entry.figure, intervals=style.intervals) for entry in entries]
    groups = [entry.cells[: layout.grouped] for entry in entries]
    notes = [entry.notes() for entry in entries]
    shared = [note for note in notes[0] if all(note in others for others in notes)]
    lines = [
        Line(entry.cells, found, [note for note in own if note not in shared])
        for entry, own, found in zip(
            entries, notes, fill_rows(sources, list(columns), list(map(groups.index, groups))), strict=True
        )
    ]
    if style.published and (quoted := published_tables().get(layout.quoted_table)):
        lines += quoted_lines(quoted, lines, list(columns), results)
    data = dict.fromkeys(describe_data(result.protocol) for result in results)
    backbones = {row.backbone for entry in entries for row in entry.rows.values()}
    devices = {f"{each.device}, in {each.precision}" for entry in entries for each in entry.profiles.values()}
    shots = {result.protocol.shots for result in results}
    caption = [f"{layout.title.rstrip('.') or study.name}. Measured on {'; '.join(data)}."]
    titles = {result.model.title for result in results}
    caption += [f"Method: {min(titles)}."] * (len(titles) == 1)
    caption += [f"{min(shots)}-shot."] * (len(shots) == 1) + [f"Backbone: {min(backbones)}."] * (len(backbones) == 1)
    caption += [*shared, *style.caption(lines)]
    caption += [f"FPS: one uncached episode at a time on {' and '.join(sorted(devices))}."] * ("fps" in layout.columns)
    alike = all(result.protocol.changes == results[0].protocol.changes for result in results)
    return Table(
        study.name, " ".join(caption), study.key, layout.headers, list(columns.values()), lines, layout.grouped, alike
    )


def _entry(
    runs: Sequence[StudyRun],
    place: int,
    results: Mapping[str, Result],
    profiles: Mapping[str, Profile],
    history: History,
) -> Entry:
    """Where the runs hold different models for a cell, as after an edit, that of the latest run counts."""
    runs = sorted(runs, key=lambda run: run.repeated)
    latest = {each: number for number, run in enumerate(runs) for each in run.rows[place].results}
    cells = grouped_by([results[identity] for identity in latest if identity in results], "benchmark", "shots")
    rows = {
        key: max(
            rows_of(found, history),
            key=lambda row: sorted((latest[each.identity] for each in row.results), reverse=True),
        )
        for key, found in cells.items()
    }
    costs = [profiles[each] for run in runs for each in run.rows[place].profiles if each in profiles]
    return Entry(runs[0].rows[place].cells, rows, {(each.benchmark, each.shots): each for each in costs})


def _columns(layout: Layout, entries: Sequence[Entry], results: Sequence[Result]) -> Iterator[tuple[Measure, Column]]:
    benchmarks = {result.protocol.benchmark: result.protocol for result in results}
    shots = sorted({result.protocol.shots for result in results})
    if len(shots) > 1 and all(len({count for _, count in entry.rows}) < 2 for entry in entries):
        shots = [0]  # it is the rows that differ in K
    run = {
        name: sorted({each.protocol.fold for each in results if each.protocol.benchmark == name}) for name in benchmarks
    }
    if "benchmarks" in layout.columns:
        for count in shots:
            for name, facts in benchmarks.items():
                column = Column(f"{count}-shot", facts.title.removeprefix("PASCAL to "))
                yield from (
                    (Measure(name, count, "miou", fold), each) for fold, each in _pooled(column, facts, run[name])
                )
            yield Measure("", count), Column(f"{count}-shot", "Average")
        return
    for name, facts in benchmarks.items():
        for count in shots:
            group = ", ".join([facts.title] * (len(benchmarks) > 1) + [f"{count}-shot"] * (len(shots) > 1))
            for metric, fold, column in _group(layout, facts, run[name]):
                yield Measure(name, count, metric, fold), column._replace(group=group)


def _group(layout: Layout, facts: ProtocolFacts, run: Sequence[int]) -> Iterator[tuple[str, int | None, Column]]:
    for kind in layout.columns:
        if kind in COSTS:
            yield kind, None, COSTS[kind][0]
        elif kind in ("folds", "similarity"):
            metric, style = ("miou", ".2f") if kind == "folds" else (kind, ".4f")
            yield from ((metric, fold, Column("", f"Fold-{fold}", 1, style)) for fold in range(facts.folds))
            yield from [(metric, None, Column("", "Mean", 1, style))] * (kind == "similarity")
        elif "folds" in layout.columns:
            yield POOLED[kind][0], None, POOLED[kind][1]._replace(title=POOLED[kind][1].title.replace("mIoU", "Mean"))
        else:
            yield from ((POOLED[kind][0], *each) for each in _pooled(POOLED[kind][1], facts, run))


def _pooled(column: Column, facts: ProtocolFacts, run: Sequence[int]) -> list[tuple[int | None, Column]]:
    """A missing fold gives no mean. A table without fold columns then shows the folds that were run instead."""
    if len(run) == facts.folds:
        return [(None, column)]
    return [(fold, column._replace(title=f"{column.title}, fold {fold}")) for fold in run]
