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
from pydantic import ValidationError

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
    """Pauses the garbage collector, which would walk all that is loaded so far again and again."""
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
    """A record that users keep as JSON. Raise `FORMAT`, and migrate in `from_json`, when its meaning changes."""

    FORMAT: ClassVar[int] = 1

    def to_json(self) -> str:
        """The record with its format version."""
        return json.dumps({"format": self.FORMAT, **self.to_dict()}, separators=(",", ":")) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, *, origin: Path) -> Self:
        """Reads what `to_json` wrote; `origin` is the file that an error names."""
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) > cls.FORMAT:
                raise UserError(f"{origin} has format {version}, from a newer fssbench. Upgrade fssbench to read it.")
            return cls.model_validate(fields)
        except (ValueError, ValidationError, KeyError, TypeError, AttributeError):
            raise UserError(f"{origin} is damaged, or is not fssbench's. Restore it, or move it away.") from None

    def save(self, path: Path) -> None:
        """Writes the record atomically."""
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads what `save` wrote."""
        return cls.from_json(path.read_bytes(), origin=path)


def digest(value: Any) -> str:
    """16 hex digits that identify bytes or a JSON value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def slug(name: str) -> str:
    """A user's text as one safe part of a file name. Different names may share one, so add a digest."""
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:80] or "_"


def stamp(path: Path) -> list[int]:
    """Numbers that change whenever the file does."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def cache_folder() -> Path:
    """Where fssbench keeps what it can make again: `$FSSBENCH_CACHE`, else the user's cache folder."""
    return Path(os.environ.get("FSSBENCH_CACHE") or platformdirs.user_cache_path("fssbench"))


class DiskCache:
    """A JSON value in the cache folder. Losing it, or being unable to write it, only costs time."""

    def __init__(self, kind: str, key: Any) -> None:
        self.path = cache_folder() / kind / f"{digest(key)}.json"

    def get(self) -> Any:
        """The value, or None."""
        with suppress(OSError, ValueError):
            return json.loads(self.path.read_bytes())
        return None

    def put(self, value: Any) -> None:
        """Keeps the value for later runs."""
        with suppress(OSError):
            write_text(self.path, json.dumps(value))


def file_digest(path: Path) -> str:
    """The first 16 hex digits of a large file's SHA-256, computed once for each state of the file."""
    memo = DiskCache("digests", [str(path.resolve()), stamp(path)])
    if (known := memo.get()) is None:
        with path.open("rb") as file:
            memo.put(known := hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return known
