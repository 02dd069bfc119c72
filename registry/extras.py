"""Packages that only an extra installs."""

import importlib
from pathlib import Path
from typing import Any

from registry.errors import UserError

MMSEG_PREFIX = "mmseg:"
"""Starts the name of a backbone that a config describes."""


def require(module: str, extra: str) -> Any:
    """The module, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs the {extra} extra ({error}). In fssbench\'s folder, run: pip install ".[{extra}]"'
        ) from None


def mmseg_config(file: Path) -> Any:
    """An mmsegmentation config, with all that it inherits. Like any Python file, it runs as it is read."""
    require("mmseg.registry", "mmseg")
    if not file.is_file():
        raise UserError(f"There is no config file {file}. Check the path.")
    try:
        return require("mmengine.config", "mmseg").Config.fromfile(str(file))
    except Exception as error:  # it is a program
        raise UserError(f"{file} cannot be read as a config ({type(error).__name__}: {error}). Correct it.") from None
