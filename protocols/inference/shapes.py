"""Supports whose labels are shapes, as annotation tools write them."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from protocols.data.annotations.formats import SUFFIXES, open_annotations
from protocols.data.annotations.shapes import Picture
from protocols.data.annotations.survey import ShapeOptions, class_names
from protocols.data.annotations.yolo import YAML
from protocols.data.coco_json import Instances
from protocols.data.images import check_same_orientation
from protocols.data.layout import plain_name
from protocols.inference.classes import MAX_UNNAMED
from protocols.runtime.console import log
from registry import UserError


def is_shapes(source: object) -> bool:
    """Returns whether a support's labels are a file of shapes, and not a mask."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (*SUFFIXES, *YAML)


def draw_targets(
    supports: Mapping[int, tuple[Any, Any]], labels: Sequence[str], options: ShapeOptions, *, with_masks: bool
) -> tuple[dict[int, np.ndarray], list[str], list[str]]:
    """Draws the supports' shapes.

    Args:
        supports: The image and the file of shapes, by the support's number.
        labels: For each class, its shapes' classes joined by +, or `any`. Without any, each of those is a class.
        options: What the user says about the shapes.
        with_masks: Whether other supports have masks, whose values `labels` may name too.

    Returns:
        Each support's `(H, W)` uint8 mask, which numbers the classes from 1; each class's label; and what is left of
        each label for masks.
    """
    if not supports:
        return {}, list(labels), list(labels)
    pictures = {number: _picture(image, Path(file).expanduser(), options) for number, (image, file) in supports.items()}
    classes = list(dict.fromkeys(name for picture in pictures.values() for name in picture.categories))
    ids: dict[str, int] = {}
    rests = []
    for number, label in enumerate(labels, 1):
        texts = [] if label == "any" else [label] if label in classes else label.split("+")
        named = {text: [name for name in classes if name in (*class_names(text), f"class {text}")] for text in texts}
        for name in (name for names in named.values() for name in names):
            if ids.setdefault(name, number) != number:
                raise UserError(f"Two --label options name {name}. Give it to one class.")
        rests.append(label if label == "any" else "+".join(text for text, names in named.items() if not names))
    one_class = len(classes) == 1 and len(labels) < 2 and (with_masks or not labels)
    if not ids and ("any" in labels or one_class):
        ids, labels = dict.fromkeys(classes, 1), labels or ["+".join(classes)]
        log(f"The target is read as --label {'+'.join(classes)}.")
    elif not labels and not with_masks and 1 < len(classes) <= MAX_UNNAMED:
        labels = sorted(classes)  # so that the map's values do not depend on which shape was drawn first
        ids = {name: number for number, name in enumerate(labels, 1)}
    elif not ids or (any(rests) and not with_masks):
        files = ", ".join(dict.fromkeys(str(picture.file) for picture in pictures.values()))
        choices = "; ".join(f"--label {shlex.quote(name)}" for name in [*classes[:40], "any"])
        raise UserError(f"{files} has shapes of {' and '.join(classes[:40])}. Name the target with one of: {choices}.")
    for picture in pictures.values():
        if not ids.keys() & {*picture.categories}:
            raise UserError(f"{picture.file} has no {' or '.join(ids)} in {picture.name}. Leave that support out.")
    return {n: picture.draw(ids, scene=True).astype(np.uint8) for n, picture in pictures.items()}, list(labels), rests


def _picture(image: Any, file: Path, options: ShapeOptions) -> Picture:
    if isinstance(image, np.ndarray):
        raise UserError(f"{file} holds shapes, which need their image as a file. Give its path, or a mask.")
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path.")
    annotations = open_annotations(file, image := Path(image).expanduser(), options)
    if isinstance(annotations, Instances):  # the other tools show an image as its tag says
        check_same_orientation(image, file, "Save the image the way up that it was labelled, without the tag.")
    names = list(annotations.matches()[0])
    if len(names) > 1:  # images of one name, in several folders
        names = [name for name in names if plain_name(str(image.absolute())).endswith(f"/{name}")]
    if len(names) != 1:
        raise UserError(f"{file} has shapes for no one image called {image.name}. Give the image that was labelled.")
    return annotations.picture(names[0])
