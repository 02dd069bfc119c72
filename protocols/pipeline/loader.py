"""Reads the images and masks of episodes, and resizes or augments them into a method's frame."""

from typing import Any, Literal, NamedTuple

import numpy as np

from protocols.episodes.fold import Fold
from protocols.pipeline.superpixels import cached_superpixel_map, superpixel_map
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
    """An episode, with the key of each of its images and the name of its class."""

    episode: Episode
    query: ImageKey
    supports: tuple[ImageKey, ...]
    unlabelled: tuple[ImageKey, ...]
    class_name: str = ""

    @property
    def images(self) -> tuple[ImageKey, ...]:
        """The keys of the query, the supports and the unlabelled images."""
        return (self.query, *self.supports, *self.unlabelled)


class Sample(NamedTuple):
    """A loaded image.

    Attributes:
        pixels: `(S, S, 3)` uint8 in the frame.
        mask: `(S, S)` uint8 in the frame.
        inspected: For an unlabelled image, the arrays that `as_unlabelled` gets.
        size: Its height and width in the frame, without padding.
    """

    pixels: np.ndarray
    mask: np.ndarray
    inspected: dict[str, np.ndarray]
    size: tuple[int, int] = (0, 0)


def inspect(method: Method, pixels: np.ndarray, superpixels: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Returns the arrays that `as_unlabelled` gets for an image in the frame. Superpixels are found unless given."""
    inspected = method.inspect_unlabelled(pixels)
    if not (count := method.unlabelled.superpixels):
        return inspected
    ids = superpixel_map(pixels, count) if superpixels is None else superpixels
    return inspected | {"superpixels": ids, "superpixel_ids": np.flatnonzero(np.bincount(ids.ravel())).astype(np.int16)}


class Loader:
    """Loads a fold's episodes for a method: training episodes if it has an augmentation, else test episodes."""

    def __init__(
        self, method: Method, fold: Fold, augmentation: Augmentation | None = None, shots: int | None = None
    ) -> None:
        self.method, self.training, protocol = method, augmentation is not None, fold.protocol
        self.augmentation = augmentation or Augmentation(method.frame)
        if self.training:
            self.split, self.sampler, self.supports = protocol.train.split, fold.train_sampler_for(shots), "dense"
        else:
            self.split, self.sampler, self.supports = protocol.test.split, fold.test_sampler, protocol.supports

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
            self.split.classes[episode.class_id],
        )

    def load(self, key: ImageKey) -> Sample:
        """Reads and augments an image. Its mask is read only if the key has a class, and is otherwise empty."""
        pixels = self.split.image(key.name)
        unlabelled, frame = key.role == "unlabelled", self.augmentation.frame
        if unlabelled and (count := self.method.unlabelled.superpixels):
            view = self.augmentation.carrying(pixels, cached_superpixel_map(frame.image(pixels), count), key.draw)
            empty = np.zeros(view.labels.shape, np.uint8)
            return Sample(view.pixels, empty, inspect(self.method, view.pixels, view.labels), view.size)
        mask = np.zeros(pixels.shape[:2], np.uint8)
        if key.class_id:
            mask = self.split.mask(key.name, key.class_id, self.supports if key.role == "support" else "dense")
        view = self.augmentation(pixels, mask, key.draw, keep_target=key.role == "support")
        return Sample(view.pixels, view.labels, inspect(self.method, view.pixels) if unlabelled else {}, view.size)
