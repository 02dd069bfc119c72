"""Tables and results as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from registry.profiles import Profile
from registry.results import Result
from reports.history import NO_HISTORY, History
from reports.tabular.comparison import by_table
from reports.tabular.rows import rows_of, spell
from reports.tabular.table import Table

KEY = ("method", "protocol", "fold", "seed", "train_seed")


class _Number(str):
    """A figure, whose sign starts no formula."""


def as_csv(table: Table) -> str:
    """One header row, and the notes and the data spelled out in each row. An interval has two columns of its own."""
    cells = [table.cells(line) for line in table.lines]
    widths = [3 if any(cell.bounds for cell in column) else 1 for column in zip(*cells, strict=True)]
    titles = [
        f"{column.group} {column.title}{end}".strip()
        for column, width in zip(table.columns, widths, strict=True)
        for end in ("", " low", " high")[:width]
    ]
    rows = (
        [
            *line.labels,
            *(
                _Number(text)
                for cell, width in zip(row, widths, strict=True)
                for text in (cell.text, *cell.bounds, "", "")[:width]
            ),
            " ".join(line.notes),
            line.block or table.caption,
        ]
        for line, row in zip(table.lines, cells, strict=True)
    )
    return _csv([*table.headers, *titles, "Notes", "Measured"], rows)


def components_csv(profiles: Sequence[Profile]) -> str:
    """A row for each component of each profile."""
    rows = (
        [each.method, each.settings["backbone"], " ".join(spell(each.changes)), each.size, each.shots, name,
         cost.parameters, cost.learnable, cost.macs, cost.flops, each.identity]
        for each in profiles
        for name, cost in each.components.items()
    )  # fmt: skip
    header = ["method", "backbone", "changes", "size", "shots", "component", "parameters", "learnable", "macs", "flops"]
    return _csv([*header, "identity"], rows)


def results_csv(results: Sequence[Result], history: History = NO_HISTORY) -> str:
    """A row for each run, fold and seed. Rows with the same `variant` are the same model."""
    models = [row for group in by_table(results).values() for row in rows_of(group, history)]
    models.sort(key=lambda row: not row.warnings)  # a result that two rows share counts for the current one
    variants = {result.identity: row.variant for row in models for result in row.results}
    rows = [_result_row(result, variants[result.identity]) for result in _ordered(results)]
    return _csv(list(rows[0]), (row.values() for row in rows))


def classes_csv(results: Sequence[Result]) -> str:
    """A row for each class of each result; the IoU is empty for a class that drew no episode."""
    rows = (
        [*_key(result), label, name, result.scores.class_episodes.get(label, 0),
         _percent(result.scores.class_iou.get(label)), result.protocol.data, result.identity]
        for result in _ordered(results)
        for label, name in result.protocol.classes.items()
    )  # fmt: skip
    return _csv([*KEY, "class_id", "class", "episodes", "iou", "data", "identity"], rows)


def _key(result: Result) -> tuple[str, str, int, int, int]:
    return (
        result.model.method,
        result.protocol.name,
        result.protocol.fold,
        result.protocol.seed,
        result.model.train_seed,
    )


def _ordered(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: (_key(result), result.provenance.created, result.identity))


def _result_row(result: Result, variant: str) -> dict[str, Any]:
    model, facts, scores = result.model, result.protocol, result.scores
    rules = {f"protocol.{key}": value for key, value in facts.changes.items()}
    return dict(zip(KEY, _key(result), strict=True)) | {
        "episodes": len(result.counts),
        "episodes_hash": facts.episodes_hash,
        "miou": _percent(scores.miou),
        "miou_low": _percent(scores.interval[0]),
        "miou_high": _percent(scores.interval[1]),
        "fb_iou": _percent(scores.fb_iou),
        "partial": str(result.partial).lower(),
        "eval_seconds": result.provenance.eval_seconds,
        "backbone": model.settings["backbone"],
        "recipe": model.recipe,
        "changes": " ".join(spell(model.changes | rules)),
        "origin": model.origin,
        "precision": result.provenance.precision,
        "split": "validation" if facts.validation else "test",
        "data": facts.data,
        "data_hash": facts.data_hash,
        "code": model.code,
        "weights_hash": model.weights_hash,
        "device": result.provenance.device,
        "created": result.provenance.created,
        "variant": variant,
        "identity": result.identity,
    }


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (header, *rows))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """Keeps a spreadsheet from reading text as a formula."""
    return f"'{cell}" if type(cell) is str and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
