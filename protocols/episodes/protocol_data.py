"""What the folds of a protocol share: its benchmark, its rules and its indexed splits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from protocols.benchmark import Benchmark, Rules
from protocols.data.splits import Index
from registry import UserError


class RecipeContext(NamedTuple):
    """What a method's recipe depends on.

    Attributes:
        benchmark: The name that `Method.recipes` is given.
        shots: K.
        size: The input's side, where the recipe names none.
        quick_share: The share of a `quick` recipe's steps that is taken.
    """

    benchmark: str
    shots: int
    size: int = 256
    quick_share: float = 1.0


class ProtocolData:
    """A benchmark at K shots, under the user's rules. It reads no data until it is asked for a split.

    Attributes:
        benchmark: What is tested, under the test's rules.
        source: What is trained on, under the training's rules. It is the same benchmark unless that is cross-domain.
        supports: The labels of test supports: `dense`, `bbox` or `scribble`.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        shots: int,
        supports: str,
        data: Path,
        overrides: Mapping[str, Any],
        test_overrides: Mapping[str, Any],
        validate: bool,
    ) -> None:
        self.shots, self.supports = shots, supports
        source = benchmark.source or benchmark
        self._defaults = benchmark.rules, source.rules
        self.benchmark = benchmark.under(_rules(benchmark, {**overrides, **test_overrides}, unless_for=source))
        self.source = source.under(_rules(source, overrides, unless_for=benchmark))
        self.rules, self.data, self.validate = self.benchmark.rules, data, validate
        self.dense_name = f"{benchmark.name}-{self.shots}shot"
        self.name = self.dense_name if self.supports == "dense" else f"{self.dense_name}-{self.supports}"
        self.trained_as = f"{source.name}-{self.shots}shot"
        self.purpose = f"{self.trained_as} with --validate" if validate else self.trained_as

        if fixed := sorted(test_overrides.keys() & {"folds", "holdout", "unpaired", *source.rules.TRAINING_ONLY}):
            raise UserError(f"protocol.{fixed[0]} cannot differ between training and test. Drop 'test.' before it.")
        if self.rules.holdout and not validate:
            raise UserError(
                "protocol.holdout chooses the classes that --validate holds out. Add --validate, or drop it."
            )
        if validate and benchmark.source:
            raise UserError(f"{self.name} tests another data set than it trains on. Use --validate on that one.")

    @property
    def recipe_context(self) -> RecipeContext:
        """What its recipes depend on."""
        source = self.source
        return RecipeContext(source.recipes_of or source.name, self.shots, source.size, source.quick_share)

    @cached_property
    def train(self) -> Index:
        """The training split."""
        return Index.of(self.source.split(self.data, "train"), skip=self.rules.unpaired == "skip")

    @cached_property
    def test(self) -> Index:
        """The split that episodes are scored on."""
        if self.validate:
            return self.train
        return Index.of(self.benchmark.split(self.data, "test"), skip=self.rules.unpaired == "skip")

    @property
    def test_changes(self) -> dict[str, Any]:
        """The rules that the user changed, of those that move the test."""
        changed = self.rules.changes_from(self._defaults[0])
        return {key: value for key, value in changed.items() if key not in self.rules.TRAINING_ONLY}

    @property
    def training_changes(self) -> dict[str, Any]:
        """The rules that set a training apart from what the test's rules imply, as `--set` takes them."""
        rules, tested = self.source.rules, self.test_changes
        changed = rules.changes_from(self._defaults[1])
        return {
            f"protocol.{key}": value
            for key, value in changed.items()
            if key in rules.TRAINING_ONLY or tested.get(key) != value
        }

    @property
    def test_only_changes(self) -> dict[str, Any]:
        """The rules that the user changed for the test alone, of those that would also have moved the training."""
        trained = self.source.rules.changes_from(self._defaults[1])
        return {
            f"test.protocol.{key}": value
            for key, value in self.test_changes.items()
            if key in ("min_area", "sampler") and getattr(self.source.rules, key) != value and key not in trained
        }

    def fold_numbers(self, chosen: Sequence[int]) -> list[int]:
        """The chosen folds, once each; all of them if none is chosen."""
        return list(dict.fromkeys(chosen or range(len(self.source.folds))))


def _rules(benchmark: Benchmark, overrides: Mapping[str, Any], *, unless_for: Benchmark) -> Rules:
    """The benchmark's rules after the overrides, leaving out those that only the other benchmark has."""
    kind = type(benchmark.rules)
    foreign = type(unless_for.rules).model_fields.keys() - kind.model_fields.keys()
    own = {key: value for key, value in overrides.items() if key not in foreign}
    return kind.parse({**dict(benchmark.rules), **own}, spell="protocol.{}".format)
