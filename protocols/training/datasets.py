"""Lists and loads the items that a stage trains on: episodes for a method, labelled images for a part."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from protocols.episodes.fold import Fold
from protocols.episodes.sampler import Cycle
from protocols.pipeline.checks import checked_features
from protocols.pipeline.encoder import stack_arrays
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Loader, Sample
from protocols.pipeline.transforms import Augmentation
from protocols.runtime.seeding import draw_seed
from registry import IGNORE, UserError
from registry.method import Features, Method
from registry.network import Network
from registry.recipes import Stage


class TrainDataset(ABC):
    """An endless sequence of training items, each a pure function of the fold, the seed and its index.

    Attributes:
        images: The number of eligible training images, which make an epoch.
        images_per_item: The most images in an item.
        stream: The name that seeds every draw. Methods with the same seed train on the same episodes.
        class_indices: The index, from 1, of each base class.
    """

    images: int
    images_per_item = 1

    def __init__(self, network: Network, fold: Fold, stage: Stage, seed: int) -> None:
        self.stage, self.stream = stage, f"train/{fold.number}/{seed}"
        self.augmentation = Augmentation(network.frame, stage.augment, stage.scale, network.augment)
        self.class_indices = {label: index for index, label in enumerate(fold.base, 1)}

    @abstractmethod
    def items(self, indices: range) -> Iterable[Any]:
        """Yields the items with these indices, without reading any image."""

    def image_keys(self, items: Sequence[Any]) -> Iterable[Hashable]:
        """Returns the key of each image that the items need. By default an item is its own key."""
        return items

    @abstractmethod
    def load(self, key: Any) -> Sample:
        """Returns the augmented image and labels for a key. It is safe to call from any thread or forked process."""

    def loss_weights(self, items: Sequence[Any], samples: Mapping[Any, Sample]) -> Features:
        """Returns the method's `loss_weights` for the items. A part has none."""
        return {}


class EpisodeDataset(TrainDataset):
    """Episodes of the base classes. The method gives only its frame and how to draw and inspect unlabelled images."""

    def __init__(self, method: Method, fold: Fold, stage: Stage, seed: int) -> None:
        super().__init__(method, fold, stage, seed)
        self.loader = Loader(method, fold, self.augmentation, stage.shots)
        self.images = len(self.loader.sampler.queries)
        self.unlabelled = method.unlabelled
        if stage.unlabelled is not None:
            self.unlabelled = replace(self.unlabelled, count=min(self.unlabelled.count, stage.unlabelled))
        self.images_per_item = 1 + self.loader.sampler.shots + self.unlabelled.count

    def items(self, indices: range) -> Iterable[EpisodeKeys]:
        """Yields the training episodes with these indices, each with the keys of its images."""
        for episode in self.loader.sampler.episodes(self.stream, indices):
            yield self.loader.episode_keys(episode, self.unlabelled)

    def image_keys(self, items: Sequence[EpisodeKeys]) -> list[ImageKey]:
        """Returns the key of each image of each episode."""
        return [key for keys in items for key in keys.images]

    def load(self, key: ImageKey) -> Sample:
        """Returns an augmented image with its mask."""
        return self.loader.load(key)

    def loss_weights(self, items: Sequence[EpisodeKeys], samples: Mapping[ImageKey, Sample]) -> Features:
        """Returns the method's `loss_weights` for the episodes."""
        masks = stack_arrays([samples[keys.query].mask for keys in items]).long()
        supports = stack_arrays([samples[key].mask for keys in items for key in keys.supports])
        method = self.loader.method
        weights = method.loss_weights(masks, supports.unflatten(0, (len(items), -1)))
        return checked_features(method, "loss_weights", weights, len(items))


class SegmentationDataset(TrainDataset):
    """Every training image, labelled with the base classes and with novel pixels as background, for a part."""

    def __init__(self, network: Network, fold: Fold, stage: Stage, seed: int) -> None:
        super().__init__(network, fold, stage, seed)
        self.split = fold.protocol.train.split
        if len(fold.base) >= IGNORE:
            raise UserError(f"{fold} has {len(fold.base)} base classes, and this method takes {IGNORE - 1}. Use fewer.")
        self.cycle = Cycle(fold.training_images, self.stream)
        self.images = len(fold.training_images)
        self.relabel = np.zeros(max(IGNORE, *self.split.classes) + 1, dtype=np.uint8)
        self.relabel[[*self.class_indices, IGNORE]] = [*self.class_indices.values(), IGNORE]

    def items(self, indices: range) -> Iterable[tuple[str, int]]:
        """Yields the name of the image at each index, with the seed of its augmentation."""
        for index in indices:
            yield self.cycle[index], draw_seed(self.stream, index) if self.stage.augment != "none" else 0

    def load(self, key: tuple[str, int]) -> Sample:
        """Returns an augmented image with its map of class indices."""
        name, draw = key
        labels = self.relabel[self.split.labels_of(name, self.class_indices)]
        view = self.augmentation(self.split.image(name), labels, draw, keep_target=False)
        return Sample(view.pixels, view.labels, {}, view.size)


def train_dataset(network: Network, fold: Fold, stage: Stage, seed: int) -> TrainDataset:
    """Returns the data set that suits the network: episodes for a method, labelled images for a part."""
    if isinstance(network, Method):
        return EpisodeDataset(network, fold, stage, seed)
    return SegmentationDataset(network, fold, stage, seed)
