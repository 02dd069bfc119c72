"""A benchmark made from a user's description."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from protocols.benchmark import Benchmark, Folds, Part, Rules, divide, number_classes
from protocols.data import legend
from protocols.data.description import Description, Files
from protocols.data.instances import Instances, InstanceSplit
from protocols.data.layout import by_stem, image_files, listed_pairs, locate, paired, plain_name, read_names, unpaired
from protocols.data.mmseg import MmsegData
from protocols.images import SUFFIXES
from protocols.sampling import draw_seed
from protocols.splits import BinarySplit, Index, MappedSplit, Pairs, Split
from registry import BENCHMARKS, IGNORE, UserError
from registry.errors import NoData, unknown
from registry.storage import digest

Item = TypeVar("Item")


class OwnBenchmark(Benchmark):
    """The benchmark that a YAML file, or an mmsegmentation config, describes.

    Args:
        file: The description. Its paths start at its own folder.
        data: Where else they may start.
    """

    def __init__(self, file: Path, data: Path) -> None:
        self.file, self.described = file, Description.of(file)
        described, self._read = self.described, dict[Path, Instances]()
        self._places = [start / Path(plain_name(described.root)).expanduser() for start in (file.parent, data)]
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
        return MmsegData(self._path("mmseg", self.described.mmseg), [*self._places, Path()])

    def _path(self, key: str, text: str | None) -> Path:
        if text is None:
            raise UserError(f"'{key}' is missing. Give 'images' with 'masks' or 'annotations', or else 'list'.")
        relative = str(Path(plain_name(text)).expanduser())
        if (path := locate(self._places, relative, text)) is None:
            raise UserError(f"'{key}' names {self._places[0] / relative}, which is not there. Correct the path.")
        if path.is_dir() != (key in ("images", "masks")):
            raise UserError(
                f"'{key}' names {path}, which is not a {'file' if path.is_dir() else 'folder'}. Correct it."
            )
        return path

    def _instances(self, files: Files) -> Instances:
        file = self._path("annotations", files.annotations)
        return self._read.setdefault(file, Instances(file, crowds=self.dataset != "coco"))

    def _split(self, files: Files) -> Split:
        if not files.annotations:
            return self._masks(*self._pairs(files, skip=self.rules.unpaired == "skip"))
        folder, instances = self._path("images", files.images), self._instances(files)
        pairs = self._chosen(files, instances.files(folder, skip=self.rules.unpaired == "skip"))
        return InstanceSplit(self.dataset, folder, pairs, self.classes, {}, instances)

    def _masks(self, folder: Path, pairs: Pairs) -> Split:
        if self._legend.binary:
            return BinarySplit(self.dataset, folder, pairs, self.classes, {}, dict.fromkeys(pairs, 1))
        return MappedSplit(self.dataset, folder, pairs, *self._legend[:3])

    def _pairs(self, files: Files, *, skip: bool) -> tuple[Path, Pairs]:
        if files.list:
            listed = self._path("list", files.list)
            return listed.parent, self._chosen(files, listed_pairs(listed, [*self._places, listed.parent], skip=skip))
        folder, masks = self._path("images", files.images), self._mask_files(files)
        taken = set(masks.values())
        present = {name: file for name, file in image_files(folder, deep=True).items() if file not in taken}
        images = by_stem(present, files.image_suffix)
        if not images:
            raise UserError(f"{folder} holds no images apart from masks. Correct 'images', or give 'mask_suffix'.")
        if images.keys().isdisjoint(masks):
            raise UserError(
                f"No mask is named like an image: there are {next(iter(images.values()))} and "
                f"{next(iter(masks.values()))}. Give what their names add as 'mask_suffix' or 'image_suffix'."
            )
        if files.names:
            images = self._chosen(files, images)
            masks = {name: file for name, file in masks.items() if name in images}
        return folder, paired(images, masks, skip=skip)

    def _mask_files(self, files: Files) -> dict[str, Path]:
        folder, tail = self._path("masks", files.masks), files.mask_suffix
        found = {name: file for name, file in image_files(folder, deep=True).items() if file.stem.endswith(tail)}
        if not tail and files.images and self._path("images", files.images).samefile(folder):
            found = {name: file for name, file in found.items() if file.suffix.lower() == ".png"}
        if not found:
            raise UserError(f"{folder} holds no masks{f' named …{tail}' if tail else ''}. Correct 'masks'.")
        return by_stem(found, tail)

    def _chosen(self, files: Files, found: Mapping[str, Item]) -> dict[str, Item]:
        """Those that the `names` file lists, with or without their extension."""
        if not files.names:
            return dict(found)
        listed = self._path("names", files.names)
        known = {_stem(name): name for name in found} | {name: name for name in found}
        names = {name: known.get(name) or known.get(_stem(name)) for name in read_names(listed)}
        absent = [f"{listed} names {name}, which has no labelled image" for name, match in names.items() if not match]
        unpaired(absent, skip=self.rules.unpaired == "skip")
        return {match: found[match] for match in names.values() if match}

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
            name for each in sections if each.annotations for name in self._instances(each).categories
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
            mask for files in sections if not files.annotations for mask in self._label_files(files)
        )
        return stated._replace(binary=survey.binary) if stated else legend.derived(survey)

    def _label_files(self, files: Files) -> list[Path]:
        if files.list:
            return [mask for _, mask in self._pairs(files, skip=True)[1].values()]
        return list(self._mask_files(files).values())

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


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(tuple(SUFFIXES)) else name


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
