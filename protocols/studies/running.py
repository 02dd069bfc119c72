"""Runs a study's variants as ordinary jobs, so that they share every training and result that they can."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from protocols.episodes.protocol import split_name
from protocols.evaluation.results import now
from protocols.experiment import check_known, jobs_for, protocol_for, run_jobs
from protocols.jobs.job import Job
from protocols.options import Options
from protocols.runtime import distributed
from protocols.runtime.console import log
from protocols.studies.definition import Study, Variant, read_study
from registry import UserError
from registry.results import ProtocolFacts, Result
from registry.storage import digest, slug
from registry.studies import COST_COLUMNS, Layout, StudyRow, StudyRun

TABLE_OPTIONS = {"episodes", "recipe", "backbone", "settings", "checkpoint", "validation", "precision"}
"""The options that identify a study's table. Runs on other folds and seeds fill the same one."""


def run_studies(
    names: Sequence[str],
    methods: Sequence[str],
    protocols: Sequence[str],
    options: Options,
    check_output: Callable[[Options, list[ProtocolFacts], dict[str, Layout]], None],
) -> tuple[list[Result], list[str]]:
    """Runs the studies, after checking them all and the output folder, and returns their results and table keys."""
    if options.save_masks:
        raise UserError("A study's rows would overwrite each other's masks. Use --save-masks with --method instead.")
    if len(methods) > 1:
        raise UserError("With --study, --method replaces the study's method. Give one, or write a study of several.")
    studies = [_study_jobs(str(name), str(methods[0]) if methods else None, protocols, options) for name in names]
    all_jobs = [job for _, _, rows in studies for _, jobs in rows for job in jobs]
    check_known(options.overrides, [job.config for job in all_jobs])
    layouts = {name: study.layout for name, study, _ in studies}
    check_output(options, [job.fold.facts(job.lists[0]) for job in all_jobs], layouts)
    results, keys = run_jobs(all_jobs, options), []
    for name, study, rows in studies:
        costs = bool({*study.columns} & {*COST_COLUMNS})
        filled = distributed.run_on_main(lambda rows=rows, costs=costs: tuple(_row(*row, costs=costs) for row in rows))  # type: ignore[misc]
        data = sorted({job.fold.protocol.name + job.fold.protocol.test.hash for _, jobs in rows for job in jobs})
        variants = [variant.to_dict() for variant, _ in rows]
        table_options = options.model_dump(mode="json", include=TABLE_OPTIONS)
        keys.append(key := digest([name, study.layout.to_dict(), variants, data, table_options]))
        path = options.out / "studies" / f"{slug(name)}-{key}-{digest([row.to_dict() for row in filled])}.json"
        if distributed.IS_MAIN:
            created = StudyRun.load(path).created if path.exists() else now()
            StudyRun(name=name, key=key, created=created, repeated=now(), layout=study.layout, rows=filled).save(path)
    return results, keys


def _study_jobs(
    name: str, method: str | None, protocols: Sequence[str], options: Options
) -> tuple[str, Study, list[tuple[Variant, list[Job]]]]:
    file, study = read_study(name)
    try:
        variants = study.variants(method)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    if clashes := sorted(options.overrides.keys() & {key for variant in variants for key in variant.set}):
        log(f"The rows of {file.stem} that set {', '.join(clashes)} keep their own values.")
    if method not in (None, study.method) or any(map(_is_weak, protocols)):
        study = study.model_copy(update={"quotes": None})  # its rows are no longer the paper's
    rows = []
    for variant in variants:
        jobs, chosen = [], _resolve_name(file, str(variant.method))
        settings = options.overrides | variant.set
        for protocol in _protocols(file, study, variant, protocols):
            count = options.episodes or protocol_for(protocol, options.data, settings).benchmark.episodes
            episodes = max(1, round(count * variant.episode_factor))
            row_options = {"settings": settings, "backbone": None, "episodes": episodes}
            jobs += jobs_for([chosen], [protocol], Options.parse(dict(options) | row_options), strict=False)
        try:
            check_known(variant.set, [job.config for job in jobs])
            if len({(job.config.method, job.fold.protocol.supports) for job in jobs}) > 1:
                raise UserError("A row can show only one method with one kind of support label. Give each a row.")
        except UserError as error:
            raise UserError(f"{file}, row {list(variant.cells)}: {error}") from None
        rows.append((variant, jobs))
    if len(absent := {job.fold.protocol.absent for _, jobs in rows for job in jobs}) > 1:
        raise UserError(f"{file} would mix protocols with and without -absent in one table. Run it once for each.")
    benchmarks = dict.fromkeys(job.fold.protocol.benchmark.name for job in rows[0][1])
    other = [Path(method).stem] if method and method != study.method else []
    other += [benchmark for benchmark in benchmarks if benchmark not in study.benchmarks]
    other += ["absent"] if any(absent) else []
    return "-".join([file.stem, *other]), study, rows


def _protocols(file: Path, study: Study, variant: Variant, given: Sequence[str]) -> Iterator[str]:
    """Yields a row's protocols. `given` ones replace the study's benchmarks, and set K and labels if it has none."""
    for name in list(map(str, given)) or [_resolve_name(file, entry) for entry in study.benchmarks]:
        benchmark, shots, supports, absent = split_name(name)
        weak = (variant.supports or supports or "dense").replace("dense", "")
        for count in [variant.shots] if variant.shots else study.shots or [shots or 1]:
            yield "-".join(filter(None, [f"{benchmark}-{count}shot", weak, "absent" if absent else ""]))


def _is_weak(protocol: object) -> bool:
    return bool(split_name(str(protocol))[2])


def _resolve_name(file: Path, name: str) -> str:
    """Returns the path of the file of that name beside the study's, if there is one, and otherwise the name."""
    return str(file.parent / name) if "." in name and (file.parent / name).is_file() else name


def _row(variant: Variant, jobs: Sequence[Job], *, costs: bool) -> StudyRow:
    profiles = []
    if costs:
        from protocols.profiling.profiler import cached_profile

        first_jobs = {job.fold.protocol.name: job for job in reversed(jobs)}.values()
        profiles = [cached_profile(job.model, job.fold.protocol.benchmark.name, job.options) for job in first_jobs]
    results = tuple(job.identity(episodes) for job in jobs for episodes in job.lists)
    return StudyRow(cells=variant.cells, results=results, profiles=tuple(profile.identity for profile in profiles))
