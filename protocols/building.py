"""Builds a job's networks and gives them their weights."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from protocols import checkpoints
from protocols.jobs import Job
from protocols.plans import StagePlan
from protocols.released import import_checkpoint
from protocols.slots import Slot
from registry import METHODS
from registry.fingerprint import check_imported
from registry.method import Method
from registry.network import Network, Task


def blank(job: Job, stage: StagePlan | None = None) -> Any:
    """The job's method, or the network that a stage trains, with seeded random weights."""
    cls, settings = METHODS.get(job.plan.method), job.plan.settings
    check_imported(cls, job.plan.code)
    if stage is not None:
        cls, settings = cls if stage.episodic else cls.parts[stage.name], stage.settings
    base_classes = len(job.header.classes) if job.header else job.plan.base_classes or len(job.fold.base)
    torch.manual_seed(job.train_seed % 2**63)
    return cls(cls.Settings.parse(settings), Task(job.fold.protocol.shots, base_classes))


def pretrained(network: Any) -> Any:
    """The network, with its encoders' pretrained weights loaded."""
    for encoder in network.encoders():
        encoder.load_pretrained()
    return network


def after(job: Job, finished: Sequence[Slot], stage: StagePlan | None = None) -> Method:
    """The method as those stages leave it, for the next `stage` or for scoring.

    Pretrained weights are fetched only if no checkpoint replaces them.
    """
    method = blank(job, stage)
    last = max((place for place, slot in enumerate(finished) if slot.plan.episodic), default=None)
    if last is None:
        pretrained(method)
    for slot in finished[last or 0 :]:
        network = method if slot.plan.episodic else blank(job, slot.plan)
        checkpoints.load_strictly(network, checkpoints.read_tensors(slot.weights), slot.weights)
        if network is not method:
            method.adopt(slot.plan.name, network)
    return method


def final(job: Job) -> Method:
    """The method that the job scores."""
    if job.checkpoint is None:
        return after(job, list(job.slots()))
    method = blank(job)
    if job.header:
        state = checkpoints.read_tensors(job.checkpoint)
    else:
        imported = import_checkpoint(type(method), job.checkpoint, job.fold.protocol.shots)
        state = imported.state
        if imported.rebuilt:
            encoder = method.get_submodule(imported.rebuilt)
            encoder.load_pretrained()
            state = state | encoder.state_dict(prefix=f"{imported.rebuilt}.")
    checkpoints.load_strictly(method, state, job.checkpoint)
    return method


def weights_hash(network: Network) -> str:
    """The digest of the network's tensors."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        hasher.update(name.encode())
        hasher.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]
