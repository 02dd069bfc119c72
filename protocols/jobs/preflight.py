"""Before a run starts: how long its training will take, and whether every method can be built."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from torch import nn

from protocols.evaluation.plugin_checks import independence_checked
from protocols.jobs.build import build_model, load_for_eval, load_pretrained, load_stages
from protocols.jobs.job import Job
from protocols.runtime import distributed
from protocols.runtime.console import duration, log
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import prefetch, thread_pool
from protocols.training.datasets import TrainDataset, train_dataset
from protocols.training.trainer import ResumeState, Trainer
from registry import METHODS
from registry.fingerprint import is_built_in
from registry.storage import digest

LONG_SECONDS = 3600


def preflight(jobs: Sequence[Job], hardware: Hardware) -> None:
    """Meets, before any training, the errors that each method would otherwise meet hours later."""
    trainings: dict[str, dict[object, Job]] = defaultdict(dict)
    for job in jobs:
        if not job.trained:  # jobs that differ only in their test share one training
            alike = digest([job.fold.protocol.trained_as, [stage.to_dict() for stage in job.config.stages]])
            trainings[alike].setdefault(next(job.stage_checkpoints()).folder, job)
    plugins = {job.config.method: job for job in reversed(jobs) if not is_built_in(METHODS.get(job.config.method))}
    for job in plugins.values() if trainings else ():
        method = (
            load_stages(job.model, ()) if not job.trained else load_for_eval(job.model, list(job.stage_checkpoints()))
        )
        with independence_checked(method.to(hardware.device), job.fold, job.lists[0].episodes, hardware):
            pass
    for group in trainings.values():
        _announce(list(group.values()), hardware)
    encoders = {(job.config.method, job.config.settings["backbone"]): job for job in reversed(jobs)}
    for job in encoders.values() if trainings else ():
        if job is jobs[0]:  # it is about to fetch its weights anyway
            continue
        if job.trained:
            load_for_eval(job.model, list(job.stage_checkpoints()))
        else:
            load_pretrained(build_model(job.model))


def _announce(jobs: Sequence[Job], hardware: Hardware) -> None:
    first, seconds, steps = jobs[0], 0.0, 0
    if first.config.recipe == "paper" and hardware.device.type == "cpu":
        log(
            f"Recipe paper is meant for a GPU, and --recipe quick for a CPU. Timing a few steps of "
            f"{first.config.title}."
        )
    for place, config in enumerate(first.config.stages):
        network, left = build_model(first.model, config).to(hardware.device), 0
        for job in reversed(jobs):  # so that the timed lessons are those that the network was built for
            dataset = train_dataset(network, job.fold, config.stage, job.train_seed, hardware)
            length = config.stage.length(dataset.images)
            left += length - _steps_taken(job, place, length)
        if left:
            steps, seconds = (
                steps + left,
                seconds + left * config.stage.batch * _seconds_per_item(dataset) / distributed.WORLD_SIZE,
            )
    long = seconds > LONG_SECONDS and first.config.recipe != "quick"
    log(
        f"Training {first.config.title} on {first.fold.protocol.trained_as} with recipe "
        f"{first.config.recipe}: {steps:,} "
        f"steps to go, about {duration(seconds)} on {hardware.name}."
        + (" For a result in minutes, stop and use --recipe quick." if long else "")
    )


def _steps_taken(job: Job, place: int, length: int) -> int:
    stage_dir = next(islice(job.stage_checkpoints(), place, None), None)
    if stage_dir is None:
        return 0
    if stage_dir.weights.exists():
        return length
    return ResumeState.of(stage_dir.snapshot).step if stage_dir.snapshot.exists() else 0


def _seconds_per_item(dataset: TrainDataset) -> float:
    """Times a few small steps, loading included. They change the network, which must then be thrown away."""
    batch, trainer = dataset.stage.batch, Trainer(dataset, alone=True)
    normalised = any(isinstance(module, nn.BatchNorm2d) for module in dataset.network.modules())
    fewest = min(batch, 2 if normalised else 1)
    items = iter(dataset.items(range(2 * (fewest + batch))))
    with thread_pool(dataset.hardware.workers) as pool:

        def timed(count: int) -> float:
            start, trainer.step = time.perf_counter(), 0
            trainer.train_step(*next(prefetch(pool, [list(islice(items, count))], dataset.needs, dataset.load)))
            return (time.perf_counter() - start) / count

        seconds = min(timed(fewest), timed(fewest))  # the first warms up
        # A whole batch is more exact, where it does not keep the user waiting.
        return min(timed(batch), timed(batch)) if seconds * batch < 2 and trainer.steps > 10 else seconds
