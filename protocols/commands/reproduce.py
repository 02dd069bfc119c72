"""Prints the commands that give a run's results again."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from protocols.arguments import add_options, new_parser, run_command
from registry import UserError
from registry.results import Result
from reports.folder import read_folder
from reports.frame import format_settings, grouped_by
from reports.tabular.rows import row_name, rows_of


def reproduce(row: str, out: str | Path = "runs") -> str:
    """Returns shell commands, one to a line, after comments on what else the scores depend on.

    Args:
        row: A run's name, a row's label in a table, or an `identity` from `results.csv`.
        out: The output folder that holds it.
    """
    from protocols.outputs.reproduction import commands_for

    results, lines = _results_of(row, Path(out)), []
    for result in results:
        versions = ", ".join(f"{name} {version}" for name, version in result.provenance.versions.items())
        data = (
            f"Data: {result.protocol.title}, {result.protocol.images:,} test images, hash {result.protocol.data_hash}"
        )
        lines += [_comment(f"Scored on {result.provenance.device} with {versions}"), _comment(data)]
    for command, flags in commands_for(Path(out), results):
        lines += [_comment(f"The path of {file} was not recorded: put yours in its place") for file in command.missing]
        settings = ["--set", *format_settings(dict(command.settings))] if command.settings else []
        lines.append(shlex.join(["fssbench", *command.words, *flags, *settings]))
    return "\n".join(sorted(dict.fromkeys(lines), key=lambda line: line[0] != "#"))


def _results_of(row: str, out: Path) -> list[Result]:
    from protocols.outputs.runs import named, no_such_run, read_runs

    runs = read_runs(out, [])
    if found := named(runs, row):
        if not (results := [result for run in found for result in run.results.values()]):
            raise UserError(f"'{row}' has no result yet. Repeat the command that trained it.")
        return results
    folder = read_folder(out)
    results = [result for result in folder.results if result.identity == row]
    for table in grouped_by(folder.results, "table").values():
        rows = rows_of(table, folder.history)
        results += [result for each in rows if row in (each.label, row_name(each, rows)) for result in each.results]
    if not results:
        raise no_such_run(out, row, runs)
    return results


def _comment(text: str) -> str:
    return f"# {' '.join(text.split())}."  # a line break in a user's title must not start a command


def main(argv: Sequence[str] | None = None, program: str = "fssbench reproduce") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("row", help="a name from `fssbench ls`, a row's label, or an identity from results.csv")
    add_options(parser, ["out"], out="the folder that holds it (default: runs)")
    return run_command(parser, argv, lambda **given: print(reproduce(**given)))
