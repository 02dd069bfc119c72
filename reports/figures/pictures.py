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


def qualitative_grid(result: Result, methods: Mapping[str, Examples]) -> Figure:
    """Returns the first episode of each class as a column: its support, its truth and each method's prediction."""
    indices = shared_indices(result.counts)
    first = [next(iter(methods.values())).episodes[index] for index in indices]
    rows = _inputs(first) | {
        f"{name} ": [_prediction(examples.episodes[index]) for index in indices] for name, examples in methods.items()
    }
    return _grid(rows, [_class_name(result, index) for index in indices])


def activation_grid(result: Result, examples: Examples) -> Figure | None:
    """Returns the first episode of each class under each of the method's activation maps; None if it has none."""
    indices = shared_indices(result.counts)
    chosen = [examples.episodes[index] for index in indices]
    if not (count := len(chosen[0].activations)):
        return None
    maps = {f"Map {number + 1}": [_heat_map(example, number) for example in chosen] for number in range(count)}
    return _grid(_inputs(chosen) | maps, [_class_name(result, index) for index in indices])


def extremes_grid(result: Result, examples: Examples) -> Figure:
    """Returns the best episodes and then the worst, a column example."""
    indices = [index for group in extreme_indices(result.counts) for index in group]
    chosen = [examples.episodes[index] for index in indices]
    titles = [f"{_class_name(result, index)}\nIoU {result.counts[index].iou:.1f}" for index in indices]
    return _grid(_inputs(chosen) | {"Prediction": list(map(_prediction, chosen))}, titles)


def _class_name(result: Result, index: int) -> str:
    name = result.protocol.classes[result.counts[index].class_id]
    return f"{name[:21]}…" if len(name) > 21 else name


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
    """Returns the pictures as one mosaic, which draws many times faster than a subplot for example."""
    framed = partial(np.pad, pad_width=((2, 2), (2, 2), (0, 0)), constant_values=255)
    mosaic = np.vstack([np.hstack([framed(picture) for picture in row]) for row in rows.values()])
    figure = Figure((1.5 * len(titles) + 1.2, 1.5 * len(rows) + 0.5), layout="constrained")
    axes = figure.add_subplot(frameon=False)
    axes.imshow(mosaic, extent=(0, len(titles), len(rows), 0), interpolation="none")
    axes.set_xticks(np.arange(len(titles)) + 0.5, titles)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [textwrap.fill(name, 16) for name in rows])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure
