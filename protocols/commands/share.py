"""Writes a run's checkpoints for other people, with a hash in place of the pretrained weights that stayed frozen."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import add_options, new_parser, run_command
from protocols.options import Options
from protocols.runtime.console import log
from registry import METHODS, UserError

OPTIONS = ("out", "settings")


def share(run: str | Path, to: str | Path, *, method: str | None = None, **options: Any) -> list[Path]:
    """Writes a file for each of a run's trainings, and returns their paths.

    Args:
        run: A run's name, or the path of one checkpoint.
        to: A folder, which need not exist.
        method: The Python file that registers its method, if the folder does not record it.
        **options: `out`, and `settings` with the path of the encoder's `weights` if that file has moved.
    """
    from protocols.experiment import method_names
    from protocols.outputs.sharing import shared_name, trainings_to_share, write_shared

    given = Options.among(OPTIONS, options)
    if others := sorted(given.settings.keys() - {"weights"}):
        raise UserError(f"A checkpoint is shared as it was trained. Drop --set {others[0]}.")
    trainings, recorded_file = trainings_to_share(given.out, str(run))
    network, targets = trainings[0].header.network, {shared_name(training): training for training in trainings}
    if file := method or (network not in METHODS.entries and recorded_file):
        method_names([file])
    if network not in METHODS.entries:
        raise UserError(f"{run} holds '{network}', which is no known method. Give its Python file as --method.")
    if len(targets) < len(trainings):
        raise UserError(f"'{run}' has two trainings of one fold. Give the path of one, from `fssbench ls`.")
    for name, training in targets.items():
        write_shared(training, target := Path(to) / name, given.settings)
        before, after = (path.stat().st_size / 1e6 for path in (training.path, target))
        log(f"Wrote {target}: {after:,.1f} MB, from {before:,.1f} MB.")
    return [Path(to) / name for name in targets]


def main(argv: Sequence[str] | None = None, program: str = "fssbench share") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("run", help="a name from `fssbench ls`, or a checkpoint's path")
    parser.add_argument("--to", required=True, metavar="FOLDER", help="where the files go")
    parser.add_argument("--method", metavar="FILE", help="the method's .py file, if it has moved")
    helps = {"out": "the run's output folder (default: runs)", "settings": "weights=FILE, if that file has moved"}
    add_options(parser, OPTIONS, **helps)
    return run_command(parser, argv, share)
