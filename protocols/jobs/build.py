"""Builds a model's networks and gives them their weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from protocols import checkpoints
from protocols.jobs.checkpoint_lookup import StageCheckpoint
from protocols.jobs.config import StageConfig
from protocols.jobs.imported_checkpoint import import_checkpoint
from protocols.jobs.job import Job, ModelSpec
from protocols.jobs.shared_checkpoint import tensors_hash, with_pretrained
from protocols.runtime.acceleration import accelerate
from registry import METHODS
from registry.fingerprint import check_imported, is_built_in
from registry.method import Method
from registry.network import Network, Task
from registry.pretrained_loads import staying_random


def build_model(model: ModelSpec, stage: StageConfig | None = None) -> Any:
    """Builds the method, or the network that a stage trains, with seeded random weights."""
    cls, settings = METHODS.get(model.config.method), model.config.settings
    check_imported(cls, model.config.imported)
    if stage is not None:
        cls, settings = cls if stage.episodic else cls.parts[stage.name], stage.settings
    base_classes = len(model.header.classes) if model.header else model.config.base_classes or model.base_classes
    torch.manual_seed(model.seed % 2**63)
    task = Task((stage and stage.shots) or model.shots, base_classes)
    guarded = settings["weights"] == "random" and not (model.checkpoint or is_built_in(cls))
    with staying_random(cls) if guarded else nullcontext():
        network = cls(cls.Settings.parse(settings), task)
    if model.config.adapts:
        network.adapts = True
    return accelerate(network)


def for_validation(model: ModelSpec, stage: StageConfig, method: Method) -> Method:
    """Returns the method that the stage is training, or a copy for the protocol's K if it is built for another."""
    if method.task.shots == model.shots:
        return method
    tested = build_model(model, stage.model_copy(update={"stage": stage.stage.changed({"shots": None})}))
    tested.load_state_dict(method.state_dict())
    return tested


def load_pretrained(network: Any) -> Any:
    """Loads the pretrained weights of the network's encoders, and returns the network."""
    for encoder in network.encoders():
        encoder.load_pretrained()
    return network


def load_stages(model: ModelSpec, finished: Sequence[StageCheckpoint], stage: StageConfig | None = None) -> Method:
    """Returns the method with the weights of the finished stages, ready to train the next `stage` or to be scored.

    Pretrained weights are fetched only if no checkpoint replaces them.
    """
    method = build_model(model, stage)
    last = max((index for index, stage_dir in enumerate(finished) if stage_dir.config.episodic), default=None)
    if last is None:
        load_pretrained(method)
    for stage_dir in finished[last or 0 :]:
        network = method if stage_dir.config.episodic else build_model(model, stage_dir.config)
        state = checkpoints.read_tensors(stage_dir.weights)
        if stage is None and network is method and stage_dir.config.settings != model.config.settings:
            state = {key: state[key] for key in state.keys() & method.state_dict().keys()}  # `test.` may drop a module
        checkpoints.load_strictly(network, state, stage_dir.weights)
        if network is not method:
            method.adopt(stage_dir.config.name, network)
    return method


def load_for_eval(model: ModelSpec, finished: Sequence[StageCheckpoint] = ()) -> Method:
    """Returns the method to score, with the user's checkpoint or else the weights of the finished stages."""
    if model.checkpoint is None:
        return load_stages(model, finished)
    method = build_model(model)
    if model.header:
        state = with_pretrained(checkpoints.read_tensors(model.checkpoint), method, model.checkpoint)
    else:
        imported = import_checkpoint(type(method), model.checkpoint, model.shots)
        state = imported.state
        if imported.rebuilt:
            encoder = method.get_submodule(imported.rebuilt)
            encoder.load_pretrained()
            state = state | encoder.state_dict(prefix=f"{imported.rebuilt}.")
    checkpoints.load_strictly(method, state, model.checkpoint)
    return method


def load_job(job: Job) -> Method:
    """Returns the method of a trained job, with its weights."""
    return load_for_eval(job.model, list(job.stage_checkpoints()))


def weights_hash(network: Network) -> str:
    """Returns the digest of the network's state dict."""
    return tensors_hash(network.state_dict()).hex()[:16]
