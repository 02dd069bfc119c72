"""Decides which figures a results folder has, and writes them as PDF and PNG."""

import io
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import matplotlib
from matplotlib.figure import Figure

from registry import UserError
from registry.examples import Examples, Selection, examples_path, selection_path
from registry.results import Result
from registry.storage import Stored, slug
from reports.figures import charts, pictures
from reports.folder import Folder
from reports.frame import sorted_by, table_key
from reports.output import locked_output
from reports.tabular.comparison import describe_data, rows_by_table
from reports.tabular.rows import Row, row_name
from reports.tabular.table import Table
from reports.tabular.variants import main_rows, shortened

Kind = TypeVar("Kind", bound=Stored)

# Names stay text: "$" starts no formula. TrueType fonts pass publishers' PDF checks.
STYLE: dict[str, object] = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": 8, "savefig.dpi": 200}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
STYLE |= {"savefig.bbox": "tight", "savefig.pad_inches": 0.04}  # the file grows to hold every label


class Drawing(NamedTuple):
    """A figure that can be drawn.

    Attributes:
        name: Its file name, without an extension.
        caption: What it shows.
        draw: Draws it.
        chief: Whether a paper that describes no figures gets it.
        result: The identity of the result whose best and worst episodes it shows, if it does.
        last: Whether it is so long that the report puts it after the others.
    """

    name: str
    caption: str
    draw: Callable[[], Figure]
    chief: bool = False
    result: str = ""
    last: bool = False

    def png(self, folder: Path) -> Path:
        """Returns its PNG file in that output folder."""
        return folder / "figures" / f"{self.name}.png"


def write_figures(
    folder: Folder, tables: Sequence[Table], *, curves_only: bool = False, only: Collection[str] = ()
) -> list[Drawing]:
    """Writes into `figures/` what `all_figures` returns, or just the curves, or `only` those with these names."""
    drawings = _curves(folder, tables) if curves_only else all_figures(folder, tables)
    drawn = [drawing for drawing in drawings if drawing.name in only or not only]
    files = {f"figures/{each.name}.{kind}": content for each in drawn for kind, content in rendered(each).items()}
    with locked_output(folder.path) as output:
        output.write(files)
    return drawn


def all_figures(folder: Folder, tables: Sequence[Table]) -> list[Drawing]:
    """Returns the curves of those tables that are studies, and the figures of all the folder's results.

    A file of example episodes that cannot be read is added to the folder's errors.
    """
    return [*_curves(folder, tables), *_result_figures(folder)]


def rendered(drawing: Drawing, kinds: Sequence[str] = ("png", "pdf")) -> dict[str, bytes]:
    """Returns a figure's files, by their extension."""
    files = {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout")
        figure = drawing.draw()
        for kind in kinds:
            figure.savefig(
                buffer := io.BytesIO(), format=kind, metadata={"CreationDate": None} if kind == "pdf" else {}
            )
            files[kind] = buffer.getvalue()
    return files


def chosen_name(table: str, shots: int, selection: Selection) -> str:
    """Returns the name of the figure of episodes that a user chose."""
    return f"{table}-{shots}shot-chosen-{slug(selection.name)}"


def _curves(folder: Folder, tables: Sequence[Table]) -> list[Drawing]:
    curved = {run.key for run in folder.studies if run.layout.curve}
    shown = [table for table in tables if table.key in curved]
    return [Drawing(table.name, table.caption, partial(charts.curve_chart, table), chief=True) for table in shown]


def _result_figures(folder: Folder) -> Iterator[Drawing]:
    for table, all_rows in rows_by_table(folder.results, folder.history).items():
        for shots in sorted({result.protocol.shots for row in all_rows for result in row.results}):
            rows, name = [row for row in all_rows if row.with_shots(shots)], f"{table}-{shots}shot"
            where, main = f"on {describe_data(rows[0].protocol)}, {shots}-shot", main_rows(rows, folder.studies)
            classes = partial(charts.class_chart, shortened(main), shots)
            yield Drawing(f"{name}-classes", f"IoU by class {where}.", classes, chief=True)
            if pairs := charts.profiled_rows(shortened(rows), shots, folder.profiles):
                cost = partial(charts.cost_chart, pairs, shots)
                yield Drawing(f"{name}-cost", f"Accuracy against cost {where}.", cost, chief=True)
            yield from _training_figures(shortened(rows), shots, name, where)
            yield from _chosen_figures(folder, table, rows, shots, where)
            yield from _episode_figures(folder, shortened(rows), shortened(main), shots, name, where)


def _training_figures(rows: Sequence[Row], shots: int, name: str, where: str) -> Iterator[Drawing]:
    """Yields the curves of each row whose trainings recorded any. Rows that share their weights share a figure."""
    drawn = set[str]()
    for row in rows:
        trained = {result.model.weights_hash: result for result in row.with_shots(shots) if result.model.curves}
        if trained.keys() - drawn:
            drawn |= trained.keys()
            results = sorted_by(list(trained.values()), "fold", "train_seed")
            stem = f"{name}-{slug(results[0].model.method)}-{results[0].identity[:6]}-training"
            yield Drawing(stem, f"Training of {row_name(row, rows)} {where}.", partial(charts.training_chart, results))


def _chosen_figures(folder: Folder, table: str, rows: Sequence[Row], shots: int, where: str) -> Iterator[Drawing]:
    """Yields a figure for each of the user's selections whose results and pictures are still there."""
    results = {result.identity: result for row in rows for result in row.results}
    pattern = selection_path(folder.path, table_key(rows[0].protocol), shots, "*")
    for file in sorted(pattern.parent.glob(pattern.name)):
        if (chosen := _load(Selection, file, folder)) is None:
            continue
        needed = {identity for row in chosen.rows.values() for identity in row}
        saved = {
            identity: (results[identity], examples)
            for identity in needed & results.keys()
            if (examples := _load(Examples, examples_path(folder.path, identity), folder))
        }
        cells = [cell for row in chosen.rows.values() for cell in zip(row, chosen.numbers, strict=True)]
        if all(identity in saved and number in saved[identity][1].episodes for identity, number in cells):
            shown = {label: [saved[identity] for identity in row] for label, row in chosen.rows.items()}
            caption = f"{chosen.caption} {where}. Each prediction shows its IoU."
            draw = partial(pictures.chosen_grid, shown, chosen.numbers)
            yield Drawing(chosen_name(table, shots, chosen), caption, draw, chief=True)


def _episode_figures(
    folder: Folder, rows: Sequence[Row], main: Sequence[Row], shots: int, name: str, where: str
) -> Iterator[Drawing]:
    """Yields each result's own pictures, and then a grid of the main table's rows for each list of episodes."""
    grids: dict[tuple[str, str], tuple[Result, dict[str, Examples]]] = {}
    in_grid = {row.variant: row_name(row, main) for row in main}
    for row in rows:
        for result in sorted(row.with_shots(shots), key=lambda result: result.protocol.fold):
            if (examples := _load(Examples, examples_path(folder.path, result.identity), folder)) is None:
                continue
            facts = result.protocol
            if row.variant in in_grid:
                _, methods = grids.setdefault((facts.episodes_hash, facts.supports), (result, {}))
                if len(methods) < charts.MAX_ROWS:
                    methods.setdefault(in_grid[row.variant], examples)
            stem = f"{name}-fold{facts.fold}-{slug(result.model.method)}-{result.identity[:6]}"
            subject = f"{row_name(row, rows)} {where}, fold {facts.fold}"
            if any(example.activations for example in examples.episodes.values()):
                maps = partial(pictures.activation_grid, result, examples)
                yield Drawing(f"{stem}-agents", f"Activation maps of {subject}.", maps, last=True)
            extremes = partial(pictures.extremes_grid, result, examples)
            caption = f"The best and worst episodes of {subject}."
            yield Drawing(f"{stem}-extremes", caption, extremes, result=result.identity)
    for number, ((episodes_hash, supports), (result, methods)) in enumerate(grids.items()):
        stem = f"{name}-fold{result.protocol.fold}-{supports}-{episodes_hash[:6]}"
        caption = f"The first episode of each class {where}, fold {result.protocol.fold}, with {supports} supports."
        yield Drawing(f"{stem}-grid", caption, partial(pictures.qualitative_grid, result, methods), chief=not number)


def _load(kind: type[Kind], path: Path, folder: Folder) -> Kind | None:
    try:
        return kind.load(path) if path.exists() else None
    except UserError as error:
        if str(error) not in folder.errors:
            folder.errors.append(str(error))
        return None
