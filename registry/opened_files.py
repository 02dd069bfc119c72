"""Notes which files a plug-in opens, so that an edit to one of them counts as an edit to the plug-in."""

import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from registry.storage import cache_folder

LIBRARIES = tuple({Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")})
SYSTEM = tuple(map(Path, ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")))
CACHE_KEYS = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
_watchers = threading.local()


@contextmanager
def watching() -> Iterator[set[Path]]:
    """Yields a set that ends up with the files that this thread has read, and not written, through Python.

    Files of the system and of caches are left out. A compiled module's file stands for its source.
    """
    _install_hook()
    events, files = list[tuple[Any, int]](), set[Path]()
    outer, _watchers.events = getattr(_watchers, "events", None), events
    try:
        yield files
    finally:
        _watchers.events = outer
        caches = (cache_folder(), Path.home() / ".cache", *(Path(os.environ.get(key) or "/dev") for key in CACHE_KEYS))
        written = {_source(name) for name, flags in events if flags & (os.O_WRONLY | os.O_RDWR) and ".pyc" not in name}
        for file in {_source(name) for name, _ in events} - written:
            if not any(map(file.is_relative_to, (*SYSTEM, *map(Path.resolve, caches)))) and file.is_file():
                files.add(file)


def is_installed(file: Path) -> bool:
    """Returns whether the file belongs to Python or to an installed library."""
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or any(map(file.is_relative_to, LIBRARIES))


def _source(name: str) -> Path:
    with suppress(ValueError):
        name = importlib.util.source_from_cache(name)
    return Path(name).resolve()


@cache
def _install_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and getattr(_watchers, "events", None) is not None and not isinstance(arguments[0], int):
            _watchers.events.append((os.path.abspath(os.fsdecode(arguments[0])), arguments[2]))  # noqa: PTH100

    sys.addaudithook(note)
