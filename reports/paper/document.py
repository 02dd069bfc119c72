"""Writes `paper/`: each table and figure as a float, `references.bib`, and a `main.tex` that compiles as it is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from registry import UserError
from registry.errors import located, unknown
from registry.yaml_files import read_record
from reports.figures.drawing import Drawing, all_figures, rendered
from reports.folder import Folder
from reports.formats.files import table_files
from reports.markup import cited, escape, joined
from reports.output import locked_output
from reports.paper.described import described_table, with_citations
from reports.paper.spec import FigureSpec, FloatSpec, PaperSpec, TableSpec
from reports.references import benchmark_keys, bibliography, keys_in, used_keys
from reports.tabular.comparison import Style, rows_by_table
from reports.tabular.rows import Row
from reports.tabular.table import Table

RESERVED = ("main", "preview")
"""The names of the document's own files."""


class Paper(NamedTuple):
    """The tables that were written, and every file's content by its name within `paper/`."""

    tables: list[Table]
    files: dict[str, str | bytes]


def write_paper(folder: Folder, tables: Sequence[Table], file: Path | None, *, intervals: bool = False) -> Paper:
    """Writes the tables and figures that a YAML file describes, or without one, all of `tables` and the chief figures.

    Raises:
        UserError: If the file is at fault, in which case nothing is written.
    """
    spec, drawings = read_record(PaperSpec, file) if file else PaperSpec(), all_figures(folder, tables)
    figures: dict[str, tuple[Drawing, FloatSpec]]
    if file:
        with located(str(file)):
            _check_names([*spec.tables, *spec.figures])
        shown = list(_tables(file, spec, folder, {table.name: table for table in tables}, Style(intervals)))
        figures = {name: (_drawing(file, name, each, drawings), each) for name, each in spec.figures.items()}
    else:
        shown = [with_citations(replace(table, name=_free(table.name))) for table in tables]
        figures = {f"figure-{each.name}": (each, FloatSpec()) for each in drawings if each.chief}
    files: dict[str, str | bytes] = {Path(path).name: text for path, text in table_files(shown).items()}
    for name, (drawing, described) in figures.items():
        files |= _figure_files(name, drawing, described)
    own = _own_bibliography(file, spec)
    floats = [*(table.name for table in shown), *figures]
    body = [*(rf"\input{{{name}}}" for name in floats), r"\clearpage", _data_sentence(folder)]
    sources = "".join([*body, *(str(files[f"{name}.tex"]) for name in floats)])
    keys = {key.strip() for keys in re.findall(r"\\cite\w*\{([^}]*)\}", sources) for key in keys.split(",")}
    files["references.bib"] = bibliography({*keys, *used_keys(folder)} - keys_in(own)) + own
    files["main.tex"] = _document(body, spec.preamble, cites=bool(keys))
    with locked_output(folder.path) as output:
        output.write({f"paper/{name}": content for name, content in files.items()})
    return Paper(shown, files)


def _free(name: str) -> str:
    return f"table-{name}" if name.lower() in RESERVED else name


def _check_names(names: Sequence[str]) -> None:
    if not names:
        raise UserError("It describes nothing. Give it tables or figures.")
    taken = [*RESERVED, *(name.lower() for name in names)]  # some file systems ignore case
    for name in names:
        if taken.count(name.lower()) > 1:
            raise UserError(f"Another of the paper's files is called '{name}'. Rename it, as to 'table-{name}'.")


def _tables(file: Path, spec: PaperSpec, folder: Folder, tables: Mapping[str, Table], style: Style) -> Iterator[Table]:
    groups = rows_by_table(folder.results, folder.history)
    for name, described in spec.tables.items():
        with located(f"{file}, table '{name}'"):
            sources = _sources(described, groups, groups if described.rows else tables)
            if described.rows:
                table = described_table(name, described.model_copy(update={"sources": sources}), folder, groups, style)
            else:
                table = with_citations(replace(tables[sources[0]], name=name))
        yield replace(table, lead=described.caption, label=described.label or "", details=described.details)


def _sources(spec: TableSpec, groups: Mapping[str, Sequence[Row]], known: Mapping[str, object]) -> tuple[str, ...]:
    if not spec.sources and len(groups) != 1:
        raise UserError(f"Say with 'from' which table it is made of: {', '.join(known)}.")
    for source in spec.sources:
        if source not in known:
            raise unknown("table", source, known)
    return spec.sources or tuple(groups)


def _drawing(file: Path, name: str, spec: FigureSpec, drawings: Sequence[Drawing]) -> Drawing:
    found = [drawing for drawing in drawings if fnmatchcase(drawing.name, spec.source)]
    if len(found) != 1:
        choices = ", ".join(drawing.name for drawing in found or drawings)
        raise UserError(
            f"{file}, figure '{name}': '{spec.source}' matches {len(found)} figures. Give one of: {choices}."
        )
    return found[0]


def _figure_files(name: str, drawing: Drawing, spec: FloatSpec) -> dict[str, str | bytes]:
    """Returns a figure's PDF and its float, which takes one column if the figure is drawn that narrow."""
    pdf = rendered(drawing, ["pdf"])["pdf"]
    width = float(re.findall(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[0])
    environment = "figure" if width < 280 else "figure*"
    lines = [
        r"% Needs \usepackage{graphicx}",
        rf"\begin{{{environment}}}[t]",
        r"\centering",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\includegraphics[width={width:.0f}bp,height=0.85\textheight,keepaspectratio]{{{name}.pdf}}}}",
        rf"\caption{{{escape(joined([spec.caption, drawing.caption if spec.details or not spec.caption else '']))}}}",
        rf"\label{{{spec.label or f'fig:{name}'}}}",
        rf"\end{{{environment}}}",
    ]
    return {f"{name}.pdf": pdf, f"{name}.tex": "\n".join(lines) + "\n"}


def _own_bibliography(file: Path | None, spec: PaperSpec) -> str:
    if not (file and spec.bibliography):
        return ""
    path = file.parent / Path(spec.bibliography.replace("\\", "/")).expanduser()
    try:
        return "\n" + path.read_text("utf-8-sig")
    except (FileNotFoundError, UnicodeDecodeError):
        raise UserError(f"{file}: there is no UTF-8 file {path}. Check bibliography, or save it as UTF-8.") from None


def _data_sentence(folder: Folder) -> str:
    titles = {result.protocol.title: benchmark_keys(result.protocol) for result in folder.results}
    data = joined((cited(title, keys) for title, keys in titles.items()), "; ")
    return rf"\noindent Data: {escape(data)}." if titles else r"\noindent Costs."


def _document(body: Sequence[str], preamble: str, *, cites: bool) -> str:
    lines = [
        r"\documentclass[twocolumn]{article}",
        r"\usepackage[textwidth=7in,textheight=9.25in,columnsep=0.25in]{geometry}",
        r"\usepackage{amsmath,amssymb,booktabs,graphicx}",
        preamble.strip(),
        r"\extrafloats{1000}",
        r"\renewcommand{\dbltopfraction}{0.95}\renewcommand{\topfraction}{0.95}\renewcommand{\textfraction}{0.05}",
        r"\setlength{\belowcaptionskip}{4pt}",
        r"\begin{document}",
        *body,
        *([r"\bibliographystyle{ieeetr}", r"\bibliography{references}"] if cites else []),
        r"\end{document}",
    ]
    return "\n".join(filter(None, lines)) + "\n"
