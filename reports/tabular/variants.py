"""Which rows are variants of another, and how labels do without the settings that tell no rows apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from registry.studies import StudyRun
from reports.tabular.rows import Row, labelled


def main_rows(rows: Sequence[Row], studies: Sequence[StudyRun] = ()) -> list[Row]:
    """Returns one table's rows without the variants, or all of them if there are only variants."""
    asked = [{identity for row in study.rows for identity in row.results} for study in studies]
    variants = {row.variant for family in _groups(rows, _family) for row in _variants(family, asked)}
    return [row for row in rows if row.variant not in variants] or list(rows)


def ablation_rows(rows: Sequence[Row], main: Sequence[Row]) -> list[Row]:
    """Returns the rows that are not among `main`, with the rows that they vary. The least changed come first."""
    kept = {row.variant for row in main}
    families = [family for family in _groups(rows, _family) if any(row.variant not in kept for row in family)]
    return [row for family in families for row in sorted(family, key=lambda row: len(row.changes))]


def least_changed(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows that do not merely add changed settings to those of another on the same backbone."""
    minimal = []
    for alike in _groups(rows, lambda row: row.backbone):
        kept: list[set[str]] = []
        for row in sorted(alike, key=lambda row: len(row.changes)):
            if not any(other < set(row.changes) for other in kept):
                kept.append(set(row.changes))
                minimal.append(row)
    return minimal


def shortened(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows with labels that hold only the settings in which rows of one title differ.

    The other settings become footnotes, of which one has those that all the rows share.
    """
    everywhere, shown, notes = shared_changes(rows), [], {}
    for alike in _groups(rows, lambda row: (row.backbone, row.title)):
        shared = shared_changes(alike)
        for row in alike:
            shown.append((row, [change for change in row.changes if change not in shared]))
            notes[row.variant] = settings_notes(shared, everywhere)
    short = {row.variant: replace(row, warnings=(*row.warnings, *notes[row.variant])) for row in labelled(shown)}
    return [short[row.variant] for row in rows]


def settings_notes(changes: Iterable[str], everywhere: Iterable[str]) -> list[str]:
    """Returns a note on the changed settings that all of a table's rows have, and one on the rest of `changes`."""
    parts = {"Changed settings:": sorted(everywhere), "With": sorted({*changes} - {*everywhere})}
    return [f"{start} {', '.join(settings)}." for start, settings in parts.items() if settings]


def _variants(family: Sequence[Row], studies: Sequence[set[str]]) -> Iterator[Row]:
    """Yields the rows that add changes to another's, or to what a study's rows share, and have no name of their own."""
    kept = {row.variant for row in least_changed(family)}
    for identities in studies:
        swept = [row for row in family if any(result.identity in identities for result in row.results)]
        shared = shared_changes(swept)
        kept -= {row.variant for row in swept if set(row.changes) != shared}
    names = [row.name for row in family]
    return (row for row in family if row.variant not in kept and not (row.name and names.count(row.name) == 1))


def _family(row: Row) -> Hashable:
    """Returns what a row shares with its variants."""
    return row.backbone, row.model.method, row.model.recipe, row.model.origin, row.protocol.supports


def shared_changes(rows: Sequence[Row]) -> set[str]:
    """Returns the changed settings that all of the rows have."""
    return set.intersection(*(set(row.changes) for row in rows)) if rows else set()


def _groups(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> Iterable[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups.values()
