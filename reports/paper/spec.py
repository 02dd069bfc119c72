"""The YAML file that describes a paper's tables and figures. docs/paper.md is its manual."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from registry.records import Record
from registry.studies import ColumnKind
from reports.markup import Latex

MAX_ROWS = 200


def _text(value: Any) -> str:
    """Returns text as it is, and `{latex: …, text: …}` as `Latex`."""
    if isinstance(value, str):
        return value
    if not isinstance(value, dict) or "latex" not in value or not value.keys() <= {"latex", "text"}:
        raise ValueError("give text, in quotes if it holds a colon or brackets, or {latex: '…'}")
    source, text = value["latex"], value.get("text", value["latex"])
    if not (isinstance(source, str) and isinstance(text, str)) or not source.replace("\n", "").isprintable():
        raise ValueError("put LaTeX in single quotes, as double quotes change what follows a backslash")
    return Latex(text, source)


def _listed(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _matching(pattern: str, expected: str) -> PlainValidator:
    def checked(value: Any) -> str:
        if not (isinstance(value, str) and re.fullmatch(pattern, value)):
            raise ValueError(f"give {expected}")
        return value

    return PlainValidator(checked)


Text = Annotated[str, PlainValidator(_text)]
Key = Annotated[str, _matching(r"[A-Za-z0-9_:./+-]+", "a key of letters, digits and _:./+-")]
FileName = Annotated[str, _matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", "a name of up to 80 letters, digits, _ and -")]
Number = Annotated[str, _matching(r"[+-]?[0-9]{1,12}(\.[0-9]{1,12})?", "a number such as 49.58, or leave it out")]
Commas = BeforeValidator(_listed)


class RowSpec(Record):
    """A row: a run, numbers that are quoted, or just the title of a group.

    Attributes:
        run: A run's `--name`, a method, or a row's whole label.
        set: The settings that tell it from the run's other variants.
        backbone: As tables or timm name it.
        supports: The supports' labels.
        name: What to call it.
        cells: In place of the backbone and the name, a label for each of the table's headers.
        cite: BibTeX keys, or `none`. By default, those of the method that its name starts with.
        group: The title of the group that starts here.
        quoted: Where `scores` come from; or, without them, a published table such as `agmtr:1`.
        scores: The quoted numbers, by their column's title.
    """

    run: str = ""
    set: dict[str, Any] = Field({})
    backbone: str = ""
    supports: Literal["dense", "bbox", "scribble"] | None = None
    name: Text = ""
    cells: tuple[Text, ...] = ()
    cite: Annotated[tuple[Key, ...], Commas] = ()
    group: Text = ""
    quoted: Text = ""
    scores: dict[str, Number] = Field({})


class FloatSpec(Record):
    """What a table and a figure share.

    Attributes:
        caption: What its caption starts with.
        label: Its LaTeX label.
        details: Whether the rest of the caption, and any footnotes, say how it was measured.
    """

    caption: Text = ""
    label: Key | None = None
    details: bool = True


class TableSpec(FloatSpec):
    """A table.

    Attributes:
        sources: The tables in `tables/` that its rows come from; by default, the folder's only main table.
        rows: Without them, it is its source as it stands.
        headers: The titles over the rows' `cells`.
        columns: As in a study; or `classes` alone.
        shots: Each K to show; by default, all.
    """

    sources: Annotated[tuple[str, ...], Commas] = Field((), alias="from")
    rows: tuple[RowSpec, ...] = Field((), max_length=MAX_ROWS)
    headers: tuple[Text, ...] = ()
    columns: Annotated[tuple[Literal[ColumnKind, "classes"], ...], Commas] = ()
    shots: Annotated[tuple[PositiveInt, ...], Commas] = ()

    @model_validator(mode="after")
    def _needs_rows(self) -> Self:
        if not self.rows and (self.headers or self.columns or self.shots or len(self.sources) > 1):
            raise ValueError("list its rows, which headers, columns, shots and several sources need")
        if "classes" in self.columns and (len(self.columns) > 1 or len(self.sources) > 1):
            raise ValueError("give the column classes alone, and from one table")
        return self


class FigureSpec(FloatSpec):
    """A figure, whose `source` is its name in `figures/`, or a pattern with `*` that matches one."""

    source: str = Field(alias="from")


class PaperSpec(Record):
    """A paper's tables and figures by their file names, its own BibTeX file, and LaTeX for its preamble."""

    tables: dict[FileName, TableSpec] = Field({})
    figures: dict[FileName, FigureSpec] = Field({})
    bibliography: str = ""
    preamble: str = ""
