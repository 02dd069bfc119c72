"""Reads the images and masks of episodes, and resizes or augments them into a method's frame."""

from typing import Any, Literal, NamedTuple

import numpy as np

from protocols.episodes.fold import Fold
from protocols.pipeline.transforms import Augmentation
from protocols.runtime.seeding import draw_seed
from registry.episodes import Episode
from registry.method import Method, Unlabelled


class ImageKey(NamedTuple):
    """Identifies an image as a query, a support or an unlabelled image. Equal keys give equal features.

    Attributes:
        name: The image's name in its split.
        draw: Seeds its augmentation.
        class_id: The class whose mask goes with it; 0 for none, as for a query in evaluation.
    """

    role: Literal["query", "support", "unlabelled"]
    name: str
    draw: int = 0
    class_id: int = 0

    @property
    def view(self) -> tuple[str, int]:
        """The name and the draw, which together decide the pixels."""
        return self.name, self.draw


class EpisodeKeys(NamedTuple):
    """An episode, with the key of each of its images."""

    episode: Episode
    query: ImageKey
    supports: tuple[ImageKey, ...]
    unlabelled: tuple[ImageKey, ...]

    @property
    def images(self) -> tuple[ImageKey, ...]:
        """The keys of the query, the supports and the unlabelled images."""
        return (self.query, *self.supports, *self.unlabelled)


class Sample(NamedTuple):
    """A loaded image: `(S, S, 3)` uint8 pixels and `(S, S)` mask in the frame, and `inspect_unlabelled`'s arrays."""

    pixels: np.ndarray
    mask: np.ndarray
    inspected: dict[str, np.ndarray]


class Loader:
    """Loads a fold's episodes for a method: training episodes if it has an augmentation, else test episodes."""

    def __init__(self, method: Method, fold: Fold, augmentation: Augmentation | None = None) -> None:
        self.method, self.training = method, augmentation is not None
        self.augmentation = augmentation or Augmentation(method.frame)
        if self.training:
            self.split, self.sampler, self.supports = fold.protocol.train.split, fold.train_sampler, "dense"
        else:
            self.split, self.sampler, self.supports = (
                fold.protocol.test.split,
                fold.test_sampler,
                fold.protocol.supports,
            )

    def episode_keys(self, episode: Episode, wanted: Unlabelled) -> EpisodeKeys:
        """Returns the keys of an episode's images, after drawing its unlabelled images and each augmentation."""
        views = self.augmentation.views

        def key(role: Any, name: str, class_id: int) -> ImageKey:
            draw = 0 if views == 1 else draw_seed(episode.seed, name)
            return ImageKey(role, name, draw % views if views else draw, class_id)

        unlabelled = self.sampler.unlabelled(episode, wanted.count, wanted.source)
        return EpisodeKeys(
            episode,
            key("query", episode.query, episode.class_id if self.training else 0),
            tuple(key("support", name, episode.class_id) for name in episode.supports),
            tuple(key("unlabelled", name, 0) for name in unlabelled),
        )

    def load(self, key: ImageKey) -> Sample:
        """Reads and augments an image. Its mask is read only if the key has a class, and is otherwise empty."""
        pixels = self.split.image(key.name)
        mask = np.zeros(pixels.shape[:2], np.uint8)
        if key.class_id:
            mask = self.split.mask(key.name, key.class_id, self.supports if key.role == "support" else "dense")
        pixels, mask = self.augmentation(pixels, mask, key.draw, keep_target=key.role == "support")
        return Sample(pixels, mask, self.method.inspect_unlabelled(pixels) if key.role == "unlabelled" else {})
