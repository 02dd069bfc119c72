"""Episodes, and the saved list that every method in a table shares."""

from functools import cached_property
from typing import NamedTuple

from registry.storage import Stored, digest, slug


class Episode(NamedTuple):
    """One few-shot task: a class, a query and its supports.

    Attributes:
        class_id: The class to segment, by the data set's id.
        query: The name of the image to segment.
        supports: The names of K other images, which come with their masks.
        seed: Orders the episode's unlabelled images and seeds the method's random draws.
    """

    class_id: int
    query: str
    supports: tuple[str, ...]
    seed: int


class EpisodeList(Stored):
    """The test episodes of one protocol, fold and seed.

    Attributes:
        seed: The seed that they were drawn with.
        data_hash: The digest of the split that they come from.
        episodes: The episodes in the order drawn.
    """

    protocol: str
    fold: int
    seed: int
    data_hash: str
    episodes: tuple[Episode, ...]

    @cached_property
    def hash(self) -> str:
        """The digest of the episodes together with the images and labels behind them."""
        return digest([self.data_hash, self.episodes])

    @property
    def file_name(self) -> str:
        """The name under which it is saved."""
        return f"{slug(self.protocol)}-fold{self.fold}-seed{self.seed}-{self.hash}.json"
