"""Gives a finished run another name, and rewrites the tables. Nothing is computed again."""

from collections.abc import Sequence
from pathlib import Path

from protocols.arguments import add_options, new_parser, run_command
from reports.output import check_writable
from reports.tables import write_tables


def rename(old: str, new: str, out: str | Path = "runs") -> None:
    """Renames the run on all its benchmarks. An empty `new` takes it back to its default name."""
    from protocols.outputs import names

    check_writable(Path(out), [], [])
    names.rename(Path(out), old, new)
    write_tables(out).warn_of_errors()


def main(argv: Sequence[str] | None = None, program: str = "fssbench rename") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("old", help="its name, as `fssbench ls` shows it")
    parser.add_argument("new", help="its new name, or '' for none")
    add_options(parser, ["out"], out="the run's output folder (default: runs)")
    return run_command(parser, argv, rename)
