"""From names to arrays in a method's frame, in threads that run ahead of the network."""

from typing import Any, Literal, NamedTuple

import numpy as np

from protocols.data.splits import Split
from protocols.episodes.sampler import Sampler
from protocols.pipeline.transforms import Augmentation
from protocols.runtime.seeding import draw_seed
from registry.episodes import Episode
from registry.method import Method, Unlabelled


class ImageKey(NamedTuple):
    """An image in a role. Equal uses give equal features.

    Attributes:
        role: Its part in an episode.
        name: The image.
        draw: Which augmented view of it.
        class_id: The class whose mask goes with it; 0 for none, as for a query in evaluation.
    """

    role: Literal["query", "support", "unlabelled"]
    name: str
    draw: int = 0
    class_id: int = 0

    @property
    def view(self) -> tuple[str, int]:
        """What decides its pixels."""
        return self.name, self.draw


class EpisodeKeys(NamedTuple):
    """An episode, with the use of each of its images."""

    episode: Episode
    query: ImageKey
    supports: tuple[ImageKey, ...]
    unlabelled: tuple[ImageKey, ...]

    @property
    def uses(self) -> tuple[ImageKey, ...]:
        """All of them."""
        return (self.query, *self.supports, *self.unlabelled)


class Sample(NamedTuple):
    """A use in the frame: `(S, S, 3)` uint8 pixels, the `(S, S)` mask, and the arrays of `inspect_unlabelled`."""

    pixels: np.ndarray
    mask: np.ndarray
    inspected: dict[str, np.ndarray]


class Loader:
    """Casts and loads a split's episodes for a method; for training if it has an augmentation."""

    def __init__(
        self,
        method: Method,
        split: Split,
        sampler: Sampler,
        augmentation: Augmentation | None = None,
        supports: str = "dense",
    ) -> None:
        self.method, self.split, self.sampler, self.supports = method, split, sampler, supports
        self.training = augmentation is not None
        self.augmentation = augmentation or Augmentation(method.frame)

    def cast(self, episode: Episode, wanted: Unlabelled) -> EpisodeKeys:
        """Adds the unlabelled images, and gives each image its own view."""
        views = self.augmentation.views

        def use(role: Any, name: str, class_id: int) -> ImageKey:
            draw = 0 if views == 1 else draw_seed(episode.seed, name)
            return ImageKey(role, name, draw % views if views else draw, class_id)

        unlabelled = self.sampler.unlabelled(episode, wanted.count, wanted.source)
        return EpisodeKeys(
            episode,
            use("query", episode.query, episode.class_id if self.training else 0),
            tuple(use("support", name, episode.class_id) for name in episode.supports),
            tuple(use("unlabelled", name, 0) for name in unlabelled),
        )

    def load(self, use: ImageKey) -> Sample:
        """Reads an image, and its labels only if the use has a class."""
        pixels = self.split.image(use.name)
        mask = np.zeros(pixels.shape[:2], np.uint8)
        if use.class_id:
            mask = self.split.mask(use.name, use.class_id, self.supports if use.role == "support" else "dense")
        pixels, mask = self.augmentation(pixels, mask, use.draw, keep_target=use.role == "support")
        return Sample(pixels, mask, self.method.inspect_unlabelled(pixels) if use.role == "unlabelled" else {})
