"""Charts of scores: by class, over a study's setting, and against cost."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from math import ceil
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from registry.profiles import Profile
from registry.results import Result
from reports.frame import class_frame
from reports.tabular.costs import latest_profiles
from reports.tabular.measures import Measure
from reports.tabular.rows import Row, row_name
from reports.tabular.table import Table

MAX_ROWS = 10
CLASSES_IN_A_PANEL = 30


def class_chart(rows: Sequence[Row], shots: int) -> Figure:
    """Returns a bar chart of each class's IoU, for the rows with the highest mean over their classes."""
    frames = {row_name(row, rows): class_frame(row.with_shots(shots)) for row in rows}
    scores = {name: frame.groupby("class_id")["iou"].mean() for name, frame in frames.items()}
    classes = dict(pair for frame in frames.values() for pair in zip(frame["class_id"], frame["class"], strict=True))
    shown = sorted(scores, key=lambda name: -scores[name].mean())[:MAX_ROWS]
    panels = np.array_split(sorted(classes), ceil(len(classes) / CLASSES_IN_A_PANEL))
    figure = Figure((11, 3.2 * len(panels) + 0.7), layout="constrained")
    for axes, class_ids in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        centres, width = np.arange(len(class_ids)), 0.8 / len(shown)
        bars = [
            axes.bar(centres + (number + 0.5) * width - 0.4, scores[name].reindex(class_ids), width)
            for number, name in enumerate(shown)
        ]
        axes.set_xticks(centres, [classes[class_id] for class_id in class_ids], rotation=35, ha="right")
        axes.set(ylabel="IoU (%)", xlim=(-0.6, len(class_ids) - 0.4))
    title = f"The best {MAX_ROWS} of {len(scores)} rows" if len(scores) > MAX_ROWS else None
    figure.legend(bars, [f" {name}" for name in shown], loc="outside upper center", ncols=4, title=title)
    return figure


def curve_chart(table: Table) -> Figure:
    """Returns a study's scores over each row's last label, with a panel for each column and a line for each group."""
    ours = [line for line in table.lines if not line.heading]
    scores = [index for index, column in enumerate(table.columns) if column.better > 0 and column.title != "FPS"]
    shown = [index for index in scores if any(line.values[index] for line in ours)]
    across, down = min(5, max(1, len(shown))), max(1, ceil(len(shown) / 5))
    figure = Figure((3.4 * across, 3 * down), layout="constrained")
    series = defaultdict(list)
    for line in ours:
        series[", ".join(line.labels[:-1])].append(line)
    for number, index in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, number)
        for name, lines in series.items():
            labels = [line.labels[-1] for line in lines if line.values[index]]
            points, xs = [point for line in lines if (point := line.values[index])], _positions(labels)
            axes.plot(xs, [point.value for point in points], marker="o", label=f" {name}")
            if points and all(point.interval for point in points):
                axes.fill_between(xs, *np.array([point.interval for point in points]).T, alpha=0.15)
            axes.set_xticks(xs, labels)
        axes.set(xlabel=table.headers[-1], ylabel=table.columns[index].full_title)
        if len(series) > 1:
            axes.legend()
    return figure


def cost_chart(rows: Sequence[Row], shots: int, profiles: Sequence[Profile]) -> Figure | None:
    """Returns mIoU against MACs and against FPS, on the device with the most profiled rows; None if there are none."""
    devices = defaultdict(list)
    for row, profile in product(rows, latest_profiles(profiles)):
        if _is_profile_of(profile, row.with_shots(shots)[0]):
            devices[f"{profile.device}, {profile.precision}"].append((row, profile))
    if not devices:
        return None
    device, pairs = max(devices.items(), key=lambda item: len(item[1]))
    shared = set.intersection(*({result.protocol.fold for result in row.with_shots(shots)} for row, _ in pairs))
    if not shared:
        return None
    figure = Figure((10, 4.4), layout="constrained")
    work, speed = figure.subplots(1, 2, sharey=True)
    for number, (row, profile) in enumerate(pairs):
        miou = fmean(score.value for fold in shared if (score := row.estimate(Measure("", shots, "miou", fold))))
        style = {"s": 60, "marker": "osD^v"[number // 10 % 5]}
        work.scatter(profile.total.macs / 1e9, miou, label=f" {row_name(row, rows)}", **style)
        speed.scatter(profile.fps, miou, **style)
    work.set(xlabel="GMACs of one uncached episode", ylabel=f"mIoU (%), fold {', '.join(map(str, sorted(shared)))}")
    speed.set(xlabel=f"FPS on {device}")
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def _positions(labels: Sequence[str]) -> list[float]:
    with suppress(ValueError):
        return list(map(float, labels))
    return list(range(len(labels)))


def _is_profile_of(profile: Profile, result: Result) -> bool:
    """Returns whether the profile measured what the result scored. Its weights are random, which costs the same."""
    model, facts = result.model, result.protocol
    return (
        (profile.method, profile.code, profile.shots) == (model.method, model.code, facts.shots)
        and (profile.precision, "dense") == (result.provenance.precision, facts.supports)
        and profile.settings | {"weights": ""} == model.settings | {"weights": ""}
    )
