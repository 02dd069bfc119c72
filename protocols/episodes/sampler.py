"""Draws episodes.

An episode is a pure function of the data, the rules, a stream's name and its number. So a shorter list is a prefix
of a longer one, and training can resume at any step.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from protocols.benchmark import Rules
from protocols.runtime.seeding import draw_seed, shuffled
from registry.episodes import Episode


class Cycle:
    """An endless sequence of names, reshuffled for each pass."""

    def __init__(self, names: Sequence[str], stream: str) -> None:
        self.names, self.stream = names, stream
        self._current: tuple[int, list[str]] = (-1, [])

    def __getitem__(self, number: int) -> str:
        lap, index = divmod(number, len(self.names))
        if self._current[0] != lap:
            self._current = lap, list(shuffled(self.names, f"{self.stream}/lap/{lap}"))
        return self._current[1][index]


class Sampler:
    """Draws episodes of the given classes from the given images.

    Args:
        areas: The pixels of each class in each image.
        classes: The classes to draw.
        shots: K.
        rules: The protocol's rules, of which `min_area` and `sampler` apply.
        scene_of: Returns an image's scene key. No other image of an episode has the same one as its query.
        content_of: Returns a key that an image shares with its copies. An episode takes only one of them.

    Attributes:
        pools: For each class, the images with at least `min_area` pixels of it, which can be its supports.
        scarce: The classes with too few such images for a query and K supports. They draw no episode.
        classes: The other classes.
        queries: The images in the pools of those other classes.
    """

    def __init__(
        self,
        areas: Mapping[str, Mapping[int, int]],
        classes: Sequence[int],
        shots: int,
        rules: Rules,
        scene_of: Callable[[str], str] = str,
        content_of: Callable[[str], str] = str,
    ) -> None:
        self.areas, self.shots, self.rules = areas, shots, rules
        self.scene_of, self.content_of = scene_of, content_of
        self.names = sorted(areas)
        self.pools: dict[int, list[str]] = {label: [] for label in sorted(classes)}
        for name in self.names:
            for label, area in areas[name].items():
                if label in self.pools and area >= rules.min_area:
                    self.pools[label].append(name)
        self.scarce = [label for label in self.pools if self.most_shots(label) < shots]
        self.classes = [label for label in self.pools if label not in self.scarce]
        self.queries = sorted({name for label in self.classes for name in self.pools[label]})
        self._original_of: dict[Episode, Episode] = {}

    def most_shots(self, label: int) -> int:
        """Returns the largest number of supports that every query of the class can have."""
        pool = {self.content_of(name): name for name in self.pools[label]}.values()
        return len(pool) - max(Counter(map(self.scene_of, pool)).values(), default=0)

    def episodes(self, stream: str, numbers: range) -> Iterator[Episode]:
        """Yields the stream's episodes with these numbers. More shots keep the same queries and first supports."""
        cycle, drawable = Cycle(self.queries, stream), set(self.classes)
        for number in numbers:
            seed = draw_seed(stream, number)
            if self.rules.sampler == "image":
                query = cycle[number]
                label = next(shuffled(sorted(drawable.intersection(self.areas[query])), f"{seed}/class"))
            else:
                label = self.classes[number % len(self.classes)]
                query = next(shuffled(self.pools[label], f"{seed}/query"))
            others = self._draw_others(self.pools[label], query, f"{seed}/supports")
            yield Episode(label, query, tuple(islice(others, self.shots)), seed)

    def without_target(self, episode: Episode, target_free: Sequence[str]) -> Episode | None:
        """Returns the episode with one of those images as its query, or None if each is in a support's scene."""
        taken = set(map(self.scene_of, episode.supports))
        for name in shuffled(target_free, f"{episode.seed}/absent"):
            if self.scene_of(name) not in taken:
                self._original_of[twin := episode._replace(query=name)] = episode
                return twin
        return None

    def unlabelled(self, episode: Episode, count: int, source: str) -> list[str]:
        """Returns up to `count` images outside the episode, from the `source`: its `class` or the whole `split`."""
        if original := self._original_of.get(episode):
            # A target-free query leaves one more image in a small pool, and that number would give it away.
            count = len(self.unlabelled(original, count, source))
        pool = self.pools[episode.class_id] if source == "class" else self.names
        others = self._draw_others(pool, episode.query, f"{episode.seed}/unlabelled", episode.supports)
        return list(islice(others, count))

    def _draw_others(self, pool: Sequence[str], query: str, seed: str, taken: Sequence[str] = ()) -> Iterator[str]:
        query_scene, used = self.scene_of(query), set(map(self.content_of, taken))
        for name in shuffled(pool, seed):
            if self.scene_of(name) != query_scene and self.content_of(name) not in used:
                used.add(self.content_of(name))
                yield name
