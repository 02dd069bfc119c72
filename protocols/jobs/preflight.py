"""Checks, before a run starts, that every method can be built, and estimates how long its training will take."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from protocols.evaluation.plugin_checks import independence_checked
from protocols.jobs.build import build_model, load_job, load_stages
from protocols.jobs.job import Job
from protocols.jobs.validation import validation_of
from protocols.runtime.console import duration, log
from protocols.runtime.device import Hardware
from protocols.training.datasets import train_dataset
from protocols.training.estimate import training_seconds
from protocols.training.loop import ResumeState
from protocols.training.trainer import Trainer
from registry import METHODS
from registry.extras import require
from registry.fingerprint import is_built_in
from registry.storage import digest

LONG_SECONDS = 3600


def preflight(jobs: Sequence[Job], hardware: Hardware) -> None:
    """Raises, before any training, the errors that a method would otherwise raise hours later, and logs the time."""
    trainings: dict[str, dict[object, Job]] = defaultdict(dict)
    for job in jobs:
        if not job.trained:  # jobs that differ only in their test share one training
            training = digest([_trained_as(job), [stage.to_dict() for stage in job.config.stages]])
            trainings[training].setdefault(next(job.stage_checkpoints()).folder, job)
    for service in jobs[0].options.log if trainings else ():
        require(service, service)
    for group in trainings.values():
        _log_estimate(list(group.values()), hardware)
    encoders = {(job.config.method, job.config.settings["backbone"]): job for job in reversed(jobs)}
    for job in encoders.values() if trainings else ():
        built_in = is_built_in(METHODS.get(job.config.method))
        if built_in and job is jobs[0]:  # it is about to fetch its weights anyway
            continue
        method = load_job(job) if job.trained else load_stages(job.model, ())
        if not built_in:
            with independence_checked(method.to(hardware.device), job.fold, job.lists[0].episodes, hardware):
                pass


def _trained_as(job: Job) -> str:
    return job.fold.trained_as(job.config.stages[-1].shots)


def _log_estimate(jobs: Sequence[Job], hardware: Hardware) -> None:
    first, seconds, steps = jobs[0], 0.0, 0
    title, recipe = first.config.title, first.config.recipe
    if recipe == "paper" and hardware.device.type == "cpu":
        log(f"Recipe paper is meant for a GPU, and --recipe quick for a CPU. Timing a few steps of {title}.")
    for index, config in enumerate(first.config.stages):
        network, left = build_model(first.model, config).to(hardware.device), 0
        for job in reversed(jobs):  # ends on the first job, whose data set the network was built for and is timed on
            dataset = train_dataset(network, job.fold, config.stage, job.train_seed)
            length = config.stage.length(dataset.images)
            left += length - _steps_taken(job, index, length)
        if left:
            validation = validation_of(first, config, network, hardware) if config.episodic else None
            trainer = Trainer(network, dataset, hardware, alone=True)
            steps += left
            seconds += left / trainer.steps * training_seconds(trainer, validation)
    long = seconds > LONG_SECONDS and recipe != "quick"
    log(
        f"Training {title} on {_trained_as(first)} with recipe {recipe}: {steps:,} steps to go, about "
        f"{duration(seconds)} on {hardware.name}."
        + (" For a result in minutes, stop and use --recipe quick." if long else "")
    )


def _steps_taken(job: Job, stage_index: int, length: int) -> int:
    stage_dir = next(islice(job.stage_checkpoints(), stage_index, None), None)
    if stage_dir is None:
        return 0
    if stage_dir.weights.exists():
        return length
    return ResumeState.of(stage_dir.snapshot).step if stage_dir.snapshot.exists() else 0
