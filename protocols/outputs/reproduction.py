"""Works out, from results, the commands that give them again."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from protocols.jobs.supplied_checkpoint import is_shared
from protocols.outputs.inputs import Inputs
from registry import METHODS
from registry.results import ModelFacts, Result


class Command(NamedTuple):
    """A command, apart from its folds and seeds.

    Attributes:
        words: The verb and its flags.
        settings: The pairs that follow `--set`.
        missing: The placeholders among the words, for files whose paths were not recorded.
    """

    words: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]
    missing: tuple[str, ...]


def commands_for(out: Path, results: Iterable[Result]) -> Iterator[tuple[Command, list[str]]]:
    """Yields the commands that ask for exactly these results of the folder, each with its fold and seed flags."""
    commands, seeds = dict[str, Command](), defaultdict[tuple[str, int, int], set[int]](set)
    for result in results:
        command = _command(out, result)
        commands[repr(command)] = command
        seeds[repr(command), result.model.train_seed, result.protocol.fold].add(result.protocol.seed)
    folds, train_seeds = defaultdict(list), defaultdict(list)
    for (key, train_seed, fold), drawn in sorted(seeds.items()):
        folds[key, train_seed, tuple(sorted(drawn))].append(fold)
    for (key, train_seed, same_seeds), numbers in folds.items():
        train_seeds[key, same_seeds, tuple(numbers)].append(train_seed)
    for (key, same_seeds, same_folds), trainings in train_seeds.items():
        flags = ["--folds", *same_folds, "--seeds", *same_seeds]
        flags += ["--train-seeds", *trainings] if any(trainings) else []
        yield commands[key], list(map(str, flags))


def _command(out: Path, result: Result) -> Command:
    model, facts, inputs = result.model, result.protocol, Inputs.find(out, result.identity)
    protocol, method, missing = facts.name, _shown(inputs.method_file) or model.method, []
    if facts.definition:
        if not (file := _shown(inputs.protocol_file)):
            missing.append(file := f"{facts.benchmark}.yaml")
        protocol = file + facts.name.removeprefix(facts.benchmark)
    if model.origin == "outside":
        words = ["score", f"--name={model.method}", "--masks", model.checkpoint]
        words += ["--backbone", model.settings["backbone"]]
    else:
        if not inputs.method_file and method not in METHODS.entries:
            missing.append(method := f"{method}.py")
        words = ["run", "--method", method, *_weight_flags(out, result, inputs)]
        words += ["--validate"] * facts.validation
        words += ["--precision", result.provenance.precision] * (result.provenance.precision != "fp32")
        words += [f"--name={model.name}"] * bool(model.name)
    words += ["--protocol", protocol, "--episodes", str(len(result.counts))]
    words += ["--data", _shown(inputs.data)] if inputs.data and facts.data != "generated" else []
    settings = settings_of(result, out / inputs.weights) | dict(_watching(result.model))
    return Command(tuple(words), tuple(settings.items()), tuple(missing))


def _watching(model: ModelFacts) -> Iterator[tuple[str, Any]]:
    """Yields the settings that watched a training. Its checkpoint holds the scores, so they move the identities."""
    if model.origin == "trained" and model.changes.get("protocol.checkpoint") != "best":
        for stage, curves in model.curves.items():
            if curves.miou[1:]:
                yield f"train.{stage}.validate_every", curves.miou[1][0]
                yield f"train.{stage}.validate_on", curves.classes
                yield f"train.{stage}.validate_episodes", curves.episodes


def _weight_flags(out: Path, result: Result, inputs: Inputs) -> list[str]:
    model = result.model
    reuse = ["--changed-code", "reuse"] * bool(model.trained_code)
    if model.origin not in ("checkpoint", "imported"):
        return ["--recipe", model.recipe, *reuse] if model.recipe else []
    if not inputs.weights:
        return ["--checkpoint", model.checkpoint, *reuse]
    # The file, and not a name or a pattern, which may find another by now.
    path = _shown(os.path.normpath(out.absolute() / inputs.weights))
    template = model.checkpoint.replace("{method}", model.method)
    same = Path(template.replace("{fold}", str(result.protocol.fold))).absolute() == Path(path).absolute()
    return ["--checkpoint", template if same else path, *reuse]


def settings_of(result: Result, weights: Path) -> dict[str, Any]:
    """Returns the `--set` pairs. A rule that only the training followed is set back for the test."""
    model, facts, settings = result.model, result.protocol, dict(result.model.changes)
    if model.origin == "checkpoint":  # the file brings its training
        training = ("train.", "protocol.", "test.protocol.")
        settings = {key: value for key, value in settings.items() if not key.startswith(training) and key != "backbone"}
        if "weights" in settings and not (weights.is_file() and is_shared(weights)):
            del settings["weights"]  # only a shared file takes its encoder from elsewhere
    for rule, value in (facts.rules | facts.changes).items():
        if f"protocol.{rule}" in settings:
            settings[f"test.protocol.{rule}"] = value
        elif rule in facts.changes and f"test.protocol.{rule}" not in settings:
            settings[f"protocol.{rule}"] = value
    return settings


def _shown(path: str) -> str:
    """Returns an absolute path relative to the working directory, if it lies in it."""
    return str(Path(path).relative_to(Path.cwd())) if path and Path(path).is_relative_to(Path.cwd()) else path
