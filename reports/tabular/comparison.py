"""The main comparison, in the shape of Table 1 of the AgMTR paper."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from registry.results import ProtocolFacts, Result
from registry.storage import digest, slug
from reports.history import NO_HISTORY, History
from reports.output import unique_names
from reports.published import TABLE_OF
from reports.tabular.measures import Measure, figures
from reports.tabular.quoting import NOT_PUBLISHED, quoted_lines
from reports.tabular.rows import Row, creation_order, rows_of, spell
from reports.tabular.table import Column, Line, Table

INTERVALS = "Brackets hold 95 % bootstrap intervals over query images, which hold for these checkpoints only."


class Style(NamedTuple):
    """Whether tables show intervals, and whether they quote published figures."""

    intervals: bool = False
    published: bool = False


PLAIN = Style()


def table_key(facts: ProtocolFacts) -> str:
    """A digest that the results of one table share."""
    return digest([facts.benchmark, facts.definition, facts.data_hash, facts.changes, facts.validation])


def table_name(facts: ProtocolFacts) -> str:
    """Returns the file name of the table that such results go into, while it is the newest with that name."""
    return slug("-".join([facts.benchmark, *["validation"] * facts.validation, *spell(facts.changes)]))


def by_table(results: Iterable[Result], history: History = NO_HISTORY) -> dict[str, list[Result]]:
    """Returns the results of each benchmark, data and set of rules, by their table's file name."""
    groups = defaultdict(list)
    for result in sorted(results, key=creation_order):
        groups[table_key(result.protocol)].append(result)
    names = unique_names(
        {key: table_name(group[0].protocol) for key, group in groups.items()},
        {key: max(map(history.last_used, group)) for key, group in groups.items()},
    )
    return {names[key]: group for key, group in groups.items()}


def tables_of(results: Iterable[Result], style: Style = PLAIN, history: History = NO_HISTORY) -> list[Table]:
    """One table for each benchmark, data and set of rules."""
    return [_table(name, group, style, history) for name, group in by_table(results, history).items()]


def describe_data(facts: ProtocolFacts) -> str:
    """What the scores were measured on, in a way that cannot be mistaken for the benchmark unless it is that."""
    if facts.validation:
        images = "generated scenes" if facts.data == "generated" else "training images"
        return f"held-out base classes of {facts.title} ({images}; not test scores)"
    if facts.data == "generated":
        return f"{facts.title} (generated scenes, not real imagery)"
    if facts.definition:
        return f"{facts.title} ({facts.images:,} test images; a user's protocol)"
    if facts.data == "other":
        return f"{facts.images:,} images under the {facts.title} protocol (not comparable with published scores)"
    return facts.title


def _table(name: str, results: Sequence[Result], style: Style, history: History) -> Table:
    facts, rows = results[0].protocol, rows_of(results, history)
    spread = style.intervals and any(row.averaged() for row in rows)
    columns: dict[Measure, Column] = {}
    for shots in sorted({result.protocol.shots for result in results}):
        measure, column = partial(Measure, facts.benchmark, shots), partial(Column, f"{shots}-shot")
        columns |= {measure("miou", fold): column(f"Fold-{fold}") for fold in range(facts.folds)}
        columns |= {measure(): column("Mean"), **({measure("spread"): column("Seed SD", 0)} if spread else {})}
        columns[measure("fb_iou")] = column("FB-IoU")
    samples = [row.sample() for row in rows]
    shared = len(set(samples)) == 1
    sources = [partial(Row.figure, row, intervals=style.intervals) for row in rows]
    lines = [
        Line((row.backbone, row.label), found, row.notes() + row.averaged() + [sample] * (not shared))
        for row, sample, found in zip(rows, samples, figures(sources, list(columns), []), strict=True)
    ]
    if style.published and facts.benchmark in TABLE_OF and not facts.definition:
        lines += quoted_lines(TABLE_OF[facts.benchmark], lines, list(columns), results)
    caption = [f"mIoU and FB-IoU (%) on {describe_data(facts)}.", *samples[:shared]]
    caption += [f"Changed rules: {', '.join(spell(facts.changes))}."] if facts.changes else []
    caption += [NOT_PUBLISHED] if style.published and not lines[-1].block else []
    caption += [INTERVALS] if style.intervals else []
    headers = ("Backbone", "Method")
    return Table(name, " ".join(caption), table_key(facts), headers, list(columns.values()), lines, grouped=True)
