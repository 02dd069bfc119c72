"""Command-line flags for the fields of `Options`, which every command spells the same way."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from protocols.options import Options
from registry import UserError
from registry.command import exit_status

FLAGS = {"settings": "--set", "validation": "--validate"}
"""The options whose flag is not their own name."""

MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}


def new_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser that omits the flags that the user did not give, so that defaults are defined only once."""
    return argparse.ArgumentParser(program, description=description, argument_default=argparse.SUPPRESS)


def add_options(parser: argparse.ArgumentParser, names: Iterable[str], **helps: str) -> None:
    """Adds a flag for each of those options. `helps` replaces the descriptions that do not suit the command."""
    for name in names:
        field = Options.model_fields[name]
        origin, default = get_origin(field.annotation), field.default
        keywords: dict[str, Any] = {"metavar": name.upper().split("_")[-1]}
        if field.annotation is bool:
            keywords = {"action": "store_true"}
        elif origin is Literal:
            keywords = {"choices": get_args(field.annotation)}
        elif origin is tuple and get_origin(item := get_args(field.annotation)[0]) is Literal:
            keywords = {**MANY, "choices": get_args(item)}
        elif origin in (tuple, dict):
            keywords = {**MANY, "metavar": "N" if origin is tuple else "KEY=VALUE"}
        shown = ""
        if default and not field.default_factory:
            shown = f" (default: {default[0] if origin is tuple else default})"
        parser.add_argument(_flag(name), dest=name, help=helps.get(name, f"{field.description}{shown}"), **keywords)


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None, command: Callable[..., object]) -> int:
    """Calls the command with what the user gave, as keywords, and returns its exit status."""
    arguments = vars(parser.parse_args(argv))
    return exit_status(lambda: command(**_validated(arguments)))


def _validated(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments, with those that are `Options` validated and typed. An error names the flag."""
    given = {name: value for name, value in arguments.items() if name in Options.model_fields}
    if "settings" in given:
        given["settings"] = _settings(given["settings"])
    options = Options.parse(given, spell=_flag)
    return arguments | {name: getattr(options, name) for name in given}


def as_list(names: Any) -> list[Any]:
    """Returns a list, whether a Python caller gave one name or several."""
    return [names] if isinstance(names, str | Path) else list(names)


def _flag(name: str) -> str:
    return FLAGS.get(name, f"--{name.replace('_', '-')}")


def _settings(pairs: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise UserError(f"--set {pair} has no value. Write --set {key}=VALUE, with no spaces.")
        if settings.setdefault(key, value) != value:
            raise UserError(
                f"--set gives {key} twice. Give one value, and run again for another: the rows share a table."
            )
    return settings
