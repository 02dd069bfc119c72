"""Turns result files into tables and figures. Nothing here imports torch or runs a model."""

import registry  # noqa: F401  before any library, as it makes Ctrl-C safe during start-up

# isort: split
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame


def results_frame(folder: str | Path) -> "DataFrame":
    """Returns a row for each result in a run's output folder. docs/results.md describes the columns.

    Nothing is written. A file that cannot be read is left out, with a warning.

    Raises:
        UserError: If the folder holds nothing that can be read.
    """
    from reports.folder import read_folder
    from reports.tabular.comparison import labelled_frame

    records = read_folder(Path(folder))
    for error in records.errors:
        warnings.warn(error, stacklevel=2)
    return labelled_frame(records.results, records.history)
