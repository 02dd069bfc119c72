"""Notes which files a plug-in opens, so that an edit to one of them counts as an edit to the plug-in."""

import importlib.util
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from registry.storage import cache_folder

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("registry", "methods", "protocols", "reports")
LIBRARIES = tuple({Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")})
SYSTEM = tuple(map(Path, ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")))
CACHE_KEYS = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
_watchers = threading.local()


@contextmanager
def watching() -> Iterator[set[Path]]:
    """Yields a set of paths, which in the end holds the files that this thread may have read and has not written.

    Those are the files that Python opened, and, as libraries also read files unseen, the ones whose paths a plug-in's
    code handled or the caller added. Files of the system and of caches count only if the caller added them.
    """
    _install_hook()
    opened, files, started = list[tuple[Any, int]](), set[Path](), time.time_ns()
    outer, _watchers.opened, profiler = getattr(_watchers, "opened", None), opened, sys.getprofile()

    def note_paths(frame: FrameType, event: str, returned: Any) -> None:
        if event in ("call", "return") and frame.f_back and _is_plugin_code(frame.f_back.f_code.co_filename):
            handled = [returned] if event == "return" else list(frame.f_locals.values())
            opened.extend((path, os.O_RDONLY) for path in handled if isinstance(path, str | PurePath))

    sys.setprofile(profiler or note_paths)
    try:
        yield files
    finally:
        sys.setprofile(profiler)
        _watchers.opened = outer
        caches = (cache_folder(), Path.home() / ".cache", *(Path(os.environ.get(key) or "/dev") for key in CACHE_KEYS))
        written = {_source(name) for name, flags in opened if flags & (os.O_WRONLY | os.O_RDWR) and ".pyc" not in name}
        read = {_source(name) for name in {name for name, _ in opened}}
        read = {*map(_source, files), *(file for file in read if not any(map(file.is_relative_to, SYSTEM + caches)))}
        files.clear()
        for file in filter(os.path.isfile, read - written):
            if not started <= file.stat().st_mtime_ns <= time.time_ns():  # or else a library has just written it
                files.add(file)


@cache
def _is_plugin_code(file: str) -> bool:
    return not (file.startswith("<") or is_installed(Path(file)) or is_ours(Path(file)))


def is_ours(file: Path) -> bool:
    """Returns whether the file lies in one of fssbench's packages."""
    return any(file.is_relative_to(ROOT / package) for package in PACKAGES)


def is_installed(file: Path) -> bool:
    """Returns whether the file belongs to Python or to an installed library."""
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or any(map(file.is_relative_to, LIBRARIES))


def _source(name: str | PurePath) -> Path:
    """Returns the absolute path, in which a compiled module's file stands for its source."""
    with suppress(ValueError):
        name = importlib.util.source_from_cache(str(name))
    with suppress(ValueError, OSError):  # most text is no path
        return Path(name).resolve()
    return Path()


@cache
def _install_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and getattr(_watchers, "opened", None) is not None and not isinstance(arguments[0], int):
            _watchers.opened.append((os.path.abspath(os.fsdecode(arguments[0])), arguments[2]))  # noqa: PTH100

    sys.addaudithook(note)
