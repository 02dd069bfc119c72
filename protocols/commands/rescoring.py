"""Finds the model and the episodes behind a result, so that they can be run again."""

from collections.abc import Sequence
from pathlib import Path

from protocols.experiment import jobs_for
from protocols.jobs.job import Job
from protocols.options import Options
from protocols.outputs.inputs import Inputs
from protocols.outputs.reproduction import settings_of
from registry import METHODS, UserError
from registry.results import Result


def job_of(result: Result, files: Sequence[str], options: Options) -> Job:
    """Returns the job that gave the result, which its identity proves. Nothing is trained.

    Args:
        result: Its file says how it was run.
        files: The user's YAML and Python files, in place of those that the folder has recorded.
        options: Give the output folder, the device, and the data if that has moved.
    """
    model, facts, inputs = result.model, result.protocol, Inputs.find(options.out, result.identity)
    title = f"{model.name or model.title} on {facts.name}, fold {facts.fold}"
    if model.origin == "outside":
        raise UserError(f"{title} was scored from masks, so there is no model to run. Leave it out.")
    plugins = [file for file in files if file.endswith(".py")]
    for file in filter(None, plugins or [inputs.method_file]):
        METHODS.add_file(Path(file))
    own = next((file for file in files if file not in plugins), inputs.protocol_file)
    if model.method not in METHODS.entries or (facts.definition and not own):
        raise UserError(f"{title} needs your method's .py file or your protocol's YAML file. Give them as --files.")
    weights = options.out / inputs.weights
    scored = {
        "data": options.data if "data" in options.model_fields_set else inputs.data or options.data,
        "settings": settings_of(result, weights),
        "checkpoint": (str(weights) if inputs.weights else model.checkpoint) if model.checkpoint else None,
        "folds": [facts.fold],
        "seeds": [facts.seed],
        "train_seeds": [model.train_seed],
        "episodes": len(result.counts),
        "validation": facts.validation,
        "precision": result.provenance.precision,
        "changed_code": "reuse",
    }
    protocol = own + facts.name.removeprefix(facts.benchmark) if facts.definition else facts.name
    # A method that does not train records no recipe, though its settings may come from one.
    for recipe in [model.recipe] if model.recipe else ["paper", "quick"]:
        (job,) = jobs_for([model.method], [protocol], Options.parse(dict(options) | scored | {"recipe": recipe}))
        if job.trained and job.identity(job.lists[0]) == result.identity:
            return job
    raise UserError(
        f"{title} cannot be predicted again: its checkpoint is gone, or its data, code or weights have changed since. "
        "Check --data, or run it again."
    )
