"""Writes a results folder's tables and figures, and one self-contained report.html that shows them all."""

import argparse
import base64
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from registry.command import exit_status
from registry.examples import extreme_places
from reports.formats.markdown import SIGNS
from reports.frame import format_settings, sorted_by
from reports.output import PAGE, check_writable, locked_output
from reports.tables import Report, folder_parser, write_tables
from reports.tabular.comparison import by_table
from reports.tabular.rows import Row, rows_of


def write_report(folder: str | Path, *, intervals: bool = False, published: bool = False) -> Report:
    """As `write_tables`, and then the figures and the page."""
    check_writable(Path(folder), [PAGE], [])
    return write_page(write_tables(folder, intervals=intervals, published=published))


def write_page(report: Report) -> Report:
    """Writes the figures and the page for tables that are already made."""
    import jinja2

    from reports.figures.drawing import write_figures

    drawn = write_figures(report)
    pictures = {each.identity: _inline(each.file) for each in drawn if each.identity}
    models = [
        _model(table, row, pictures)
        for table, results in by_table(report.folder.results, report.folder.history).items()
        for row in rows_of(results, report.folder.history)
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        name=report.folder.path.resolve().name,
        tables=report.tables,
        figures=[
            (each.caption, _inline(each.file))
            for each in sorted(drawn, key=lambda each: each.last)
            if not each.identity
        ],
        models=models,
        errors=report.errors,
        signs=SIGNS,
        format_settings=format_settings,
    )
    with locked_output(report.folder.path) as output:
        output.write({PAGE: page})
    return report


def _model(table: str, row: Row, pictures: dict[str, str]) -> dict[str, Any]:
    """A row, with the best and worst episodes of one result for each K and fold."""
    ordered = sorted_by(row.results, "shots", "fold", "seed")
    shown: dict[tuple[int, int], Any] = {}
    for result in sorted(ordered, key=lambda each: each.identity not in pictures):
        shown.setdefault((result.protocol.shots, result.protocol.fold), result)
    extremes = [(each, extreme_places(each.counts), pictures.get(each.identity)) for _, each in sorted(shown.items())]
    return {"table": table, "row": row, "results": ordered, "extremes": extremes}


def _inline(file: Path) -> str:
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
    """The command line."""
    arguments = folder_parser(program, __doc__).parse_args(argv)
    return exit_status(lambda: _command(arguments))


if __name__ == "__main__":
    sys.exit(main())
