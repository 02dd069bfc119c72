"""Measures parameters, MACs and FLOPs, latency, FPS and memory. It needs no data set and no checkpoint."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import MANY, add_options, as_list, new_parser, run_command
from protocols.options import REPEATS, Options
from registry import UserError
from registry.profiles import Profile
from reports.formats.terminal import as_text
from reports.output import check_writable
from reports.tables import write_tables
from reports.tabular.costs import component_table, cost_tables

OPTIONS = ("recipe", "backbone", "settings", "precision", "device", "batch_size", "out")


def profile(
    methods: str | Sequence[str],
    protocols: str | Sequence[str] = "isaid-1shot",
    *,
    repeats: int = REPEATS,
    **options: Any,
) -> list[Profile]:
    """Profiles each method as each protocol's recipe builds it, and rewrites the tables of the output folder.

    Args:
        methods: Registered names, or Python files.
        protocols: Names or YAML files, which give K, the input's size and the number of base classes.
        repeats: Episodes to time.
        **options: The options of `run` that `OPTIONS` names.
    """
    from protocols.experiment import check_known, method_names, protocol_for
    from protocols.jobs.config import resolve_config
    from protocols.jobs.job import ModelSpec

    given, models = Options.among(OPTIONS, options), []
    if not 1 <= repeats <= 100_000:
        raise UserError(f"Cannot use --repeats={repeats}. Give from 1 to 100,000.")
    for name in as_list(protocols):
        protocol = protocol_for(name, given.data, given.settings)
        recipe, base = given.recipe or protocol.benchmark.recipe, protocol.fold(0).base
        for method in method_names(as_list(methods)):
            config = resolve_config(method, protocol.recipe_context, recipe, given.overrides)
            models.append((ModelSpec(config, protocol.shots, len(base)), protocol.benchmark.name))
    check_known(given.overrides, [model.config for model, _ in models])
    check_writable(given.out, ["components.csv"], ["costs"])

    from protocols.profiling.profiler import measure_profile

    given.out.mkdir(parents=True, exist_ok=True)
    profiles = [measure_profile(model, benchmark, given, repeats) for model, benchmark in models]
    write_tables(given.out).warn_of_errors()
    return profiles


def _command(**arguments: Any) -> None:
    profiles = profile(**arguments)
    print("", *map(as_text, [*map(component_table, profiles), *cost_tables(profiles)]), sep="\n\n")
    print(f"\nTables: {Path(arguments.get('out', 'runs')) / 'tables'}")


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.profile") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    parser.add_argument("--method", dest="methods", required=True, **MANY, metavar="NAME", help="names, or .py files")
    parser.add_argument("--protocol", dest="protocols", **MANY, metavar="NAME", help="(default: isaid-1shot)")
    parser.add_argument("--repeats", type=int, metavar="N", help=f"episodes to time (default: {REPEATS})")
    add_options(parser, OPTIONS, precision="(default: fp32)", out="where profiles and tables go (default: runs)")
    return run_command(parser, argv, _command)


if __name__ == "__main__":
    sys.exit(main())
