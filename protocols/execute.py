"""Does the work that jobs still need: trains each stage, then scores."""

from collections.abc import Sequence
from functools import partial

import torch

from protocols import building
from protocols.console import say
from protocols.evaluate import evaluate
from protocols.hardware import Hardware
from protocols.jobs import Job
from protocols.lessons import lessons_for
from protocols.locks import exclusive
from protocols.options import Options
from protocols.rehearsal import rehearse
from protocols.scoring import score_job
from protocols.slots import Slot
from protocols.train import Trainer
from registry import UserError
from registry.method import Method
from registry.metrics import score


def execute(jobs: Sequence[Job], options: Options) -> None:
    """Checks all the jobs and says how long they will take, then runs them in turn."""
    hardware = Hardware.of(options)
    try:
        rehearse(jobs, hardware)
        for job in jobs:
            _train(job, hardware)
            score_job(job, hardware)
    except torch.OutOfMemoryError:
        raise UserError(
            f"{hardware.name} ran out of memory. Lower --batch-size and --cache-mb for evaluation, or "
            "train.micro_batch with --set for training."
        ) from None


def _train(job: Job, hardware: Hardware) -> None:
    finished: list[Slot] = []
    for slot in job.slots():
        if not slot.weights.exists():
            plan = slot.plan
            network = (
                building.after(job, finished, plan) if plan.episodic else building.pretrained(building.blank(job, plan))
            )
            with exclusive(slot.folder / ".lock", job):
                if not slot.weights.exists():
                    _train_stage(job, slot, network.to(hardware.device), hardware)
        finished.append(slot)


def _train_stage(job: Job, slot: Slot, network: Method, hardware: Hardware) -> None:
    fold, judge = job.fold, None
    if slot.plan.episodic:
        if fold.train_sampler.scarce:
            say(f"Left out of training on {fold}, for too few images: {fold.describe_scarce(fold.train_sampler)}.")
        if fold.protocol.source.rules.checkpoint == "best":
            judge = partial(_miou, network, job, hardware)
    trainer = Trainer(lessons_for(network, fold, slot.plan.stage, job.train_seed, hardware))
    stage = f" ({slot.plan.name})" if len(job.plan.stages) > 1 else ""
    trainer.run(slot, f"Training {job}{stage}", judge)
    say(f"Saved {slot.weights}")


def _miou(method: Method, job: Job, hardware: Hardware) -> float:
    batches = evaluate(method, job.fold, job.lists[0].episodes, hardware)
    return score([counts for batch in batches for counts in batch.values()]).miou
