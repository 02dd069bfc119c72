"""The main comparison table, in the shape of Table 1 of the AgMTR paper, whatever its format."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import NamedTuple

from registry.results import ProtocolFacts, Result
from registry.storage import digest, slug
from reports.rows import Row, rows_of, spell


class Line(NamedTuple):
    """A row as it is shown: its scores are text, empty where there is none, and `notes` are its footnotes."""

    backbone: str
    label: str
    scores: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Table:
    """Rows that were scored on the same data under the same rules.

    Attributes:
        name: Its file name, without an extension.
        caption: What was measured.
        key: The `table_key` of its results.
        shots: The column groups, such as `1-shot`.
        columns: The columns of each group.
        lines: The rows.
    """

    name: str
    caption: str
    key: str
    shots: list[str]
    columns: list[str]
    lines: list[Line]

    @property
    def footnotes(self) -> dict[str, str]:
        """The mark of each note: a, b, … z, aa, bb and so on."""
        notes = dict.fromkeys(note for line in self.lines for note in line.notes)
        return {note: ascii_lowercase[place % 26] * (1 + place // 26) for place, note in enumerate(notes)}

    def marks(self, line: Line) -> str:
        """The marks of a line's notes."""
        return ",".join(mark for note, mark in self.footnotes.items() if note in line.notes)


def table_key(facts: ProtocolFacts) -> str:
    """A digest that the results of one table share."""
    return digest([facts.benchmark, facts.definition, facts.data_hash, facts.changes, facts.validation])


def tables_of(results: Iterable[Result]) -> list[Table]:
    """One table for each benchmark, data and set of rules. The first to be run keeps the plain name."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: (result.provenance.created, result.identity)):
        groups[table_key(result.protocol)].append(result)
    tables: dict[str, Table] = {}
    for key, group in groups.items():
        facts = group[0].protocol
        name = slug("-".join([facts.benchmark, *["validation"] * facts.validation, *spell(facts.changes)]))
        name = f"{name}-{key[:8]}" if name in tables else name
        tables[name] = _table(name, group)
    return list(tables.values())


def _describe_data(facts: ProtocolFacts) -> str:
    """What the scores were measured on, in a way that cannot be mistaken for the benchmark unless it is that."""
    if facts.validation:
        images = "generated scenes" if facts.data == "generated" else "training images"
        return f"held-out base classes of {facts.title} ({images}; not test scores)"
    if facts.data == "generated":
        return f"{facts.title} (generated scenes, not real imagery)"
    if facts.data == "other":
        return f"{facts.images:,} images under the {facts.title} protocol (not comparable with published scores)"
    return facts.title


def _table(name: str, results: Sequence[Result]) -> Table:
    facts, rows = results[0].protocol, rows_of(results)
    shots = sorted({result.protocol.shots for result in results})
    samples = [_sample(row) for row in rows]
    shared = len(set(samples)) == 1
    lines = [
        Line(
            row.backbone,
            row.label,
            _scores(row, shots, facts.folds),
            row.notes() + _averaged(row) + [sample] * (not shared),
        )
        for row, sample in zip(rows, samples, strict=True)
    ]
    caption = f"mIoU and FB-IoU (%) on {_describe_data(facts)}."
    if shared:
        caption += f" {samples[0]}"
    if facts.changes:
        caption += f" Changed rules: {', '.join(spell(facts.changes))}."
    columns = [*(f"Fold-{fold}" for fold in range(facts.folds)), "Mean", "FB-IoU"]
    return Table(name, caption, table_key(facts), [f"{count}-shot" for count in shots], columns, lines)


def _sample(row: Row) -> str:
    seeds = row.seeds()
    draws = f"mean over seeds {seeds}" if " " in seeds else f"seed {seeds}"
    return f"{len(row.results[0].counts):,} episodes a fold, {draws}."


def _averaged(row: Row) -> list[str]:
    seeds = row.seeds(training=True)
    return [f"Mean over training seeds {seeds}."] if " " in seeds else []


def _scores(row: Row, shots: Sequence[int], folds: int) -> list[str]:
    scores = [
        score
        for count in shots
        for score in (
            *(row.fold_score(count, fold) for fold in range(folds)),
            row.mean(count),
            row.mean(count, "fb_iou"),
        )
    ]
    return ["" if score is None else f"{score:.2f}" for score in scores]
