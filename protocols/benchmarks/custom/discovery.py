"""Looks at a folder of labelled images, and works out the keys that describe it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from protocols.data import images as image_formats
from protocols.data.annotations import class_files, formats
from protocols.data.annotations.vectors import Vectors
from protocols.data.annotations.yolo import YAML, DataYaml, is_data_yaml
from protocols.data.coco_json import FORMATS
from protocols.data.layout import image_files
from registry import UserError

Keys = dict[str, Any]
SPLITS = {"train": r"train(ing)?", "test": r"test(ing)?", "val": r"val(id(ation)?)?"}
MASK_FOLDER = re.compile(
    r"(?<![a-z])(masks?|labels?|gts?|gtfine|ground.?truths?|ann(ot(ation)?s?)?|seg(s|mentation(class)?)?|semantic|manual)"
    r"(?![a-z])",
    re.I,
)
MASK_SUFFIX = re.compile(r"[_.-](mask|label|gt|seg|segmentation)s?$", re.I)
NOT_IMAGES = re.compile(r"segmentationobject.*|.*visuali[sz]ation|overlays", re.I)
"""Folders in which tools leave pictures of the labels."""


def describe(folder: Path) -> list[Keys]:
    """Returns the keys of each way to read the folder, with the likeliest first. Paths start at the folder."""
    suffixes = (*image_formats.SUFFIXES, *formats.SUFFIXES, *YAML)
    files = [file.relative_to(folder) for file in image_files(folder, deep=True, suffixes=suffixes).values()]
    files = [file for file in files if not any(map(NOT_IMAGES.fullmatch, file.parts[:-1]))]
    layout = _Layout(folder, files)
    if readings := [*layout.yolo_exports(), *(layout.with_splits() or layout.sections(files))]:
        return [layout.with_lists(keys) for keys in readings]
    found = "images, but no labels that are named like them" if layout.images else "no images"
    raise UserError(
        f"{folder} holds {found}. Give the folder with both. Masks are found in a folder such as masks/, or by "
        f"names such as a_mask.png. {FORMATS}"
    )


class _Layout:
    """The files in a folder, by their paths in it."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.folder, self.files = folder, files
        self.images = {file for file in files if file.suffix.lower() in image_formats.SUFFIXES}
        texts = (file for file in files if file.suffix.lower() in formats.SUFFIXES)
        self.formats = {file: kind for file in texts if (kind := formats.format_of(folder / file))}

    def yolo_exports(self) -> Iterator[Keys]:
        """Yields the keys of each `data.yaml`."""
        for file in sorted(self.files, key=lambda file: len(file.parts)):
            if file.suffix.lower() in YAML and is_data_yaml(self.folder / file):
                split = DataYaml(self.folder / file).test_split
                splits = {"train": {"split": "train"}, "test": {"split": split}} if split else {}
                yield {"annotations": file.as_posix()} | splits

    def with_splits(self) -> list[Keys]:
        """Returns `train` and `test` sections, if paths name those. `val` stands in for a `test` without labels."""
        parts = {}
        for split, word in SPLITS.items():
            named = re.compile(rf"(?<![a-z]){word}(?![a-z])", re.I)
            own = [file for file in self.files if named.search(str(file if file in self.formats else file.parent))]
            if self.images.isdisjoint(own):  # a file of shapes for each split, over one folder of images
                own = [*(file for file in own if self.formats.get(file) not in (None, Vectors)), *self.images]
                parts[split] = [keys for keys in self.sections(own) if Path(keys.get("annotations", "")).suffix]
            else:
                parts[split] = list(self.sections(own))
        sections = zip(parts["train"], parts["test"] or parts["val"], strict=False)
        return [{"train": train, "test": test} for train, test in sections if train != test]

    def sections(self, files: Collection[Path]) -> Iterator[Keys]:
        """Yields the keys of each set of labels among those files."""
        pictures = [file for file in files if file in self.images]
        masks = _mask_sets(pictures)
        masked = {file for group in masks for file in group}
        if not (images := [file for file in pictures if file not in masked]):
            return
        groups = defaultdict(list)
        for file in (file for file in files if file in self.formats):
            groups[self.formats[file]].append(file)
        for kind, group in sorted(groups.items(), key=lambda item: -len(item[1])):
            if kind in formats.ONE_FOR_EACH_IMAGE and (kind is not Vectors or len(group) > 1):
                folders = _image_folders(group, images) or [_common(images)]
                yield from ({"images": folder, "annotations": _common(group)} for folder in folders)
            else:
                yield from ({"images": _common(images), "annotations": file.as_posix()} for file in group)
        for group in masks:
            yield from _mask_keys(group, images)

    def with_lists(self, keys: Keys) -> Keys:
        """Adds the class file of an export of masks, and the lists of its splits if it has VOC's layout."""
        if not (masks := keys.get("train", keys).get("masks")):
            return keys
        folders = [Path(masks), *Path(masks).parents]
        if found := [at / name for at in folders for name in class_files.NAMES if (self.folder / at / name).is_file()]:
            keys = keys | {"classes": found[0].as_posix()}
        listed = Path(masks).parent / "ImageSets/Segmentation"
        lists = {
            split: file.as_posix()
            for file in self.files
            for split, word in SPLITS.items()
            if file.suffix == ".txt" and file.parent == listed and re.fullmatch(word, file.stem, re.I)
        }
        if "train" in lists and (test := lists.get("val") or lists.get("test")):  # VOC's own test list has no masks
            return keys | {"train": {"names": lists["train"]}, "test": {"names": test}}
        return keys


def _mask_sets(pictures: Collection[Path]) -> list[list[Path]]:
    """Returns the sets of pictures that are masks by their names or folders, or else as PNGs beside other images."""
    sets = defaultdict(list)
    everywhere = set.intersection(*({*file.parts[:-1]} for file in pictures)) if pictures else set()
    for file in pictures:
        folders = [part for part in file.parts[:-1] if part not in everywhere and MASK_FOLDER.search(part)]
        if folders or MASK_SUFFIX.search(file.stem):
            sets[folders[0] if folders else ""].append(file)
    if sets:
        return sorted(sets.values(), key=lambda group: -len(group))
    photos = {file.with_suffix("") for file in pictures if file.suffix.lower() != ".png"}
    beside = [file for file in pictures if file.suffix.lower() == ".png" and file.with_suffix("") in photos]
    return [beside] if beside else []


def _mask_keys(masks: list[Path], images: list[Path]) -> Iterator[Keys]:
    """Yields the keys for those masks, with the suffixes on either side that pair most of them with images."""

    def shared(suffixes: tuple[str, str]) -> int:
        stems = {mask.stem.removesuffix(suffixes[0]) for mask in masks}
        return len(stems.intersection(image.stem.removesuffix(suffixes[1]) for image in images))

    mask_suffix, image_suffix = max(product(_suffixes(masks), _suffixes(images)), key=shared)
    keys = {"masks": _common(masks), "mask_suffix": mask_suffix, "image_suffix": image_suffix}
    for folder in _image_folders(masks, images, mask_suffix, image_suffix):
        yield {"images": folder} | {key: text for key, text in keys.items() if text}


def _image_folders(labels: list[Path], images: list[Path], label_suffix: str = "", image_suffix: str = "") -> list[str]:
    """Returns the folders whose images are laid out and named as the labels are, with the fullest first."""
    depth = len(Path(_common(labels)).parts)
    names = {(*file.parts[depth:-1], file.stem.removesuffix(label_suffix)) for file in labels}
    paths = ((*file.parts[:-1], file.stem.removesuffix(image_suffix)) for file in images)
    counts = Counter(Path(*path[:n]).as_posix() for path in paths for n in range(len(path)) if path[n:] in names)
    if "." in counts or len(counts) == 1 or max(counts.values(), default=0) > len(labels) / 2:
        return sorted(counts, key=lambda folder: (-counts[folder], "im" not in folder.lower(), folder))
    return [Path(os.path.commonpath([*counts])).as_posix()] if counts else []


def _suffixes(files: list[Path]) -> list[str]:
    """Returns no suffix, then the last one to three words that over half of the files' names end in."""
    endings = Counter(
        match[0] for file in files for n in (1, 2, 3) if (match := re.search(rf"([_.-][^_.-]+){{{n}}}$", file.stem))
    )
    return ["", *(ending for ending, count in endings.items() if count > len(files) / 2)]


def _common(files: Iterable[Path]) -> str:
    return Path(os.path.commonpath({file.parent for file in files})).as_posix()
