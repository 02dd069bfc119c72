"""One fold of a protocol: its classes, its test episodes, and the images that its training may use."""

from dataclasses import dataclass
from functools import cached_property

from protocols.episodes.protocol_data import ProtocolData
from protocols.episodes.sampler import Sampler
from protocols.runtime.console import log_once
from protocols.runtime.seeding import shuffled
from registry import UserError
from registry.episodes import Episode, EpisodeList
from registry.results import ProtocolFacts

MAX_OVERLAP = 0.25
"""The largest share of the smaller split that may also be in the other. More is taken for a mistake in the splits."""


@dataclass(frozen=True, eq=False)
class Fold:
    """One division of a protocol's classes into base and novel ones.

    Attributes:
        number: The fold's index, from 0.
        novel: The test classes of the source benchmark, which is the one trained on.
        base: The source's classes that are trained on.
        held_out: Under `--validate`, the source's classes that are neither novel nor trained on.
        tested: The classes that are scored: the held-out ones, else the novel ones or another data set's.
        skipped_classes: Tested classes that a checkpoint was trained on, and that draw no episode.
        skipped_images: Test images that a checkpoint was trained on, and that no episode uses.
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
        """A sampler over the test images, not yet checked for classes with too few images."""
        protocol, test, scenes = self.protocol, self.protocol.test, {}
        if protocol.rules.scenes == "different" and not (scenes := {**protocol.benchmark.scenes(test.areas)}):
            raise UserError(
                f"protocol.scenes=different has nothing to go by: the image names of {protocol.name} show no scenes. "
                "Drop the rule, or name the scenes with the 'scene' key of a YAML file."
            )
        areas = {name: areas for name, areas in test.areas.items() if name not in self.skipped_images}
        classes = [label for label in self.tested if label not in self.skipped_classes]
        groups = test.groups(scenes)
        return Sampler(areas, classes, protocol.shots, protocol.rules, groups.__getitem__, test.pixels.__getitem__)

    @cached_property
    def test_sampler(self) -> Sampler:
        """The sampler of test episodes. Classes with too few images are an error, unless the rules skip them."""
        protocol, sampler = self.protocol, self.test_pools
        if not sampler.classes or (sampler.scarce and protocol.rules.scarce == "stop"):
            shots = min(map(sampler.most_shots, sampler.scarce), default=0)
            skip = "score the other classes with --set protocol.scarce=skip, " if sampler.classes else ""
            apart = "copies and the query's scene" if protocol.rules.scenes == "different" else "copies"
            raise UserError(
                f"Too few images for {self}: an episode needs {protocol.shots + 1} with at least "
                f"{protocol.rules.min_area:,} pixels of its class, {apart} apart, but in {protocol.test.split.folder}, "
                f"{self.describe_scarce(sampler)}. {f'Use at most {shots} shots' if shots else 'Add images'}, "
                f"{skip}choose other --folds, or lower protocol.min_area."
            )
        return sampler

    def describe_scarce(self, sampler: Sampler) -> str:
        """Returns text that lists the classes with too few images, and how many each has."""
        names = (self.protocol.benchmark if sampler is self.test_pools else self.protocol.source).classes
        listed = [f"{names[label]} has {len(sampler.pools[label])}" for label in sampler.scarce]
        return ", ".join(listed[:20]) + (f" and {len(listed) - 20} more classes lack them" if listed[20:] else "")

    def episodes(self, seed: int, count: int) -> EpisodeList:
        """Returns `count` test episodes for a seed. Protocols with weak and with dense supports get the same ones."""
        if not self.protocol.absent:
            return self.usual_episodes(seed, count)
        if count % 2:
            raise UserError(f"{self.protocol.name} draws its episodes in pairs. Give an even --episodes, not {count}.")
        usual = self.usual_episodes(seed, count // 2)
        episodes = tuple(each for episode in usual.episodes for each in self._pair(episode))
        return EpisodeList(**dict(usual) | {"episodes": episodes})

    def usual_episodes(self, seed: int, count: int) -> EpisodeList:
        """Returns the test episodes that the protocol has without `-absent`, whose queries all hold their class."""
        protocol = self.protocol
        episodes = tuple(self.test_sampler.episodes(f"test/{self.number}/{seed}", range(count)))
        return EpisodeList(
            protocol=protocol.dense_name, fold=self.number, seed=seed, data_hash=protocol.test.hash, episodes=episodes
        )

    def _pair(self, episode: Episode) -> list[Episode]:
        """Returns the episode and its target-free twin, shuffled so that a place in the list gives nothing away."""
        if not (twin := self.test_sampler.without_target(episode, self.target_free[episode.class_id])):
            raise UserError(
                f"In {self}, every image without {self.protocol.benchmark.classes[episode.class_id]} shares a scene "
                "with one episode's supports. Add such images from other scenes, or drop protocol.scenes=different."
            )
        return list(shuffled([episode, twin], f"{episode.seed}/order"))

    @cached_property
    def target_free(self) -> dict[int, list[str]]:
        """Under `-absent`, each class's test images in which neither they nor a copy have a pixel of it."""
        protocol, test, sampler = self.protocol, self.protocol.test, self.test_pools
        if not protocol.absent:
            return {}
        trained = {test.pixels[name] for name in self.training_images} if protocol.validate else set()
        scorable = (name for name in sampler.names if test.areas[name] or test.others[name][0])
        names, pools = [name for name in scorable if test.pixels[name] not in trained], {}
        for label in sampler.classes:
            holding = {test.pixels[name] for name, areas in test.areas.items() if label in areas}
            pools[label] = [name for name in names if test.pixels[name] not in holding]
        if lacking := [protocol.benchmark.classes[label] for label, pool in pools.items() if not pool]:
            images = "image that --validate keeps out of training" if protocol.validate else "labelled image"
            raise UserError(
                f"{self} needs queries without the class, but in {test.split.folder}, every {images} holds "
                f"{' and '.join(lacking)}. Add images without it, choose other --folds, or drop -absent."
            )
        return pools

    @property
    def test_images(self) -> list[str]:
        """The images that a test episode may have as its query or as a support."""
        return sorted({*self.test_pools.queries}.union(*self.target_free.values()))

    @cached_property
    def training_copies(self) -> list[str]:
        """The training images with the same pixels as an image of the test episodes. Training leaves them out."""
        train, test = self.protocol.train, self.protocol.test
        test_name_of = {test.pixels[name]: name for name in self.test_pools.queries}
        if self.protocol.validate:
            return [name for name in self._without_held_out if train.pixels[name] in test_name_of]
        if not (copies := [name for name, pixels in train.pixels.items() if pixels in test_name_of]):
            return []
        copy, original = copies[0], test_name_of[train.pixels[copies[0]]]
        example = f"{train.split.files[copy][0]} is the same as {test.split.files[original][0]}"
        digests = [set(index.pixels.values()) for index in (train, test)]
        if (shared := len(digests[0] & digests[1])) > MAX_OVERLAP * min(map(len, digests)):
            raise UserError(
                f"Training would see a test image: {example}, and the two splits share {shared:,} images in all. Give "
                "splits that lie apart."
            )
        log_once(f"Left out of training on {self}, as copies of test images: {len(copies):,}. The first, {example}.")
        return copies

    @cached_property
    def training_images(self) -> list[str]:
        """The images that training may use, including those with novel classes, but no image of the test episodes."""
        copies = set(self.training_copies)
        return [name for name in self._without_held_out if name not in copies]

    @property
    def _without_held_out(self) -> list[str]:
        return [name for name, areas in self.protocol.train.areas.items() if areas.keys().isdisjoint(self.held_out)]

    @cached_property
    def train_pools(self) -> Sampler:
        """A sampler over the training images of the base classes, not yet checked for having any class to draw."""
        return self._train_pools(self.protocol.shots)

    def _train_pools(self, shots: int) -> Sampler:
        protocol, rules = self.protocol, self.protocol.source.rules
        areas = {name: protocol.train.areas[name] for name in self.training_images}
        if rules.novel_images == "remove":
            areas = {name: present for name, present in areas.items() if present.keys().isdisjoint(self.novel)}
        return Sampler(areas, self.base, shots, rules)

    def train_sampler_for(self, shots: int | None) -> Sampler:
        """Returns the sampler of training episodes with that K, or with the protocol's if it is None.

        Base classes with too few images are left out.
        """
        protocol = self.protocol
        sampler = self._train_pools(shots) if shots and shots != protocol.shots else self.train_pools
        if not sampler.classes:
            raise UserError(
                f"No base class of {self} has the {sampler.shots + 1} training images that an episode needs in "
                f"{protocol.train.split.folder}. Add images, use fewer shots, or choose a method that does not train."
            )
        return sampler

    def trained_as(self, shots: int | None) -> str:
        """Returns the name of the protocol whose training episodes have that K, or this protocol's if it is None."""
        return f"{self.protocol.source.name}-{shots or self.protocol.shots}shot"

    def purpose(self, shots: int | None) -> str:
        """Returns what a checkpoint that is trained on those episodes records as its purpose."""
        return self.trained_as(shots) + (" with --validate" if self.protocol.validate else "")

    @property
    def seen_classes(self) -> tuple[tuple[str, str], ...]:
        """The (data set, class) names of the base classes, by which a checkpoint records what it was trained on."""
        split = self.protocol.train.split
        return tuple((split.dataset, split.classes[label]) for label in self.base)

    @property
    def test_identity(self) -> list[object]:
        """Everything about the fold that can change a given model's score on a given episode."""
        protocol = self.protocol
        skipped = [*sorted(self.skipped_classes), *sorted(self.skipped_images)]
        optional = filter(None, [protocol.supports.replace("dense", ""), protocol.benchmark.definition, skipped])
        return [protocol.test.hash, self.tested, protocol.shots, protocol.rules.for_scoring(), *optional]

    def facts(self, episodes: EpisodeList) -> ProtocolFacts:
        """Returns what a result file records about this fold and these episodes."""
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
            rules=protocol.rules.for_scoring(),
            changes=protocol.test_changes,
            validation=protocol.validate,
            data=benchmark.data_status(protocol.test),
            data_hash=protocol.test.hash,
            images=len(protocol.test.areas),
            seed=episodes.seed,
            episodes_hash=episodes.hash,
        )
