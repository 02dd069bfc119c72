"""What a method may bring of its own to the harness, and what it may ask for."""

import numpy as np
import pytest
import torch

from protocols.evaluation.fixed_support import FixedSupportModel
from protocols.evaluation.predictions import predictions
from protocols.pipeline.transforms import Augmentation
from protocols.runtime.device import Hardware
from protocols.training.optim import load_optimiser_state, optimiser_state
from protocols.training.trainer import Trainer
from registry import UserError
from registry.frame import Frame
from registry.recipes import Stage
from tests.tools import build
from tests.training.test_steps import CPU, first_batch, trainer_of


def test_cosine_and_step_schedules_by_hand():
    cosine = Stage(steps=12, lr=0.2, schedule="cosine")
    assert [cosine.rate(step, 12) for step in (0, 4, 6)] == pytest.approx([0.2, 0.15, 0.1])
    stepped = cosine.changed({"schedule": "step", "milestones": "0.25,0.5", "decay": 0.5})
    assert [stepped.rate(step, 12) for step in (2, 3, 5, 6, 11)] == pytest.approx([0.2, 0.1, 0.1, 0.05, 0.05])


class Counting(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
        super().step()


def test_a_methods_own_optimiser_and_schedule(bench):
    plain = trainer_of(bench, "baseline", {"train.lr": 0.5})
    network, bias = plain.network, plain.network.upsampler.layers[6].bias
    network.optimiser = lambda stage: Counting([bias], 4 * stage.lr)
    network.learning_rate = lambda stage, step, steps: stage.lr / steps
    trainer = Trainer(network, plain.dataset, plain.hardware)
    trainer.accumulate(first_batch(trainer))
    expected = bias.detach() - 4 * 0.5 / 6 * bias.grad
    trainer.update()
    torch.testing.assert_close(bias.detach(), expected)
    load_optimiser_state(again := Counting([bias], 1.0), optimiser_state(trainer.optimiser))
    assert again.state[bias]["count"] == 1


def test_a_methods_own_augmentation_is_seeded_fitted_and_checked():
    pixels, labels = np.full((40, 80, 3), 9, np.uint8), np.tri(40, 80, dtype=np.uint8)

    def brighter(pixels, labels, random):
        return pixels[:, :20] + np.uint8(random.integers(1, 200)), labels[:, :20]

    own = Augmentation(Frame(32, "pad"), "own", own=brighter)
    view = own(pixels, labels, 5, keep_target=True)
    assert view.size == (32, 16)
    assert (view.pixels[:, :16] == 9 + np.random.default_rng(5).integers(1, 200)).all()
    assert (view.labels[:, 16:] == 255).all()
    with pytest.raises(UserError, match="`augment` must return"):
        Augmentation(Frame(32), "own", own=lambda *_: pixels)(pixels, labels, 5, keep_target=False)


def test_a_method_without_an_augmentation_of_its_own_is_told(bench, capsys):
    assert "needs an `augment` method" in bench.refusal(capsys, "baseline", "train.augment=own")


@pytest.mark.parametrize("wanted", [False, True])
def test_class_names_and_unpadded_sizes_come_only_on_request(wanted, bench):
    job, method, seen = bench.job("pfenet", episodes=3), build("pfenet"), []
    method.wants_class_names = method.wants_sizes = wanted
    segment = method.segment
    method.segment = lambda episodes: seen.append(episodes) or segment(episodes)
    list(predictions(method, job.fold, job.lists[0].episodes, Hardware(CPU), "fp32"))
    names = tuple(job.fold.protocol.benchmark.classes[episode.class_id] for episode in job.lists[0].episodes)
    assert seen[0].class_names == (names if wanted else ())
    assert ("size" in seen[0].query) == wanted
    if wanted:  # the tiles are 72 × 80
        assert seen[0].query["size"].tolist() == seen[0].supports["size"][:, 0].tolist() == [[56, 64]] * 3
        tall = np.zeros((128, 64, 3), np.uint8)
        model = FixedSupportModel(method, [(tall, np.tri(128, 64, dtype=np.uint8))], [], Hardware(CPU), "fp32", "ship")
        episodes = model.encode([tall])
        assert (episodes.class_names, episodes.query["size"].tolist()) == (("ship",), [[64, 32]])
