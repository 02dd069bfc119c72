"""Writes a results folder's tables and figures, and one self-contained report.html that shows them all."""

import argparse
import base64
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from registry.command import exit_status
from registry.examples import extreme_indices
from reports.formats.markdown import SIGNS
from reports.frame import format_settings, grouped_by, sorted_by
from reports.output import PAGE, check_writable, locked_output
from reports.tables import Report, folder_parser, write_tables
from reports.tabular.comparison import rows_by_table
from reports.tabular.rows import Row


def write_report(folder: str | Path, *, intervals: bool = False, published: bool = False) -> Report:
    """Writes the tables as `write_tables` does, and then the figures and `report.html`."""
    check_writable(Path(folder), [PAGE], [])
    return write_page(write_tables(folder, intervals=intervals, published=published))


def write_page(report: Report) -> Report:
    """Writes the figures and `report.html` for tables that are already written."""
    import jinja2

    from reports.figures.drawing import write_figures

    folder, drawn = report.folder, sorted(write_figures(report.folder, report.tables), key=lambda figure: figure.last)
    extremes = {figure.result: _inline(figure.png(folder.path)) for figure in drawn if figure.result}
    groups = rows_by_table(folder.results, folder.history)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        name=folder.path.resolve().name,
        tables=[table.printed for table in (*report.tables, *report.by_class)],
        figures=[(figure.caption, _inline(figure.png(folder.path))) for figure in drawn if not figure.result],
        models=[_model(table, row, extremes) for table, rows in groups.items() for row in rows],
        errors=folder.errors,
        signs=SIGNS,
        format_settings=format_settings,
    )
    with locked_output(folder.path) as output:
        output.write({PAGE: page})
    return report


def _model(table: str, row: Row, pictures: dict[str, str]) -> dict[str, Any]:
    """Returns what the page shows of a row: its results, and the best and worst episodes of each K and fold."""
    results, extremes = sorted_by(row.results, "shots", "fold", "seed"), []
    for seeds in grouped_by(results, "shots", "fold").values():
        shown = next((result for result in seeds if result.identity in pictures), seeds[0])
        indices = extreme_indices(shown.counts, absent=shown.protocol.absent)
        extremes.append((shown, indices, pictures.get(shown.identity)))
    return {"table": table, "row": row, "results": results, "extremes": extremes}


def _inline(file: Path) -> str:
    """Returns an image as a data URL."""
    from PIL import Image

    packed = io.BytesIO()
    (image := Image.open(file).convert("RGB")).thumbnail((16_000, 16_000))  # WebP's limit
    image.save(packed, "WEBP", quality=85, method=1)
    return f"data:image/webp;base64,{base64.b64encode(packed.getvalue()).decode()}"


def _command(arguments: argparse.Namespace) -> None:
    report = write_report(**vars(arguments))
    print(f"Report: {arguments.folder / 'report.html'}\nFigures: {arguments.folder / 'figures'}")
    report.raise_errors()


def main(argv: Sequence[str] | None = None, program: str = "python -m reports.report") -> int:
    """Runs the command, and returns its exit status."""
    arguments = folder_parser(program, __doc__).parse_args(argv)
    return exit_status(lambda: _command(arguments))


if __name__ == "__main__":
    sys.exit(main())
