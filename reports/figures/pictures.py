"""Figures of episodes: the qualitative grid, a method's activation maps, and its best and worst episodes."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from registry.examples import Example, Examples, extreme_indices, shared_indices, unpack
from registry.labels import BLUE, GREEN, RED, overlay
from registry.results import Result

SIDE = 1.0
"""A picture's side in inches, at which six and their labels fill a page's width."""


def qualitative_grid(result: Result, methods: Mapping[str, Examples]) -> Figure:
    """Returns the first episode of each class as a column: its support, its truth and each method's prediction."""
    indices = shared_indices(result.counts)
    first = [next(iter(methods.values())).episodes[index] for index in indices]
    rows = _inputs(first) | {
        f"{name} ": [_prediction(examples.episodes[index]) for index in indices] for name, examples in methods.items()
    }
    return _grid(rows, [_class_name(result, index) for index in indices])


def chosen_grid(rows: Mapping[str, Sequence[tuple[Result, Examples]]], indices: Sequence[int]) -> Figure:
    """Returns those episodes as columns, given each row's result and pictures for each. Predictions show their IoU."""
    cells = {f"{name} ": list(zip(row, indices, strict=True)) for name, row in rows.items()}
    first = next(iter(cells.values()))
    pictures = _inputs([examples.episodes[index] for (_, examples), index in first])
    pictures |= {name: [_prediction(each.episodes[index]) for (_, each), index in row] for name, row in cells.items()}
    figure = _grid(pictures, [_class_name(result, index) for (result, _), index in first])
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5, "alpha": 0.85}
    for top, row in enumerate(cells.values(), 2):
        for left, ((result, _), index) in enumerate(row):
            figure.axes[0].text(left + 0.06, top + 0.06, f"{result.counts[index].iou:.1f}", va="top", bbox=box)
    return figure


def activation_grid(result: Result, examples: Examples) -> Figure:
    """Returns the first episode of each class under each of the method's activation maps."""
    indices = shared_indices(result.counts)
    chosen = [examples.episodes[index] for index in indices]
    maps, given = {}, dict(enumerate(examples.map_names))
    for number in range(len(chosen[0].activations)):
        name = given.get(number, f"Map {number + 1}") + " " * (number + 1)  # rows may share a name
        maps[name] = [_heat_map(example, number) for example in chosen]
    return _grid(_inputs(chosen) | maps, [_class_name(result, index) for index in indices])


def extremes_grid(result: Result, examples: Examples) -> Figure:
    """Returns the best episodes and then the worst, a column each."""
    indices = [index for group in extreme_indices(result.counts, absent=result.protocol.absent) for index in group]
    chosen = [examples.episodes[index] for index in indices]
    titles = [f"{_class_name(result, index)}\nIoU {result.counts[index].iou:.1f}" for index in indices]
    return _grid(_inputs(chosen) | {"Prediction": list(map(_prediction, chosen))}, titles)


def _class_name(result: Result, index: int) -> str:
    name = result.protocol.classes[result.counts[index].class_id]
    return textwrap.fill(name.replace("_", "_ "), 16).replace("_ ", "_")  # a line may end at an underscore


def _inputs(examples: Sequence[Example]) -> dict[str, list[np.ndarray]]:
    return {
        "Support": [overlay(unpack(example.support), unpack(example.support_mask), BLUE) for example in examples],
        "Truth": [overlay(unpack(example.query), unpack(example.truth), GREEN) for example in examples],
    }


def _prediction(example: Example) -> np.ndarray:
    return overlay(unpack(example.query), unpack(example.found), RED)


def _heat_map(example: Example, number: int) -> np.ndarray:
    query = unpack(example.query)
    values = Image.fromarray(unpack(example.activations[number])).resize(query.shape[1::-1], Image.Resampling.BILINEAR)
    return (0.35 * query + 0.65 * colormaps["turbo"](np.asarray(values), bytes=True)[..., :3]).astype(np.uint8)


def _grid(rows: Mapping[str, Sequence[np.ndarray]], titles: Sequence[str]) -> Figure:
    """Returns the pictures as one mosaic, which draws many times faster than a subplot for each."""
    framed = partial(np.pad, pad_width=((2, 2), (2, 2), (0, 0)), constant_values=255)
    mosaic = np.vstack([np.hstack([framed(picture) for picture in row]) for row in rows.values()])
    figure = Figure((SIDE * len(titles), SIDE * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1), frameon=False)  # the labels lie outside, and saving makes room for them
    axes.imshow(mosaic, extent=(0, len(titles), len(rows), 0), interpolation="none")
    axes.set_xticks(np.arange(len(titles)) + 0.5, titles)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [textwrap.fill(name, max(16, len(name) // 5)) for name in rows])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure
