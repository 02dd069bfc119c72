"""The order in which episodes are evaluated, and when each image's features are needed."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from protocols.pipeline.loader import EpisodeKeys
from registry.episodes import Episode


def for_reuse(episodes: Iterable[Episode]) -> list[Episode]:
    """Class by class, a query's episodes together, and next those of a query that shares an image with them.

    An image's features are then used again soon and dropped, which matters where they outgrow the cache.
    """
    groups: dict[tuple[int, str], list[Episode]] = defaultdict(list)
    users = defaultdict(list)
    for episode in sorted(episodes):
        groups[key := (episode.class_id, episode.query)].append(episode)
        for name in episode.supports:
            users[episode.class_id, name].append(key)
    ordered: list[Episode] = []
    pending = list(reversed(groups))
    while pending:
        if group := groups.pop(key := pending.pop(), None):
            ordered += group
            images = [key, *((key[0], name) for episode in group for name in episode.supports)]
            pending += [user for image in images for user in users.pop(image, ())] + images[1:]
    return ordered


def schedule_of(batches: Sequence[Sequence[EpisodeKeys]]) -> dict[Hashable, list[int]]:
    """The batches that need each use, and each view: a view is needed when one of its uses first comes up."""
    schedule: dict[Hashable, list[int]] = defaultdict(list)
    for number, casts in enumerate(batches):
        for use in dict.fromkeys(use for cast in casts for use in cast.uses):
            if use not in schedule:
                schedule[use.view].append(number)
            schedule[use].append(number)
    return schedule
