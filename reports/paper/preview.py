"""Compiles a paper's `main.tex`, so that its tables can be seen and LaTeX's errors are known at once."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from registry import UserError
from reports.output import locked_output

PREVIEW = "paper/preview.pdf"
LATEX = ("pdflatex", "-no-shell-escape", "-halt-on-error", "-file-line-error", "-interaction=batchmode", "main")
SECONDS = 120


def write_preview(folder: Path, files: Mapping[str, str | bytes]) -> str:
    """Compiles the paper's files into `paper/preview.pdf` of an output folder, and returns what to tell the user.

    Raises:
        UserError: With LaTeX's error.
    """
    if not (shutil.which("pdflatex") and shutil.which("bibtex")):
        return "No PDF was made, as pdflatex or bibtex is not installed. The folder compiles as it is, as on Overleaf."
    with TemporaryDirectory() as scratch:  # so that none of LaTeX's own files lands among the user's
        for name, content in files.items():
            Path(scratch, name).write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        for command in (LATEX, ("bibtex", "main"), LATEX, LATEX):
            try:
                failed = subprocess.run(command, cwd=scratch, capture_output=True, timeout=SECONDS).returncode
            except subprocess.TimeoutExpired:
                raise UserError(f"{command[0]} was stopped after {SECONDS} s. Check the spec's LaTeX.") from None
            if failed and command is LATEX:  # BibTeX also fails where nothing is cited
                raise _latex_error(folder, Path(scratch, "main.log"))
        log, pdf = Path(scratch, "main.log").read_text("utf-8", "replace"), Path(scratch, "main.pdf").read_bytes()
    with locked_output(folder) as output:
        output.write({PREVIEW: pdf})
    notes = [f"PDF: {folder / PREVIEW}"]
    if missing := dict.fromkeys(re.findall(r"Citation `([^']+)'", log)):
        notes.append(f"No reference is known for {', '.join(missing)}. Name your .bib file as the spec's bibliography.")
    if "Float too large" in log:
        notes.append("A table is taller than the page. Choose its rows with --spec.")
    return "\n".join(notes)


def _latex_error(folder: Path, log: Path) -> UserError:
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    cause = re.search(r"(?m)^(?:\./(?=\S+:\d+: )|! )(.*)", text)
    return UserError(
        f"{folder / 'paper'} is written, but pdflatex stops at: {cause[1] if cause else 'its start'} "
        "Correct the spec's LaTeX, or define what it needs under preamble."
    )
