"""Messages and progress bars. They go to standard error, which leaves standard output to the tables."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from tqdm import tqdm

from protocols.runtime import distributed

Item = TypeVar("Item")
Value = TypeVar("Value")


def say(message: str) -> None:
    """Prints a line without breaking a progress bar. In a team, only the leader speaks."""
    if distributed.LEADS:
        tqdm.write(message, file=sys.stderr)


@cache
def say_once(message: str) -> None:
    """Prints a line, unless this process has printed it already."""
    say(message)


def progress(label: str, total: int, unit: str, *, done: int = 0) -> Any:
    """A bar with the time left. In a log file it is redrawn only twice a minute. Without a label it is hidden."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=done,
        mininterval=interval,
        maxinterval=2 * interval + 10,
        dynamic_ncols=True,
        smoothing=0.05,
        disable=not (label and distributed.LEADS),
    )


def in_threads(
    label: str, items: Sequence[Item], work: Callable[[Item], Value], *, unit: str = "image", workers: int | None = None
) -> Iterator[tuple[Item, Value]]:
    """Each item with its outcome, in order and under a progress bar. An error drops the work that has not begun."""
    workers = workers or min(16, os.cpu_count() or 1)
    pool, waiting = ThreadPoolExecutor(workers), deque[Future[Value]]()
    try:
        with progress(label, len(items), unit) as bar:
            for place, item in enumerate(items):
                ahead = items[place + len(waiting) : place + 4 * workers]
                waiting.extend(pool.submit(work, each) for each in ahead)
                yield item, waiting.popleft().result()
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)


def duration(seconds: float) -> str:
    """A rough length of time, in the unit that suits it."""
    for limit, unit, name in ((100, 1, "seconds"), (6000, 60, "minutes"), (172_800, 3600, "hours")):
        if seconds < limit:
            return f"{max(2, round(seconds / unit))} {name}"
    return f"{seconds / 86_400:.0f} days"
