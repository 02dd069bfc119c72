"""Draws episodes.

An episode is a pure function of the data, the rules, a stream's name and its number. So a longer list starts with a
shorter one, and training resumes anywhere.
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
        lap, place = divmod(number, len(self.names))
        if self._current[0] != lap:
            self._current = lap, list(shuffled(self.names, f"{self.stream}/lap/{lap}"))
        return self._current[1][place]


class Sampler:
    """Episodes of some classes among some images.

    Args:
        areas: The pixels of each class in each image.
        classes: The classes to draw.
        shots: K.
        rules: The area rule and the sampler.
        scene: Gives a key that an image shares with those that may not go with it as a query.
        content: Gives a key that an image shares with its copies, of which an episode takes only one.

    Attributes:
        pools: For each class, the images that pass the area rule, and so can support it.
        scarce: The classes with too few of them for a query and K supports. They draw no episode.
        classes: The other classes.
        queries: The images that pass the area rule for one of those.
    """

    def __init__(
        self,
        areas: Mapping[str, Mapping[int, int]],
        classes: Sequence[int],
        shots: int,
        rules: Rules,
        scene: Callable[[str], str] = str,
        content: Callable[[str], str] = str,
    ) -> None:
        self.areas, self.shots, self.rules, self.scene, self.content = areas, shots, rules, scene, content
        self.names = sorted(areas)
        self.pools: dict[int, list[str]] = {label: [] for label in sorted(classes)}
        for name in self.names:
            for label, area in areas[name].items():
                if label in self.pools and area >= rules.min_area:
                    self.pools[label].append(name)
        self.scarce = [label for label in self.pools if self.most_shots(label) < shots]
        self.classes = [label for label in self.pools if label not in self.scarce]
        self.queries = sorted({name for label in self.classes for name in self.pools[label]})

    def most_shots(self, label: int) -> int:
        """The supports that every query of the class can have."""
        pool = {self.content(name): name for name in self.pools[label]}.values()
        return len(pool) - max(Counter(map(self.scene, pool)).values(), default=0)

    def episodes(self, stream: str, numbers: range) -> Iterator[Episode]:
        """Those episodes of the named stream. With more shots, they keep their queries and first supports."""
        cycle, drawable = Cycle(self.queries, stream), set(self.classes)
        for number in numbers:
            seed = draw_seed(stream, number)
            if self.rules.sampler == "image":
                query = cycle[number]
                label = next(shuffled(sorted(drawable.intersection(self.areas[query])), f"{seed}/class"))
            else:
                label = self.classes[number % len(self.classes)]
                query = next(shuffled(self.pools[label], f"{seed}/query"))
            others = self._others(self.pools[label], query, f"{seed}/supports")
            yield Episode(label, query, tuple(islice(others, self.shots)), seed)

    def unlabelled(self, episode: Episode, count: int, source: str) -> list[str]:
        """Up to `count` other images, from those of the episode's `class` or from the whole `split`."""
        pool = self.pools[episode.class_id] if source == "class" else self.names
        others = self._others(pool, episode.query, f"{episode.seed}/unlabelled", episode.supports)
        return list(islice(others, count))

    def _others(self, pool: Sequence[str], query: str, seed: str, taken: Sequence[str] = ()) -> Iterator[str]:
        own, used = self.scene(query), set(map(self.content, taken))
        for name in shuffled(pool, seed):
            if self.scene(name) != own and self.content(name) not in used:
                used.add(self.content(name))
                yield name
