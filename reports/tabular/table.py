"""A table, whatever its subject and its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from string import ascii_lowercase
from typing import NamedTuple

from reports.tabular.estimates import Estimate


class Column(NamedTuple):
    """A column of figures.

    Attributes:
        group: The heading that it shares with its neighbours, if any.
        title: Its own.
        better: 1 if higher is better, -1 if lower is, and 0 if it is not ranked.
        style: The format of its figures.
    """

    group: str
    title: str
    better: int = 1
    style: str = ".2f"


class Line(NamedTuple):
    """A row.

    Attributes:
        labels: The text that describes it.
        figures: One for each column, or None.
        notes: Its footnotes.
        block: For a row that is not our measurement, the heading that says what it is. Such a row is never ranked.
        signed: Whether its figures are differences.
    """

    labels: tuple[str, ...]
    figures: Sequence[Estimate | None]
    notes: Sequence[str] = ()
    block: str = ""
    signed: bool = False


class Cell(NamedTuple):
    """A figure as it is shown: its text, its interval's bounds if it has them, and 1 if it is best or 2 if second."""

    text: str = ""
    bounds: tuple[str, ...] = ()
    rank: int = 0

    @property
    def interval(self) -> str:
        """The bounds in brackets, after a space."""
        return f" [{', '.join(self.bounds)}]" if self.bounds else ""


@dataclass(frozen=True)
class Table:
    """Labelled rows of figures.

    Attributes:
        name: Its file name, without an extension.
        caption: What was measured.
        key: What its results or its study's runs share.
        headers: The titles of the labels.
        columns: Those of the figures.
        lines: The rows.
        grouped: Whether neighbours with the same first label form a group.
        ranked: Whether its rows were measured alike, so that a best one can be marked.
    """

    name: str
    caption: str
    key: str
    headers: Sequence[str]
    columns: Sequence[Column]
    lines: Sequence[Line]
    grouped: bool = False
    ranked: bool = True

    @cached_property
    def footnotes(self) -> dict[str, str]:
        """The mark of each note: a, b, … z, aa, bb and so on."""
        notes = dict.fromkeys(note for line in self.lines for note in line.notes)
        return {note: ascii_lowercase[place % 26] * (1 + place // 26) for place, note in enumerate(notes)}

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each heading over the columns, and how many it spans; empty if there is none."""
        spans = [(group, len(list(columns))) for group, columns in groupby(self.columns, lambda column: column.group)]
        return spans if any(group for group, _ in spans) else []

    @cached_property
    def marked(self) -> int:
        """Which label carries a line's marks: the method's, or else the last."""
        return self.headers.index("Method") if "Method" in self.headers else len(self.headers) - 1

    def marks(self, line: Line) -> str:
        """The marks of a line's notes."""
        return ",".join(sorted((self.footnotes[note] for note in set(line.notes)), key=lambda mark: (len(mark), mark)))

    def cells(self, line: Line) -> list[Cell]:
        """A line's figures. Those that are shown as equal are ranked as equal."""
        cells = []
        for column, podium, figure in zip(self.columns, self._podiums, line.figures, strict=True):
            if figure is None:
                cells.append(Cell())
                continue
            style = "+" + column.style.lstrip("+") if line.signed else column.style
            text = format(figure.value, style)
            rank = podium.index(text) + 1 if text in podium and not line.block else 0
            cells.append(Cell(text, tuple(format(bound, style) for bound in figure.interval or ()), rank))
        return cells

    @cached_property
    def _podiums(self) -> list[list[str]]:
        podiums = []
        for place, column in enumerate(self.columns):
            ours = [
                figure for line in self.lines if column.better and not line.block and (figure := line.figures[place])
            ]
            texts = sorted({format(each.value, column.style) for each in ours}, key=float, reverse=column.better > 0)
            podiums.append(texts[:2] if self.ranked and len(texts) > 1 else [])
        return podiums
