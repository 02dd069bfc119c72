"""The classes of a prediction: their values in the map, and which of them wins at a pixel."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from protocols.data.masks import parse_value
from registry import IGNORE
from registry.labels import RED

MAX_CLASSES = IGNORE - 1
MAX_UNNAMED = 32
"""Masks or shapes with more classes than this more likely number objects, so the user must name the classes."""


class MapClass(NamedTuple):
    """A class of the map.

    Attributes:
        value: Its pixels' value, from 1 to 254.
        label: What it is in the supports, as `--label` spells it.
        name: What the user calls it, or else its label.
        colour: Its RGB in the palette and in overlays.
    """

    value: int
    label: str
    name: str
    colour: tuple[int, int, int]


def map_classes(labels: Sequence[str], names: Sequence[str] = ()) -> list[MapClass]:
    """Returns the classes. Each keeps its first id from 1 to 254, or else gets the lowest that no label names."""
    names = names or labels
    if len(labels) == 1:
        return [MapClass(1, labels[0], names[0], RED)]
    ids = [[parse_value(text.removeprefix("class ")) for text in label.split("+")] for label in labels]
    named = {value for values in ids for value in values}
    kept: dict[int, int] = {}
    for index, values in enumerate(ids):
        if fitting := [value for value in values if value and 0 < value < IGNORE and value not in kept.values()]:
            kept[index] = fitting[0]
    free = iter(sorted({*range(1, IGNORE)} - {*kept.values()}, key=lambda value: (value in named, value)))
    return [
        MapClass(kept.get(index) or next(free), label, name, _colour(index))
        for index, (label, name) in enumerate(zip(labels, names, strict=True))
    ]


def class_map(scores: np.ndarray, classes: Sequence[MapClass]) -> np.ndarray:
    """Returns the `(H, W)` uint8 value of the class with the highest of `(C, H, W)` scores, the first in a tie.

    It is 0 where no score is positive, and 255 where they are NaN.
    """
    values, best = np.zeros(scores.shape[1:], np.uint8), np.zeros(scores.shape[1:], np.float32)
    for each, score in zip(classes, scores, strict=True):
        values[score > best] = each.value
        np.maximum(best, score, out=best)
    values[np.isnan(best)] = IGNORE
    return values


def _colour(index: int) -> tuple[int, int, int]:
    """Steps round the hues by the golden angle, which keeps any number of them apart."""
    red, green, blue = (round(255 * share) for share in colorsys.hsv_to_rgb(index * 0.381966 % 1, 215 / 255, 1))
    return red, green, blue
