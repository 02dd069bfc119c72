"""A benchmark made from a user's description."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from protocols.benchmark import Benchmark, Folds, Part, Rules, divide, number_classes
from protocols.benchmarks.custom import mask_meaning
from protocols.benchmarks.custom.description import Description, Files
from protocols.benchmarks.custom.mmseg import MmsegData
from protocols.benchmarks.custom.scene_split import held_out, scenes_of
from protocols.benchmarks.custom.sources import Sources
from protocols.data.coco_json import InstanceSplit
from protocols.data.label_map import LabelMap
from protocols.data.layout import plain_name
from protocols.data.splits import Index, Pairs, Split
from protocols.runtime.console import log_once
from registry import BENCHMARKS, UserError
from registry.errors import NoData, unknown
from registry.storage import digest


class CustomBenchmark(Benchmark):
    """The benchmark that a YAML file, or an mmsegmentation config, describes.

    Args:
        file: The description. Its paths start at its own folder.
        data: Where else they may start.
    """

    def __init__(self, file: Path, data: Path) -> None:
        self.file, self.described = file, Description.of(file)
        described = self.described
        places = [start / Path(plain_name(described.root)).expanduser() for start in (file.parent, data)]
        self._sources = Sources(places, published=described.like == "coco")
        self.name = described.name or file.stem
        self.title, self.dataset, self.recipes_of = described.title or self.name, "own", "own"
        with self._naming_the_file():
            like: Benchmark | None = BENCHMARKS.get(described.like)() if described.like else None
            if like:
                self.dataset = self.recipes_of = str(described.like)
                self.episodes, self.size = like.episodes, like.size
            self.episodes, self.size = described.episodes or self.episodes, described.size or self.size
            inherited = {key: value for key, value in (like.rules if like else ()) if key in Rules.model_fields}
            self.rules = Rules.parse(inherited | described.rules, spell="rules.{}".format)
            classes, self._label_map = self._read_classes(like)
            if not classes:
                raise UserError("No class is named or found. Check the labels, or add 'classes'.")
            self.classes, self.folds = classes, like.folds if like and not described.folds else self._folds(classes)
        self.definition = digest([self.name, self.title, list(classes.items()), self.folds, self.rules.non_defaults()])

    def split(self, data: Path, part: Part) -> Split:
        """The split that the file names, or else its share of all the images."""
        with self._naming_the_file():
            if self.described.mmseg:
                return self._masks(*self._mmseg.files(part, skip=self.rules.unpaired == "skip"))
            if files := self.described.files(part):
                return self._split(files)
            if self.described.train or self.described.test:
                raise NoData(f"There is no '{part}' section, which this run needs. Add one.")
            whole = self._split(self.described)
        index = Index.of(whole, skip=self.rules.unpaired == "skip")
        scenes = self.scenes(index.areas)
        tested = held_out(index, scenes, self.described.test_share, self.described.split_seed)
        if scenes:
            log_once(
                f"The split keeps each of the {len({*scenes.values()}):,} scenes in the images' names on one side."
            )
        if not (names := [name for name in index.areas if (name in tested) == (part == "test")]):
            raise NoData(
                f"{self.file}: No image is left for the '{part}' split, which takes whole scenes. Add images, change "
                "'test_share', or give 'train' and 'test' sections."
            )
        return replace(whole, files={name: whole.files[name] for name in names})

    def scenes(self, names: Collection[str]) -> Mapping[str, str]:
        """Returns the scenes that the file's `scene` key finds in the names, or else those of known tiling tools."""
        with self._naming_the_file():
            return scenes_of(names, self.described.scene)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise type(error)(f"{self.file}: {error}") from None

    @cached_property
    def _mmseg(self) -> MmsegData:
        return MmsegData(self._sources.path("mmseg", self.described.mmseg), [*self._sources.places, Path()])

    def _split(self, files: Files) -> Split:
        folder, pairs = self._sources.pairs(files, skip=self.rules.unpaired == "skip")
        if files.annotations:
            instances, exif = self._sources.instances(files), self._exif
            return InstanceSplit(self.dataset, folder, pairs, self.classes, {}, instances, exif=exif)
        return self._masks(folder, pairs)

    def _masks(self, folder: Path, pairs: Pairs) -> Split:
        return Split(self.dataset, folder, pairs, self.classes, {}, meaning=self._label_map, exif=self._exif)

    @property
    def _exif(self) -> Any:
        return self.described.exif or "check"

    def _read_classes(self, like: Benchmark | None) -> tuple[Mapping[int, str], LabelMap | None]:
        """Returns the name of each class id, and what the masks' values mean if there are masks."""
        described = self.described
        if described.mmseg:
            return mask_meaning.label_map(self._mmseg.meaning)
        sections = [files for part in ("train", "test") if (files := described.files(part))] or [described]
        if any(sum(map(bool, (files.masks, files.annotations, files.list))) > 1 for files in sections):
            raise UserError("Only one of 'masks', 'annotations' and 'list' can give the labels. Remove the others.")
        if like and described.classes:
            raise UserError("'like' brings its own classes. Remove 'classes' or 'like'.")
        found = dict.fromkeys(
            name for each in sections if each.annotations for name in self._sources.instances(each).categories
        )
        if like:
            if strays := [name for name in found if name not in like.classes.values()]:
                raise unknown(f"{described.like} class", strays[0], like.classes.values())
            return like.classes, LabelMap.of(list(like.classes), like.colours)
        masks = sorted({mask for files in sections if not files.annotations for mask in self._sources.masks(files)})
        if masks:
            classes, label_map = mask_meaning.decide(masks, described.classes or (), exact=described.exact_ids)
        else:
            declared = mask_meaning.class_names(mask_meaning.declared_meaning(described.classes or ()))
            classes, label_map = number_classes(declared or list(found)), None
        strays = [name for name in classes.values() if name not in found]
        if found and strays and not (masks and described.classes):
            raise unknown("category", strays[0], found)
        return classes, label_map

    def _folds(self, classes: Mapping[int, str]) -> Folds:
        folds = self.described.folds or min(3, len(classes))
        if isinstance(folds, int):
            if folds > len(classes):
                raise UserError(f"There are only {len(classes)} classes for {folds} folds. Give fewer folds.")
            return divide(list(classes), folds)
        by_name = {name: label for label, name in classes.items()}
        names = [name for fold in folds for name in fold]
        if strays := [name for name in names if name not in by_name]:
            raise unknown("class", strays[0], by_name)
        if not all(folds) or len(set(names)) < len(names):
            raise UserError("A fold is empty, or a class is in two folds. List each tested class once.")
        return tuple(tuple(sorted(by_name[name] for name in fold)) for fold in folds)
