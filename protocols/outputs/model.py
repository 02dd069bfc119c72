"""Decides whether jobs, results and checkpoints are of one model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from protocols.checkpoints import CheckpointMeta
from protocols.jobs.job import Job
from registry.results import Result
from registry.storage import digest

SHARED_RULES = ("min_area", "sampler", "folds", "holdout")
"""The rules of a test that also decide what a training learns."""


class Model(NamedTuple):
    """A method and its training on one benchmark, whatever the fold, the shots and the seeds.

    Attributes:
        method: The registered name.
        code: The digest of its code.
        recipe: The recipe's name, if it trains.
        origin: Where its weights come from.
        changes: The settings and the training rules that the user changed.
        settings: All of the method's settings.
        benchmark: The benchmark's name.
        validation: Whether it is trained and scored under `--validate`.
        data: The digest of the training split, if it is trained in this folder.
        source: The `--checkpoint` or `--masks` that it was scored from.
    """

    method: str
    code: str
    recipe: str
    origin: str
    changes: Mapping[str, Any]
    settings: Mapping[str, Any]
    benchmark: str
    validation: bool
    data: str = ""
    source: str = ""

    @property
    def key(self) -> str:
        """Its digest. The settings are left out, as a recipe's may depend on the shots."""
        return digest(self._replace(settings={}))

    def difference(self, other: "Model") -> str:
        """Says what makes the other another model, or nothing. One model may be run on several benchmarks."""
        mine, theirs = ({**model.settings, **model.changes} for model in (self, other))
        origins = (model.origin.replace("checkpoint", "trained") for model in (self, other))
        pairs = {
            "method": (self.method, other.method),
            "code": (self.code, other.code),
            "origin": tuple(origins),
            "recipe": (self.recipe, other.recipe),
            **{
                key: (mine.get(key, "default"), theirs.get(key, "default")) for key in {**self.changes, **other.changes}
            },
        }
        if self.data and other.data and self.benchmark == other.benchmark:
            pairs["training data"] = self.data, other.data
        return next((f"{what} {one} and {two}" for what, (one, two) in pairs.items() if one != two), "")


def of_result(result: Result) -> Model:
    """Returns the model that a result scored."""
    facts, protocol = result.model, result.protocol
    trained = facts.origin == "trained"
    changes = _changes(facts.changes, protocol.changes if trained else {})
    if facts.origin == "outside":
        changes = dict(facts.settings)
    place = protocol.benchmark, protocol.validation, facts.train_data_hash if trained else "", facts.checkpoint
    return Model(facts.method, facts.code, facts.recipe, facts.origin, changes, facts.settings, *place)


def of_job(job: Job) -> Model:
    """Returns the model that a job's results will have."""
    config, protocol, trained = job.config, job.fold.protocol, job.origin == "trained"
    changes = _changes(job.changes, protocol.test_changes if trained else {})
    recipe, data = job.header.recipe if job.header else config.recipe, protocol.train.hash if trained else ""
    place = protocol.benchmark.name, protocol.validate, data, job.options.checkpoint or ""
    return Model(config.method, config.code, recipe, job.origin, changes, config.settings, *place)


def of_checkpoint(header: CheckpointMeta) -> Model:
    """Returns the model that a checkpoint is, on the benchmark that it was trained on."""
    benchmark, _, validation = read_purpose(header)
    place = benchmark, validation, header.data_hash
    return Model(header.network, header.code, header.recipe, "trained", header.changes, header.settings, *place)


def read_purpose(header: CheckpointMeta) -> tuple[str, int, bool]:
    """Returns the benchmark and the shots that a checkpoint was trained for, and whether under `--validate`."""
    match = re.fullmatch(r"(.*)-(\d+)shot( with --validate)?", header.purpose, re.DOTALL)
    return (match[1], int(match[2]), bool(match[3])) if match else (header.purpose, 1, False)


def _changes(changes: Mapping[str, Any], test_rules: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the changes with the test's rules that training followed too, and without those of the test alone."""
    shared = {
        f"protocol.{rule}": value
        for rule, value in test_rules.items()
        if rule in SHARED_RULES and f"test.protocol.{rule}" not in changes
    }
    return shared | {key: value for key, value in changes.items() if not key.startswith("test.protocol.")}
