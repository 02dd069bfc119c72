"""A benchmark made from a user's description."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from protocols.benchmark import Benchmark, Folds, Part, Rules, divide, number_classes
from protocols.data import legend
from protocols.data.description import Description, Files
from protocols.data.instances import InstanceSplit
from protocols.data.layout import plain_name
from protocols.data.mmseg import MmsegData
from protocols.data.sources import Sources
from protocols.sampling import draw_seed
from protocols.splits import BinarySplit, Index, MappedSplit, Pairs, Split
from registry import BENCHMARKS, IGNORE, UserError
from registry.errors import NoData, unknown
from registry.storage import digest


class OwnBenchmark(Benchmark):
    """The benchmark that a YAML file, or an mmsegmentation config, describes.

    Args:
        file: The description. Its paths start at its own folder.
        data: Where else they may start.
    """

    def __init__(self, file: Path, data: Path) -> None:
        self.file, self.described = file, Description.of(file)
        described = self.described
        places = [start / Path(plain_name(described.root)).expanduser() for start in (file.parent, data)]
        self._sources = Sources(places, crowds=described.like != "coco")
        self.name = described.name or file.stem
        self.title, self.dataset, self.recipes_of = described.title or self.name, "own", "own"
        with self._naming_the_file():
            like: Benchmark | None = BENCHMARKS.get(described.like)() if described.like else None
            if like:
                self.dataset = self.recipes_of = str(described.like)
                self.episodes, self.size, self.scene = like.episodes, like.size, like.scene  # type: ignore[method-assign]
            self.episodes, self.size = described.episodes or self.episodes, described.size or self.size
            inherited = {key: value for key, value in (like.rules if like else ()) if key in Rules.model_fields}
            self.rules = Rules.parse(inherited | described.rules, spell="rules.{}".format)
            self._legend = self._find_legend(like)
            if not (classes := self._legend.classes):
                raise UserError("No class is named or found. Check the labels, or add 'classes'.")
            self.classes, self.folds = classes, like.folds if like and not described.folds else self._folds(classes)
        self.definition = digest([self.name, self.title, list(classes.items()), self.folds, self.rules.essence()])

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
        tested = _held_out(Index.of(whole), self.described.test_share, self.described.split_seed)
        return replace(
            whole, files={name: pair for name, pair in whole.files.items() if (name in tested) == (part == "test")}
        )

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
            return InstanceSplit(self.dataset, folder, pairs, self.classes, {}, self._sources.instances(files))
        return self._masks(folder, pairs)

    def _masks(self, folder: Path, pairs: Pairs) -> Split:
        if self._legend.binary:
            return BinarySplit(self.dataset, folder, pairs, self.classes, {}, dict.fromkeys(pairs, 1))
        return MappedSplit(self.dataset, folder, pairs, *self._legend[:3])

    def _find_legend(self, like: Benchmark | None) -> legend.Legend:
        described = self.described
        if described.mmseg:
            return self._mmseg.legend
        sections = [files for part in ("train", "test") if (files := described.files(part))] or [described]
        if any(sum(map(bool, (files.masks, files.annotations, files.list))) > 1 for files in sections):
            raise UserError("Only one of 'masks', 'annotations' and 'list' can give the labels. Remove the others.")
        if like and described.classes:
            raise UserError("'like' brings its own classes. Remove 'classes' or 'like'.")
        stated = legend.stated(described.classes) if described.classes else None
        found = dict.fromkeys(
            name for each in sections if each.annotations for name in self._sources.instances(each).categories
        )
        if like:
            if strays := [name for name in found if name not in like.classes.values()]:
                raise unknown(f"{described.like} class", strays[0], like.classes.values())
            return legend.Legend(like.classes, like.colours, {label: label for label in (0, *like.classes, IGNORE)})
        if found and all(files.annotations for files in sections):
            wanted = list(stated.classes.values() if stated else found)
            if strays := [name for name in wanted if name not in found]:
                raise unknown("category", strays[0], found)
            return legend.Legend(number_classes(wanted), {}, {})
        if stated and len(stated.classes) > 1:
            return stated
        survey = legend.Survey.of(
            mask for files in sections if not files.annotations for mask in self._sources.masks(files)
        )
        return stated._replace(binary=survey.binary) if stated else legend.derived(survey)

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


def _held_out(index: Index, share: float, seed: int) -> set[str]:
    """A seeded share of the images. Each goes by its rarest class, so both splits get each class.

    Copies of an image go together.
    """
    large = Rules().min_area  # not the rule in force, which must not move images between the splits
    usable = {name: [each for each in areas if areas[each] >= large] or [*areas] for name, areas in index.areas.items()}
    counts = Counter(label for labels in usable.values() for label in labels)
    groups = defaultdict(list)
    for image, name in {image: name for name, image in index.pixels.items()}.items():
        rarest = min(usable[name], key=lambda label: (counts[label], label), default=0)
        groups[rarest].append((draw_seed("split", seed, name), image))
    chosen = {image for group in groups.values() for _, image in sorted(group)[: int(share * len(group) + 0.5)]}
    return {name for name, image in index.pixels.items() if image in chosen}
