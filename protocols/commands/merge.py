"""Copies the results and checkpoints of other output folders into one, unless they conflict, and writes tables."""

from collections.abc import Sequence
from pathlib import Path

from protocols.arguments import add_options, as_list, new_parser, run_command
from protocols.runtime.console import log
from reports.output import check_writable
from reports.tables import write_tables
from reports.tabular.comparison import table_name


def merge(folders: str | Path | Sequence[str | Path], out: str | Path = "runs", *, checkpoints: bool = True) -> None:
    """Adds to `out` what it lacks. The other folders are only read.

    Args:
        folders: The `--out` folders of other runs.
        out: An output folder, which need not exist.
        checkpoints: Whether finished trainings are copied too.

    Raises:
        UserError: If there is a conflict. Nothing has then been changed.
    """
    from protocols.outputs.merging import plan_merge

    plan = plan_merge([*map(Path, as_list(folders))], Path(out), checkpoints=checkpoints)
    files = ["results.csv", "classes.csv"] if plan.results else []
    tables = [table_name(result.protocol) for result in plan.results.values()]
    if any(file.is_relative_to(plan.out / "profiles") for file in plan.copies):
        files, tables = [*files, "components.csv"], [*tables, "costs"]
    check_writable(plan.out, files, tables)
    plan.write()
    for folder in plan.unfinished:
        log(f"Left out, as its training has not ended: {folder}")
    added = len(plan.results.keys() & plan.copies.keys())
    weights = sum(file.suffix == ".safetensors" for file in plan.copies)
    log(f"Merged into {out}. New results: {added:,}; repeated ones: {plan.repeated:,}; new checkpoints: {weights:,}.")
    if plan.results or any(plan.out.glob("profiles/*.json")):
        write_tables(out).warn_of_errors()


def main(argv: Sequence[str] | None = None, program: str = "fssbench merge") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="the --out folders of other runs")
    add_options(parser, ["out"], out="the folder that they are merged into (default: runs)")
    parser.add_argument("--no-checkpoints", dest="checkpoints", action="store_false", help="copy no trained weights")
    return run_command(parser, argv, merge)
