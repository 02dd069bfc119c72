"""Builds the table that a user has described, from the results and from quoted numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from registry import UserError
from registry.errors import located, unknown
from registry.results import Result
from registry.studies import Layout
from reports.folder import Folder
from reports.frame import format_settings, grouped_by
from reports.markup import cited, joined
from reports.paper.spec import RowSpec, TableSpec
from reports.references import method_keys
from reports.tabular.comparison import Style, absent_note, class_columns, describe_data
from reports.tabular.costs import is_profile_of, latest_profiles
from reports.tabular.estimates import Estimate
from reports.tabular.lookup import names_of, one_row, rows_called
from reports.tabular.measures import Measure, fill_rows
from reports.tabular.published import published_tables
from reports.tabular.rows import Row
from reports.tabular.studies import Entry, layout_columns, speed_note
from reports.tabular.table import Column, Line, Table
from reports.tabular.variants import settings_notes, shared_changes


def described_table(
    name: str, spec: TableSpec, folder: Folder, groups: Mapping[str, Sequence[Row]], style: Style
) -> Table:
    """Returns the table of the spec's rows. `groups` holds the rows of each benchmark's table."""
    sources = [groups[source] for source in spec.sources]
    if len({rows[0].protocol.benchmark for rows in sources}) < len(sources):
        raise UserError("Two of the tables under from are of one benchmark. Keep one, or compare them in a study.")
    listed = dict(_listed(spec))
    entries = {}
    for number, row in listed.items():
        with located(f"row {number}"):
            if row.run:
                entries[number] = _entry(row, spec, sources, folder)
    if not entries:
        raise UserError("No row has a run. Give at least one, as it decides the columns.")
    measured = list(entries.values())
    rows = [row for entry in measured for row in entry.rows.values()]
    results = [result for row in rows for result in row.results]
    layout = Layout.parse({"columns": spec.columns} if spec.columns and "classes" not in spec.columns else {})
    columns = _class_columns(results) if "classes" in spec.columns else dict(layout_columns(layout, results))
    titles = [listed[number].group for number in entries]
    estimates = [partial(entry.estimate, intervals=style.intervals) for entry in measured]
    values = dict(zip(entries, fill_rows(estimates, list(columns), list(map(titles.index, titles))), strict=True))
    lines, everywhere = [], shared_changes(rows)
    for number, row in listed.items():
        with located(f"row {number}"):
            if entry := entries.get(number):
                # What the user chose the row by, the user's own label stands for.
                changes = {each for own in entry.rows.values() for each in own.changes if not _is_set(each, row)}
                notes = [*entry.notes(), *settings_notes(changes, everywhere)]
                lines.append(Line(entry.cells, values[number], notes, group=row.group))
            elif not row.scores and absent_note(results):
                raise UserError("Published scores are not of an -absent protocol. Quote them in another table.")
            else:
                lines.append(_quoted_line(row, spec, columns))
    data = dict.fromkeys(describe_data(result.protocol) for result in results)
    shots = {f"{result.protocol.shots}-shot." for result in results}
    subject = "IoU (%) of each class" if "classes" in spec.columns else "Scores (%)"
    caption = [f"{subject} on {'; '.join(data)}.", *(shots if len(shots) == 1 else ()), *style.caption(lines)]
    caption += [] if "classes" in spec.columns else absent_note(results)
    table = Table(
        name,
        " ".join([*caption, *speed_note(layout, measured)]),
        name,
        spec.headers or ("Backbone", "Method"),
        list(columns.values()),
        lines,
        grouped=not (spec.headers or any(line.group for line in lines)),
        rotated="classes" in spec.columns,
    )
    return with_citations(table, [row.cite for row in listed.values()])


def with_citations(table: Table, given: Sequence[Sequence[str]] = ()) -> Table:
    """Returns the table with the keys given for each line, or else those of the method that its label starts with.

    A method is cited once for each block and backbone.
    """
    column, seen, lines = table.footnote_column, set(), []

    def citing(line: Line, keys: Sequence[str]) -> Line:
        labels = tuple(cited(label, keys) if index == column else label for index, label in enumerate(line.labels))
        return line._replace(labels=labels, short=line.short and citing(line.short, keys))

    for line, keys in zip(table.lines, given or [()] * len(table.lines), strict=True):
        method = line.labels[column].partition(" (")[0]
        place = (line.block, line.labels[:column], method)
        known = method_keys(method) if place not in seen and not line.signed else []
        seen.add(place)
        lines.append(citing(line, [key for key in keys or known if key != "none"]))
    return replace(table, lines=lines)


def _listed(spec: TableSpec) -> Iterator[tuple[int, RowSpec]]:
    """Yields each row that is more than a group's title, with its number in the file and the group that it is in."""
    group = ""
    for number, row in enumerate(spec.rows, 1):
        group = row.group or group
        if row.model_fields_set == {"group"}:
            continue
        if bool(row.run) == bool(row.quoted) or (row.run and row.scores):
            raise UserError(f"Row {number} needs either run, or quoted with the source of its numbers. Give one.")
        yield number, row.model_copy(update={"group": group})


def _entry(row: RowSpec, spec: TableSpec, sources: Sequence[Sequence[Row]], folder: Folder) -> Entry:
    """Returns the run that a row stands for, on each benchmark that has it."""
    everything = [each for rows in sources for each in rows]
    if not (called := rows_called(row.run, everything)):
        raise unknown("run", row.run, names_of(everything))
    # A variant of a named run has no name of its own, and a label names just one of a method's rows.
    methods = {each.model.method for each in called} if row.set or row.backbone or row.supports else set()
    fitting = [
        [each for each in rows_called(row.run, rows) if _fits(each, row)]
        or [each for each in rows if each.model.method in methods and not each.name and _fits(each, row)]
        for rows in sources
    ]
    if not (found := [one_row(row.run, rows) for rows in fitting if rows]):
        choices = "; ".join(f"{each.label} on {each.backbone}" for each in everything if each.model.method in methods)
        raise UserError(f"No '{row.run}' has that set, backbone and supports. There are: {choices}.")
    rows = {
        key: replace(each, results=tuple(results))
        for each in found
        for key, results in grouped_by(each.results, "benchmark", "shots").items()
        if key[1] in spec.shots or not spec.shots
    }
    if not rows:
        raise UserError(f"'{row.run}' has no result with those shots. Run it, or change shots.")
    costs = latest_profiles(folder.profiles)
    profiles = {key: cost for key, each in rows.items() for cost in costs if is_profile_of(cost, each.results[0])}
    chosen = ", ".join(change for change in found[0].changes if _is_set(change, row))
    name = row.name or (f"{found[0].title} ({chosen})" if chosen else found[0].title)
    return Entry(_cells(row, spec, " / ".join(dict.fromkeys(each.backbone for each in found)), name), rows, profiles)


def _fits(row: Row, spec: RowSpec) -> bool:
    model = row.model
    actual = model.settings | {f"test.{key}": value for key, value in model.settings.items()}
    actual |= {f"train.{key}": value for stage in model.stages.values() for key, value in stage.items()} | model.changes
    return (
        all(key in actual and _written(value) == _written(actual[key]) for key, value in spec.set.items())
        and spec.backbone in ("", row.backbone, model.settings["backbone"])
        and spec.supports in (None, row.protocol.supports)
    )


def _written(value: object) -> list[float | str]:
    """Returns a setting's value in a form that is the same for `1e-4` and `0.0001`, or for `no` and `False`."""
    parts: list[float | str] = []
    for part in format_settings({"": value})[0][1:].lower().split(","):
        try:
            parts.append(float(part))
        except ValueError:
            parts.append({"yes": "true", "no": "false"}.get(part.strip(), part.strip()))
    return parts


def _is_set(change: str, row: RowSpec) -> bool:
    return change.partition("=")[0] in row.set


def _cells(row: RowSpec, spec: TableSpec, backbone: str, name: str) -> tuple[str, ...]:
    cells = row.cells or (backbone, name)[-(len(spec.headers) or 2) :]
    if len(cells) != (len(spec.headers) or 2) or not all(map(len, cells[-1:])):
        raise UserError("Its labels do not fit the headers. Give it a name, or cells with one label for each header.")
    return cells


def _class_columns(results: Sequence[Result]) -> dict[Measure, Column]:
    if len({result.protocol.shots for result in results}) > 1:
        raise UserError("A table of classes shows one K. Choose it, as in shots: 1.")
    return class_columns(results)


def _quoted_line(row: RowSpec, spec: TableSpec, columns: Mapping[Measure, Column]) -> Line:
    titles = [column.full_title for column in columns.values()]
    source, backbone = row.quoted, row.backbone or "–"
    if row.scores:
        for title in row.scores:
            if title not in titles:
                raise unknown("column", title, titles)
            if titles.count(title) > 1:
                raise UserError(f"Two columns are called '{title}'. Show one of them.")
        values = [Estimate(float(text), typed=text) if (text := row.scores.get(title)) else None for title in titles]
    elif paper := published_tables().get(row.quoted):
        wanted = {label.lower() for label in (row.name, row.backbone) if label}
        found = [labels for labels in paper.rows if wanted <= {label.lower() for label in labels}]
        if len(found) != 1:
            choices = "; ".join(", ".join(labels) for labels in found or paper.rows)
            raise UserError(f"Give the name and the backbone of one row of {row.quoted}: {choices}.")
        (values,) = fill_rows([paper.rows[found[0]].get], list(columns), [0])
        if not any(values):
            raise UserError(f"{row.quoted} has no figure for these columns. Give scores, or quote another table.")
        source, backbone = f"Table {paper.number} of {paper.source}", found[0][0] if len(found[0]) > 1 else backbone
    else:
        raise UserError(f"Give its scores, or quote one of: {', '.join(published_tables())}.")
    note = joined(["Quoted from ", source, ", not measured here and not ranked."], "")
    return Line(_cells(row, spec, backbone, row.name), values, [note], group=row.group, quoted=note)
