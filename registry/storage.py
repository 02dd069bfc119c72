"""Atomic writes, versioned JSON files and digests."""

import gc
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import platformdirs

from registry.errors import UserError
from registry.records import Record


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` once it is written whole, and is removed otherwise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def discard_partial(folder: Path) -> None:
    """Removes what killed writers left in a folder. Call it only while no other process can write there."""
    for scratch in folder.glob(".*.partial"):
        scratch.unlink()


@contextmanager
def bulk_loading() -> Iterator[None]:
    """Pauses the garbage collector, which would otherwise rescan the loaded objects many times."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 atomically. A file name's bytes that are not UTF-8 are written as escapes."""
    with atomic(path) as scratch:
        scratch.write_bytes(text.encode(errors="backslashreplace"))


class Stored(Record):
    """A record that users keep as JSON. When its meaning changes, increase `FORMAT` and migrate in `from_json`."""

    FORMAT: ClassVar[int] = 1

    def to_json(self) -> str:
        """Returns the record as a line of JSON, with its format version."""
        return json.dumps({"format": self.FORMAT, **self.to_dict()}, separators=(",", ":")) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, *, origin: Path) -> Self:
        """Reads what `to_json` wrote; `origin` is the file that an error names."""
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) > cls.FORMAT:
                raise UserError(f"{origin} has format {version}, from a newer fssbench. Upgrade fssbench to read it.")
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{origin} is damaged, or is not fssbench's. Restore it, or move it away.") from None

    def save(self, path: Path) -> None:
        """Writes the record atomically."""
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads what `save` wrote."""
        return cls.from_json(path.read_bytes(), origin=path)


def digest(value: Any) -> str:
    """Returns 16 hex digits that identify bytes or a JSON value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def slug(name: str) -> str:
    """Returns a user's text as a safe part of a file name. Different names may share a slug, so add a digest."""
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:80] or "_"


def stamp(path: Path) -> list[int]:
    """Returns the file's size, modification time and change time, which differ after any edit."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def cache_folder() -> Path:
    """Returns the folder for files that can be made again: `$FSSBENCH_CACHE`, else the user's cache folder."""
    return Path(os.environ.get("FSSBENCH_CACHE") or platformdirs.user_cache_path("fssbench"))


class DiskCache:
    """A JSON value in the cache folder. Losing it, or being unable to write it, only costs time."""

    def __init__(self, kind: str, key: Any) -> None:
        self.path = cache_folder() / kind / f"{digest(key)}.json"

    def get(self) -> Any:
        """Returns the stored value, or None if it is missing or unreadable."""
        with suppress(OSError, ValueError):
            return json.loads(self.path.read_bytes())
        return None

    def put(self, value: Any) -> None:
        """Stores the value for later runs."""
        with suppress(OSError):
            write_text(self.path, json.dumps(value))


def file_digest(path: Path) -> str:
    """Returns the first 16 hex digits of a large file's SHA-256, which is cached until the file changes."""
    cache = DiskCache("digests", [str(path.resolve()), stamp(path)])
    if (checksum := cache.get()) is None:
        with path.open("rb") as file:
            cache.put(checksum := hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return checksum
