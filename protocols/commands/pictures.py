"""Draws the episodes that you choose, such as those where the first run beats the others by most."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from protocols.arguments import MANY, add_options, new_parser, run_command
from protocols.options import Options
from registry import UserError
from registry.errors import unknown
from registry.examples import Examples, Selection, examples_path, selection_path
from registry.results import Result
from registry.storage import slug
from reports.figures import selection
from reports.figures.selection import Candidate, Pick
from reports.folder import read_folder
from reports.frame import table_key
from reports.tabular.comparison import rows_by_table
from reports.tabular.lookup import names_of, one_row, rows_called
from reports.tabular.rows import Row, row_name
from reports.tabular.variants import shortened

MAX_EPISODES = 12
OPTIONS = ("data", "folds", "device")
PICKS = {"gap": "where {} leads by most", "best": "where {} does best", "worst": "where {} does worst"}


def pictures(
    folder: str | Path,
    runs: Sequence[str],
    *,
    pick: Pick | None = None,
    count: int = 6,
    numbers: Sequence[int] = (),
    classes: Sequence[str] = (),
    per_class: bool = False,
    table: str = "",
    shots: int = 0,
    files: Sequence[str] = (),
    figure: str = "",
    **options: Any,
) -> Path:
    """Predicts the chosen episodes again where their pictures are not saved, draws them, and returns the PNG file.

    Args:
        folder: A run's output folder.
        runs: A row of the figure each: a run's `--name`, a method, or a row's whole label.
        pick: What the episodes are chosen for; by default `gap`, or `best` for one run.
        count: How many to pick.
        numbers: The episodes' numbers within one fold, in place of a pick.
        classes: The only classes to pick from.
        per_class: Whether to pick at most one episode of each class.
        table: The main table that holds the runs, if several do.
        shots: K; by default, the first run's smallest.
        files: The protocol's YAML file, and the methods' Python files, if the user's own have moved.
        figure: The end of the figure's name; by default, the pick.
        **options: `data`, `folds` and `device`, as `run` takes them.
    """
    from reports.figures.drawing import chosen_name, write_figures

    given, pick = Options.among(OPTIONS, options), pick or ("gap" if len(runs) > 1 else "best")
    if not 0 < (len(numbers) or count) <= MAX_EPISODES:
        raise UserError(f"A figure shows from 1 to {MAX_EPISODES} episodes. Change --count or --numbers.")
    if pick == "gap" and len(runs) < 2:
        raise UserError("A gap lies between two runs. Name another, or use --pick best.")
    records = read_folder(folder := Path(folder))
    table, rows = _rows(rows_by_table(records.results, records.history), runs, table)
    shots = shots or min(result.protocol.shots for result in rows[0].results)
    shared = selection.of_classes(selection.shared_episodes(rows, shots, given.folds), classes)
    labels = [row_name(row, rows) for row in shortened(rows)]
    if numbers:
        chosen, how = selection.numbered(shared, numbers), "Episodes chosen by the authors"
    else:
        chosen = selection.picked(shared, pick, count, per_class=per_class)
        how = f"The {len(chosen)} of {len(shared):,} episodes {PICKS[pick].format(labels[0])}"
        how += ", at most one of a class," if per_class else ""
    _save_pictures(chosen, files, given.model_copy(update={"out": folder}))
    saved = Selection(
        name=slug(figure or ("numbers" if numbers else pick)),
        caption=how,
        numbers=tuple(episode.number for episode in chosen),
        rows={label: tuple(episode.results[at].identity for episode in chosen) for at, label in enumerate(labels)},
    )
    saved.save(selection_path(folder, table_key(rows[0].protocol), shots, saved.name))
    (drawn,) = write_figures(records, [], only=[chosen_name(table, shots, saved)])
    return drawn.png(folder)


def _rows(groups: Mapping[str, Sequence[Row]], runs: Sequence[str], table: str) -> tuple[str, list[Row]]:
    """Returns the name of the table that holds all the runs, and their rows."""
    if table and table not in groups:
        raise unknown("table", table, groups)
    everything = [row for name, rows in groups.items() if table in ("", name) for row in rows]
    for run in runs:
        if not rows_called(run, everything):
            raise unknown("run", run, names_of(everything))
    names = [table] if table else [name for name in groups if all(rows_called(run, groups[name]) for run in runs)]
    if len(names) != 1:
        remedy = f"Choose with --table: {', '.join(names)}." if names else "Run them with one protocol."
        raise UserError(f"{len(names)} tables hold all of those runs. {remedy}")
    rows = [one_row(run, rows_called(run, groups[names[0]])) for run in runs]
    if len({row.variant for row in rows}) < len(rows):
        raise UserError("Two of those names are the same run. Give each once.")
    return names[0], rows


def _save_pictures(chosen: Sequence[Candidate], files: Sequence[str], options: Options) -> None:
    """Adds the pictures that the results' example files lack. Every model is found before any is run."""
    results, wanted = dict[str, Result](), defaultdict(set)
    for episode in chosen:
        for result in episode.results:
            results[result.identity] = result
            wanted[result.identity].add(episode.number)
    for identity in results:
        if (path := examples_path(options.out, identity)).exists():
            wanted[identity] -= Examples.load(path).episodes.keys()
    if lacking := [result for identity, result in results.items() if wanted[identity]]:
        from protocols.commands.rescoring import job_of
        from protocols.jobs.examples import save_examples
        from protocols.runtime.device import Hardware

        for result, job in [(result, job_of(result, files, options)) for result in lacking]:
            save_examples(job, Hardware.of(job.options), result, wanted[result.identity])


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.commands.pictures") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("folder", help="a run's --out folder")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's --name, a method, or a row's whole label")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--pick", choices=get_args(Pick), help="by the first run's lead, or its IoU (default: gap)")
    how.add_argument("--numbers", type=int, metavar="N", help="these episodes of one fold", **MANY)
    parser.add_argument("--count", type=int, metavar="N", help="how many episodes to pick (default: 6)")
    parser.add_argument("--classes", metavar="NAME", help="pick from these classes only", **MANY)
    parser.add_argument("--per-class", action="store_true", help="pick at most one episode of each class")
    parser.add_argument("--table", metavar="NAME", help="the main table of the runs, if several hold them")
    parser.add_argument("--shots", type=int, metavar="K", help="(default: the first run's smallest)")
    parser.add_argument("--files", metavar="FILE", help="your YAML and .py files, if they have moved", **MANY)
    parser.add_argument("--figure", metavar="NAME", help="the end of the figure's name (default: the pick)")
    add_options(parser, OPTIONS, folds="pick from these folds only", data="the data's folder, if it has moved")
    return run_command(parser, argv, lambda **given: print(f"Figure: {pictures(**given)} and .pdf"))


if __name__ == "__main__":
    sys.exit(main())
