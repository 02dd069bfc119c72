"""Figures of scores: by class, over a study's setting, and against cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from registry.profiles import Profile
from reports.frame import class_frame
from reports.tabular.costs import latest_profiles
from reports.tabular.measures import Measure
from reports.tabular.rows import Row, row_name
from reports.tabular.table import Table

MOST_ROWS = 10
CLASSES_IN_A_PANEL = 30


def class_chart(rows: Sequence[Row], shots: int) -> Figure:
    """Each class's IoU, for the rows with the highest mean over their classes."""
    frames = {row_name(row, rows): class_frame(row.at(shots)) for row in rows}
    scores = {name: frame.groupby("class_id")["iou"].mean() for name, frame in frames.items()}
    names = {
        class_id: name for row in rows for result in row.at(shots) for class_id, name in result.protocol.classes.items()
    }
    shown = sorted(scores, key=lambda name: -scores[name].mean())[:MOST_ROWS]
    panels = np.array_split(sorted(names), -(-len(names) // CLASSES_IN_A_PANEL))
    figure = Figure((11, 3.2 * len(panels) + 0.7), layout="constrained")
    for axes, labels in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        places, width = np.arange(len(labels)), 0.8 / len(shown)
        bars = [
            axes.bar(places + (number + 0.5) * width - 0.4, scores[name].reindex(labels), width)
            for number, name in enumerate(shown)
        ]
        axes.set_xticks(places, [names[label] for label in labels], rotation=35, ha="right")
        axes.set(ylabel="IoU (%)", xlim=(-0.6, len(labels) - 0.4))
    title = f"The best {MOST_ROWS} of {len(scores)} rows" if len(scores) > MOST_ROWS else None
    figure.legend(bars, [f" {name}" for name in shown], loc="outside upper center", ncols=4, title=title)
    return figure


def curve_chart(table: Table) -> Figure:
    """A study's scores over each row's last label: one panel for each column, and one line for each group."""
    ours = [line for line in table.lines if not line.block]
    places = [
        place
        for place, column in enumerate(table.columns)
        if column.better > 0 and column.title != "FPS" and any(line.figures[place] for line in ours)
    ]
    across = min(5, max(1, len(places)))
    figure = Figure((3.4 * across, 3 * max(1, -(-len(places) // across))), layout="constrained")
    series = defaultdict(list)
    for line in ours:
        series[", ".join(line.labels[:-1])].append(line)
    for number, place in enumerate(places, 1):
        axes = figure.add_subplot(-(-len(places) // across), across, number)
        for name, lines in series.items():
            points = [(line.labels[-1], each) for line in lines if (each := line.figures[place])]
            xs = _positions([label for label, _ in points])
            axes.plot(xs, [each.value for _, each in points], marker="o", label=f" {name}")
            if points and all(each.interval for _, each in points):
                low, high = np.array([each.interval for _, each in points]).T
                axes.fill_between(xs, low, high, alpha=0.15)
            axes.set_xticks(xs, [label for label, _ in points])
        axes.set(xlabel=table.headers[-1], ylabel=f"{table.columns[place].group} {table.columns[place].title}".strip())
        if len(series) > 1:
            axes.legend()
    return figure


def cost_chart(rows: Sequence[Row], shots: int, profiles: Sequence[Profile]) -> Figure | None:
    """MIoU against work and against speed, for the rows that were profiled on the device with the most profiles."""
    devices = defaultdict(list)
    for row, profile in _profiled(rows, shots, profiles):
        devices[f"{profile.device}, {profile.precision}"].append((row, profile))
    if not devices:
        return None
    device, pairs = max(devices.items(), key=lambda item: len(item[1]))
    shared = set.intersection(*({result.protocol.fold for result in row.at(shots)} for row, _ in pairs))
    if not shared:
        return None
    figure = Figure((10, 4.4), layout="constrained")
    work, speed = figure.subplots(1, 2, sharey=True)
    for number, (row, profile) in enumerate(pairs):
        miou = fmean(each.value for fold in shared if (each := row.figure(Measure("", shots, "miou", fold))))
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


def _profiled(rows: Sequence[Row], shots: int, profiles: Sequence[Profile]) -> Iterator[tuple[Row, Profile]]:
    latest = latest_profiles(profiles)
    for row in rows:
        result = row.at(shots)[0]
        for profile in latest if result.protocol.supports == "dense" else ():
            same = (profile.method, profile.shots, profile.precision) == (
                result.model.method,
                shots,
                result.provenance.precision,
            )
            if (
                same
                and profile.code == result.model.code
                and profile.settings | {"weights": ""} == result.model.settings | {"weights": ""}
            ):
                yield row, profile
