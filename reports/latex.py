"""Tables as LaTeX that needs only the booktabs and graphicx packages."""

from itertools import groupby

from reports.comparison import Table

ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
)


def escape(text: str) -> str:
    """Text that LaTeX prints as it is."""
    return text.translate(ESCAPES).replace("--", "-{}-")


def comparison_latex(table: Table) -> str:
    """A float, which shrinks to the text's width if it is wider."""
    span = len(table.columns)
    starts = range(3, 3 + span * len(table.shots), span)
    body = []
    for backbone, lines in groupby(table.lines, key=lambda line: line.backbone):
        body.append(r"\midrule")
        for place, line in enumerate(lines):
            marks = rf"\textsuperscript{{{table.marks(line)}}}" if line.notes else ""
            scores = (score or "--" for score in line.scores)
            body.append(_row("" if place else escape(backbone), escape(line.label) + marks, *scores))
    notes = [rf"\textsuperscript{{{mark}}}{escape(note)}" for note, mark in table.footnotes.items()]
    return "\n".join([
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}[t]",
        r"\centering",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{ll{'c' * span * len(table.shots)}}}",
        r"\toprule",
        _row("", "", *(rf"\multicolumn{{{span}}}{{c}}{{{shots}}}" for shots in table.shots)),
        " ".join(rf"\cmidrule(lr){{{start}-{start + span - 1}}}" for start in starts),
        _row("Backbone", "Method", *table.columns * len(table.shots)),
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        *([r"\par\smallskip{\footnotesize", *notes, r"\par}"] if notes else []),
        r"\end{table*}",
        "",
    ])  # fmt: skip


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
