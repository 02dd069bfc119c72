"""Lists the trainings and the results of an output folder by name, with their state and their files."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from protocols.arguments import new_parser, run_command
from registry import UserError
from reports.formats.terminal import aligned
from reports.frame import format_settings

if TYPE_CHECKING:
    from protocols.outputs.runs import Run

HEADER = ["", "Protocol", "Fold", "Seeds", "State", "Path"]


def listing(folder: str | Path = "runs") -> str:
    """Returns a paragraph for each run, and one for the unfinished work. Damaged files are named on stderr."""
    from protocols.outputs.runs import read_runs, unfinished_trainings

    out, errors = Path(folder), list[str]()
    paragraphs = [_paragraph(run) for run in sorted(read_runs(out, errors), key=lambda run: run.name.casefold())]
    unfinished = [
        ["training", each.protocol, each.fold, "", f"unfinished, at step {each.step:,}", str(each.folder)]
        for each in unfinished_trainings(out, errors)
    ]
    unfinished += [["result", "", "", "", "unfinished", str(file)] for file in sorted(out.glob("progress/*.json"))]
    if unfinished:
        paragraphs.append(_table("Under way or stopped. The command that started it goes on from here.", unfinished))
    if not paragraphs:
        raise UserError(" ".join([f"{out} holds no training or result. Give the --out folder of a run.", *errors]))
    for error in errors:
        print(f"Left out: {error}", file=sys.stderr)
    return "\n\n".join(paragraphs)


def _paragraph(run: "Run") -> str:
    model = run.model
    facts = [model.method, f"recipe {model.recipe}" * bool(model.recipe), *format_settings(model.changes)]
    facts += [f"from {model.source}" * bool(model.source), "--validate" * model.validation]
    name = f"{run.given_name} ({run.default_name})" if run.given_name else run.default_name
    return _table(f"{name}: {', '.join(filter(None, facts))}", list(_rows(run)))


def _rows(run: "Run") -> Iterator[list[str]]:
    for path, header, fold in sorted(run.trainings, key=lambda training: training.path):
        yield ["training", header.purpose, "" if fold is None else str(fold), str(header.seed), "finished", str(path)]
    for path, result in sorted(run.results.items()):
        facts, partial = result.protocol, ", partial" * result.partial
        rules = format_settings({f"protocol.{rule}": value for rule, value in facts.changes.items()})
        state = f"mIoU {result.scores.miou:.2f} in {len(result.counts):,} episodes{partial}"
        seeds = f"{result.model.train_seed}, {facts.seed}"
        yield ["result", " ".join([facts.name, *rules]), str(facts.fold), seeds, state, str(path)]


def _table(title: str, rows: list[list[str]]) -> str:
    return "\n  ".join([title, *aligned([HEADER], rows, len(HEADER))])


def main(argv: Sequence[str] | None = None, program: str = "fssbench ls") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("folder", nargs="?", help="a run's --out folder (default: runs)")
    return run_command(parser, argv, lambda **given: print(listing(**given)))
