"""The study file: which results fill the rows of a study's table."""

from typing import Annotated, Literal

from pydantic import Field

from registry.records import Record
from registry.storage import Stored, slug

ColumnKind = Literal["folds", "mean", "fb_iou", "gain", "benchmarks", "similarity", "parameters", "macs", "fps"]
COST_COLUMNS = ("parameters", "macs", "fps")


class Layout(Record):
    """How a study's table and curve are laid out.

    Attributes:
        title: What it is about, for the caption.
        headers: The titles of the columns that describe a row.
        columns: What is shown for each benchmark and K.
        grouped: Whether rows that share their first cell form a group.
        curve: Whether to draw the scores over the number in each row's last cell.
        quotes: The published table that it reproduces, as `<paper>:<number>`. A number alone is one of `agmtr`.
    """

    title: str = ""
    headers: tuple[str, ...] = ()
    columns: tuple[ColumnKind, ...] = Field(("folds", "mean", "fb_iou"), min_length=1)
    grouped: bool = False
    curve: bool = False
    quotes: int | Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None

    @property
    def quoted_table(self) -> str:
        """The quoted table as `<paper>:<number>`, or an empty string."""
        return f"agmtr:{self.quotes}" if isinstance(self.quotes, int) else self.quotes or ""


class StudyRow(Record):
    """A row's cells, and the identities of its results and profiles."""

    cells: tuple[str, ...]
    results: tuple[str, ...]
    profiles: tuple[str, ...] = ()


class StudyRun(Stored):
    """One run of a study. Runs with the same `key` differ only in their folds and seeds, and fill one table."""

    name: str
    key: str
    created: str
    repeated: str  # when it was last run
    layout: Layout
    rows: tuple[StudyRow, ...]


def study_name(name: str) -> str:
    """Returns the file name of a study's table and curve, while it is the newest with that name."""
    return f"study-{slug(name)}"
