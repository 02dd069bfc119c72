"""`fssbench check --method`, and the messages for a step that returns the wrong kind of thing."""

import re

import pytest
import torch

from protocols.check import main
from protocols.pipeline.checks import checked_features, checked_losses
from registry import UserError
from tests.registry.plugins import TRAINS, plugin


def segment(returned):
    return f"def segment(self, episodes):\n    scores = super().segment(episodes).scores\n    return {returned}"


def test_a_sound_method_keeps_every_rule(tmp_path, capsys):
    small = ["--set", "backbone=test_resnet", "size=64"]
    assert main(["--method", str(plugin(tmp_path, TRAINS, "frozen_encode = True")), "pfenet", *small]) == 0
    assert capsys.readouterr().out.count("  ok  ") == 16


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([segment("scores")], r"Mine.segment returned a tensor of shape \(1, 2, 4, 4\). Return registry"),
        ([segment("Prediction(scores.numpy())")], "a value of type ndarray as its scores"),
        ([segment("Prediction(scores / 0)")], "not finite in fp32"),
        ([segment("Prediction(scores - scores.mean(0))")], "in a batch than alone"),
        ([segment("Prediction(scores + torch.randn_like(scores))")], "after other episodes"),
        ([segment("self.absent")], r"tiny\d+\.py, line \d+, in segment: AttributeError"),
        (["def match(self, cells, episodes): return cells.mT[:, :2]"], "mask of support 2 is inverted"),
        (
            ["def as_support(self, cells, masks): return {**cells, 'target': masks[:, ::32, ::32].flatten(1).float()}"],
            "smaller than a feature cell is lost",
        ),
        ([TRAINS.replace("@classmethod", "")], "Put @classmethod on it"),
        ([TRAINS.replace("Recipe(stages=", "dict(stages=")], "recipes returned a dictionary as 'quick'"),
        ([TRAINS, "def losses(self, prediction, target): return {'a': 0 * prediction.scores.sum()}"], "moves no param"),
        (
            [
                TRAINS,
                "frozen_encode = True",
                "def encode(self, x): return {'cells': super().encode(x)['cells'] * self.head.weight[0].data}",
            ],
            "drop frozen_encode",
        ),
        (
            [
                TRAINS,
                "gain = 1",
                segment("Prediction(self.gain * scores)"),
                "def losses(self, *arguments):\n    self.gain += 1\n    return super().losses(*arguments)",
            ],
            "once it is loaded from a checkpoint",
        ),
    ],
)
def test_a_broken_rule_is_named_with_its_remedy(members, message, tmp_path, capsys):
    assert main(["--method", str(plugin(tmp_path, *members))]) == 1
    assert re.search(f"BROKEN .*\n.*{message}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("extra", "message"), [(["--json", "x"], "--json is for checking data"), (["--set", "sise=64"], "mean 'size'")]
)
def test_an_option_that_does_not_apply_is_refused(extra, message, tmp_path, capsys):
    assert main(["--method", str(plugin(tmp_path)), *extra]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.ones(2, 3), r"Identity.encode returned a tensor of shape \(2, 3\)\. Return a dictionary"),
        (None, "returned None"),
        ({"a": [torch.ones(2)]}, "a value of type list as 'a'"),
        ({"a": torch.ones(1, 3)}, r"shape \(1, 3\) as 'a', for a batch of 2"),
        ({"a": torch.tensor(1)}, r"shape \(\) as 'a'"),
    ],
)
def test_features_must_be_named_tensors_with_a_row_for_each_image(value, message):
    with pytest.raises(UserError, match=message):
        checked_features(torch.nn.Identity(), "encode", value, 2)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.ones(()), r"losses returned a tensor of shape \(\)\. Return a dictionary"),
        ({}, "an empty dictionary"),
        ({"a": 0.5}, "a value of type float as 'a'"),
        ({"a": torch.ones(2)}, r"shape \(2,\) as 'a'"),
        ({"a": torch.ones(())}, "depends on a trained parameter"),
    ],
)
def test_losses_must_be_named_scalars(value, message):
    with pytest.raises(UserError, match=message):
        checked_losses(torch.nn.Identity(), value)
