"""Keeps commands that share an output folder from doing the same work."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from protocols.runtime import distributed
from protocols.runtime.console import log


class Busy(Exception):
    """Another command holds the lock."""


@contextmanager
def exclusive(path: Path, work: object, *, wait: bool = True) -> Iterator[None]:
    """Holds the lock file for the team. The system frees the lock of a process that dies.

    Raises:
        Busy: If the lock is taken, and it is not to `wait`.
    """
    lock = FileLock(path)

    def acquire() -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if wait:
                log(f"Waiting for another process that is working on {work}.")
                lock.acquire()
        return lock.is_locked

    try:
        if not distributed.run_on_main(acquire):
            raise Busy
        yield
    finally:
        lock.release()
