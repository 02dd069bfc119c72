"""Turns the methods, protocols and options that a user asks for into jobs, and runs them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from protocols.benchmark import Rules
from protocols.episodes.fold import Fold
from protocols.episodes.protocol import Protocol
from protocols.jobs.config import MethodConfig, resolve_config
from protocols.jobs.job import Job
from protocols.jobs.leaks import unseen_part, untrained_part
from protocols.jobs.supplied_checkpoint import check_checkpoint, find_checkpoint
from protocols.options import Options
from protocols.outputs.inputs import save_inputs
from protocols.outputs.named_checkpoints import checkpoints_for, named_trainings
from protocols.outputs.names import check_name, name_results
from protocols.runtime import distributed
from protocols.runtime.console import log
from registry import METHODS, UserError
from registry.episodes import EpisodeList
from registry.errors import nearest
from registry.results import Result

RULE_PREFIXES = ("protocol.", "test.protocol.")


def jobs_for(methods: Sequence[str], protocols: Sequence[str], options: Options, *, strict: bool = True) -> list[Job]:
    """Returns a job for each protocol, fold, method and training seed, with its data and its checkpoint checked.

    If `strict`, a setting that none of the methods has is an error.
    """
    names = method_names(methods)
    jobs = [job for name in dict.fromkeys(map(str, protocols)) for job in _jobs(names, name, options)]
    if strict:
        check_known(options.overrides, [job.config for job in jobs])
    return jobs


def run_jobs(jobs: Sequence[Job], options: Options) -> list[Result]:
    """Trains and scores what `options.out` lacks, and returns every job's results."""
    distributed.run_on_main(lambda: check_name(jobs, options))
    unfinished = distributed.run_on_main(lambda: [index for index, job in enumerate(jobs) if not job.finished])
    if unfinished:
        options.out.mkdir(parents=True, exist_ok=True)
        from protocols.jobs.runner import execute

        try:
            execute([jobs[index] for index in unfinished], options)
        except (UserError, KeyboardInterrupt):
            if distributed.IS_MAIN:
                with suppress(UserError, OSError):  # the first error is the one to report
                    _record(jobs, options)
            raise
    else:
        log("Nothing to train or score: every result is already there.")
    distributed.run_on_main(lambda: _record(jobs, options, scored=bool(unfinished)))
    return distributed.run_on_main(
        lambda: [Result.load(job.result_path(episodes)) for job in jobs for episodes in job.lists]
    )


def method_names(methods: Sequence[str | Path]) -> list[str]:
    """Returns the registered name of each method, once. A Python file stands for the methods that it registers."""
    names: list[str] = []
    for method in map(str, methods):
        names += METHODS.add_file(Path(method)) if method.endswith(".py") else [METHODS.entry(method).name]
    return list(dict.fromkeys(names))


def protocol_for(name: str | Path, data: Path, settings: Mapping[str, Any], *, validate: bool = False) -> Protocol:
    """Returns the named protocol, with the `protocol.` and `test.protocol.` settings applied to its rules."""
    rules, test_rules = (
        {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
        for prefix in RULE_PREFIXES
    )
    return Protocol(str(name), data, rules, validate=validate, test_overrides=test_rules)


def episode_lists(name: str | Path, options: Options) -> list[tuple[Fold, EpisodeList]]:
    """Returns the test episodes of each fold and seed, for a command that runs no method."""
    check_known(options.settings, [])
    return [(fold, episodes) for fold, lists in _folds(name, options) for episodes in lists]


def check_known(overrides: Mapping[str, Any], configs: Sequence[MethodConfig]) -> None:
    """Raises a `UserError` for a setting that no method has, and logs the methods that a setting does not apply to."""
    known = {key for config in configs for key in config.valid_keys}
    for key in (key for key in overrides if not key.startswith(RULE_PREFIXES)):
        if key not in known:
            rules = {f"protocol.{rule}" for rule in Rules.model_fields}
            group = "train" if key.startswith("train.") else ""
            choices = ", ".join(sorted(name for name in known if name.rpartition(".")[0] == group) or sorted(rules))
            raise UserError(f"Unknown setting '{key}'.{nearest(key, known | rules)} Choose from: {choices}.")
        others = {
            config.method: None
            for config in configs
            if key not in config.valid_keys or (key.startswith("train.") and not config.recipe)
        }
        if others:
            log(f"{key} does not apply to {', '.join(others)}.")


def _record(jobs: Sequence[Job], options: Options, *, scored: bool = True) -> None:
    """Records the inputs of the jobs that have results, and names those. New results take their run's name."""
    done = [job for job in jobs if len(job.unscored()) < len(job.lists)]
    for job in done:
        save_inputs(job)
    if done and (scored or options.name is not None):
        name_results(options.out, {job.result_path(episodes) for job in done for episodes in job.lists}, options.name)


def _folds(name: str | Path, options: Options) -> Iterator[tuple[Fold, list[EpisodeList]]]:
    protocol = protocol_for(name, options.data, options.settings, validate=options.validation)
    count = options.episodes or protocol.benchmark.episodes
    for fold in [protocol.fold(number) for number in protocol.fold_numbers(options.folds)]:
        if fold.test_sampler.scarce:
            log(f"Left out of {fold}, for too few images: {fold.describe_scarce(fold.test_sampler)}.")
        yield fold, [fold.episodes(seed, count) for seed in dict.fromkeys(options.seeds)]


def _jobs(methods: Sequence[str], name: str, options: Options) -> Iterator[Job]:
    overrides = {key: value for key, value in options.overrides.items() if not key.startswith(RULE_PREFIXES)}
    trainings = named_trainings(options.out, options.checkpoint) if options.checkpoint else []
    for fold, lists in _folds(name, options):
        recipe = options.recipe or fold.protocol.benchmark.recipe
        templates = map(str, checkpoints_for(trainings, fold, options)) if trainings else [options.checkpoint or ""]
        for template, method in product(templates, methods):
            path, header = find_checkpoint(template, method, fold.number) if template else (None, None)
            config = resolve_config(method, fold.protocol.recipe_context, recipe, overrides, header or path)
            test_fold = unseen_part(fold, path, header, options) if path else fold
            if config.stages and not path:
                test_fold = untrained_part(fold, lists)
            drawn = lists if test_fold is fold else [test_fold.episodes(old.seed, len(old.episodes)) for old in lists]
            if path:
                check_checkpoint(path, header, config, options)
            for seed in [header.seed] if header else _train_seeds(config, options, imported=path is not None):
                yield Job(config, test_fold, seed, drawn, options, path, header)


def _train_seeds(config: MethodConfig, options: Options, *, imported: bool) -> Sequence[int]:
    """Returns the training seeds to run: just 0 if no seed can change the weights."""
    seeded = not imported and (config.recipe or config.settings["weights"] == "random")
    return list(dict.fromkeys(options.train_seeds)) if seeded else [0]
