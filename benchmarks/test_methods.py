"""Evaluation and training of the papers' architectures, with random weights."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest
import torch

from benchmarks.conftest import METHODS
from protocols.evaluation.evaluator import evaluate
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer

MORE_METHODS = ("r2net", "dmnet", "sccan", "hsnet", "hdmnet", "dcpnet", "ntrenet", "cyctr", "asgnet", "scl")
PLAIN_EPISODES = 16
ON_GPU = torch.cuda.is_available()


def evaluation(job, network, hardware, precision="fp32", limit=None):
    """Returns the work to time: from the first image read to the last count, with an empty cache and a warm GPU."""
    episodes = [episode for listed in job.lists for episode in listed.episodes][:limit]
    if hardware.device.type != "cpu":
        list(evaluate(network, job.fold, episodes[: hardware.batch_for(network.frame.size)], hardware, precision))
    return lambda: sum(map(len, evaluate(network, job.fold, episodes, hardware, precision)))


@pytest.mark.parametrize("method", METHODS)
def test_plain(method, prepared, timed):
    """The baseline: uncached, in float32, one episode at a time."""
    job, network, hardware = prepared(method)
    plain = replace(hardware, batch_size=1, cache_bytes=0, workers=0)
    timed(f"{method}, an episode", "plain", evaluation(job, network, plain, limit=PLAIN_EPISODES))


@pytest.mark.parametrize("seeds", [1, 5], ids=["one_seed", "five_seeds"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"] if ON_GPU else ["fp32", "bf16"])
@pytest.mark.parametrize("method", [*METHODS, "dino"])
def test_evaluation(method, precision, seeds, prepared, timed):
    timed(f"{method}, an episode", f"{precision}, {seeds} seeds", evaluation(*prepared(method, seeds=seeds), precision))


@pytest.mark.parametrize("method", MORE_METHODS)
def test_more_methods(method, prepared, timed):
    timed("more methods, an episode over five seeds", method, evaluation(*prepared(method, seeds=5)))


@pytest.mark.parametrize(("name", "size"), [("5shot", 256), ("1shot", 480), ("1shot-scribble", 256)])
@pytest.mark.parametrize("method", METHODS)
def test_other_protocols(method, name, size, prepared, timed):
    job, network, hardware = prepared(method, name, share=0.08, size=size)
    timed(f"{method}, an episode of a short list", f"{name} at {size}", evaluation(job, network, hardware))


@pytest.mark.parametrize("precision", ["auto"] if ON_GPU else ["fp32", "auto"])
@pytest.mark.parametrize(("method", "stage"), [*((method, -1) for method in METHODS), ("bam", 0)])
def test_training(method, stage, precision, prepared, timed):
    steps = 120 if ON_GPU else 2  # far more than the workers hold ready
    job, network, hardware = prepared(method, stage=stage, **{"train.precision": precision, "train.steps": 2 * steps})
    config = job.config.stages[stage]
    trainer = Trainer(network, train_dataset(network, job.fold, config.stage, 0), hardware)

    def train(count):
        for batch in islice(batches, count):
            trainer.train_step(batch)
        hardware.synchronise()
        return count

    with closing(trainer.batches()) as batches:
        train(steps // 2)  # also finds most superpixels
        timed(f"{config.network}, a training step of {config.stage.batch}", precision, lambda: train(steps))
