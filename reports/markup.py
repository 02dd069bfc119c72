"""Text in LaTeX. All of it is escaped, except for what is marked as `Latex`."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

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


class Latex(str):
    """Text that has a LaTeX form of its own. Every other format shows the text itself."""

    source: str

    def __new__(cls, text: str, source: str) -> Self:
        """Returns the text, which LaTeX prints as `source`."""
        marked = super().__new__(cls, text)
        marked.source = source
        return marked


def escape(text: str) -> str:
    """Returns LaTeX that prints the text as it is. A character that it cannot print becomes its code point."""
    if isinstance(text, Latex):
        return text.source
    plain = re.sub("-(?=-)", "-{}", unicodedata.normalize("NFC", text).translate(ESCAPES))
    return UNPRINTABLE.sub(lambda match: f"(U+{ord(match[0]):04X})", plain)


def printed_length(text: str) -> int:
    """Returns about how many characters LaTeX prints for the text."""
    if not isinstance(text, Latex):
        return len(text)
    plain = re.sub(r"\\cite\w*\{[^}]*\}", "[00]", text.source)
    return len(re.sub(r"\\[a-zA-Z]+(?=\{)|[${}_^]|(?<=\\[a-zA-Z])[a-zA-Z]+|\\", "", plain))


def joined(parts: Iterable[str], separator: str = " ") -> str:
    """Returns the parts that are not empty as one text, in which those that are `Latex` still are."""
    kept = list(filter(None, parts))
    return Latex(separator.join(kept), separator.join(map(escape, kept)))


def cited(text: str, keys: Sequence[str]) -> str:
    """Returns the text, followed in LaTeX by a citation of those BibTeX keys, if there are any."""
    return Latex(text, rf"{escape(text)}~\cite{{{','.join(keys)}}}") if keys else text
