"""Does the work that jobs still need: trains each stage, then scores."""

from collections.abc import Sequence
from dataclasses import replace

from protocols.jobs.build import build_model, load_pretrained, load_stages
from protocols.jobs.checkpoint_lookup import StageCheckpoint
from protocols.jobs.examples import save_examples
from protocols.jobs.job import Job
from protocols.jobs.preflight import preflight
from protocols.jobs.scoring import score_job
from protocols.jobs.validation import validation_of
from protocols.options import Options
from protocols.runtime import distributed
from protocols.runtime.console import log
from protocols.runtime.device import Hardware
from protocols.runtime.locks import Busy, exclusive
from protocols.training.datasets import train_dataset
from protocols.training.loggers import open_loggers
from protocols.training.loop import TrainingLoop
from protocols.training.trainer import Trainer


def execute(jobs: Sequence[Job], options: Options) -> None:
    """Checks all the jobs and says how long they will take, then runs them.

    A job that another command is working on is postponed, then waited for, and taken over if that command died.
    """
    hardware = Hardware.of(options)
    with hardware.oom_hint(), distributed.leaving_on_error(on_gpu=hardware.device.type == "cuda"):
        preflight(jobs, hardware)
        postponed = []
        for job in jobs:
            try:
                _run_job(job, hardware, wait=False)
            except Busy:
                postponed.append(job)
        for job in postponed:
            _run_job(job, hardware, wait=True)


def _run_job(job: Job, hardware: Hardware, *, wait: bool) -> None:
    finished: list[StageCheckpoint] = []
    for stage_dir in job.stage_checkpoints():
        if not distributed.run_on_main(stage_dir.weights.exists):
            with exclusive(stage_dir.folder / ".lock", job, wait=wait):
                if not distributed.run_on_main(stage_dir.weights.exists):
                    _train(job, stage_dir, finished, hardware)
        finished.append(stage_dir)
    score_job(job, hardware, wait=wait)
    distributed.run_on_main(lambda: save_examples(job, hardware) if job.lacks_examples else None)


def _train(job: Job, stage_dir: StageCheckpoint, finished: Sequence[StageCheckpoint], hardware: Hardware) -> None:
    fold, config, validation = job.fold, stage_dir.config, None
    if config.episodic:
        network = load_stages(job.model, finished, config)
        if (sampler := fold.train_sampler_for(config.shots)).scarce:
            log(f"Left out of training on {fold}, for too few images: {fold.describe_scarce(sampler)}.")
        validation = validation_of(job, config, network, hardware)
    else:
        network = load_pretrained(build_model(job.model, config))
    dataset = train_dataset(network, fold, config.stage, job.train_seed)
    trainer = Trainer(network.to(hardware.device), dataset, hardware)
    stage = f" ({config.name})" if len(job.config.stages) > 1 else ""
    names = fold.train_pools.names if config.episodic and not finished else fold.training_images
    seen = tuple(sorted({fold.protocol.train.pixels[name] for name in names}))
    header = stage_dir.header.model_copy(update={"seen_images": seen})
    with open_loggers(job.options.log if distributed.IS_MAIN else (), stage_dir, job.options.out) as logger:
        TrainingLoop(trainer, replace(stage_dir, header=header), validation, logger).fit(f"Training {job}{stage}")
    log(f"Saved {stage_dir.weights}")
