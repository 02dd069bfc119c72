"""Trains what is missing, evaluates, and writes tables."""

import sys
from collections.abc import Sequence
from typing import Any

from protocols.arguments import MANY, add_options, checked, new_parser, parse, several
from protocols.options import Options
from registry import BENCHMARKS, METHODS, UserError
from registry.command import exit_status
from registry.results import Result
from reports.comparison import table_key
from reports.tables import write_tables
from reports.terminal import summary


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
    return _run(several(methods), several(protocols), Options.parse(options))[0]


def _run(methods: Sequence[str], protocols: Sequence[str], options: Options) -> tuple[list[Result], list[str]]:
    """The results, and the names of the tables that they are in."""
    from protocols.experiment import results_for

    results = results_for(methods, protocols, options)
    report = write_tables(options.out)
    for fault in report.faults:
        print(f"Left out of the tables: {fault}", file=sys.stderr)
    keys = {table_key(result.protocol) for result in results}
    return results, [table.name for table in report.tables if table.key in keys]


def _listing() -> str:
    sections = {
        "Methods": {name: entry.summary for name, entry in METHODS.entries.items()},
        "Protocols (add -bbox or -scribble for weak supports)": {
            f"{name}-<K>shot": entry.summary for name, entry in BENCHMARKS.entries.items()
        },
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
    options = Options.parse(checked(arguments))
    results, tables = _run(methods, protocols, options)
    print(summary(results), end="\n\n")
    for name in tables:
        print(f"Table: {options.out / 'tables' / name}.csv and .tex")
    print(f"Every score: {options.out / 'results.csv'}")


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.run") -> int:
    """The command line."""
    parser = new_parser(program, __doc__)
    parser.add_argument("--method", **MANY, metavar="NAME", help="registered methods, or .py files that register some")
    parser.add_argument(
        "--protocol", **MANY, metavar="NAME", help="<benchmark>-<K>shot[-bbox|-scribble], or YAML files"
    )
    parser.add_argument("--list", action="store_true", help="show the methods and the protocols")
    add_options(parser, Options.model_fields)
    arguments = parse(parser, argv)
    return exit_status(lambda: _command(arguments))


if __name__ == "__main__":
    sys.exit(main())
