"""Keeps processes that share an output folder from doing the same work."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from protocols.console import say


@contextmanager
def exclusive(path: Path, work: object) -> Iterator[None]:
    """Holds the lock file, and says so if it has to wait. The system frees the lock of a process that dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is working on {work}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
