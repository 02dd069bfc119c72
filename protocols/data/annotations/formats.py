"""Tells which format a file or a folder of annotations is in, and opens it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from protocols.data.annotations.base import Annotations
from protocols.data.annotations.labelme import LabelMe
from protocols.data.annotations.survey import ShapeOptions
from protocols.data.annotations.vectors import Vectors
from protocols.data.annotations.via import Via
from protocols.data.annotations.yolo import YAML, Yolo, looks_like_yolo
from protocols.data.coco_json import FORMATS, Instances
from protocols.data.layout import image_files
from registry import UserError

SUFFIXES = (".json", ".geojson", ".shp", ".txt", ".csv")
MARKS = (
    (Instances, rb'"(?:images|annotations|categories)"\s*:\s*\['),
    (LabelMe, rb'"shapes"\s*:\s*\[|"image(?:Path|Data)"\s*:'),
    (Via, rb'"(?:_via_settings|_via_img_metadata|regions|file_attributes)"\s*:|region_shape_attributes'),
    (Vectors, rb'"type"\s*:\s*"Feature(?:Collection)?"|"features"\s*:\s*\['),
)
"""What each format has near the start of its files. The earliest mark in a file decides."""
ONE_FOR_EACH_IMAGE = (LabelMe, Vectors, Yolo)


def format_of(file: Path) -> type[Annotations] | None:
    """Returns the reader that a file's start calls for; None if it shows no annotations."""
    if (suffix := file.suffix.lower()) in (".geojson", ".shp"):
        return Vectors
    if suffix == ".txt" and looks_like_yolo(file):
        return Yolo
    with file.open("rb") as stream:
        head = stream.read(2**16).replace(b"\0", b"")
    found = {match.start(): kind for kind, mark in MARKS if (match := re.search(mark, head))}
    return found[min(found)] if found else None


def by_format(files: Iterable[Path]) -> dict[type[Annotations], list[Path]]:
    """Returns those of the files that hold annotations, by their reader."""
    groups = defaultdict(list)
    for file in files:
        if kind := format_of(file):
            groups[kind].append(file)
    return groups


def open_annotations(
    path: Path, images: Path | None, options: ShapeOptions, *, published: bool = False, split: str | None = None
) -> Annotations:
    """Returns the reader of a file, or of a folder with a file for each image.

    Args:
        path: The annotations.
        images: The folder of images, or one image. YOLO's `data.yaml` needs none.
        options: What the user says about the shapes.
        published: Whether a COCO file is drawn as the COCO benchmark does it.
        split: The split of a `data.yaml`.
    """
    is_yaml = path.is_file() and path.suffix.lower() in YAML
    if split and (images or not is_yaml):
        raise UserError("'split' takes the images from a YOLO data.yaml. Remove it, or give that file and no 'images'.")
    if is_yaml:
        return Yolo(path, images, options, split)
    if images is None:
        raise UserError(f"'images' is missing. Give the folder of the images that {path} labels.")
    kind = _folder_format(path) if path.is_dir() else format_of(path)
    if kind is None and path.suffix.lower() == ".txt":
        kind = Yolo
    for reader in (LabelMe, Via, Vectors, Yolo):
        if kind is reader:
            return reader(path, images, options)
    if kind is None and path.suffix.lower() in (".xml", ".csv", ".gpkg", ".zip"):
        raise UserError(f"{path} is in no known format. {FORMATS} Export one of those, or masks.")
    return Instances(path, images, published=published)


def _folder_format(folder: Path) -> type[Annotations]:
    """Returns the format that most files have, judged by up to 100 with each extension."""
    files = list(image_files(folder, deep=True, suffixes=SUFFIXES).values())
    step = len(files) // 100 + 1
    alike = ([file for file in files if file.suffix.lower() == suffix] for suffix in SUFFIXES)
    groups = by_format(file for same in alike for file in same[::step])
    groups = groups if groups.keys() & ONE_FOR_EACH_IMAGE else by_format(files)  # most may be empty
    if kinds := [kind for kind in ONE_FOR_EACH_IMAGE if kind in groups]:
        return max(kinds, key=lambda kind: len(groups[kind]))
    remedy = f"Name the file, such as {next(iter(groups.values()))[0]}." if groups else FORMATS
    raise UserError(f"{folder} holds no file of shapes for each image. {remedy}")
