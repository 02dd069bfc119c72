"""The base class of benchmarks: their classes, folds, rules and files."""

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
        checkpoint: Keep the `last` one, or as the papers do the `best` on the test episodes, checked after each epoch.
        holdout: With `--validate`, which third of the base classes is held out.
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

    def for_scoring(self) -> dict[str, Any]:
        """Returns the rules that affect a model's score. Most appear only if changed, so new rules keep identities."""
        included = {"min_area", "sampler", "score_size", "holdout", *self.non_defaults()} - {*self.TRAINING_ONLY}
        return {key: value for key, value in self.to_dict().items() if key in included}


class ExpectedCounts(NamedTuple):
    """How many images the splits behind the published scores have; None where unknown.

    Attributes:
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
        rules: Its default rules; in the copy that `with_rules` returns, the rules in force.
        known: The image counts that the official data has.
        episodes: Test episodes for each fold and seed.
        size: The side of the input, for methods whose recipe sets none.
        recipe: The default recipe.
        quick_share: The fraction of a `quick` recipe's steps that are run on this benchmark.
        name: Its name in protocols and files. A registered benchmark has the one that it is registered under.
        recipes_of: The benchmark whose recipes methods use on it, if not its own.
        source: For a cross-domain benchmark, the one whose folds, training data and models it takes.
        counterparts: For a custom benchmark with a source, the source's ids that each of its classes is the same as.
        definition: For a custom benchmark, the digest of its classes, folds and rules, so that an edit is noticed.
        file: For a custom benchmark, the file that describes it.
        prepared_as: The name by which `fssbench prepare` makes its data, if it can.
        downloads: The URL and the MD5 sum of each of the publisher's files, where those need no login.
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
    counterparts: Mapping[int, tuple[int, ...]] = MappingProxyType({})
    definition: str = ""
    file: Path | None = None
    prepared_as: str = ""
    downloads: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def split(self, data: Path, part: Part) -> Split:
        """Returns a split. `data` is the data set's folder, or a folder that holds data sets by name."""

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        """Returns the tasks that make its data from the publisher's files in `raw`. `skip` drops unpaired files."""
        return []

    def with_rules(self, rules: Rules) -> Self:
        """Returns a copy with these rules, and with its folds divided as they ask."""
        changed = copy.copy(self)
        changed.rules = rules
        if rules.folds != "benchmark" and all(self.folds):
            tested = sorted(label for fold in self.folds for label in fold)
            changed.folds = divide(tested, len(self.folds), interleaved=rules.folds == "interleaved")
        return changed

    def tested(self, novel: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the classes that a cross-domain benchmark tests, given the novel classes of its source's fold."""
        return tuple(self.classes)

    def scenes(self, names: Collection[str]) -> Mapping[str, str]:
        """Returns the scene that each named tile was cut from, where its name shows that."""
        return {}

    def data_status(self, test: Index) -> Literal["official", "generated", "other"]:
        """Returns `official` if the test split has the counts behind the published scores, else `other`."""
        if self.known.test_classes:
            counts = Counter(label for areas in test.areas.values() for label, area in areas.items() if area >= 2048)
            return "official" if counts == self.known.test_classes else "other"
        return "official" if len(test.areas) == self.known.test else "other"


def divide(labels: Sequence[int], count: int, *, interleaved: bool = False) -> Folds:
    """Returns the labels divided into `count` folds of nearly equal size."""
    if interleaved:
        return tuple(tuple(labels[fold::count]) for fold in range(count))
    starts = [-(-fold * len(labels) // count) for fold in range(count + 1)]
    return tuple(tuple(labels[starts[fold] : starts[fold + 1]]) for fold in range(count))


def number_classes(names: Sequence[str]) -> dict[int, str]:
    """Returns the names by class id, counting from 1. The id 255 is skipped, as it marks ignored pixels."""
    return {label + (label >= IGNORE): name for label, name in enumerate(names, 1)}
