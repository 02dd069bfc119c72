"""Finds the model and the episodes behind a result, so that they can be run again."""

from collections.abc import Sequence
from pathlib import Path

from protocols.episodes.protocol import NAME
from protocols.experiment import jobs_for
from protocols.jobs.job import Job
from protocols.options import Options
from registry import METHODS, UserError
from registry.results import Result


def job_of(result: Result, files: Sequence[str], options: Options) -> Job:
    """Returns the job that gave the result, which its identity proves. Nothing is trained.

    Args:
        result: Its file says how it was run.
        files: What that leaves out: the YAML file of the user's protocol, and the Python files of the user's methods.
        options: Give the data, the output folder and the device.
    """
    model, facts = result.model, result.protocol
    title = f"{model.name or model.title} on {facts.name}, fold {facts.fold}"
    if model.origin == "outside":
        raise UserError(f"{title} was scored from masks, so there is no model to run. Leave it out.")
    for file in (file for file in files if file.endswith(".py")):
        METHODS.add_file(Path(file))
    own = [file for file in files if not file.endswith(".py")]
    if model.method not in METHODS.entries or (facts.definition and len(own) != 1):
        raise UserError(f"{title} needs your method's .py file or your protocol's YAML file. Give them as --files.")
    ending = facts.name[len(match[1]) :] if (match := NAME.fullmatch(facts.name)) else ""
    rules = {
        f"protocol.{key}": rule for key, rule in facts.changes.items() if f"test.protocol.{key}" not in model.changes
    }
    # A checkpoint of ours brings the settings that it was trained with.
    changes = {
        key: value for key, value in model.changes.items() if not (model.checkpoint and key.startswith("train."))
    }
    scored = {
        "settings": rules | changes,
        "checkpoint": model.checkpoint or None,
        "folds": [facts.fold],
        "seeds": [facts.seed],
        "train_seeds": [model.train_seed],
        "episodes": len(result.counts),
        "validation": facts.validation,
        "precision": result.provenance.precision,
        "changed_code": "reuse",
    }
    protocol = own[0] + ending if facts.definition else facts.name
    # A method that does not train records no recipe, though its settings may come from one.
    for recipe in [model.recipe] if model.recipe else ["paper", "quick"]:
        (job,) = jobs_for([model.method], [protocol], Options.parse(dict(options) | scored | {"recipe": recipe}))
        if job.trained and job.identity(job.lists[0]) == result.identity:
            return job
    raise UserError(
        f"{title} cannot be predicted again: its checkpoint is gone, or its data, code or weights have changed since. "
        "Check --data, or run it again."
    )
