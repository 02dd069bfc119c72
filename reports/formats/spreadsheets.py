"""Writes tables, results and profiles as CSV."""

from collections.abc import Sequence
from itertools import chain
from math import isnan
from typing import TYPE_CHECKING, Any

from registry.profiles import Profile
from registry.results import Result
from reports.frame import KEY, class_frame, format_settings, new_frame, sorted_by
from reports.history import NO_HISTORY, History
from reports.tabular.comparison import labelled_frame
from reports.tabular.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame


def as_csv(table: Table) -> str:
    """Returns a table with one header row, and its notes and caption in every row. An interval takes two columns."""
    cells = [table.cells(line) for line in table.lines]
    widths = [3 if any(cell.bounds for cell in column) else 1 for column in zip(*cells, strict=True)]
    titles = []
    for column, width in zip(table.columns, widths, strict=True):
        titles += [column.full_title + ending for ending in ("", " low", " high")[:width]]
    rows, has_groups = [], any(line.group for line in table.lines)
    for line, row in zip(table.lines, cells, strict=True):
        padded = [(cell.text, *cell.bounds, "", "")[:width] for cell, width in zip(row, widths, strict=True)]
        remarks = [" ".join(line.notes), line.heading or line.quoted or table.caption]
        labels = [line.group, *line.labels] if has_groups else line.labels
        rows.append([*map(_as_text, labels), *chain(*padded), *map(_as_text, remarks)])
    headers = ["Group", *table.headers] if has_groups else table.headers
    return _csv(new_frame(rows, [*map(_as_text, [*headers, *titles]), "Notes", "Measured"]))


def components_csv(profiles: Sequence[Profile]) -> str:
    """Returns a row for each component of each profile."""
    costs, rows = ["parameters", "learnable", "macs", "flops"], []
    for profile in profiles:
        model = [profile.method, profile.settings["backbone"], " ".join(format_settings(profile.changes))]
        for name, cost in profile.components.items():
            numbers = [getattr(cost, column) for column in costs]
            rows.append([*model, profile.size, profile.shots, name, *numbers, profile.identity])
    columns = ["method", "backbone", "changes", "size", "shots", "component", *costs, "identity"]
    return _csv(new_frame(rows, columns).map(_as_text))


def results_csv(results: Sequence[Result], history: History = NO_HISTORY) -> str:
    """Returns a row for each result, with the columns of `reports.results_frame` as far as `identity`."""
    frame = labelled_frame(results, history).loc[:, :"identity"].map(_as_text)
    if not any(result.protocol.absent for result in results):
        frame = frame.drop(columns="false_positive_share")
    percentages = ("miou", "miou_low", "miou_high", "fb_iou", "false_positive_share")
    scores = {name: frame[name].map(_percent) for name in percentages if name in frame}
    return _csv(frame.assign(partial=frame["partial"].map({True: "true", False: "false"}), **scores))


def classes_csv(results: Sequence[Result]) -> str:
    """Returns a row for each class of each result. The IoU is empty for a class that drew no episode."""
    frame = class_frame(sorted_by(results, *KEY)).map(_as_text)
    return _csv(frame.assign(iou=frame["iou"].map(_percent)))


def _percent(value: float) -> str:
    return "" if isnan(value) else f"{value:.4f}"


def _csv(frame: "DataFrame") -> str:
    return frame.to_csv(index=False, lineterminator="\r\n")


def _as_text(cell: Any) -> Any:
    """Returns the cell, with a leading apostrophe if a spreadsheet would take its text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
