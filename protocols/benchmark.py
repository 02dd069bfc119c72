"""What a benchmark defines: classes, folds, rules and where its files lie."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt

from protocols.data.masks import Colours
from protocols.data.preparation import PrepareTask
from protocols.data.splits import Index, Split
from registry import IGNORE
from registry.records import Record

Part = Literal["train", "test"]
Folds = tuple[tuple[int, ...], ...]


class Rules(Record):
    """The choices on which published code bases disagree. Users change one with `--set protocol.<field>=…`.

    Attributes:
        min_area: The pixels of a class that an image needs to support it, or to be drawn as a query.
        sampler: `image` draws a query, then a class that it holds, however small. `class` draws the class first.
        score_size: The side of the square at which queries are scored; None for their original size.
        novel_images: Whether episodic training drops the images that hold a novel class, or keeps it as background.
        checkpoint: The `last` one, or the `best` on the test episodes, checked after each epoch, as the papers choose.
        holdout: With `--validate`: which third of the base classes is held out.
        folds: The `benchmark`'s folds, or as many that are `contiguous` or `interleaved` in id order.
        scenes: Whether a test query's other images may come from `any` scene, or only from a `different` one.
        scarce: Whether a test class with too few images stops the run, or is skipped, which makes the score partial.
        unpaired: Whether an image and labels that lack each other, or differ in size, stop the run or are skipped.
        seen: Whether classes or images that a `--checkpoint` was trained on stop the run, are skipped or are allowed.
    """

    min_area: PositiveInt = 2048
    sampler: Literal["image", "class"] = "image"
    score_size: int | None = Field(None, ge=8, le=8192)
    novel_images: Literal["remove", "keep"] = "keep"
    checkpoint: Literal["last", "best"] = "last"
    holdout: int = Field(0, ge=0, le=2)
    folds: Literal["benchmark", "contiguous", "interleaved"] = "benchmark"
    scenes: Literal["any", "different"] = "any"
    scarce: Literal["stop", "skip"] = "stop"
    unpaired: Literal["stop", "skip"] = "stop"
    seen: Literal["stop", "skip", "allow"] = "stop"

    TRAINING_ONLY: ClassVar[tuple[str, ...]] = ("novel_images", "checkpoint")

    def of_test(self) -> dict[str, Any]:
        """Those that can move a given model's score. Most count only once changed, so a new rule moves no identity."""
        stated = {"min_area", "sampler", "score_size", "holdout", *self.non_defaults()} - {*self.TRAINING_ONLY}
        return {key: value for key, value in self.to_dict().items() if key in stated}


class ExpectedCounts(NamedTuple):
    """The counts of the data behind the published scores, as far as they are known.

    Attributes:
        train: Training images.
        test: Test images.
        test_classes: For each class, the test images with at least 2,048 of its pixels.
    """

    train: int | None = None
    test: int | None = None
    test_classes: Mapping[int, int] | None = None


class Benchmark(ABC):
    """A data set with folds. Subclasses register themselves in `BENCHMARKS`.

    Attributes:
        title: Its name in captions.
        classes: The name of each class id.
        colours: The id of each colour in its masks.
        folds: The ids that each fold tests. It trains on the others.
        rules: Its defaults; in what `under` returns, the rules in force.
        known: What its data should count.
        episodes: Test episodes for each fold and seed.
        size: The input's side, for methods whose recipe names none.
        recipe: The default recipe.
        quick_share: The share of a `quick` recipe's steps that is taken on it.
        name: Its name in protocols and files. A registered benchmark has the one that it is registered under.
        recipes_of: The benchmark whose recipes methods use on it, if not its own.
        source: For a cross-domain benchmark, the one whose folds, training data and models it takes.
        definition: For a user's benchmark, the digest of its classes, folds and rules, which an edit changes.
        prepared_as: The name by which `fssbench prepare` makes its data, if it can.
        downloads: The address and the MD5 sum of each of the publisher's files, where those need no login.
    """

    title: str
    classes: Mapping[int, str]
    colours: Colours = MappingProxyType({(0, 0, 0): 0})
    folds: Folds
    rules: Rules = Rules()
    known: ExpectedCounts = ExpectedCounts()
    episodes: int = 1000
    size: int = 256
    recipe: str = "paper"
    quick_share: float = 1.0
    name: str = ""
    recipes_of: str = ""
    source: "Benchmark | None" = None
    definition: str = ""
    prepared_as: str = ""
    downloads: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def split(self, data: Path, part: Part) -> Split:
        """Lists a split, given the data set's folder or a folder that holds data sets by name."""

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        """Returns the work that makes its data from the publisher's files in `raw`, less unpaired ones if `skip`."""
        return []

    def under(self, rules: Rules) -> Self:
        """A copy that follows those rules."""
        changed = copy.copy(self)
        changed.rules = rules
        if rules.folds != "benchmark" and all(self.folds):
            tested = sorted(label for fold in self.folds for label in fold)
            changed.folds = divide(tested, len(self.folds), interleaved=rules.folds == "interleaved")
        return changed

    def tested(self, novel: tuple[int, ...]) -> tuple[int, ...]:
        """For a cross-domain benchmark, the classes that it tests where those of its source are novel."""
        return tuple(self.classes)

    def scenes(self, names: Collection[str]) -> Mapping[str, str]:
        """Returns the larger image that each of those is a tile of, as far as their names tell."""
        return {}

    def standing(self, test: Index) -> Literal["official", "generated", "other"]:
        """Whether the test split is the one behind the published scores, as far as its known counts tell."""
        if self.known.test_classes:
            return "official" if large_objects(test) == self.known.test_classes else "other"
        return "official" if len(test.areas) == self.known.test else "other"


def divide(labels: Sequence[int], count: int, *, interleaved: bool = False) -> Folds:
    """The labels in that many folds, as equal as they can be."""
    if interleaved:
        return tuple(tuple(labels[fold::count]) for fold in range(count))
    starts = [-(-fold * len(labels) // count) for fold in range(count + 1)]
    return tuple(tuple(labels[starts[fold] : starts[fold + 1]]) for fold in range(count))


def large_objects(index: Index) -> dict[int, int]:
    """For each class, the images with at least 2,048 of its pixels, as published lists count them."""
    return dict(Counter(label for areas in index.areas.values() for label, area in areas.items() if area >= 2048))


def number_classes(names: Sequence[str]) -> dict[int, str]:
    """Ids from 1, in order. 255 is passed over, as it marks ignored pixels."""
    return {place + (place >= IGNORE): name for place, name in enumerate(names, 1)}
