"""The invocation file: which results a `run` or `score` command asked for together, and when.

A result is computed once, so its own file cannot show that a later command asked for it again.
"""

from pydantic import Field

from registry.records import Record
from registry.storage import Stored


class SourceFile(Record):
    """The checkpoint, or the folder of one fold's masks, that a result was scored from.

    Attributes:
        method: The result's method.
        path: Relative to the output folder.
        digest: Of its content when the command ran.
    """

    method: str
    path: str
    digest: str


class Invocation(Stored):
    """One command and its repeats.

    Attributes:
        started: When each repeat started, in UTC.
        results: The identities of its results, whether it computed them or found them.
        source: Its `--checkpoint` or `--masks` as typed; empty if it had neither.
        location: The same path relative to the output folder, which does not depend on the working directory.
        files: What each result was scored from, by identity; empty without a `source`.
        replaced: The identities of earlier results whose files had other content by the time of this command.
    """

    started: tuple[str, ...] = Field(min_length=1)
    results: tuple[str, ...]
    source: str = ""
    location: str = ""
    files: dict[str, SourceFile] = Field({})
    replaced: tuple[str, ...] = ()
