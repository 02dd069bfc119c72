"""Imports the optional packages that only an extra installs."""

import importlib
from pathlib import Path
from typing import Any

from registry.errors import UserError

MMSEG_PREFIX = "mmseg:"
"""The prefix of a backbone name that refers to an mmsegmentation config."""


def require(module: str, extra: str) -> Any:
    """Imports and returns the module, or raises a `UserError` that says which extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs the {extra} extra ({error}). In fssbench\'s folder, run: pip install ".[{extra}]"'
        ) from None


def mmseg_config(file: Path) -> Any:
    """Returns an mmsegmentation config with all that it inherits. Reading it runs it, like any Python file."""
    require("mmseg.registry", "mmseg")
    if not file.is_file():
        raise UserError(f"There is no config file {file}. Check the path.")
    try:
        return require("mmengine.config", "mmseg").Config.fromfile(str(file))
    except Exception as error:  # a config is Python code, and can raise anything
        raise UserError(f"{file} cannot be read as a config ({type(error).__name__}: {error}). Correct it.") from None
