"""Writes tables as LaTeX that needs only the booktabs and graphicx packages."""

import re
import unicodedata
from itertools import accumulate, groupby

from reports.tabular.table import Cell, Line, Table

GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " ", "\t": " "}
    | {'"': r"\texttt{\char34}", "`": r"\textasciigrave{}", "Δ": r"$\Delta$", "−": "$-$"}
    | {unicodedata.lookup(f"greek small letter {name.replace('mb', 'm')}"): f"$\\{name}$" for name in GREEK.split()}
)
UNPRINTABLE = re.compile(r"[^ -~°±²³×À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĚěŁłŃńŐőŘřŚśŞşŠšŰűŹ-ž–—‘’“”†…]")
"""The characters that pdflatex's default fonts lack."""
SIGNS = {"yes": r"$\surd$", "no": r"$\times$"}


def escape(text: str) -> str:
    """Returns LaTeX that prints the text as it is. A character that it cannot print becomes its code point."""
    plain = re.sub("-(?=-)", "-{}", unicodedata.normalize("NFC", text).translate(ESCAPES))
    return UNPRINTABLE.sub(lambda match: f"(U+{ord(match[0]):04X})", plain)


def as_latex(table: Table) -> str:
    """Returns a `table*` float, which shrinks to the page's text width if it is wider."""
    labels, width = len(table.headers), len(table.headers) + len(table.columns)
    body, heading = [], ""
    for (block, _), lines in groupby(table.lines, key=lambda line: (line.heading, line.labels[: table.grouped])):
        body.append(r"\midrule")
        if block != heading:
            body.append(_row(rf"\multicolumn{{{width}}}{{l}}{{\textit{{{escape(block.partition('. ')[0])}}}}}"))
            heading = block
        body += [_line(table, line, repeats=table.grouped and index > 0) for index, line in enumerate(lines)]
    notes = [rf"\textsuperscript{{{mark}}}{escape(note)}" for note, mark in table.footnotes.items()]
    # A heading's first sentence stands in the table, and the rest under it.
    remarks = [block.partition(". ")[2] for block in dict.fromkeys(line.heading for line in table.lines)]
    notes += [escape(remark) for remark in remarks if remark]
    ends = accumulate((span for _, span in table.groups), initial=labels)
    groups = [
        _row(*[""] * labels, *(rf"\multicolumn{{{span}}}{{c}}{{{escape(group)}}}" for group, span in table.groups)),
        " ".join(
            rf"\cmidrule(lr){{{end + 1}-{end + span}}}" for end, (_, span) in zip(ends, table.groups, strict=False)
        ),
    ]
    return "\n".join([
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}[t]",
        r"\centering",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * labels}{'c' * len(table.columns)}}}",
        r"\toprule",
        *(groups if table.groups else []),
        _row(*map(escape, [*table.headers, *(column.title for column in table.columns)])),
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        *([r"\par\smallskip{\footnotesize", *notes, r"\par}"] if notes else []),
        r"\end{table*}",
        "",
    ])  # fmt: skip


def _line(table: Table, line: Line, *, repeats: bool) -> str:
    labels = [SIGNS.get(label) or escape(label) for label in line.labels]
    labels[0] = "" if repeats else labels[0]
    labels[table.footnote_column] += rf"\textsuperscript{{{table.marks(line)}}}" if line.notes else ""
    return _row(*labels, *map(_cell, table.cells(line)))


def _cell(cell: Cell) -> str:
    text, interval = (part.replace("-", "$-$") for part in (cell.text, cell.interval))
    ranked = [text or "--", rf"\textbf{{{text}}}", rf"\underline{{{text}}}"][cell.rank]
    if not interval:
        return ranked
    return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{ranked}\\[-4pt]{{\tiny{interval.strip()}}}\end{{tabular}}"


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
