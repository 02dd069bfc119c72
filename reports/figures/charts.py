"""Charts of scores: by class, in training, over a study's setting, and against cost."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from registry.profiles import Profile
from registry.results import Result
from reports.frame import class_frame
from reports.tabular.costs import is_profile_of, latest_profiles
from reports.tabular.measures import Measure
from reports.tabular.rows import Row, row_name
from reports.tabular.table import Table

MAX_ROWS = 10
CLASSES_IN_A_PANEL = 20
WIDTH = 7
"""A page's width in inches. A figure that is drawn so keeps the size of its text in a paper."""


def class_chart(rows: Sequence[Row], shots: int) -> Figure:
    """Returns a bar chart of each class's IoU, for the rows with the highest mean over their classes."""
    frames = {row_name(row, rows): class_frame(row.with_shots(shots)) for row in rows}
    scores = {name: frame.groupby("class_id")["iou"].mean() for name, frame in frames.items()}
    classes = dict(pair for frame in frames.values() for pair in zip(frame["class_id"], frame["class"], strict=True))
    shown = sorted(scores, key=lambda name: -scores[name].mean())[:MAX_ROWS]
    panels = np.array_split(sorted(classes), ceil(len(classes) / CLASSES_IN_A_PANEL))
    figure = Figure((WIDTH, 2.6 * len(panels)), layout="constrained")
    for axes, class_ids in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        centres, width = np.arange(len(class_ids)), 0.8 / len(shown)
        bars = [
            axes.bar(centres + (number + 0.5) * width - 0.4, scores[name].reindex(class_ids), width)
            for number, name in enumerate(shown)
        ]
        names = [textwrap.fill(classes[class_id], max(20, len(classes[class_id]) // 2 + 5)) for class_id in class_ids]
        axes.set_xticks(centres, names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set(ylabel="IoU (%)", xlim=(-0.6, len(class_ids) - 0.4))
    title = f"The best {MAX_ROWS} of {len(scores)} rows" if len(scores) > MAX_ROWS else None
    _legend(figure, bars, shown, title)
    return figure


def training_chart(results: Sequence[Result]) -> Figure:
    """Returns each stage's loss and validation scores, a line for each result. A ring marks the step that is kept."""
    trainings = [result.model.curves for result in results]
    stages = dict.fromkeys(stage for training in trainings for stage in training)
    panels = [(stage, kind) for stage in stages for kind in ("loss", "miou")]
    panels = [(stage, kind) for stage, kind in panels if any(getattr(t.get(stage), kind, ()) for t in trainings)]
    figure, lines = Figure((min(WIDTH, 3.3 * len(panels)), 2.3), layout="constrained"), {}
    for axes, (stage, kind) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for number, (result, training) in enumerate(zip(results, trainings, strict=True)):
            if not (points := dict(getattr(training.get(stage), kind, ()))):
                continue
            curves, colour, name = training[stage], f"C{number}", f"Fold {result.protocol.fold}"
            name += f", training seed {result.model.train_seed}" if result.model.train_seed else ""
            (lines[name],) = axes.plot(
                list(points), list(points.values()), color=colour, marker="." if kind == "miou" else ""
            )
            axes.set(xlabel=f"Step ({stage})" if len(stages) > 1 else "Step", ylabel="Loss")
            if kind == "miou":
                axes.set_ylabel(f"mIoU (%), {curves.classes} classes")
                axes.plot(
                    curves.chosen_step, points.get(curves.chosen_step, np.nan), "o", color=colour, mfc="none", ms=9
                )
    _legend(figure, list(lines.values()), list(lines))
    return figure


def curve_chart(table: Table) -> Figure:
    """Returns a study's scores over each row's last label, with a panel for each column and a line for each group."""
    ours = [line for line in table.lines if line.measured]
    scores = [index for index, column in enumerate(table.columns) if column.better > 0 and column.title != "FPS"]
    shown = [index for index in scores if any(line.values[index] for line in ours)]
    across, down = min(3, max(1, len(shown))), max(1, ceil(len(shown) / 3))
    figure = Figure((min(WIDTH, 3.3 * across), 2.3 * down), layout="constrained")
    series = defaultdict(list)
    for line in ours:
        series[", ".join(line.labels[:-1])].append(line)
    curves = {}
    for number, index in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, number)
        for name, lines in series.items():
            labels = [line.labels[-1] for line in lines if line.values[index]]
            points, xs = [point for line in lines if (point := line.values[index])], _positions(labels)
            (curves[name],) = axes.plot(xs, [point.value for point in points], marker="o")
            if points and all(point.interval for point in points):
                axes.fill_between(xs, *np.array([point.interval for point in points]).T, alpha=0.15)
            slanted: dict[str, Any] = {"rotation": 40, "ha": "right"} if sum(map(len, labels)) > 24 else {}
            axes.set_xticks(xs, [textwrap.fill(label, 20) for label in labels], **slanted)
        titles = (textwrap.fill(title, 28) for title in (table.headers[-1], table.columns[index].full_title))
        axes.set(xlabel=next(titles), ylabel=next(titles))
    if len(curves) > 1:
        _legend(figure, list(curves.values()), list(curves))
    return figure


def profiled_rows(rows: Sequence[Row], shots: int, profiles: Sequence[Profile]) -> list[tuple[Row, Profile]]:
    """Returns the rows with their profiles, on the device with the most; none if those rows share no fold."""
    devices = defaultdict(list)
    for row, profile in product(rows, latest_profiles(profiles)):
        if is_profile_of(profile, row.with_shots(shots)[0]):
            devices[f"{profile.device}, {profile.precision}"].append((row, profile))
    pairs: list[tuple[Row, Profile]] = max(devices.values(), key=len, default=[])
    return pairs if pairs and _shared_folds(pairs, shots) else []


def cost_chart(pairs: Sequence[tuple[Row, Profile]], shots: int) -> Figure:
    """Returns mIoU against MACs and against FPS, for the output of `profiled_rows`."""
    rows, shared, points = [row for row, _ in pairs], _shared_folds(pairs, shots), []
    figure = Figure((WIDTH, 2.8), layout="constrained")
    work, speed = figure.subplots(1, 2, sharey=True)
    for number, (row, profile) in enumerate(pairs):
        miou = fmean(score.value for fold in shared if (score := row.estimate(Measure("", shots, "miou", fold))))
        style = {"s": 40, "marker": "osD^v"[number // 10 % 5]}
        points.append(work.scatter(profile.total.macs / 1e9, miou, **style))
        speed.scatter(profile.fps, miou, **style)
    work.set(xlabel="GMACs of one uncached episode", ylabel=f"mIoU (%), fold {', '.join(map(str, sorted(shared)))}")
    speed.set(xlabel=textwrap.fill(f"FPS on {pairs[0][1].device}, {pairs[0][1].precision}", 50))
    _legend(figure, points, [row_name(row, rows) for row in rows])
    return figure


def _shared_folds(pairs: Sequence[tuple[Row, Profile]], shots: int) -> set[int]:
    return set.intersection(*({result.protocol.fold for result in row.with_shots(shots)} for row, _ in pairs))


def _legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str], title: str | None = None) -> None:
    """Puts a legend over the figure, in as many columns as fit its width. Saving makes room for it."""
    characters = int(figure.get_figwidth() * 16)
    # A label that starts with an underscore would be left out.
    labels = [" " + textwrap.fill(name, max(40, characters // 2 - 8), subsequent_indent=" ") for name in names]
    widest = max(len(line) for label in labels for line in label.splitlines())
    columns = min(5, max(1, characters // (widest + 7)))
    figure.legend(handles, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, title=title)


def _positions(labels: Sequence[str]) -> list[float]:
    with suppress(ValueError):
        return list(map(float, labels))
    return list(range(len(labels)))
