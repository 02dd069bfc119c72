"""What the folds of a protocol share: its benchmark, its rules and its indexed splits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from protocols.benchmark import Benchmark, Rules
from protocols.data.splits import Index
from registry import UserError


class RecipeContext(NamedTuple):
    """The facts about a protocol that a method's recipe depends on.

    Attributes:
        benchmark: The name that is passed to `Method.recipes`.
        size: The side of the input, where the recipe sets none.
        quick_share: The fraction of a `quick` recipe's steps that are run.
    """

    benchmark: str
    shots: int
    size: int = 256
    quick_share: float = 1.0


class ProtocolData:
    """A benchmark at K shots, under the user's rules. It reads no data until it is asked for a split.

    Attributes:
        benchmark: The benchmark that is tested, under the test's rules.
        source: The one that is trained on, under the training's rules. It differs only in cross-domain protocols.
        supports: The labels of test supports: `dense`, `bbox` or `scribble`.
        absent: Whether half of the test queries lack their episode's class.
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
        *,
        absent: bool = False,
    ) -> None:
        self.shots, self.supports, self.absent = shots, supports, absent
        source = benchmark.source or benchmark
        self._default_rules = benchmark.rules, source.rules
        self.benchmark = benchmark.with_rules(_merge_rules(benchmark, {**overrides, **test_overrides}, other=source))
        self.source = source.with_rules(_merge_rules(source, overrides, other=benchmark))
        self.rules, self.data, self.validate = self.benchmark.rules, data, validate
        stem, ending = f"{benchmark.name}-{shots}shot", "-absent" if absent else ""
        self.dense_name = stem + ending
        self.name = self.dense_name if supports == "dense" else f"{stem}-{supports}{ending}"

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
        """The facts that methods choose their recipes by."""
        source = self.source
        return RecipeContext(source.recipes_of or source.name, self.shots, source.size, source.quick_share)

    @cached_property
    def train(self) -> Index:
        """The index of the training split."""
        return Index.of(self.source.split(self.data, "train"), skip=self.rules.unpaired == "skip")

    @cached_property
    def test(self) -> Index:
        """The index of the split that episodes are scored on: the training split under `--validate`."""
        if self.validate:
            return self.train
        return Index.of(self.benchmark.split(self.data, "test"), skip=self.rules.unpaired == "skip")

    @property
    def test_changes(self) -> dict[str, Any]:
        """The rules that the user changed and that affect the test."""
        changed = self.rules.changes_from(self._default_rules[0])
        return {key: value for key, value in changed.items() if key not in self.rules.TRAINING_ONLY}

    @property
    def training_changes(self) -> dict[str, Any]:
        """The changed training rules that `test_changes` does not already imply, keyed as `--set` takes them."""
        rules, tested = self.source.rules, self.test_changes
        changed = rules.changes_from(self._default_rules[1])
        return {
            f"protocol.{key}": value
            for key, value in changed.items()
            if key in rules.TRAINING_ONLY or tested.get(key) != value
        }

    @property
    def test_only_changes(self) -> dict[str, Any]:
        """The rules that the user changed for the test alone, among those that can also affect training."""
        trained = self.source.rules.changes_from(self._default_rules[1])
        return {
            f"test.protocol.{key}": value
            for key, value in self.test_changes.items()
            if key in ("min_area", "sampler") and getattr(self.source.rules, key) != value and key not in trained
        }

    def fold_numbers(self, chosen: Sequence[int]) -> list[int]:
        """Returns the chosen folds without repeats, or all folds if none is chosen."""
        return list(dict.fromkeys(chosen or range(len(self.source.folds))))


def _merge_rules(benchmark: Benchmark, overrides: Mapping[str, Any], *, other: Benchmark) -> Rules:
    """Returns the benchmark's rules with the overrides applied, except those that only the `other` benchmark has."""
    rules_class = type(benchmark.rules)
    other_only = type(other.rules).model_fields.keys() - rules_class.model_fields.keys()
    applicable = {key: value for key, value in overrides.items() if key not in other_only}
    return rules_class.parse({**dict(benchmark.rules), **applicable}, spell="protocol.{}".format)
