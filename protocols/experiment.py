"""From a request to its results."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from protocols.benchmark import Rules
from protocols.console import say
from protocols.jobs import Job
from protocols.options import Options
from protocols.plans import Plan, make_plan
from protocols.protocol import Protocol
from protocols.supplied import check_checkpoint, find_checkpoint
from registry import METHODS, UserError
from registry.errors import nearest
from registry.results import Result


def jobs_for(methods: Sequence[str], protocols: Sequence[str], options: Options) -> list[Job]:
    """A job for each protocol, fold, method and training seed, with its data and its checkpoint checked."""
    names = list(dict.fromkeys(name for method in methods for name in _names(str(method))))
    return [job for name in dict.fromkeys(map(str, protocols)) for job in _jobs(names, name, options)]


def results_for(methods: Sequence[str], protocols: Sequence[str], options: Options) -> list[Result]:
    """Trains and scores what `options.out` lacks. Every job is checked before any of them starts."""
    jobs = jobs_for(methods, protocols, options)
    if pending := [job for job in jobs if job.unscored()]:
        options.out.mkdir(parents=True, exist_ok=True)
        from protocols.execute import execute

        execute(pending, options)
    else:
        say("Nothing to train or score: every result is already there.")
    return [Result.load(job.result_path(episodes)) for job in jobs for episodes in job.lists]


def _names(method: str) -> list[str]:
    return METHODS.add_file(Path(method)) if method.endswith(".py") else [METHODS.entry(method).name]


def protocol_for(name: str, data: Path, settings: Mapping[str, Any], *, validate: bool = False) -> Protocol:
    """The protocol of that name, under the settings that begin with `protocol.` or `test.protocol.`."""
    rules, test_rules = (
        {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
        for prefix in ("protocol.", "test.protocol.")
    )
    return Protocol(str(name), data, rules, validate=validate, test_overrides=test_rules)


def _jobs(methods: Sequence[str], name: str, options: Options) -> Iterator[Job]:
    overrides = {
        key: value for key, value in options.settings.items() if not key.removeprefix("test.").startswith("protocol.")
    }
    if options.backbone is not None and overrides.setdefault("backbone", options.backbone) != options.backbone:
        raise UserError("--backbone and --set backbone=… disagree. Give one of them.")
    protocol = protocol_for(name, options.data, options.settings, validate=options.validation)
    recipe, template = options.recipe or protocol.benchmark.recipe, options.checkpoint
    folds = [protocol.fold(number) for number in protocol.fold_numbers(options.folds)]
    count = options.episodes or protocol.benchmark.episodes

    for fold in folds:
        lists = [fold.episodes(seed, count) for seed in dict.fromkeys(options.seeds)]
        if fold.test_sampler.scarce:
            say(f"Left out of {fold}, for too few images: {fold.describe_scarce(fold.test_sampler)}.")
        found = {
            method: find_checkpoint(template, method, fold.number) if template else (None, None) for method in methods
        }
        plans = [
            make_plan(method, protocol.terms, recipe, overrides, header or path)
            for method, (path, header) in found.items()
        ]
        _check_known(overrides, plans, report=fold is folds[0])
        for plan, (path, header) in zip(plans, found.values(), strict=True):
            if path:
                check_checkpoint(path, header, plan, fold, options)
            for seed in [header.seed] if header else _train_seeds(plan, options, imported=path is not None):
                yield Job(plan, fold, seed, lists, options, path, header)


def _train_seeds(plan: Plan, options: Options, *, imported: bool) -> Sequence[int]:
    """Weights that no seed can move are scored once."""
    seeded = not imported and (plan.recipe or plan.settings["weights"] == "random")
    return list(dict.fromkeys(options.train_seeds)) if seeded else [0]


def _check_known(overrides: dict[str, Any], plans: Sequence[Plan], *, report: bool) -> None:
    """A setting applies to the methods that have it, and at least one must."""
    known = {key for plan in plans for key in plan.known}
    for key in overrides:
        if key not in known:
            hint = nearest(key, known | {f"protocol.{rule}" for rule in Rules.model_fields})
            group = "train" if key.startswith("train.") else ""
            choices = ", ".join(sorted(name for name in known if name.rpartition(".")[0] == group))
            raise UserError(f"Unknown setting '{key}'.{hint} Choose from: {choices}.")
        others = [
            plan.method for plan in plans if key not in plan.known or (key.startswith("train.") and not plan.recipe)
        ]
        if report and others:
            say(f"{key} does not apply to {', '.join(others)}.")
