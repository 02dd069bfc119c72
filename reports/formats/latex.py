"""Writes tables as LaTeX that needs only the booktabs and graphicx packages."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from reports.markup import escape, printed_length
from reports.tabular.table import Cell, Line, Table

SIGNS = {"yes": r"$\surd$", "no": r"$\times$"}
FONTS = ("", r"\textbf", r"\underline", r"\textit")
"""By a cell's rank."""
CHARACTER, GAP = 4.0, 8.0
"""The mean width of a character at 8 pt, and the space between columns, in points."""
COLUMN, PAGE = 290, 520
"""The widest tables, in points, that fit one column and both. Times is narrower, so they shrink by a tenth at most."""
NARROWEST_LABEL = 24
"""No label is wrapped to fewer characters."""


def as_latex(table: Table) -> str:
    """Returns a `table` float if it fits one column of two, and otherwise a `table*`. Either shrinks if it must."""
    table = table.printed
    environment, limit, width = _fit(table)
    labels = len(table.headers)
    titles = [escape(column.title) for column in table.columns]
    if table.rotated:
        titles = [rf"\rotatebox{{90}}{{{title}}}" for title in titles]
    notes = [rf"\textsuperscript{{{mark}}}{escape(note)}" for note, mark in table.footnotes.items()]
    # A heading's first sentence stands in the table, and the rest under it.
    remarks = [block.partition(". ")[2] for block in dict.fromkeys(line.heading for line in table.lines)]
    notes += [escape(remark) for remark in remarks if remark]
    ends = accumulate((span for _, span in table.groups), initial=labels)
    groups = [
        _row(*[""] * labels, *(rf"\multicolumn{{{span}}}{{c}}{{{escape(group)}}}" for group, span in table.groups)),
        " ".join(
            rf"\cmidrule(lr){{{end + 1}-{end + span}}}"
            for end, (group, span) in zip(ends, table.groups, strict=False)
            if group
        ),
    ]
    return "\n".join([
        r"% Needs \usepackage{booktabs,graphicx}",
        rf"\begin{{{environment}}}[t]",
        r"\centering",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\label{{{table.label or f'tab:{table.name}'}}}",
        r"\footnotesize\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * labels}{'c' * len(table.columns)}}}",
        r"\toprule",
        *(groups if table.groups else []),
        _row(*map(escape, table.headers), *titles),
        *_body(table, limit, width),
        r"\bottomrule",
        r"\end{tabular}}",
        *([r"\par\smallskip{\scriptsize\raggedright", *notes, r"\par}"] if notes else []),
        rf"\end{{{environment}}}",
        "",
    ])  # fmt: skip


def _fit(table: Table) -> tuple[str, int, int]:
    """Returns the float's name, the length past which a label wraps, and the table's width, both in characters."""
    cells = [table.cells(line) for line in table.lines]
    numbers = [
        max(0 if table.rotated else len(column.title), *(max(len(cell.text), len(cell.interval) * 0.6) for cell in own))
        for column, own in zip(table.columns, zip(*cells, strict=True), strict=True)
    ]
    by_column = zip(table.headers, *(line.labels for line in table.lines), strict=True)
    labels = [max(map(printed_length, own)) for own in by_column]
    labels[table.footnote_column] += max(len(table.marks(line)) for line in table.lines) * 2 // 3

    def width(limit: int) -> float:
        return sum(CHARACTER * length + GAP for length in (*numbers, *(min(length, limit) for length in labels)))

    fits = width(max(labels)) <= COLUMN
    limit = next((limit for limit in range(max(labels), NARROWEST_LABEL, -1) if width(limit) <= PAGE), NARROWEST_LABEL)
    return "table" if fits else "table*", limit, int(width(limit) / CHARACTER)


def _body(table: Table, limit: int, width: int) -> Iterator[str]:
    span, above = len(table.headers) + len(table.columns), ""
    for (block, _), group in groupby(table.lines, key=lambda line: (line.block, line.labels[: table.grouped])):
        lines = list(group)
        yield r"\midrule"
        if block and block != above:
            title = _wrapped(lines[0].heading.partition(". ")[0] or block, width)
            yield _row(rf"\multicolumn{{{span}}}{{l}}{{\textit{{{title}}}}}")
        above = block
        for index, line in enumerate(lines):
            labels = _labels(table, line, limit)
            yield _row("" if table.grouped and index else labels[0], *labels[1:], *map(_cell, table.cells(line)))


def _labels(table: Table, line: Line, limit: int) -> Sequence[str]:
    marks = {table.footnote_column: rf"\textsuperscript{{{table.marks(line)}}}"} if line.notes else {}
    return [_wrapped(label, limit, marks.get(index, "")) for index, label in enumerate(line.labels)]


def _wrapped(text: str, limit: int, marks: str = "") -> str:
    """Returns the text with its footnote marks, as a paragraph if it has over `limit` characters."""
    source = (SIGNS.get(text) or escape(text)) + marks
    # A word that is longer still, such as a path, would run into the next column.
    limit = max([limit, *(len(word) for word in text.split())])
    if printed_length(text) <= limit:
        return source
    return rf"\parbox[t]{{{limit / 2:g}em}}{{\raggedright\hangindent=1em {source}\strut}}"


def _cell(cell: Cell) -> str:
    text, interval = (part.replace("-", "$-$") for part in (cell.text, cell.interval))
    ranked = f"{FONTS[cell.rank]}{{{text}}}" if cell.rank else text or "--"
    if not interval:
        return ranked
    return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{ranked}\\[-2pt]{{\tiny{interval.strip()}}}\end{{tabular}}"


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
