"""Runs a study's variants as ordinary jobs, so that they share every training and result that they can."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from protocols.episodes.protocol import NAME
from protocols.evaluation.results import now
from protocols.experiment import check_known, finish, jobs_for, protocol_for
from protocols.jobs.job import Job
from protocols.options import Options
from protocols.runtime import distributed
from protocols.runtime.console import log
from protocols.studies.definition import Study, Variant, read_study
from registry import UserError
from registry.results import ProtocolFacts, Result
from registry.storage import digest, slug
from registry.studies import COST_COLUMNS, Layout, StudyRow, StudyRun

DECIDING = {"episodes", "recipe", "backbone", "settings", "checkpoint", "validation", "precision"}
"""The options that set a study's table apart. Runs on other folds and seeds fill the same one."""


def run_studies(
    names: Sequence[str],
    methods: Sequence[str],
    protocols: Sequence[str],
    options: Options,
    check_output: Callable[[Options, list[ProtocolFacts], dict[str, Layout]], None],
) -> tuple[list[Result], list[str]]:
    """The results of the studies, and the keys of their tables. All, and the output folder, are checked first."""
    if options.save_masks:
        raise UserError("A study's rows would overwrite each other's masks. Use --save-masks with --method instead.")
    if len(methods) > 1:
        raise UserError("With --study, --method replaces the study's method. Give one, or write a study of several.")
    planned = [_planned(str(name), str(methods[0]) if methods else None, protocols, options) for name in names]
    everything = [job for _, _, rows in planned for _, jobs in rows for job in jobs]
    check_known(options.overrides, [job.config for job in everything])
    layouts = {name: study.layout for name, study, _ in planned}
    check_output(options, [job.fold.facts(job.lists[0]) for job in everything], layouts)
    results, keys = finish(everything, options), []
    for name, study, rows in planned:
        costs = bool({*study.columns} & {*COST_COLUMNS})
        filled = distributed.run_on_main(lambda rows=rows, costs=costs: tuple(_row(*row, costs=costs) for row in rows))  # type: ignore[misc]
        data = sorted({job.fold.protocol.name + job.fold.protocol.test.hash for _, jobs in rows for job in jobs})
        variants = [variant.to_dict() for variant, _ in rows]
        asked = options.model_dump(mode="json", include=DECIDING)
        keys.append(key := digest([name, study.layout.to_dict(), variants, data, asked]))
        path = options.out / "studies" / f"{slug(name)}-{key}-{digest([row.to_dict() for row in filled])}.json"
        if distributed.IS_MAIN:
            created = StudyRun.load(path).created if path.exists() else now()
            StudyRun(name=name, key=key, created=created, repeated=now(), layout=study.layout, rows=filled).save(path)
    return results, keys


def _planned(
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
        jobs, chosen = [], _beside(file, str(variant.method))
        settings = options.overrides | variant.set
        for protocol in _protocols(file, study, variant, protocols):
            count = options.episodes or protocol_for(protocol, options.data, settings).benchmark.episodes
            own = {"settings": settings, "backbone": None, "episodes": max(1, round(count * variant.episode_factor))}
            jobs += jobs_for([chosen], [protocol], Options.parse(dict(options) | own), strict=False)
        try:
            check_known(variant.set, [job.config for job in jobs])
            if len({(job.config.method, job.fold.protocol.supports) for job in jobs}) > 1:
                raise UserError("A row can show only one method with one kind of support label. Give each a row.")
        except UserError as error:
            raise UserError(f"{file}, row {list(variant.cells)}: {error}") from None
        rows.append((variant, jobs))
    benchmarks = dict.fromkeys(job.fold.protocol.benchmark.name for job in rows[0][1])
    other = [Path(method).stem] if method and method != study.method else []
    return "-".join([file.stem, *other, *(each for each in benchmarks if each not in study.benchmarks)]), study, rows


def _protocols(file: Path, study: Study, variant: Variant, given: Sequence[str]) -> Iterator[str]:
    """The user's protocols replace the study's benchmarks. Their K and their labels count where the study has none."""
    for name in list(map(str, given)) or [_beside(file, each) for each in study.benchmarks]:
        benchmark, shots, supports = match.groups() if (match := NAME.fullmatch(name)) else (name, None, None)
        weak = (variant.supports or supports or "dense").replace("dense", "")
        for count in [variant.shots] if variant.shots else study.shots or [shots or 1]:
            yield f"{benchmark}-{count}shot" + f"-{weak}" * bool(weak)


def _is_weak(protocol: object) -> bool:
    return str(protocol).endswith(("-bbox", "-scribble"))


def _beside(file: Path, name: str) -> str:
    """A name, or the path of a file that lies beside the study."""
    return str(file.parent / name) if "." in name and (file.parent / name).is_file() else name


def _row(variant: Variant, jobs: Sequence[Job], *, costs: bool) -> StudyRow:
    profiles = []
    if costs:
        from protocols.profiling.profiler import kept_profile

        firsts = {job.fold.protocol.name: job for job in reversed(jobs)}
        profiles = [kept_profile(job.model, job.fold.protocol.benchmark.name, job.options) for job in firsts.values()]
    results = tuple(job.identity(episodes) for job in jobs for episodes in job.lists)
    return StudyRow(cells=variant.cells, results=results, profiles=tuple(each.identity for each in profiles))
