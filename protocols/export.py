"""Writes a protocol's episodes for other code to segment. `score` then reads its masks."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import add_options, new_parser, run_command
from protocols.options import EPISODE_OPTIONS, Options
from registry import UserError
from registry.storage import write_text

FORMAT = 1
MASKS = (
    "A support's: 0 background, 1 target, 255 void. A prediction: the query's size, with 0, and 1 or 255 for target."
)


def export(protocol: str | Path, to: str | Path, **options: Any) -> Path:
    """Writes `episodes.json` and the supports' masks into the folder `to`, and returns that file.

    Args:
        protocol: Its name, or a YAML file.
        to: A new folder, or that of an earlier export.
        **options: `data`, `folds`, `seeds`, `episodes` and `settings`, as `run` takes them.
    """
    from protocols.evaluation.external import export_episodes
    from protocols.experiment import episode_lists

    lists, file = episode_lists(protocol, Options.among(EPISODE_OPTIONS, options)), Path(to) / "episodes.json"
    if file.exists() and not file.read_bytes().startswith(b'{\n "fssbench_export"'):
        raise UserError(f"{file} is not from an earlier export, and would be lost. Give another folder as --to.")
    episodes = [entry for fold, listed in lists for entry in export_episodes(fold, listed, file.parent)]
    header = {"fssbench_export": FORMAT, "masks": MASKS, "score_size": lists[0][0].protocol.rules.score_size}
    write_text(file, json.dumps(header | {"episodes": episodes}, indent=1) + "\n")
    return file


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.export") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("--protocol", required=True, metavar="NAME", help="such as isaid-1shot, or a YAML file")
    parser.add_argument("--to", required=True, metavar="FOLDER", help="where episodes.json and the support masks go")
    add_options(parser, EPISODE_OPTIONS, settings="a rule (protocol.min_area=1)")
    return run_command(parser, argv, lambda **given: print(f"Episodes: {export(**given)}"))


if __name__ == "__main__":
    sys.exit(main())
