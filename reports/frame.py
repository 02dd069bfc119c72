"""Results as pandas DataFrames, from which the CSVs are written and the tables are grouped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from registry.results import ProtocolFacts, Result
from registry.storage import digest

if TYPE_CHECKING:
    from pandas import DataFrame

KEY = ["method", "protocol", "fold", "seed", "train_seed"]
COLUMNS: dict[str, Callable[[Result], Any]] = {
    "method": lambda result: result.model.method,
    "protocol": lambda result: result.protocol.name,
    "fold": lambda result: result.protocol.fold,
    "seed": lambda result: result.protocol.seed,
    "train_seed": lambda result: result.model.train_seed,
    "episodes": lambda result: len(result.counts),
    "episodes_hash": lambda result: result.protocol.episodes_hash,
    "miou": lambda result: result.scores.miou,
    "miou_low": lambda result: result.scores.interval[0],
    "miou_high": lambda result: result.scores.interval[1],
    "fb_iou": lambda result: result.scores.fb_iou,
    "false_positive_share": lambda result: result.false_positive_share if result.protocol.absent else float("nan"),
    "partial": lambda result: result.partial,
    "eval_seconds": lambda result: result.provenance.eval_seconds,
    "backbone": lambda result: result.model.settings["backbone"],
    "recipe": lambda result: result.model.recipe,
    "changes": lambda result: _changes(result),
    "origin": lambda result: result.model.origin,
    "precision": lambda result: result.provenance.precision,
    "split": lambda result: "validation" if result.protocol.validation else "test",
    "data": lambda result: result.protocol.data,
    "data_hash": lambda result: result.protocol.data_hash,
    "code": lambda result: result.model.code,
    "weights_hash": lambda result: result.model.weights_hash,
    "device": lambda result: result.provenance.device,
    "created": lambda result: result.provenance.created,
    "variant": lambda result: _settings_digest(result),
    "identity": lambda result: result.identity,
    "benchmark": lambda result: result.protocol.benchmark,
    "shots": lambda result: result.protocol.shots,
    "supports": lambda result: result.protocol.supports,
    "table": lambda result: table_key(result.protocol),
}
"""What a result alone shows. `labelled_frame` refines `variant` and `table`, which also depend on the other results."""


def new_frame(rows: Iterable[Iterable[Any]], columns: Sequence[str]) -> "DataFrame":
    """Returns the rows as a DataFrame. A file name's bytes that are not UTF-8 become escapes, which Arrow can hold."""
    import pandas as pd  # takes longer to import than the rest of a command's start-up

    def storable(cell: Any) -> Any:
        return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell

    return pd.DataFrame([list(map(storable, row)) for row in rows], columns=list(map(storable, columns)))


def to_frame(results: Sequence[Result], columns: Sequence[str] = tuple(COLUMNS)) -> "DataFrame":
    """Returns a row for each result, indexed by its position in `results`."""
    return new_frame(([COLUMNS[name](result) for name in columns] for result in results), columns)


def class_frame(results: Sequence[Result]) -> "DataFrame":
    """Returns a row for each class of each result. The IoU is NaN for a class that drew no episode."""
    rows = []
    for result in results:
        key, scores = [COLUMNS[name](result) for name in KEY], result.scores
        for class_id, name in result.protocol.classes.items():
            drawn, iou = scores.class_episodes.get(class_id, 0), scores.class_iou.get(class_id, float("nan"))
            rows.append([*key, class_id, name, drawn, iou, result.protocol.data, result.identity])
    return new_frame(rows, [*KEY, "class_id", "class", "episodes", "iou", "data", "identity"])


def sorted_by(results: Sequence[Result], *columns: str) -> list[Result]:
    """Returns the results in the order of those columns, and then from the oldest to the newest."""
    order = [*columns, "created", "identity"]
    return [results[index] for index in to_frame(results, order).sort_values(order).index]


def grouped_by(results: Sequence[Result], *columns: str) -> dict[Any, list[Result]]:
    """Returns the results for each value of a column, or each tuple of values of several. Their order is kept."""
    groups = to_frame(results, columns).groupby(list(columns) if len(columns) > 1 else columns[0], sort=False)
    return {value: [results[index] for index in group.index] for value, group in groups}


def table_key(facts: ProtocolFacts) -> str:
    """Returns the digest that the results of one table share: of the benchmark, the data and the rules."""
    absent = ["absent"] if facts.absent else []
    return digest([facts.benchmark, facts.definition, facts.data_hash, facts.changes, facts.validation, *absent])


def format_settings(settings: Mapping[str, Any]) -> list[str]:
    """Returns each setting as `key=value`, the way `--set` takes it."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return value if isinstance(value, str) else str(value).lower()

    return [f"{key}={text(value)}" for key, value in sorted(settings.items())]


def _changes(result: Result) -> str:
    rules = {f"protocol.{key}": value for key, value in result.protocol.changes.items()}
    return " ".join(format_settings(result.model.changes | rules))


def _settings_digest(result: Result) -> str:
    """Returns a digest that results share if they differ only in their shots, folds, seeds and weights."""
    labels = {"title", "name", "class_names", "adapts", "curves"}
    model = result.model.model_dump(
        exclude={*labels, "train_seed", "weights_hash", "stages", "trained_for", "trained_on", "checkpoint"}
    )
    weak = [result.protocol.supports] if result.protocol.supports != "dense" else []
    # Users keep this digest as `variant` in results.csv, so its inputs, the empty string included, must not change.
    return digest([model, "", result.provenance.precision, len(result.counts), *weak])
