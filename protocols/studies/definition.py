"""The YAML file of a study, and the variants that it describes."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from protocols.studies import FILES
from registry import UserError
from registry.errors import unknown
from registry.records import Record
from registry.studies import Layout
from registry.yaml_files import read_record

MAX_ROWS = 1000


class Variant(Record):
    """A row of a study's table. A field that it leaves out is taken from the study.

    Attributes:
        cells: The texts that describe it, under the study's headers. `{method}` stands for its method.
        method: A registered name, or a Python file.
        shots: K, in place of the study's list.
        supports: How the supports are labelled.
        episode_factor: Scales the number of test episodes.
        set: Settings, as `--set` takes them.
    """

    cells: tuple[str, ...] = ()
    method: str | None = None
    shots: PositiveInt | None = None
    supports: Literal["dense", "bbox", "scribble"] | None = None
    episode_factor: PositiveFloat = 1.0
    set: dict[str, Any] = Field({})


class Study(Layout):
    """A table's layout, and how to fill it.

    Attributes:
        method: The method of the rows that name none.
        benchmarks: Each row runs on all of them.
        shots: Each row runs with each K; by default, that of the protocol that the user gives, else 1.
        set: Settings of every row.
        rows: The variants.
        sweep: Values of settings, or of a row's other keys. Each row is repeated for each combination.
    """

    method: str | None = None
    benchmarks: tuple[str, ...] = Field(("isaid",), min_length=1)
    shots: tuple[PositiveInt, ...] = ()
    set: dict[str, Any] = Field({})
    rows: tuple[Variant, ...] = ()
    sweep: dict[str, tuple[str, ...]] = Field({})

    def variants(self, method: str | None) -> list[Variant]:
        """Returns the rows, expanded by the sweep and with every field filled in. `method` replaces the study's."""
        if max(1, len(self.rows)) * prod(map(len, self.sweep.values())) not in range(1, MAX_ROWS + 1):
            raise UserError(f"A study needs from 1 to {MAX_ROWS:,} rows. Check the lists of its sweep.")
        variants = []
        for row, values in product(self.rows or [Variant()], product(*self.sweep.values())):
            swept = dict(zip(self.sweep, values, strict=True))
            keys = {key: swept.pop(key) for key in ("method", "shots", "supports", "episode_factor") if key in swept}
            if not (name := keys.get("method") or row.method or method or self.method):
                raise UserError("A row has no method. Give 'method', or pass --method.")
            labels = row.cells or ([_row_label(row, name)] if self._describes_rows else [])
            cells = [cell.replace("{method}", name) for cell in (*labels, *values)]
            if len(cells) != len(self.layout.headers):
                raise UserError(f"The row {cells} does not fit the headers {list(self.layout.headers)}. Correct one.")
            filled = {"cells": cells, "method": name, "set": self.set | row.set | swept}
            variants.append(Variant.parse(dict(row) | keys | filled))
        return variants

    @property
    def layout(self) -> Layout:
        """The table's layout. By default it has one header for the rows' labels and one for each key of the sweep."""
        headers = self.headers or (("Variant", *self.sweep) if self._describes_rows else tuple(self.sweep))
        return Layout(**{key: getattr(self, key) for key in Layout.model_fields} | {"headers": headers})

    @property
    def _describes_rows(self) -> bool:
        return bool(self.rows) or not self.sweep


def read_study(name: str) -> tuple[Path, Study]:
    """Returns the file and the content of a study: a built-in one by name, or a user's by path."""
    if name not in FILES and not name.lower().endswith((".yaml", ".yml")):
        raise unknown("study", name, FILES)
    file = FILES.get(name) or Path(name).expanduser()
    return file, read_record(Study, file)


def _row_label(row: Variant, method: str) -> str:
    return ", ".join([method, *(f"{key}={value}" for key, value in row.set.items())])
