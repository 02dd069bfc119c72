"""The work that a GPU has to wait for: the host's Python in a step, and the loader. Neither needs a GPU."""

from dataclasses import replace

import pytest

from benchmarks.conftest import METHODS
from protocols.training.batches import load_batch
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer
from tests.tools import small

STEPS = 10


@pytest.mark.parametrize("method", METHODS)
def test_a_step_of_a_tiny_network(method, prepared, timed):
    """At 48² with narrow encoders there is little arithmetic, and the time is mostly the calls to torch."""
    job, network, hardware = prepared(method, **small(method) | {"size": 48})
    trainer = Trainer(network, train_dataset(network, job.fold, job.config.stages[-1].stage, 0), hardware)
    batch = load_batch(trainer.dataset, list(trainer.dataset.items(range(trainer.stage.batch))))

    def steps(count):
        for _ in range(count):
            trainer.train_step(batch)
        hardware.synchronise()
        return count

    steps(2)
    timed("a step of a tiny network", method, lambda: steps(STEPS))


@pytest.mark.parametrize(
    ("method", "tiles"), [("agmtr", "new"), ("agmtr", "seen"), ("fptrans", "new"), ("pfenet", "new")]
)
def test_the_loader_on_one_core(method, tiles, prepared, timed):
    """One worker process reads, augments and hands over the batches. A tile that was seen has its superpixels."""
    job, network, hardware = prepared(method, **small(method) | {"size": 256, "train.steps": STEPS})
    dataset = train_dataset(network, job.fold, job.config.stages[-1].stage, 0)
    trainer = Trainer(network, dataset, replace(hardware, workers=1, worker_processes=True))

    def load():
        return sum(len(batch.samples) for batch in trainer.batches())

    if tiles == "seen":
        load()
    timed("the loader, an image on one core", f"{method}, {tiles} tiles", load)
