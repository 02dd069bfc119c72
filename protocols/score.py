"""Scores a folder of masks that other code made for exported episodes, into the same tables as any method."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import add_options, new_parser, run_command
from protocols.options import EPISODE_OPTIONS, Options
from protocols.run import check_output, tabulate
from registry import UserError
from registry.results import Result

OPTIONS = (*EPISODE_OPTIONS, "backbone", "out")


def score(protocol: str | Path, masks: str | Path, name: str, *, show: bool = False, **options: Any) -> list[Result]:
    """Writes a result for each fold and seed, once every mask has been read, and rewrites the tables.

    Args:
        protocol: Its name, or a YAML file.
        masks: The folder in which each episode's `prediction` lies.
        name: The model's name in tables.
        show: Whether to print the scores.
        **options: The options of the export, with `out`, and `backbone` for the tables to group by.
    """
    from protocols.evaluation import external
    from protocols.evaluation.results import now, save_invocation
    from protocols.experiment import episode_lists

    given, folder, started = Options.among(OPTIONS, options), Path(masks), now()
    if not name.strip():
        raise UserError("--name is empty. Give the model's name for the tables.")
    lists = episode_lists(protocol, given)
    check_output(given, [fold.facts(episodes) for fold, episodes in lists])
    for fold, episodes in lists:
        external.check_present(fold, episodes, folder)
    counts = [(fold, episodes, *external.count_masks(fold, episodes, folder)) for fold, episodes in lists]
    results = [external.save_external_result(given, name, folder, *fold_counts) for fold_counts in counts]

    def masks_of(result: Result) -> Path:
        return folder / external.mask_folder(result.protocol.name, result.protocol.fold, result.protocol.seed)

    save_invocation(given.out, started, results, str(folder), masks_of)
    tabulate(results, given, show=show)
    return results


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.score") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("--protocol", required=True, metavar="NAME", help="as in the export")
    parser.add_argument("--masks", required=True, metavar="FOLDER", help="holds the mask of each episode")
    parser.add_argument("--name", required=True, help="the model's name in tables")
    add_options(parser, OPTIONS, settings="a rule, as in the export", backbone="the name by which tables group the row")
    return run_command(parser, argv, lambda **given: score(**given, show=True))


if __name__ == "__main__":
    sys.exit(main())
