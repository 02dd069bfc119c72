"""Figures of episodes: the qualitative grid, a method's activation maps, and its best and worst episodes."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from registry.examples import Example, Examples, extreme_places, shared_places, unpack
from registry.labels import BLUE, GREEN, RED, overlay
from registry.results import Result


def qualitative_grid(result: Result, methods: Mapping[str, Examples]) -> Figure:
    """A column for each of the first episodes that the methods share with that result: support, truth, each method."""
    places = shared_places(result.counts)
    first = [next(iter(methods.values())).episodes[place] for place in places]
    rows = _inputs(first) | {
        f"{name} ": [_found(each.episodes[place]) for place in places] for name, each in methods.items()
    }
    return _grid(rows, [_class_name(result, place) for place in places])


def activation_grid(result: Result, examples: Examples) -> Figure | None:
    """The same episodes, with each of the method's maps over the query."""
    places = shared_places(result.counts)
    chosen = [examples.episodes[place] for place in places]
    if not (count := len(chosen[0].activations)):
        return None
    maps = {f"Map {number + 1}": [_heat(each, number) for each in chosen] for number in range(count)}
    return _grid(_inputs(chosen) | maps, [_class_name(result, place) for place in places])


def extremes_grid(result: Result, examples: Examples) -> Figure:
    """The best episodes, then the worst."""
    places = [place for group in extreme_places(result.counts) for place in group]
    chosen = [examples.episodes[place] for place in places]
    titles = [f"{_class_name(result, place)}\nIoU {result.counts[place].iou:.1f}" for place in places]
    return _grid(_inputs(chosen) | {"Prediction": list(map(_found, chosen))}, titles)


def _class_name(result: Result, place: int) -> str:
    name = result.protocol.classes[result.counts[place].class_id]
    return name[:21] + "…" * (len(name) > 21)


def _inputs(examples: Sequence[Example]) -> dict[str, list[np.ndarray]]:
    return {
        "Support": [overlay(unpack(each.support), unpack(each.support_mask), BLUE) for each in examples],
        "Truth": [overlay(unpack(each.query), unpack(each.truth), GREEN) for each in examples],
    }


def _found(example: Example) -> np.ndarray:
    return overlay(unpack(example.query), unpack(example.found), RED)


def _heat(example: Example, number: int) -> np.ndarray:
    query = unpack(example.query)
    values = Image.fromarray(unpack(example.activations[number])).resize(query.shape[1::-1], Image.Resampling.BILINEAR)
    return (0.35 * query + 0.65 * colormaps["turbo"](np.asarray(values), bytes=True)[..., :3]).astype(np.uint8)


def _grid(rows: Mapping[str, Sequence[np.ndarray]], titles: Sequence[str]) -> Figure:
    """One mosaic on one pair of axes, which draws many times faster than a pair for each picture."""
    mosaic = np.vstack(
        [
            np.hstack([np.pad(each, ((2, 2), (2, 2), (0, 0)), constant_values=255) for each in row])
            for row in rows.values()
        ]
    )
    figure = Figure((1.5 * len(titles) + 1.2, 1.5 * len(rows) + 0.5), layout="constrained")
    axes = figure.add_subplot(frameon=False)
    axes.imshow(mosaic, extent=(0, len(titles), len(rows), 0), interpolation="none")
    axes.set_xticks(np.arange(len(titles)) + 0.5, titles)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [textwrap.fill(name, 16) for name in rows])
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure
