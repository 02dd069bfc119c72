"""Trains what is missing, evaluates, and writes tables."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from protocols.options import Options
from registry import BENCHMARKS, METHODS, UserError
from registry.command import exit_status
from registry.results import Result
from reports.comparison import table_key
from reports.tables import write_tables
from reports.terminal import summary

FLAGS = {"settings": "--set", "validation": "--validate"}
"""The options whose flag is not their own name."""


def run(methods: str | Sequence[str], protocols: str | Sequence[str], **options: Any) -> list[Result]:
    """Scores each method under each protocol, and rewrites the tables of the output folder.

    Args:
        methods: Registered names, or paths of Python files that register methods.
        protocols: Names such as `isaid-1shot`.
        **options: The fields of `protocols.options.Options`.

    Returns:
        A result for each protocol, fold, method, training seed and seed, in that order, whether new or already there.

    Raises:
        UserError: With the cause and the remedy.
    """
    return _run(_several(methods), _several(protocols), Options.parse(options))[0]


def _several(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _run(methods: Sequence[str], protocols: Sequence[str], options: Options) -> tuple[list[Result], list[str]]:
    """The results, and the names of the tables that they are in."""
    from protocols.experiment import results_for

    results = results_for(methods, protocols, options)
    report = write_tables(options.out)
    for fault in report.faults:
        print(f"Left out of the tables: {fault}", file=sys.stderr)
    keys = {table_key(result.protocol) for result in results}
    return results, [table.name for table in report.tables if table.key in keys]


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=__doc__, argument_default=argparse.SUPPRESS)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--method", **many, metavar="NAME", help="registered methods, or .py files that register some")
    parser.add_argument("--protocol", **many, metavar="NAME", help="<benchmark>-<K>shot, such as isaid-1shot")
    parser.add_argument("--list", action="store_true", help="show the methods and the protocols")
    for name, field in Options.model_fields.items():
        shape, default = get_origin(field.annotation), field.default
        details: dict[str, Any] = {"metavar": name.upper().split("_")[-1]}
        if field.annotation is bool:
            details = {"action": "store_true"}
        elif shape is Literal:
            details = {"choices": get_args(field.annotation)}
        elif shape in (tuple, dict):
            details = {**many, "metavar": "N" if shape is tuple else "KEY=VALUE"}
        shown = (
            "" if not default or field.default_factory else f" (default: {default[0] if shape is tuple else default})"
        )
        parser.add_argument(_flag(name), dest=name, help=f"{field.description}{shown}", **details)
    return parser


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


def _listing() -> str:
    sections = {
        "Methods": {name: entry.summary for name, entry in METHODS.entries.items()},
        "Protocols": {f"{name}-<K>shot": entry.summary for name, entry in BENCHMARKS.entries.items()},
    }
    width = max(len(name) for section in sections.values() for name in section)
    return "\n\n".join(
        "\n".join([title, *(f"  {name:{width}}  {summary}" for name, summary in sorted(section.items()))])
        for title, section in sections.items()
    )


def _command(arguments: dict[str, Any]) -> None:
    if arguments.pop("list", False):
        print(_listing())
        return
    methods, protocols = arguments.pop("method", None), arguments.pop("protocol", None)
    if not methods or not protocols:
        raise UserError(
            "Give --method and --protocol, for example --method agmtr --protocol demo-1shot. --list shows them."
        )
    options = Options.parse(arguments | {"settings": _settings(arguments.get("settings", ()))}, spell=_flag)
    results, tables = _run(methods, protocols, options)
    print(summary(results), end="\n\n")
    for name in tables:
        print(f"Table: {options.out / 'tables' / name}.csv and .tex")
    print(f"Every score: {options.out / 'results.csv'}")


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.run") -> int:
    """The command line."""
    arguments = vars(_parser(program).parse_args(argv))
    return exit_status(lambda: _command(arguments))


if __name__ == "__main__":
    sys.exit(main())
