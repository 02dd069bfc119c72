"""Evaluation and training of the papers' architectures, with random weights."""

from dataclasses import replace
from itertools import islice

import pytest

from protocols.evaluation.evaluator import evaluate
from protocols.experiment import jobs_for
from protocols.jobs.build import build_model
from protocols.options import Options
from protocols.runtime.device import Hardware
from protocols.runtime.parallel import prefetch, thread_pool
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer

METHODS = ("agmtr", "fptrans", "pfenet", "bam", "apm")
PLAIN_EPISODES = 16


@pytest.fixture
def prepared(request):
    def prepare(method, name="1shot", seeds=1, share=1, **settings):
        data = request.config.getoption("--data")
        options = Options(
            data=data or ".",
            folds=(0,),
            seeds=range(seeds),
            episodes=round(share * request.config.getoption("--episodes")),
            recipe="paper",
            settings={"weights": "random", "size": 256} | settings,
        )
        (job,), hardware = jobs_for([method], [f"{'isaid' if data else 'demo'}-{name}"], options), Hardware.of(options)
        return job, build_model(job.model).to(hardware.device), hardware

    return prepare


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
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", METHODS)
def test_evaluation(method, precision, seeds, prepared, timed):
    timed(f"{method}, an episode", f"{precision}, {seeds} seeds", evaluation(*prepared(method, seeds=seeds), precision))


@pytest.mark.parametrize(("name", "size"), [("5shot", 256), ("1shot", 480), ("1shot-scribble", 256)])
@pytest.mark.parametrize("method", METHODS)
def test_other_protocols(method, name, size, prepared, timed):
    job, network, hardware = prepared(method, name, share=0.08, size=size)
    timed(f"{method}, an episode of a short list", f"{name} at {size}", evaluation(job, network, hardware))


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("method", METHODS)
def test_training(method, precision, prepared, timed):
    job, network, hardware = prepared(method, **{"train.precision": precision})
    stage, steps = job.config.stages[-1].stage, 2 if hardware.device.type == "cpu" else 20
    dataset = train_dataset(network, job.fold, stage, 0)
    trainer, items = Trainer(network, dataset, hardware), iter(dataset.items(range(2 * steps * stage.batch)))

    def train(count):
        with thread_pool(hardware.workers) as pool:
            batches = (list(islice(items, stage.batch)) for _ in range(count))
            for batch in prefetch(pool, batches, dataset.image_keys, dataset.load):
                trainer.train_step(*batch)
        return count * stage.batch

    train(steps // 2)
    timed(f"{method}, a training episode", precision, lambda: train(steps))
