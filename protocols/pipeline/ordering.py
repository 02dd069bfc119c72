"""The order in which episodes are evaluated, and when each image's features are needed."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from protocols.pipeline.loader import EpisodeKeys
from registry.episodes import Episode


def order_for_cache(episodes: Iterable[Episode]) -> list[Episode]:
    """Orders episodes class by class, with a query's together, followed by those that share an image with them.

    An image's features are then used again soon and dropped, which matters where they outgrow the cache.
    """
    groups: dict[tuple[int, str], list[Episode]] = defaultdict(list)
    queries_of = defaultdict(list)
    for episode in sorted(episodes):
        groups[key := (episode.class_id, episode.query)].append(episode)
        for name in episode.supports:
            queries_of[episode.class_id, name].append(key)
    ordered: list[Episode] = []
    pending = list(reversed(groups))
    while pending:
        if group := groups.pop(key := pending.pop(), None):
            ordered += group
            images = [key, *((key[0], name) for episode in group for name in episode.supports)]
            pending += [query for image in images for query in queries_of.pop(image, ())] + images[1:]
    return ordered


def cache_schedule(batches: Sequence[Sequence[EpisodeKeys]]) -> dict[Hashable, list[int]]:
    """Returns the indices of the batches that need each key and view. A view is needed when a key of it is new."""
    schedule: dict[Hashable, list[int]] = defaultdict(list)
    for index, batch in enumerate(batches):
        for key in dict.fromkeys(key for keys in batch for key in keys.images):
            if key not in schedule:
                schedule[key.view].append(index)
            schedule[key].append(index)
    return schedule
