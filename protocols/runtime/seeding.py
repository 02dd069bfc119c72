"""Seeded draws. They use only `random.Random.random`, whose values Python promises to keep across versions."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import TypeVar

Item = TypeVar("Item")


def shuffled(items: Sequence[Item], seed: str) -> Iterator[Item]:
    """The items in a seeded random order, at a constant cost for each one taken (Fisher–Yates, lazily)."""
    random, moved = Random(seed), dict[int, int]()
    for place in range(len(items)):
        pick = place + int(random.random() * (len(items) - place))
        yield items[moved.get(pick, pick)]
        moved[pick] = moved.get(place, place)


def draw_seed(*parts: object) -> int:
    """A 48-bit seed that depends on the parts alone."""
    return int(Random("/".join(map(str, parts)).encode(errors="surrogatepass")).random() * 2**48)
