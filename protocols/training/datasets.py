"""What a stage trains on, and how a micro-batch of it becomes losses."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from protocols.episodes.fold import Fold
from protocols.episodes.sampler import Cycle
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.disk_spill import SpillingCache
from protocols.pipeline.encoder import EpisodeEncoder, to_device, to_images
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Loader, Sample
from protocols.pipeline.transforms import Augmentation, Pair
from protocols.runtime.device import Hardware
from protocols.runtime.seeding import draw_seed
from registry import IGNORE, UserError
from registry.method import Method, Target
from registry.network import Network, Segmenter
from registry.recipes import Stage


class TrainDataset(ABC):
    """An endless, numbered stream of training items, each a pure function of the stream's name and its number.

    Attributes:
        images: The eligible training images, which make an epoch.
    """

    images: int

    def __init__(self, network: Network, fold: Fold, stage: Stage, stream: str, hardware: Hardware) -> None:
        self.network, self.stage, self.stream, self.hardware = network, stage, stream, hardware
        self.split = fold.protocol.train.split
        self.augmentation = Augmentation(network.frame, stage.augment, stage.scale)
        self.places = {label: place for place, label in enumerate(fold.base, 1)}

    @abstractmethod
    def items(self, numbers: range) -> Iterable[Any]:
        """Those items."""

    @abstractmethod
    def needs(self, items: Sequence[Any]) -> Iterable[Hashable]:
        """What has to be loaded for them."""

    @abstractmethod
    def load(self, key: Any) -> Any:
        """Loads one of those, in any thread."""

    @abstractmethod
    def losses(self, items: Sequence[Any], loaded: Mapping[Any, Any], progress: float) -> dict[str, Tensor]:
        """The network's loss terms on a micro-batch."""


class EpisodeDataset(TrainDataset):
    """Episodes of the base classes, for a method."""

    network: Method

    def __init__(self, network: Method, fold: Fold, stage: Stage, stream: str, hardware: Hardware) -> None:
        super().__init__(network, fold, stage, stream, hardware)
        self.sampler = fold.train_sampler
        self.images = len(self.sampler.queries)
        self.loader = Loader(network, self.split, self.sampler, self.augmentation)
        self.wanted = network.unlabelled
        if stage.unlabelled is not None:
            self.wanted = replace(self.wanted, count=min(self.wanted.count, stage.unlabelled))
        cacheable = network.frozen_encode and self.augmentation.views is not None
        # Only without augmentation does a view come up often enough to be worth writing down.
        disk = hardware.disk_bytes if self.augmentation.views == 1 else 0
        cache = SpillingCache(hardware.cache_bytes, disk, hardware.device) if cacheable else FeatureCache(0)
        # On a CPU such images are encoded alone, so that the values do not depend on what the cache happens to hold.
        chunk = 1 if cacheable and hardware.device.type == "cpu" else stage.batch
        self.steps = EpisodeEncoder(network, hardware.device, cache, chunk, stage.unlabelled_gradient)

    def items(self, numbers: range) -> Iterable[EpisodeKeys]:
        """Episodes with their views."""
        return (self.loader.cast(episode, self.wanted) for episode in self.sampler.episodes(self.stream, numbers))

    def needs(self, items: Sequence[EpisodeKeys]) -> list[ImageKey]:
        """Each image of each episode."""
        return [use for cast in items for use in cast.uses]

    def load(self, key: ImageKey) -> Sample:
        """An augmented image with its mask."""
        return self.loader.load(key)

    def losses(
        self, items: Sequence[EpisodeKeys], loaded: Mapping[ImageKey, Sample], progress: float
    ) -> dict[str, Tensor]:
        """The method's losses on the queries."""
        device = self.hardware.device
        classes = to_device([np.array(self.places[cast.episode.class_id]) for cast in items], device).flatten()
        prediction = self.network.segment(self.steps.episodes(items, lambda _: loaded, classes))
        masks = to_device([loaded[cast.query].mask for cast in items], device).long()
        return self.network.losses(prediction, Target(masks, progress))


class SegmentationDataset(TrainDataset):
    """Every training image, labelled with the base classes and with novel pixels as background, for a part."""

    network: Segmenter

    def __init__(self, network: Segmenter, fold: Fold, stage: Stage, stream: str, hardware: Hardware) -> None:
        super().__init__(network, fold, stage, stream, hardware)
        if len(fold.base) >= IGNORE:
            raise UserError(f"{fold} has {len(fold.base)} base classes, and this method takes {IGNORE - 1}. Use fewer.")
        self.cycle = Cycle(fold.training_images, stream)
        self.images = len(fold.training_images)
        self.relabel = np.zeros(max(IGNORE, *self.split.classes) + 1, dtype=np.uint8)
        self.relabel[[*self.places, IGNORE]] = [*self.places.values(), IGNORE]

    def items(self, numbers: range) -> Iterable[tuple[str, int]]:
        """Names with their augmentation's draw."""
        return (
            (self.cycle[number], draw_seed(self.stream, number) if self.stage.augment != "none" else 0)
            for number in numbers
        )

    def needs(self, items: Sequence[tuple[str, int]]) -> Sequence[tuple[str, int]]:
        """The items themselves."""
        return items

    def load(self, key: tuple[str, int]) -> Pair:
        """An augmented image with its labels."""
        name, draw = key
        labels = self.relabel[self.split.labels_of(name, self.places)]
        return self.augmentation(self.split.image(name), labels, draw, keep_target=False)

    def losses(
        self, items: Sequence[tuple[str, int]], loaded: Mapping[tuple[str, int], Pair], progress: float
    ) -> dict[str, Tensor]:
        """The part's losses."""
        pixels, labels = zip(*(loaded[item] for item in items), strict=True)
        return self.network.losses(
            to_images(pixels, self.hardware.device), to_device(labels, self.hardware.device).long()
        )


def train_dataset(network: Any, fold: Fold, stage: Stage, seed: int, hardware: Hardware) -> TrainDataset:
    """The lessons that suit the network. Every method with the same seed meets the same episodes."""
    kind = EpisodeDataset if isinstance(network, Method) else SegmentationDataset
    return kind(network, fold, stage, f"train/{fold.number}/{seed}", hardware)
