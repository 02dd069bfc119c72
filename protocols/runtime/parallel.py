"""A pool of threads that works ahead of its consumer."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from protocols.runtime.console import progress

Item = TypeVar("Item")
Key = TypeVar("Key")
Value = TypeVar("Value")


class InlineExecutor(Executor):
    """Runs each call at once in the calling thread, for `--workers 0`."""

    def submit(self, function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
        """Returns a finished future."""
        future: Future[Value] = Future()
        future.set_result(function(*args, **kwargs))
        return future


@contextmanager
def thread_pool(workers: int) -> Iterator[Executor]:
    """Yields a pool that cancels its pending work on exit. Decoding, OpenCV and SLIC all release the GIL."""
    pool = ThreadPoolExecutor(workers) if workers else InlineExecutor()
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch(
    pool: Executor,
    items: Iterable[Item],
    keys_of: Callable[[Item], Iterable[Key]],
    load: Callable[[Key], Value],
    ahead: int = 2,
) -> Iterator[tuple[Item, dict[Key, Value]]]:
    """Yields each item with the loaded value of each of its keys, while the pool loads the next `ahead` items."""
    started = ((item, {key: pool.submit(load, key) for key in dict.fromkeys(keys_of(item))}) for item in items)
    waiting = deque(islice(started, ahead))
    while waiting:
        waiting.extend(islice(started, 1))
        item, futures = waiting.popleft()
        yield item, {key: future.result() for key, future in futures.items()}


def parallel_map(
    label: str, items: Sequence[Item], work: Callable[[Item], Value], *, unit: str = "image", workers: int | None = None
) -> Iterator[tuple[Item, Value]]:
    """Yields each item with its result, in order and under a progress bar. An error drops the work not yet begun."""
    workers = workers or min(16, os.cpu_count() or 1)
    with thread_pool(workers) as pool, progress(label, len(items), unit) as bar:
        for index, done in prefetch(pool, range(len(items)), lambda n: [n], lambda n: work(items[n]), 4 * workers):
            yield items[index], done[index]
            bar.update()


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Returns consecutive slices of at most `size` items."""
    return [items[start : start + size] for start in range(0, len(items), size)]
