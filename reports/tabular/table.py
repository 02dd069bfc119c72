"""The `Table` that every builder returns and every format renders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from string import ascii_lowercase
from typing import NamedTuple

from reports.markup import joined
from reports.tabular.estimates import Estimate

QUOTED = 3
"""The rank of a number that is quoted among measured ones."""


class Column(NamedTuple):
    """A column of numbers.

    Attributes:
        group: The heading that it shares with its neighbours, if any.
        title: Its own heading.
        better: 1 if higher is better, -1 if lower is, and 0 if it is not ranked.
        style: The format specification of its numbers.
    """

    group: str
    title: str
    better: int = 1
    style: str = ".2f"

    @property
    def full_title(self) -> str:
        """The group's heading and its own, for a format with one row of headings."""
        return f"{self.group} {self.title}".strip()


class Line(NamedTuple):
    """A row of a table.

    Attributes:
        labels: The text that describes it.
        values: One for each column; None leaves the cell empty.
        notes: Its footnotes.
        heading: What kind of row it is, if it is not our measurement. Such a row is never ranked.
        signed: Whether its values are differences, which show their sign.
        group: The title over it and its neighbours, where the user has grouped the rows.
        quoted: Where its values come from, if it is quoted among measured rows. Such a row is never ranked either.
        short: The same row as it is printed, where that has a shorter label than the CSV's.
    """

    labels: tuple[str, ...]
    values: Sequence[Estimate | None]
    notes: Sequence[str] = ()
    heading: str = ""
    signed: bool = False
    group: str = ""
    quoted: str = ""
    short: "Line | None" = None

    @property
    def measured(self) -> bool:
        """Whether it is our measurement."""
        return not (self.heading or self.quoted)

    @property
    def block(self) -> str:
        """The title of the block of rows that it is in, if any."""
        return self.heading or self.group


class Cell(NamedTuple):
    """A formatted number, with any bounds of its interval. Its rank is 1 if it is best, 2 if second, or `QUOTED`."""

    text: str = ""
    bounds: tuple[str, ...] = ()
    rank: int = 0

    @property
    def interval(self) -> str:
        """The bounds in brackets, after a space."""
        return f" [{', '.join(self.bounds)}]" if self.bounds else ""


@dataclass(frozen=True)
class Table:
    """Labelled rows of numbers.

    Attributes:
        name: Its file name, without an extension.
        caption: What was measured.
        key: A digest that identifies it, whatever its name.
        headers: The titles of the columns that hold the rows' labels.
        columns: The columns that hold their values.
        lines: The rows.
        grouped: Whether neighbours with the same first label form a group.
        ranked: Whether its rows were measured alike, so that a best one can be marked.
        label: Its LaTeX label, if not `tab:<name>`.
        rotated: Whether LaTeX turns the columns' titles on end.
        lead: The user's words, which the printed caption starts with.
        details: Whether it is printed with the notes, and with `caption` after any `lead`. Quotes are always marked.
    """

    name: str
    caption: str
    key: str
    headers: Sequence[str]
    columns: Sequence[Column]
    lines: Sequence[Line]
    grouped: bool = False
    ranked: bool = True
    label: str = ""
    rotated: bool = False
    lead: str = ""
    details: bool = True

    @cached_property
    def printed(self) -> "Table":
        """The table for readers: its labels are short, and the caption has the backbone and notes that rows share."""
        lines = [line.short or line for line in self.lines]
        if not self.details:
            lines = [line._replace(notes=[]) if line.measured else line for line in lines]
        ours, headers, grouped = [line for line in lines if line.measured], self.headers, self.grouped
        notes = dict.fromkeys(note for line in ours for note in line.notes)
        shared = [note for note in notes if all(note in line.notes for line in ours)]
        lines = [line._replace(notes=[note for note in line.notes if note not in shared]) for line in lines]
        caption = [self.caption, "For all measured rows:" if shared and len(ours) < len(lines) else "", *shared]
        if headers[0] == "Backbone" and len(headers) > 1 and len({line.labels[0] for line in lines}) == 1:
            name = lines[0].labels[0]
            if name not in self.caption:
                caption.insert(1, joined(["Backbone: ", name, "."], ""))
            lines, headers, grouped = [line._replace(labels=line.labels[1:]) for line in lines], headers[1:], False
        text = joined([self.lead, *caption]) if self.details or not self.lead else self.lead
        return replace(self, caption=text, lead="", headers=headers, lines=lines, grouped=grouped)

    @cached_property
    def footnotes(self) -> dict[str, str]:
        """The mark of each note: a, b, … z, aa, bb and so on."""
        notes = dict.fromkeys(note for line in self.lines for note in line.notes)
        return {note: ascii_lowercase[index % 26] * (1 + index // 26) for index, note in enumerate(notes)}

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each heading over the columns, and how many it spans; empty if there is none."""
        spans = [(group, len(list(columns))) for group, columns in groupby(self.columns, lambda column: column.group)]
        return spans if any(group for group, _ in spans) else []

    @cached_property
    def footnote_column(self) -> int:
        """The index of the label that carries footnote marks: the method's, or else the last."""
        return self.headers.index("Method") if "Method" in self.headers else len(self.headers) - 1

    def marks(self, line: Line) -> str:
        """Returns the footnote marks of a line, such as `a,c`."""
        return ",".join(sorted((self.footnotes[note] for note in set(line.notes)), key=lambda mark: (len(mark), mark)))

    def cells(self, line: Line) -> list[Cell]:
        """Returns a line's formatted values. Values that print alike share a rank."""
        cells = []
        for column, best, estimate in zip(self.columns, self._best_two, line.values, strict=True):
            if estimate is None:
                cells.append(Cell())
                continue
            style = "+" + column.style.lstrip("+") if line.signed else column.style
            text = estimate.typed or format(estimate.value, style)
            rank = best.index(text) + 1 if text in best and line.measured else QUOTED if line.quoted else 0
            cells.append(Cell(text, tuple(format(bound, style) for bound in estimate.interval or ()), rank))
        return cells

    @cached_property
    def _best_two(self) -> list[list[str]]:
        """Each column's best and second-best values as they are printed; none if the column is not ranked."""
        best = []
        for index, column in enumerate(self.columns):
            ours = [line.values[index] for line in self.lines if line.measured]
            texts = {format(estimate.value, column.style) for estimate in ours if estimate}
            ranked = self.ranked and column.better and len(texts) > 1
            best.append(sorted(texts, key=float, reverse=column.better > 0)[:2] if ranked else [])
        return best
