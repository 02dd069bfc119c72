"""One fold of a protocol: its classes, its test episodes, and what its training may see."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from protocols.sampling import Sampler
from registry import UserError
from registry.episodes import EpisodeList
from registry.results import ProtocolFacts

if TYPE_CHECKING:
    from protocols.protocol import Protocol

ClassPairs = tuple[tuple[str, str], ...]
"""The (data set, class) names by which checkpoints remember what they have seen."""


@dataclass(frozen=True, eq=False)
class Fold:
    """One division of the classes.

    Attributes:
        protocol: Its protocol.
        number: From 0.
        novel: The source's test classes.
        base: The source's classes that are trained on.
        held_out: Under `--validate`, the source's other classes.
        tested: The classes that are scored: the held-out ones, else the novel ones or another data set's.
    """

    protocol: "Protocol"
    number: int
    novel: tuple[int, ...]
    base: tuple[int, ...]
    held_out: tuple[int, ...]
    tested: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.protocol.name}, fold {self.number}"

    @cached_property
    def test_pools(self) -> Sampler:
        """The test images of each class, however few."""
        protocol = self.protocol
        scene = protocol.benchmark.scene if protocol.rules.scenes == "different" else str
        return Sampler(protocol.test.areas, self.tested, protocol.shots, protocol.rules, scene)

    @cached_property
    def test_sampler(self) -> Sampler:
        """Draws the test episodes."""
        protocol, sampler = self.protocol, self.test_pools
        if not sampler.classes or (sampler.scarce and protocol.rules.scarce == "stop"):
            shots = min(map(sampler.most_shots, sampler.scarce), default=0)
            skip = "score the other classes with --set protocol.scarce=skip, " if sampler.classes else ""
            scenes = ", the query's scene apart" if protocol.rules.scenes == "different" else ""
            raise UserError(
                f"Too few images for {self}: an episode needs {protocol.shots + 1} with at least "
                f"{protocol.rules.min_area:,} pixels of its class{scenes}, but in {protocol.test.split.folder}, "
                f"{self.describe_scarce(sampler)}. {f'Use at most {shots} shots' if shots else 'Add images'}, "
                f"{skip}choose other --folds, or lower protocol.min_area."
            )
        return sampler

    def describe_scarce(self, sampler: Sampler) -> str:
        """Names the classes that have too few images, with their counts."""
        names = (self.protocol.benchmark if sampler is self.test_pools else self.protocol.source).classes
        listed = [f"{names[label]} has {len(sampler.pools[label])}" for label in sampler.scarce]
        return ", ".join(listed[:20]) + (f" and {len(listed) - 20} more classes lack them" if listed[20:] else "")

    def episodes(self, seed: int, count: int) -> EpisodeList:
        """The test episodes of that draw, which weak supports share with dense ones."""
        protocol = self.protocol
        episodes = tuple(self.test_sampler.episodes(f"test/{self.number}/{seed}", range(count)))
        return EpisodeList(
            protocol=protocol.dense_name, fold=self.number, seed=seed, data_hash=protocol.test.hash, episodes=episodes
        )

    @cached_property
    def training_images(self) -> list[str]:
        """All that training may see, novel classes' images included. It shares no image with the test episodes."""
        train, test = self.protocol.train, self.protocol.test
        if self.protocol.validate:
            return [name for name, areas in train.areas.items() if areas.keys().isdisjoint(self.held_out)]
        tested = {test.pixels[name]: name for name in self.test_pools.queries}
        for name, image in train.pixels.items():
            if image in tested:
                raise UserError(
                    f"Training would see a test image: {train.split.files[name][0]} is the same as "
                    f"{test.split.files[tested[image]][0]}. Remove it from one split."
                )
        return list(train.areas)

    @cached_property
    def train_pools(self) -> Sampler:
        """The training images of each base class, however few."""
        protocol, rules = self.protocol, self.protocol.source.rules
        areas = {name: protocol.train.areas[name] for name in self.training_images}
        if rules.novel_images == "remove":
            areas = {name: present for name, present in areas.items() if present.keys().isdisjoint(self.novel)}
        return Sampler(areas, self.base, protocol.shots, rules)

    @property
    def train_sampler(self) -> Sampler:
        """Draws the training episodes. Base classes with too few images are left out."""
        protocol = self.protocol
        if not self.train_pools.classes:
            raise UserError(
                f"No base class of {self} has the {protocol.shots + 1} training images that an episode needs in "
                f"{protocol.train.split.folder}. Add images, use fewer shots, or choose a method that does not train."
            )
        return self.train_pools

    @property
    def seen_classes(self) -> ClassPairs:
        """The classes that its training sees labelled."""
        split = self.protocol.train.split
        return tuple((split.dataset, split.classes[label]) for label in self.base)

    @property
    def unseen_classes(self) -> ClassPairs:
        """The classes that a model must not have seen: the tested ones, and their like in another source."""
        split, source = self.protocol.test.split, self.protocol.source
        twins = [(source.name, source.classes[label]) for label in self.novel if self.protocol.benchmark.source]
        return (*((split.dataset, split.classes[label]) for label in self.tested), *twins)

    @property
    def test_identity(self) -> list[object]:
        """All that can move a given model's score on a given episode."""
        protocol = self.protocol
        particular = filter(None, [protocol.supports.replace("dense", ""), protocol.benchmark.definition])
        return [protocol.test.hash, self.tested, protocol.shots, protocol.rules.of_test(), *particular]

    def facts(self, episodes: EpisodeList) -> ProtocolFacts:
        """What a result records of this fold and those episodes."""
        protocol, benchmark = self.protocol, self.protocol.benchmark
        return ProtocolFacts(
            name=protocol.name,
            benchmark=benchmark.name,
            title=benchmark.title,
            definition=benchmark.definition,
            shots=protocol.shots,
            supports=protocol.supports,
            fold=self.number,
            folds=len(protocol.source.folds),
            classes={label: benchmark.classes[label] for label in self.tested},
            rules=protocol.rules.of_test(),
            changes=protocol.test_changes,
            validation=protocol.validate,
            data=benchmark.standing(protocol.test),
            data_hash=protocol.test.hash,
            images=len(protocol.test.areas),
            seed=episodes.seed,
            episodes_hash=episodes.hash,
        )
