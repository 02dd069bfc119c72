"""Records the files that a result was made from, which its identity knows by their content alone."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from protocols.evaluation.results import relative_path
from protocols.jobs.job import Job
from registry import METHODS, UserError
from registry.storage import Stored


class Inputs(Stored):
    """Where the last command that asked for a result found its inputs.

    Attributes:
        method_file: The Python file that was given as `--method`, if any.
        protocol_file: The file that was given as `--protocol`, if any.
        data: The `--data` folder.
        weights: The checkpoint that was scored, relative to the output folder; empty if there was none.
    """

    method_file: str = ""
    protocol_file: str = ""
    data: str = ""
    weights: str = ""

    @classmethod
    def find(cls, out: Path, identity: str) -> Self:
        """Returns the record of a result. It is empty for `score`'s results, and those of earlier releases."""
        with suppress(OSError, UserError):
            return cls.load(_path(out, identity))
        return cls()


def save_inputs(job: Job) -> None:
    """Writes the record of each result of a trained job."""
    out, entry = job.options.out, METHODS.entry(job.config.method)
    protocol_file = job.fold.protocol.benchmark.file
    inputs = Inputs(
        method_file=str(entry.file) if entry.module.startswith("fssbench_plugin_") else "",
        protocol_file=str(protocol_file.absolute()) if protocol_file else "",
        data=str(job.options.data.absolute()),
        weights=relative_path(files[-1], out) if (files := job.weight_files) else "",
    )
    for identity in map(job.identity, job.lists):
        if Inputs.find(out, identity) != inputs:
            inputs.save(_path(out, identity))


def _path(out: Path, identity: str) -> Path:
    return out / "inputs" / f"{identity}.json"
