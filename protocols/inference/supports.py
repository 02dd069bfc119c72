"""A user's labelled examples, as masks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from protocols.benchmarks.custom.mask_meaning import ROLES, VOID, completed, guesses
from protocols.benchmarks.custom.mask_stats import MaskStats
from protocols.data.annotations.survey import ShapeOptions
from protocols.data.images import check_same_orientation
from protocols.data.label_map import LabelMap
from protocols.data.masks import Mask, decode, parse_value, spell_value, to_values
from protocols.data.preparation import check_sizes
from protocols.inference.classes import MAX_CLASSES, MAX_UNNAMED
from protocols.inference.shapes import draw_targets, is_shapes
from protocols.runtime.console import log
from registry import IGNORE, UserError

Source = str | os.PathLike[str] | np.ndarray


@dataclass(frozen=True)
class Support:
    """An image with a mask, with boxes, or with a scribble.

    Attributes:
        image: A file, or an `(H, W, 3)` RGB array.
        mask: A file or an `(H, W)` array of the same size, or a file of shapes from an annotation tool.
        boxes: The left, top, right and bottom of each, in pixels; the right and the bottom lie outside.
        scribble: As a mask, but strokes are widened to the 20 pixels that the weak-label protocol has.
    """

    image: Source
    mask: Source | None = None
    boxes: Sequence[Sequence[float]] = ()
    scribble: Source | None = None


class SupportMasks(NamedTuple):
    """What the supports mark.

    Attributes:
        masks: Each support's `(H, W)` uint8 mask: 0 background, the classes in order from 1, and 255 ignored.
        labels: Each class, as `--label` spells it.
    """

    masks: list[np.ndarray]
    labels: list[str]


def support_masks(
    supports: Sequence[Support],
    shapes: Sequence[tuple[int, int]],
    label: str | Sequence[str] | None,
    options: ShapeOptions | None = None,
) -> SupportMasks:
    """Returns the supports' masks and their classes.

    Args:
        supports: Their masks and scribbles are all read in one way.
        shapes: Those of their images.
        label: The values or colours that are the target, or for shapes its classes, if the user has named them.
            A list has one such text for each class.
        options: What the user says about files of shapes.
    """
    given = [text for text in ([label] if isinstance(label, str) else label or ()) if text]
    if given[1:] and ("any" in given or len(given) > MAX_CLASSES):
        raise UserError(f"Give --label any alone, or up to {MAX_CLASSES} other --label options.")
    names = [f"support {n}" if isinstance(s.image, np.ndarray) else str(s.image) for n, s in enumerate(supports, 1)]
    sources = [_source(support, name) for support, name in zip(supports, names, strict=True)]
    outlined = {n: (supports[n].image, source) for n, source in enumerate(sources) if is_shapes(source)}
    with_masks = any(source is not None and n not in outlined for n, source in enumerate(sources))
    targets, labels, rests = draw_targets(outlined, given, options or ShapeOptions(), with_masks=with_masks)
    drawn = [
        (str(source), None) if n in targets else _decoded(supports[n].image, source, names[n])
        for n, source in enumerate(sources)
    ]
    origins = ", ".join(origin for origin, mask in drawn if mask)
    if all(getattr(source, "dtype", None) == np.bool_ for source in sources):
        rests = rests or ["1"]  # True is the target, however much it covers
    meaning, found = LabelMap({}), list[str]()
    if origins:
        meaning, found = _targets([mask for _, mask in drawn if mask], rests, origins, several=not outlined)
    labels, masks = labels or found or ["target"], []
    for n, (support, name, shape, (origin, mask)) in enumerate(zip(supports, names, shapes, drawn, strict=True)):
        if mask is None and n not in targets:
            if labels[1:]:
                raise UserError(f"The boxes on {name} have no class. Give one --label, or a mask or shapes for it.")
            masks.append(_filled(support.boxes, shape, name))
            continue
        ids = targets[n] if mask is None else meaning.labels(mask, origin)
        check_sizes((name, origin), shape, ids.shape)
        if not ((ids > 0) & (ids != IGNORE)).any():
            raise UserError(f"{origin} is empty: it marks no target. Paint the target white on black, or use --box.")
        masks.append(ids if support.scribble is None else _widened(ids, len(labels)))
    for number, text in enumerate(labels, 1):
        if not any((ids == number).any() for ids in masks):
            raise UserError(f"No support shows --label {text}. Correct it, or add a support that does.")
    return SupportMasks(masks, labels)


def _source(support: Support, name: str) -> Source | None:
    """Returns the support's mask or scribble; None if it has boxes."""
    if (support.mask is not None) + bool(len(support.boxes)) + (support.scribble is not None) != 1:
        raise UserError(f"{name} needs exactly one of a mask, boxes and a scribble. Give one.")
    return support.scribble if support.mask is None else support.mask


def _decoded(image: Source, source: Source | None, name: str) -> tuple[str, Mask | None]:
    """Returns what messages call the mask or scribble of that image, and its content if it has one."""
    origin = f"The mask of {name}"
    if source is None:
        return origin, None
    if isinstance(source, np.ndarray):
        if source.ndim != 2 and source.shape[2:] != (3,):
            raise UserError(f"{origin} has the shape {source.shape}. Give (H, W).")
        return origin, Mask(to_values(source, origin))
    mask = decode(file := Path(source).expanduser(), scene=True)
    if not isinstance(image, np.ndarray):
        remedy = "Save both the way up that they belong, without the tag."
        check_same_orientation(Path(image).expanduser(), file, remedy)
    return str(source), mask


def _targets(masks: Sequence[Mask], labels: Sequence[str], origin: str, *, several: bool) -> tuple[LabelMap, list[str]]:
    """Returns the map that numbers the classes from 1, and the labels of those that were found without being named.

    Args:
        masks: All are read in one way.
        labels: The values of each class, which are empty for one that only shapes show.
        origin: The masks' name in messages.
        several: Whether several classes may be found.
    """
    ids: dict[int | None, int] = {}
    for number, label in enumerate(labels, 1):
        for value in map(parse_value, label.split("+") if label not in ("", "any") else ()):
            if ids.setdefault(value, number) != number and value is not None:
                raise UserError(f"Two --label options name {spell_value(value)}. Give it to one class.")
    named = {value: number for value, number in ids.items() if value is not None}
    wanted, found = list(named), []
    stats = MaskStats.of(masks, wanted, black=0 in wanted)
    if not ids and stats.interpolated(declared=False):
        raise UserError(
            f"{origin}: the edges are lined with the ids in between. Resize masks by nearest neighbour, or if every "
            "pixel does hold its class's id, give the target's as --label."
        )
    readings = [full for guess in guesses(stats, one_class=any(labels)) for full in completed(stats, guess)]
    choices = [[value for value, name in reading.items() if name not in ROLES] for reading in readings]
    plain = not ids and len(labels) < 2 and len(choices) == 1
    if plain and ("any" in labels or len(choices[0]) < 2):
        if named := dict.fromkeys(choices[0], 1):
            found = ["+".join(map(spell_value, named))]
            log(f"The target is read as --label {found[0]}.")
    elif plain and several and len(choices[0]) <= MAX_UNNAMED and not stats.means["shaded"]:  # shades hide classes
        named = {value: number for number, value in enumerate(choices[0], 1)}
        found = [spell_value(value) for value in named]
    elif None in ids or {*stats.values, *stats.nodata}.isdisjoint(wanted):
        singles = [[value] for choice in choices for value in choice if "any" not in labels]
        lines = dict.fromkeys(
            f"--label {'+'.join(map(spell_value, values[:40]))}" for values in filter(None, singles[:12] + choices)
        )
        raise UserError(
            f"{origin} holds {' and '.join(map(spell_value, sorted(stats.values, key=abs)[:12]))}. Name the target "
            f"with one of these: {'; '.join(lines)}{'; --label any' * (len(choices) == 1)}."
        )
    others = {
        value: IGNORE if all(reading.get(value) == VOID for reading in readings) else 0
        for value in (*stats.values, *stats.nodata)
    }
    return LabelMap(others | named, stats.indexed), found


def _filled(boxes: Sequence[Sequence[float]], shape: tuple[int, int], name: str) -> np.ndarray:
    labels = np.zeros(shape, np.uint8)
    for box in boxes:
        left, top, right, bottom = (
            (round(each) for each in box) if np.shape(box) == (4,) and np.isfinite(box).all() else [0] * 4
        )
        if not (0 <= left < right <= shape[1] and 0 <= top < bottom <= shape[0]):
            raise UserError(
                f"The box {list(box)} is empty, or does not lie in {name}, which is {shape[1]}×{shape[0]}. Give its "
                "left, top, right and bottom in pixels."
            )
        labels[top:bottom, left:right] = 1
    return labels


def _widened(ids: np.ndarray, classes: int) -> np.ndarray:
    """Returns each class's strokes widened. A pixel that two classes reach is ignored, unless it was drawn."""
    from protocols.data.weak_labels import STROKE

    widened = np.zeros(ids.shape, np.uint8)
    for number in range(1, classes + 1):
        strokes = (ids == number).view(np.uint8)
        width = 2 * int(cv2.distanceTransform(strokes, cv2.DIST_C, 3).max()) - 1
        reached = cv2.dilate(strokes, np.ones((max(1, STROKE + 1 - width),) * 2, np.uint8)) > 0
        widened[reached] = np.where(widened[reached], IGNORE, number)
    return np.where((ids > 0) & (ids != IGNORE), ids, widened)


def binary_mask(mask: np.ndarray, number: int) -> np.ndarray:
    """Returns a uint8 mask with 1 for the class of that number. The other classes are background, and 255 stays."""
    return np.where(mask == IGNORE, np.uint8(IGNORE), mask == number)
