"""Decides which figures a results folder has, and writes them as PDF and PNG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from registry import UserError
from registry.examples import Examples, examples_path
from registry.results import Result
from registry.storage import slug
from reports.figures import charts, pictures
from reports.output import locked_output
from reports.tables import Report
from reports.tabular.comparison import by_table, describe_data
from reports.tabular.rows import Row, row_name, rows_of
from reports.tabular.studies import studies_of

# Names stay text: "$" starts no formula. TrueType fonts keep publishers' PDF checks happy.
STYLE = {"text.parse_math": False, "pdf.fonttype": 42, "font.size": 9, "legend.frameon": False, "savefig.dpi": 150}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


class Drawn(NamedTuple):
    """A figure's PNG file and caption; and for a result's best and worst episodes, its identity."""

    file: Path
    caption: str
    identity: str = ""
    last: bool = False


class Draft(NamedTuple):
    """A figure that has not been written, or None if there is nothing to show."""

    name: str
    caption: str
    figure: Figure | None
    identity: str = ""
    last: bool = False


def write_figures(report: Report, *, curves_of: Sequence[str] | None = None) -> list[Drawn]:
    """Writes into `figures/`: everything, or only the curves of the studies with those keys.

    A file of examples that cannot be read joins the report's errors.
    """
    drawn, files = [], {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout")
        for drafts in [_curves(report, curves_of)] + [_comparisons(report)] * (curves_of is None):
            for name, caption, figure, identity, last in drafts:
                if figure is not None:
                    for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
                        figure.savefig(buffer := io.BytesIO(), format=kind, metadata=metadata)
                        files[f"figures/{name}.{kind}"] = buffer.getvalue()
                    drawn.append(Drawn(report.folder.path / "figures" / f"{name}.png", caption, identity, last))
    with locked_output(report.folder.path) as output:
        output.write(files)
    return drawn


def _curves(report: Report, keys: Sequence[str] | None) -> Iterator[Draft]:
    wanted = {
        study.key for study in studies_of(report.folder) if study.layout.curve and study.key in (keys or [study.key])
    }
    return (
        Draft(table.name, table.caption, charts.curve_chart(table)) for table in report.tables if table.key in wanted
    )


def _comparisons(report: Report) -> Iterator[Draft]:
    for table, results in by_table(report.folder.results, report.folder.history).items():
        all_rows = rows_of(results, report.folder.history)
        for shots in sorted({result.protocol.shots for result in results}):
            rows, name = [row for row in all_rows if row.at(shots)], f"{table}-{shots}shot"
            where = f"on {describe_data(results[0].protocol)}, {shots}-shot"
            yield Draft(f"{name}-classes", f"IoU by class {where}.", charts.class_chart(rows, shots))
            yield Draft(
                f"{name}-cost",
                f"Accuracy against cost {where}.",
                charts.cost_chart(rows, shots, report.folder.profiles),
            )
            yield from _episodes(report, rows, shots, name, where)


def _episodes(report: Report, rows: Sequence[Row], shots: int, name: str, where: str) -> Iterator[Draft]:
    grids: dict[tuple[str, str], dict[str, Examples]] = defaultdict(dict)
    firsts: dict[tuple[str, str], Result] = {}
    for row in rows:
        for result in sorted(row.at(shots), key=lambda result: result.protocol.fold):
            if (examples := _examples(report, result)) is None:
                continue
            facts, label = result.protocol, row_name(row, rows)
            firsts.setdefault(key := (facts.episodes_hash, facts.supports), result)
            if len(grids[key]) < charts.MOST_ROWS:
                grids[key].setdefault(label, examples)
            own, about = (
                f"{name}-fold{facts.fold}-{slug(result.model.method)}-{result.identity[:6]}",
                f"{label} {where}, fold {facts.fold}",
            )
            yield Draft(
                f"{own}-agents", f"Activation maps of {about}.", pictures.activation_grid(result, examples), last=True
            )
            extremes = pictures.extremes_grid(result, examples)
            yield Draft(f"{own}-extremes", f"The best and worst episodes of {about}.", extremes, result.identity)
    for key, methods in grids.items():
        fold = firsts[key].protocol.fold
        caption = f"The first episode of each class {where}, fold {fold}, with {key[1]} supports."
        yield Draft(
            f"{name}-fold{fold}-{key[1]}-{key[0][:6]}-grid", caption, pictures.qualitative_grid(firsts[key], methods)
        )


def _examples(report: Report, result: Result) -> Examples | None:
    path = examples_path(report.folder.path, result.identity)
    try:
        return Examples.load(path) if path.exists() else None
    except UserError as error:
        report.errors.append(str(error))
        return None
