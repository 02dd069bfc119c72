"""Does the work that jobs still need: trains each stage, then scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from protocols.evaluation.evaluator import evaluate
from protocols.jobs.build import build_model, load_pretrained, load_stages
from protocols.jobs.checkpoint_lookup import StageCheckpoint
from protocols.jobs.examples import save_examples
from protocols.jobs.job import Job
from protocols.jobs.preflight import preflight
from protocols.jobs.scoring import score_job
from protocols.options import Options
from protocols.runtime import distributed
from protocols.runtime.console import log
from protocols.runtime.device import Hardware
from protocols.runtime.locks import Busy, exclusive
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer
from registry.method import Method
from registry.metrics import score


def execute(jobs: Sequence[Job], options: Options) -> None:
    """Checks all the jobs and says how long they will take, then runs them.

    A job that another command is working on is put off. In the end it is waited for, and taken over if that one died.
    """
    hardware = Hardware.of(options)
    with hardware.oom_hint():
        preflight(jobs, hardware)
        put_off = []
        for job in jobs:
            try:
                _finish(job, hardware, wait=False)
            except Busy:
                put_off.append(job)
        for job in put_off:
            _finish(job, hardware, wait=True)


def _finish(job: Job, hardware: Hardware, *, wait: bool) -> None:
    finished: list[StageCheckpoint] = []
    for slot in job.stage_checkpoints():
        if not distributed.run_on_main(slot.weights.exists):
            with exclusive(slot.folder / ".lock", job, wait=wait):
                if not distributed.run_on_main(slot.weights.exists):
                    _train(job, slot, finished, hardware)
        finished.append(slot)
    score_job(job, hardware, wait=wait)
    distributed.run_on_main(lambda: save_examples(job, hardware) if job.lacks_examples else None)


def _train(job: Job, slot: StageCheckpoint, finished: Sequence[StageCheckpoint], hardware: Hardware) -> None:
    fold, plan, validate = job.fold, slot.plan, None
    if plan.episodic:
        network = load_stages(job.model, finished, plan)
        if fold.train_sampler.scarce:
            log(f"Left out of training on {fold}, for too few images: {fold.describe_scarce(fold.train_sampler)}.")
        if fold.protocol.source.rules.checkpoint == "best":
            validate = partial(_miou, network, job, hardware)
    else:
        network = load_pretrained(build_model(job.model, plan))
    trainer = Trainer(train_dataset(network.to(hardware.device), fold, plan.stage, job.train_seed, hardware))
    stage = f" ({plan.name})" if len(job.plan.stages) > 1 else ""
    names = fold.train_pools.names if plan.episodic and not finished else fold.training_images
    seen = tuple(sorted({fold.protocol.train.pixels[name] for name in names}))
    trainer.fit(
        replace(slot, header=slot.header.model_copy(update={"seen_images": seen})), f"Training {job}{stage}", validate
    )
    log(f"Saved {slot.weights}")


def _miou(method: Method, job: Job, hardware: Hardware) -> float:
    batches = evaluate(method, job.fold, job.lists[0].episodes, hardware)
    return score([outcome.counts for batch in batches for outcome in batch.values()]).miou
