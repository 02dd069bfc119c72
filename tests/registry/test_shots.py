"""Training at one K and testing at another."""

import pytest

from protocols.episodes.protocol import Protocol
from registry import UserError
from tests.registry.plugins import TRAINS, plugin, run

AT_ONE_SHOT = TRAINS.replace("steps=2", "steps=2, shots=1")
KNOWS_ITS_SHOTS = """
def segment(self, episodes):
    assert episodes.supports["cells"].shape[1] == self.task.shots
    assert self.task.shots == 1 or not self.training
    return super().segment(episodes)
"""


def test_the_sampler_draws_the_episodes_of_the_protocol_with_that_k(tiles):
    one, five = (Protocol(f"isaid-{shots}shot", tiles, {}).fold(0) for shots in (1, 5))
    assert [*five.train_sampler_for(1).episodes("s", range(9))] == [
        *one.train_sampler_for(None).episodes("s", range(9))
    ]
    assert five.train_sampler_for(None).shots == 5
    with pytest.raises(UserError, match="has the 51 training images"):
        one.train_sampler_for(50)


def test_two_protocols_share_one_training_and_neither_is_marked(bench, tmp_path):
    file = plugin(tmp_path, AT_ONE_SHOT, KNOWS_ITS_SHOTS)
    five, one = (run(bench, file, protocol=f"isaid-{shots}shot") for shots in (5, 1))
    (weights,) = bench.checkpoints()
    assert weights.parents[1].name.startswith("isaid-1shot-fold0")
    assert five.model.weights_hash == one.model.weights_hash
    supplied = run(bench, file, {"weights": ...}, "isaid-5shot", checkpoint=str(weights))
    assert supplied.counts == five.counts
    assert [result.model.trained_for for result in (one, five, supplied)] == [""] * 3
    assert "Trained for" not in (bench.out / "tables/isaid.md").read_text()


def test_a_setting_reuses_the_training_of_another_protocol(bench, tmp_path):
    file = plugin(tmp_path, TRAINS)
    run(bench, file)
    result = run(bench, file, {"train.shots": 1}, "isaid-5shot")
    (weights,) = bench.checkpoints()
    assert result.model.changes["train.shots"] == 1
    assert run(bench, file, {"weights": ...}, "isaid-5shot", checkpoint=str(weights)).model.trained_for == "isaid-1shot"


def test_a_run_with_the_setting_is_one_row_though_a_plain_run_made_its_training(bench):
    (plain,) = bench.run("baseline", episodes=2)
    one, two = bench.run("baseline", {"train.shots": 1}, ["isaid-1shot", "isaid-2shot"], episodes=2, name="Any K")
    assert [(each.model.name, each.model.changes["train.shots"]) for each in (one, two)] == [("Any K", 1)] * 2
    assert (one.counts, len(bench.checkpoints())) == (plain.counts, 1)


def test_validation_has_the_protocols_k(bench, tmp_path):
    file = plugin(tmp_path, AT_ONE_SHOT, KNOWS_ITS_SHOTS)
    assert run(bench, file, {"protocol.checkpoint": "best"}, "isaid-2shot").protocol.shots == 2


def test_parameters_that_depend_on_k_are_refused_before_training(bench):
    with pytest.raises(UserError, match=r"K=1 and tested with K=5, as its kshot_rw\.0\.bias depends on K"):
        bench.job("bam", {"train.shots": 1}, "isaid-5shot")
