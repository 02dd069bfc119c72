"""A benchmark built from a user's YAML file or mmsegmentation config."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from protocols.benchmark import Benchmark, Folds, Part, Rules, divide, number_classes
from protocols.benchmarks.custom import exports, mask_meaning
from protocols.benchmarks.custom.description import DeclaredReading, Description, Files
from protocols.benchmarks.custom.mmseg import MmsegData
from protocols.benchmarks.custom.scene_split import held_out, scenes_of
from protocols.benchmarks.custom.sources import Sources
from protocols.data.annotations.base import InstanceSplit
from protocols.data.label_map import LabelMap
from protocols.data.layout import plain_name
from protocols.data.splits import Index, Pairs, Split
from protocols.data.stretch import Stretch
from protocols.runtime.console import log_once
from registry import BENCHMARKS, UserError
from registry.errors import NoData, unknown
from registry.storage import digest


class CustomBenchmark(Benchmark):
    """The benchmark that a YAML file, or an mmsegmentation config, describes.

    Args:
        file: The description. Its relative paths are looked up in its own folder first.
        data: The folder in which they are looked up next.
    """

    file: Path

    def __init__(self, file: Path, data: Path) -> None:
        self.file = file
        self.description = description = Description.of(file)
        self._exif: Any = description.exif or "check"
        roots = [start / Path(plain_name(description.root)).expanduser() for start in (file.parent, data)]
        self._sources = Sources(roots, published=description.like == "coco")
        self.name = description.name or file.stem
        self.title, self.dataset, self.recipes_of = description.title or self.name, "own", "own"
        reading = DeclaredReading(bands=description.bands, range=description.range)
        self._stretch = Stretch(reading, self._all_images, exif=self._exif != "ignore")
        with self._prefix_errors_with_file():
            self.description = description = exports.completed(description, self._sources)
            parent: Benchmark | None = BENCHMARKS.get(description.like)() if description.like else None
            if parent:
                self.dataset = self.recipes_of = str(description.like)
                self.episodes, self.size = parent.episodes, parent.size
            self.episodes, self.size = description.episodes or self.episodes, description.size or self.size
            inherited = {key: value for key, value in (parent.rules if parent else ()) if key in Rules.model_fields}
            self.rules = Rules.parse(inherited | description.rules, spell="rules.{}".format)
            self.classes, self._label_map = self._read_classes(parent)
            if not self.classes:
                raise UserError("No class is named or found. Check the labels, or add 'classes'.")
            self.folds = parent.folds if parent and not description.folds else self._make_folds()
        self.definition = digest(
            [self.name, self.title, [*self.classes.items()], self.folds, self.rules.non_defaults()]
        )

    def split(self, data: Path, part: Part) -> Split:
        """Returns the split that the file describes, or else this part's share of all the images."""
        with self._prefix_errors_with_file():
            if self.description.mmseg:
                return self._mask_split(*self._mmseg.files(part, skip=self.rules.unpaired == "skip"))
            if files := self.description.files(part):
                return self._section_split(files)
            if self.description.train or self.description.test:
                raise NoData(f"There is no '{part}' section, which this run needs. Add one.")
            all_images = self._section_split(self.description)
        index = Index.of(all_images, skip=self.rules.unpaired == "skip")
        scenes = self.scenes(index.areas)
        test_names = held_out(index, scenes, self.description.test_share, self.description.split_seed)
        if scenes:
            count = len(set(scenes.values()))
            log_once(f"The split keeps each of the {count:,} scenes in the images' names on one side.")
        if not (names := [name for name in index.areas if (name in test_names) == (part == "test")]):
            raise NoData(
                f"{self.file}: No image is left for the '{part}' split, which takes whole scenes. Add images, change "
                "'test_share', or give 'train' and 'test' sections."
            )
        return replace(all_images, files={name: all_images.files[name] for name in names})

    def scenes(self, names: Collection[str]) -> Mapping[str, str]:
        """Returns each image's scene, parsed from its name by the file's `scene` key or as tiling tools write it."""
        with self._prefix_errors_with_file():
            return scenes_of(names, self.description.scene)

    @contextmanager
    def _prefix_errors_with_file(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise type(error)(f"{self.file}: {error}") from None

    @cached_property
    def _mmseg(self) -> MmsegData:
        return MmsegData(self._sources.path("mmseg", self.description.mmseg), [*self._sources.roots, Path()])

    def _section_split(self, files: Files) -> Split:
        folder, pairs = self._sources.pairs(files, skip=self.rules.unpaired == "skip")
        if files.annotations:
            instances = self._sources.instances(files)
            return InstanceSplit(self.dataset, folder, pairs, self.classes, {}, instances, **self._image_options)
        return self._mask_split(folder, pairs)

    def _mask_split(self, folder: Path, pairs: Pairs) -> Split:
        return Split(self.dataset, folder, pairs, self.classes, {}, meaning=self._label_map, **self._image_options)

    @property
    def _image_options(self) -> dict[str, Any]:
        return {"exif": self._exif, "stretch": self._stretch}

    def _all_images(self) -> set[Path]:
        """Returns the labelled images of every split."""
        if self.description.mmseg:
            sections = [self._mmseg.files(part, skip=True) for part in ("train", "test")]
        else:
            sections = [self._sources.pairs(files, skip=True) for files in self.description.sections]
        return {image for _, pairs in sections for image, _ in pairs.values()}

    def _read_classes(self, parent: Benchmark | None) -> tuple[Mapping[int, str], LabelMap | None]:
        """Returns the name of each class id, and the label map of the masks if there are any."""
        description = self.description
        if description.mmseg:
            return mask_meaning.label_map(self._mmseg.meaning)
        sections = description.sections
        if any(sum(map(bool, (files.masks, files.annotations, files.list))) > 1 for files in sections):
            raise UserError("Only one of 'masks', 'annotations' and 'list' can give the labels. Remove the others.")
        if parent and description.classes:
            raise UserError("'like' brings its own classes. Remove 'classes' or 'like'.")
        categories = dict.fromkeys(
            name for files in sections if files.annotations for name in self._sources.instances(files).categories
        )
        if parent:
            if unmatched := [name for name in categories if name not in parent.classes.values()]:
                raise unknown(f"{description.like} class", unmatched[0], parent.classes.values())
            return parent.classes, LabelMap.of(list(parent.classes), parent.colours)
        masks = sorted({mask for files in sections if not files.annotations for mask in self._sources.masks(files)})
        if masks:
            classes, label_map = mask_meaning.decide(masks, description.classes or (), exact=description.exact_ids)
        else:
            declared = mask_meaning.class_names(mask_meaning.declared_meaning(description.classes or ()))
            classes, label_map = number_classes(declared or list(categories)), None
        unmatched = [name for name in classes.values() if name not in categories]
        if categories and unmatched and not (masks and description.classes):
            raise unknown("category", unmatched[0], categories)
        return classes, label_map

    def _make_folds(self) -> Folds:
        folds = self.description.folds or min(3, len(self.classes))
        if isinstance(folds, int):
            if folds > len(self.classes):
                raise UserError(f"There are only {len(self.classes)} classes for {folds} folds. Give fewer folds.")
            return divide(list(self.classes), folds)
        by_name = {name: label for label, name in self.classes.items()}
        names = [name for fold in folds for name in fold]
        if unmatched := [name for name in names if name not in by_name]:
            raise unknown("class", unmatched[0], by_name)
        if not all(folds) or len(set(names)) < len(names):
            raise UserError("A fold is empty, or a class is in two folds. List each tested class once.")
        return tuple(tuple(sorted(by_name[name] for name in fold)) for fold in folds)
