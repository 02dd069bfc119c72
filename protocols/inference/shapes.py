"""Supports whose labels are shapes, as annotation tools write them."""

import os
import shlex
from collections.abc import Mapping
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
from protocols.runtime.console import log
from registry import UserError


def is_shapes(source: object) -> bool:
    """Returns whether a support's labels are a file of shapes, and not a mask."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (*SUFFIXES, *YAML)


def draw_targets(
    supports: Mapping[int, tuple[Any, Any]], label: str | None, options: ShapeOptions, *, with_masks: bool
) -> tuple[dict[int, np.ndarray], str | None]:
    """Returns each support's `(H, W)` uint8 mask, with 1 for the target, and what is left of `label` for masks.

    Args:
        supports: The image and the file of shapes, by the support's number.
        label: The target's classes joined by +, or `any`. It is needed if the shapes are of several classes.
        options: What the user says about the shapes.
        with_masks: Whether other supports have masks, whose values `label` may name too.
    """
    if not supports:
        return {}, label
    pictures = {number: _picture(image, Path(file).expanduser(), options) for number, (image, file) in supports.items()}
    classes = list(dict.fromkeys(name for picture in pictures.values() for name in picture.categories))
    texts = [] if label in (None, "any") else [str(label)] if label in classes else str(label).split("+")
    named = {text: [name for name in classes if name in (*class_names(text), f"class {text}")] for text in texts}
    wanted = [name for names in named.values() for name in names]
    rest = "+".join(text for text, names in named.items() if not names)
    if not wanted and (label == "any" or (len(classes) == 1 and (with_masks or not label))):
        wanted = classes
        log(f"The target is read as --label {'+'.join(classes)}.")
    elif not wanted or (rest and not with_masks):
        files = ", ".join(dict.fromkeys(str(picture.file) for picture in pictures.values()))
        choices = "; ".join(f"--label {shlex.quote(name)}" for name in [*classes[:40], "any"])
        raise UserError(f"{files} has shapes of {' and '.join(classes[:40])}. Name the target with one of: {choices}.")
    for picture in pictures.values():
        if not {*wanted} & {*picture.categories}:
            raise UserError(f"{picture.file} has no {' or '.join(wanted)} in {picture.name}. Leave that support out.")
    masks = {n: picture.draw(dict.fromkeys(wanted, 1), scene=True).astype(np.uint8) for n, picture in pictures.items()}
    return masks, label if label == "any" else rest or None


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
