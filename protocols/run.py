"""Trains what is missing, evaluates, and writes tables."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from protocols.arguments import MANY, add_options, as_list, new_parser, run_command
from protocols.options import Options
from protocols.runtime import distributed
from registry import BENCHMARKS, METHODS, UserError
from registry.results import ProtocolFacts, Result
from registry.studies import COST_COLUMNS, Layout, study_name
from reports.formats.terminal import as_text, intervals_text
from reports.frame import table_key
from reports.output import PAGE, check_writable
from reports.tables import write_tables
from reports.tabular.comparison import Style, table_name, tables_of


def run(
    methods: str | Sequence[str] = (),
    protocols: str | Sequence[str] = (),
    *,
    study: str | Sequence[str] = (),
    show: bool = False,
    **options: Any,
) -> list[Result]:
    """Scores each method under each protocol, or runs studies, and rewrites the tables of the output folder.

    Args:
        methods: Registered names, or paths of Python files that register methods.
        protocols: Names such as `isaid-1shot`, or paths of YAML files.
        study: Names of studies, or paths of YAML files. A method and protocols then replace theirs.
        show: Whether to print the scores.
        **options: The fields of `protocols.options.Options`.

    Returns:
        A result for each protocol, fold, method, training seed and seed, in that order, whether new or already there.

    Raises:
        UserError: With the cause and the remedy.
    """
    from protocols.evaluation.results import now, save_invocation
    from protocols.experiment import jobs_for, run_jobs
    from protocols.outputs.inputs import Inputs

    given, methods, protocols, keys = Options.parse(options), as_list(methods), as_list(protocols), list[str]()
    started, template = now(), given.checkpoint or ""
    if study and given.name:
        raise UserError("--name names one model, and a study names its own rows. Drop --name.")
    if study:
        from protocols.studies.running import run_studies

        results, keys = run_studies(as_list(study), methods, protocols, given, check_output)
    elif methods and protocols:
        jobs = jobs_for(methods, protocols, given)
        check_output(given, [job.fold.facts(job.lists[0]) for job in jobs])
        results = run_jobs(jobs, given)
    else:
        raise UserError(
            "Give --method and --protocol, for example --method agmtr --protocol demo-1shot, or give --study. "
            "--list shows them."
        )

    def checkpoint_of(result: Result) -> Path:
        return Path(os.path.normpath(given.out / Inputs.find(given.out, result.identity).weights))

    if distributed.IS_MAIN:
        save_invocation(given.out, started, results, template, checkpoint_of)
        tabulate(results, given, studies=keys, show=show)
    return results


def check_output(
    options: Options, scored: Sequence[ProtocolFacts], studies: Mapping[str, Layout] | None = None
) -> None:
    """Raises a `UserError`, before any work is done, if `tabulate` would replace one of the user's own files.

    `scored` describes the folds that are about to be scored, and `studies` holds each study's layout by name.
    """
    files, tables = ["results.csv", "classes.csv"], [table_name(facts) for facts in scored]
    if options.report:
        files.append(PAGE)
    for name, layout in (studies or {}).items():
        tables.append(study_name(name))
        if layout.curve:
            files += [f"figures/{study_name(name)}.{extension}" for extension in ("pdf", "png")]
        if {*layout.columns} & {*COST_COLUMNS}:
            files.append("components.csv")
            tables.append("costs")
    check_writable(options.out, files, tables, figures=options.report)


def tabulate(results: Sequence[Result], options: Options, *, studies: Sequence[str] = (), show: bool) -> None:
    """Rewrites the output folder's tables. With `show`, also prints those of the results, or of the studies."""
    out, report = options.out, write_tables(options.out, intervals=options.intervals, published=options.published)
    keys = studies or {table_key(result.protocol) for result in results}
    written = [table for table in report.tables if table.key in keys]
    files = [f"Table: {out / 'tables' / table.name}.csv, .tex and .md" for table in written]
    if options.report:
        from reports.report import write_page

        write_page(report)
        files.append(f"Report: {out / 'report.html'}")
    elif studies:
        from reports.figures.drawing import write_figures

        files += [
            f"Figure: {curve.png(out)} and .pdf" for curve in write_figures(report.folder, written, curves_only=True)
        ]
    report.warn_of_errors()
    if show:
        style = Style(options.intervals, options.published)
        tables = written if studies else tables_of(results, style, report.folder.history)
        texts = [*map(as_text, tables), "" if studies or options.intervals else intervals_text(results)]
        print("\n" + "\n\n".join(filter(None, texts)), "", *files, f"Every score: {out / 'results.csv'}", sep="\n")


def _listing() -> str:
    from protocols.studies import FILES
    from protocols.studies.definition import read_study

    sections = {
        "Methods": {name: entry.summary for name, entry in METHODS.entries.items()},
        "Protocols (add -bbox or -scribble for weak supports, and -absent for queries without the class)": {
            f"{name}-<K>shot": entry.summary for name, entry in BENCHMARKS.entries.items()
        },
        "Studies": {name: f"{read_study(name)[1].title}." for name in FILES},
    }
    width = max(len(name) for section in sections.values() for name in section)
    return "\n\n".join(
        "\n".join([title, *(f"  {name:{width}}  {summary}" for name, summary in sorted(section.items()))])
        for title, section in sections.items()
    )


def _command(**arguments: Any) -> None:
    if "list" in arguments:
        print(_listing())
    else:
        run(**arguments, show=True)


def main(argv: Sequence[str] | None = None, program: str = "python -m protocols.run") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(program, __doc__)
    names: dict[str, Any] = {**MANY, "metavar": "NAME"}
    parser.add_argument("--method", dest="methods", **names, help="registered methods, or .py files that register some")
    pattern = "<benchmark>-<K>shot[-bbox|-scribble][-absent], or YAML"
    parser.add_argument("--protocol", dest="protocols", **names, help=pattern)
    parser.add_argument("--study", **names, help="named sweeps, or YAML files of your own")
    parser.add_argument("--list", action="store_true", help="show the methods, the protocols and the studies")
    add_options(parser, Options.model_fields)
    return run_command(parser, argv, _command)


if __name__ == "__main__":
    sys.exit(main())
