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
    """Holds a lock file, which the main process takes for all ranks. The system frees it if that process dies.

    Raises:
        Busy: If another command holds the lock and `wait` is false.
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
