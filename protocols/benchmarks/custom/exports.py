"""Fills in a description from what an annotation tool's export brings: its class file and its splits."""

from pathlib import Path
from typing import Any

from protocols.benchmarks.custom.description import Description, Files
from protocols.benchmarks.custom.mask_meaning import BACKGROUND, VOID, declared_meaning
from protocols.benchmarks.custom.sources import Sources
from protocols.data.annotations import class_files
from protocols.data.annotations.survey import ShapeOptions
from protocols.data.annotations.yolo import YAML, DataYaml
from protocols.data.layout import locate
from protocols.runtime.console import log_once

ERASER_NAMES = {BACKGROUND: "_background_", VOID: "__ignore__"}


def completed(description: Description, sources: Sources) -> Description:
    """Returns the description with its class file read and its export's splits, and gives `sources` its options."""
    classes = description.classes or ()
    from_file = isinstance(classes, tuple) and len(classes) == 1 and classes[0].lower().endswith(class_files.SUFFIXES)
    changes: dict[str, Any] = _splits(description, sources)
    if from_file:
        changes["classes"] = class_files.read_classes(sources.path("classes", next(iter(classes))))
    description = description.model_copy(update=changes)
    sources.options = _shape_options(description)
    if from_file and all(files.annotations for files in description.sections):
        # Such a file lists all that could be drawn, whether or not any of it was.
        drawn = {name for files in description.sections for name in sources.instances(files).categories}
        listed = tuple(name for name in declared_meaning(description.classes or ()).values() if name in drawn)
        return description.model_copy(update={"classes": tuple(dict.fromkeys(listed)) or description.classes})
    if not (classes or description.like) and (masks := description.sections[0].masks):
        folder = sources.path("masks", masks)
        if file := locate([folder, folder.parent], *class_files.NAMES):
            log_once(f"{file} names the classes. To use it, give its path as 'classes'.")
    return description


def _splits(description: Description, sources: Sources) -> dict[str, Files]:
    """Returns the sections that a YOLO `data.yaml` gives, unless the description chooses its images or has a source."""
    own = description.non_defaults().keys() & {"images", "split", "names", "train", "test", "test_share", "source"}
    if own or Path(description.annotations or "").suffix.lower() not in YAML:
        return {}
    if not (split := DataYaml(sources.path("annotations", description.annotations)).test_split):
        return {}
    log_once(f"Training uses the export's 'train' images, and testing its '{split}' images.")
    return {"train": Files(split="train"), "test": Files.parse({"split": split})}


def _shape_options(description: Description) -> ShapeOptions:
    names: Any = description.classes or ()
    if isinstance(names, dict):
        names = {str(value): ERASER_NAMES.get(name, name) for value, name in declared_meaning(names).items()}
    return ShapeOptions(description.class_key, description.lines, description.exif or "check", names)
