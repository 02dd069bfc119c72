"""A protocol, and what each of its folds trains and tests on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from protocols.benchmark import Benchmark, Rules
from protocols.sampling import Sampler
from protocols.splits import Index
from registry import BENCHMARKS, UserError
from registry.episodes import EpisodeList
from registry.errors import nearest
from registry.results import ProtocolFacts

MAX_SHOTS = 100


class Protocol:
    """A benchmark at K shots, with its rules and its data.

    Args:
        name: `<benchmark>-<K>shot`.
        data: The data set's folder, or a folder that holds data sets by name.
        overrides: Rules that differ from the benchmark's.
        validate: Whether to test on held-out base classes, on training images, and never open the test split.
    """

    def __init__(self, name: str, data: Path, overrides: Mapping[str, Any], *, validate: bool = False) -> None:
        match = re.fullmatch(r"(.+)-([1-9][0-9]{0,8})shot", name)
        if match is None or match[1] not in BENCHMARKS.entries:
            shots = (re.findall(r"[1-9][0-9]*", name) or ["1"])[-1]
            hint = nearest(name, (f"{benchmark}-{shots}shot" for benchmark in BENCHMARKS.entries))
            raise UserError(
                f"Unknown protocol '{name}'.{hint} Write <benchmark>-<K>shot, with K from 1 and a "
                f"benchmark from: {', '.join(BENCHMARKS.entries)}."
            )
        self.name, self.benchmark_name, self.shots = name, match[1], int(match[2])
        if self.shots > MAX_SHOTS:
            raise UserError(f"'{name}' has more than {MAX_SHOTS} shots, which is the limit. Use fewer.")
        self.benchmark: Benchmark = BENCHMARKS.get(self.benchmark_name)()
        self.rules = Rules.parse({**dict(self.benchmark.rules), **overrides}, spell="protocol.{}".format)
        if self.rules.holdout and not validate:
            raise UserError(
                "protocol.holdout chooses the classes that --validate holds out. Add --validate, or drop it."
            )
        self.data, self.validate = data, validate
        self.purpose = f"{name} with --validate" if validate else name

    @cached_property
    def train(self) -> Index:
        """The training split."""
        return Index.of(self.benchmark.split(self.data, "train"))

    @cached_property
    def test(self) -> Index:
        """The split that episodes are scored on."""
        return self.train if self.validate else Index.of(self.benchmark.split(self.data, "test"))

    def changes(self, *, training_only: bool) -> dict[str, Any]:
        """The rules that the user changed: those that move only training, or those that move the test."""
        changed = self.rules.changes_from(self.benchmark.rules)
        return {key: value for key, value in changed.items() if (key in Rules.TRAINING_ONLY) == training_only}

    def fold_numbers(self, chosen: Sequence[int]) -> list[int]:
        """The chosen folds, once each; all of them if none is chosen."""
        return list(dict.fromkeys(chosen or range(len(self.benchmark.folds))))

    def fold(self, number: int) -> "Fold":
        """The fold of that number."""
        if number not in range(count := len(self.benchmark.folds)):
            raise UserError(f"{self.name} has no fold {number}. Give --folds from 0 to {count - 1}.")
        novel = self.benchmark.folds[number]
        base = tuple(label for label in sorted(self.benchmark.classes) if label not in novel)
        if not self.validate:
            return Fold(self, number, novel=novel, base=base, tested=novel)
        held_out = base[self.rules.holdout :: 3]
        return Fold(self, number, novel=novel, base=tuple(sorted({*base} - {*held_out})), tested=held_out)


@dataclass(frozen=True, eq=False)
class Fold:
    """One division of the classes.

    Attributes:
        protocol: Its protocol.
        number: From 0.
        novel: The benchmark's test classes.
        base: The classes that are trained on.
        tested: The classes that are scored: the novel ones, or under `--validate` the held-out base classes.
    """

    protocol: Protocol
    number: int
    novel: tuple[int, ...]
    base: tuple[int, ...]
    tested: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.protocol.name}, fold {self.number}"

    @cached_property
    def test_sampler(self) -> Sampler:
        """Draws the test episodes."""
        protocol = self.protocol
        sampler = Sampler(protocol.test.areas, self.tested, protocol.shots, protocol.rules)
        if sampler.scarce:
            fewest = min(len(sampler.pools[label]) for label in sampler.scarce)
            shots = f"Use at most {fewest - 1} shots" if fewest > 1 else "Add images"
            raise UserError(
                f"Too few images for {self}: an episode needs {protocol.shots + 1} with at least "
                f"{protocol.rules.min_area:,} pixels of its class, but in {protocol.test.split.folder}, "
                f"{self.describe_scarce(sampler)}. {shots}, choose other --folds, or lower protocol.min_area."
            )
        return sampler

    def describe_scarce(self, sampler: Sampler) -> str:
        """Names the classes that have too few images, with their counts."""
        names = self.protocol.benchmark.classes
        return ", ".join(f"{names[label]} has {len(sampler.pools[label])}" for label in sampler.scarce)

    def episodes(self, seed: int, count: int) -> EpisodeList:
        """The test episodes of that draw."""
        protocol = self.protocol
        episodes = tuple(self.test_sampler.episodes(f"test/{self.number}/{seed}", range(count)))
        return EpisodeList(
            protocol=protocol.name, fold=self.number, seed=seed, data_hash=protocol.test.hash, episodes=episodes
        )

    @cached_property
    def training_images(self) -> list[str]:
        """All that training may see, novel classes' images included. It shares no image with the test episodes."""
        train, test = self.protocol.train, self.protocol.test
        if self.protocol.validate:
            return [name for name, areas in train.areas.items() if areas.keys().isdisjoint(self.tested)]
        tested = {test.images[name]: name for name in self.test_sampler.queries}
        for name, image in train.images.items():
            if image in tested:
                raise UserError(
                    f"Training would see a test image: {train.split.files[name][0]} is the same as "
                    f"{test.split.files[tested[image]][0]}. Remove it from one split."
                )
        return list(train.areas)

    @cached_property
    def train_sampler(self) -> Sampler:
        """Draws the training episodes. Base classes with too few images are left out."""
        protocol = self.protocol
        areas = {name: protocol.train.areas[name] for name in self.training_images}
        if protocol.rules.novel_images == "remove":
            areas = {name: present for name, present in areas.items() if present.keys().isdisjoint(self.novel)}
        sampler = Sampler(areas, self.base, protocol.shots, protocol.rules)
        if not sampler.classes:
            raise UserError(
                f"No base class of {self} has the {protocol.shots + 1} training images that an episode "
                f"needs in {protocol.train.split.folder}. Add images, or use fewer shots."
            )
        return sampler

    def class_pairs(self, labels: tuple[int, ...]) -> tuple[tuple[str, str], ...]:
        """The (data set, class) names by which checkpoints remember what they have seen."""
        split = self.protocol.test.split
        return tuple((split.dataset, split.classes[label]) for label in labels)

    @property
    def test_rules(self) -> dict[str, Any]:
        """The rules that can move a given model's score."""
        return {key: value for key, value in self.protocol.rules.plain().items() if key not in Rules.TRAINING_ONLY}

    def facts(self, episodes: EpisodeList) -> ProtocolFacts:
        """What a result records of this fold and those episodes."""
        protocol, benchmark = self.protocol, self.protocol.benchmark
        return ProtocolFacts(
            name=protocol.name,
            benchmark=protocol.benchmark_name,
            title=benchmark.title,
            shots=protocol.shots,
            fold=self.number,
            folds=len(benchmark.folds),
            classes={label: benchmark.classes[label] for label in self.tested},
            rules=self.test_rules,
            changes=protocol.changes(training_only=False),
            validation=protocol.validate,
            data=benchmark.standing(protocol.test),
            data_hash=protocol.test.hash,
            images=len(protocol.test.areas),
            seed=episodes.seed,
            episodes_hash=episodes.hash,
        )
