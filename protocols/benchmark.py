"""What a benchmark defines: classes, folds, rules and where its files lie."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from protocols.splits import Index, Split
from registry.records import Record


class Rules(Record):
    """The choices on which published code bases disagree. Users change one with `--set protocol.<field>=…`.

    Attributes:
        min_area: The pixels of a class that an image needs to support it, or to be drawn as a query.
        sampler: `image` draws a query, then a class that it holds, however small. `class` draws the class first.
        score_size: The side of the square at which queries are scored; None for their original size.
        novel_images: Whether episodic training drops the images that hold a novel class, or keeps it as background.
        checkpoint: The `last` one, or the `best` on the test episodes, checked after each epoch, as the papers choose.
        holdout: With `--validate`: which third of the base classes is held out.
    """

    min_area: PositiveInt = 2048
    sampler: Literal["image", "class"] = "image"
    score_size: int | None = Field(None, ge=8, le=8192)
    novel_images: Literal["remove", "keep"] = "keep"
    checkpoint: Literal["last", "best"] = "last"
    holdout: int = Field(0, ge=0, le=2)

    TRAINING_ONLY: ClassVar[tuple[str, ...]] = ("novel_images", "checkpoint")


class Benchmark(ABC):
    """A data set with folds. Subclasses register themselves in `BENCHMARKS`.

    Attributes:
        title: Its name in captions.
        classes: The name of each class id.
        folds: The ids that each fold tests. It trains on the others.
        rules: Its defaults.
        episodes: Test episodes for each fold and seed.
        size: The input's side, for methods whose recipe names none.
        recipe: The default recipe.
        quick_share: The share of a `quick` recipe's steps that is taken on it.
    """

    title: str
    classes: Mapping[int, str]
    folds: tuple[tuple[int, ...], ...]
    rules: Rules = Rules()
    episodes: int = 1000
    size: int = 256
    recipe: str = "paper"
    quick_share: float = 1.0

    @abstractmethod
    def split(self, data: Path, part: Literal["train", "test"]) -> Split:
        """Lists a split, given the data set's folder or a folder that holds data sets by name."""

    def standing(self, test: Index) -> Literal["official", "generated", "other"]:
        """Whether the test split is the one behind the published scores, as far as its known counts tell."""
        return "other"
