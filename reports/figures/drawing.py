"""Decides which figures a results folder has, and writes them as PDF and PNG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from registry import UserError
from registry.examples import Examples, examples_path
from registry.results import Result
from registry.storage import slug
from reports.figures import charts, pictures
from reports.folder import Folder
from reports.output import locked_output
from reports.tabular.comparison import describe_data, rows_by_table
from reports.tabular.rows import Row, row_name
from reports.tabular.table import Table

# Names stay text: "$" starts no formula. TrueType fonts pass publishers' PDF checks.
STYLE = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": 9, "legend.frameon": False, "savefig.dpi": 150}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


class Drawing(NamedTuple):
    """What describes a figure.

    Attributes:
        name: Its file name, without an extension.
        caption: What it shows.
        result: The identity of the result whose best and worst episodes it shows, if it does.
        last: Whether it is so long that the report puts it after the others.
    """

    name: str
    caption: str
    result: str = ""
    last: bool = False

    def png(self, folder: Path) -> Path:
        """Returns its PNG file in that output folder."""
        return folder / "figures" / f"{self.name}.png"


Figures = Iterator[tuple[Drawing, Figure | None]]
"""Figures as they are drawn. One that has nothing to show is None."""


def write_figures(folder: Folder, tables: Sequence[Table], *, curves_only: bool = False) -> list[Drawing]:
    """Writes into `figures/` the curves of those tables that are studies, and the figures of all the folder's results.

    A file of example episodes that cannot be read is added to the folder's errors.
    """
    curved, drawn, files = {run.key for run in folder.studies if run.layout.curve}, [], {}
    curves = (
        (Drawing(table.name, table.caption), charts.curve_chart(table)) for table in tables if table.key in curved
    )
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout")
        for drawing, figure in chain(curves, () if curves_only else _result_figures(folder)):
            if figure is not None:
                for kind, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
                    figure.savefig(buffer := io.BytesIO(), format=kind, metadata=metadata)
                    files[f"figures/{drawing.name}.{kind}"] = buffer.getvalue()
                drawn.append(drawing)
    with locked_output(folder.path) as output:
        output.write(files)
    return drawn


def _result_figures(folder: Folder) -> Figures:
    for table, all_rows in rows_by_table(folder.results, folder.history).items():
        for shots in sorted({result.protocol.shots for row in all_rows for result in row.results}):
            rows, name = [row for row in all_rows if row.with_shots(shots)], f"{table}-{shots}shot"
            where = f"on {describe_data(rows[0].protocol)}, {shots}-shot"
            yield Drawing(f"{name}-classes", f"IoU by class {where}."), charts.class_chart(rows, shots)
            cost = charts.cost_chart(rows, shots, folder.profiles)
            yield Drawing(f"{name}-cost", f"Accuracy against cost {where}."), cost
            yield from _episode_figures(folder, rows, shots, name, where)


def _episode_figures(folder: Folder, rows: Sequence[Row], shots: int, name: str, where: str) -> Figures:
    """Yields each result's own pictures, and then a grid of the methods for each list of episodes."""
    grids: dict[tuple[str, str], tuple[Result, dict[str, Examples]]] = {}
    for row in rows:
        for result in sorted(row.with_shots(shots), key=lambda result: result.protocol.fold):
            if (examples := _examples(folder, result)) is None:
                continue
            facts, label = result.protocol, row_name(row, rows)
            _, methods = grids.setdefault((facts.episodes_hash, facts.supports), (result, {}))
            if len(methods) < charts.MAX_ROWS:
                methods.setdefault(label, examples)
            stem = f"{name}-fold{facts.fold}-{slug(result.model.method)}-{result.identity[:6]}"
            subject = f"{label} {where}, fold {facts.fold}"
            maps, extremes = pictures.activation_grid(result, examples), pictures.extremes_grid(result, examples)
            yield Drawing(f"{stem}-agents", f"Activation maps of {subject}.", last=True), maps
            yield Drawing(f"{stem}-extremes", f"The best and worst episodes of {subject}.", result.identity), extremes
    for (episodes_hash, supports), (result, methods) in grids.items():
        stem = f"{name}-fold{result.protocol.fold}-{supports}-{episodes_hash[:6]}"
        caption = f"The first episode of each class {where}, fold {result.protocol.fold}, with {supports} supports."
        yield Drawing(f"{stem}-grid", caption), pictures.qualitative_grid(result, methods)


def _examples(folder: Folder, result: Result) -> Examples | None:
    path = examples_path(folder.path, result.identity)
    try:
        return Examples.load(path) if path.exists() else None
    except UserError as error:
        folder.errors.append(str(error))
        return None
