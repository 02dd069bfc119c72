"""One fold of a protocol: its classes, its test episodes, and what its training may see."""

from dataclasses import dataclass
from functools import cached_property

from protocols.episodes.protocol_data import ProtocolData
from protocols.episodes.sampler import Sampler
from protocols.runtime.console import log_once
from registry import UserError
from registry.episodes import EpisodeList
from registry.results import ProtocolFacts

ClassPairs = tuple[tuple[str, str], ...]
"""The (data set, class) names by which checkpoints remember what they have seen."""
MOST_COPIES = 0.25
"""The share of the smaller split that may be in the other one too. Beyond it, the splits are wrong."""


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
        skipped_classes: Tested classes that a checkpoint was trained on, and that draw no episode.
        skipped_images: Likewise, test images.
    """

    protocol: ProtocolData
    number: int
    novel: tuple[int, ...]
    base: tuple[int, ...]
    held_out: tuple[int, ...]
    tested: tuple[int, ...]
    skipped_classes: frozenset[int] = frozenset()
    skipped_images: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.protocol.name}, fold {self.number}"

    @cached_property
    def test_pools(self) -> Sampler:
        """The test images of each class, however few."""
        protocol, test, scenes = self.protocol, self.protocol.test, {}
        if protocol.rules.scenes == "different" and not (scenes := {**protocol.benchmark.scenes(test.areas)}):
            raise UserError(
                f"protocol.scenes=different has nothing to go by: the image names of {protocol.name} show no scenes. "
                "Drop the rule, or name the scenes with the 'scene' key of a YAML file."
            )
        areas = {name: areas for name, areas in test.areas.items() if name not in self.skipped_images}
        classes = [label for label in self.tested if label not in self.skipped_classes]
        keys = test.groups(scenes)
        return Sampler(areas, classes, protocol.shots, protocol.rules, keys.__getitem__, test.pixels.__getitem__)

    @cached_property
    def test_sampler(self) -> Sampler:
        """Draws the test episodes."""
        protocol, sampler = self.protocol, self.test_pools
        if not sampler.classes or (sampler.scarce and protocol.rules.scarce == "stop"):
            shots = min(map(sampler.most_shots, sampler.scarce), default=0)
            skip = "score the other classes with --set protocol.scarce=skip, " if sampler.classes else ""
            scenes = (
                ", copies and the query's scene apart" if protocol.rules.scenes == "different" else ", copies apart"
            )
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
    def training_copies(self) -> list[str]:
        """The training images with the same pixels as an image of the test episodes. Training leaves them out."""
        train, test = self.protocol.train, self.protocol.test
        tested = {test.pixels[name]: name for name in self.test_pools.queries}
        if self.protocol.validate:
            return [name for name in self._trainable if train.pixels[name] in tested]
        if not (copies := [name for name, pixels in train.pixels.items() if pixels in tested]):
            return []
        first = (
            f"{train.split.files[copies[0]][0]} is the same as {test.split.files[tested[train.pixels[copies[0]]]][0]}"
        )
        contents = [set(index.pixels.values()) for index in (train, test)]
        if (shared := len(contents[0] & contents[1])) > MOST_COPIES * min(map(len, contents)):
            raise UserError(
                f"Training would see a test image: {first}, and the two splits share {shared:,} images in all. Give "
                "splits that lie apart."
            )
        log_once(f"Left out of training on {self}, as copies of test images: {len(copies):,}. The first, {first}.")
        return copies

    @cached_property
    def training_images(self) -> list[str]:
        """All that training may see, novel classes' images included. It shares no image with the test episodes."""
        copies = set(self.training_copies)
        return [name for name in self._trainable if name not in copies]

    @property
    def _trainable(self) -> list[str]:
        return [name for name, areas in self.protocol.train.areas.items() if areas.keys().isdisjoint(self.held_out)]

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
    def test_identity(self) -> list[object]:
        """All that can move a given model's score on a given episode."""
        protocol = self.protocol
        skipped = [*sorted(self.skipped_classes), *sorted(self.skipped_images)]
        particular = filter(None, [protocol.supports.replace("dense", ""), protocol.benchmark.definition, skipped])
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
