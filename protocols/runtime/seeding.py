"""Seeded draws. They use only `random.Random.random`, whose values Python promises to keep across versions."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import TypeVar

Item = TypeVar("Item")


def shuffled(items: Sequence[Item], seed: str) -> Iterator[Item]:
    """Yields the items in a seeded random order, at a constant cost for each (a lazy Fisher–Yates shuffle)."""
    random, moved = Random(seed), dict[int, int]()
    for index in range(len(items)):
        pick = index + int(random.random() * (len(items) - index))
        yield items[moved.get(pick, pick)]
        moved[pick] = moved.get(index, index)


def draw_seed(*parts: object) -> int:
    """Returns a 48-bit seed that depends only on the parts."""
    return int(Random("/".join(map(str, parts)).encode(errors="surrogatepass")).random() * 2**48)
