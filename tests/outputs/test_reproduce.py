"""Running what `reproduce` prints gives the same identities."""

import shlex
import shutil

import numpy as np
import pytest

from protocols import run, score
from protocols.commands.reproduce import reproduce
from protocols.evaluation.external import mask_names
from protocols.experiment import episode_lists
from protocols.options import Options
from registry import UserError
from registry.results import Result
from tests.jobs.test_leaks import SCORING, write_images
from tests.layouts import SHAPE, save
from tests.tools import read_csv


def rerun(row, out, to):
    """The identities that the printed commands give in another folder, and how many commands there are."""
    commands = [words for line in reproduce(row, out).splitlines() if (words := shlex.split(line, comments=True))]
    for program, verb, *argv in commands:
        assert (program, {"run": run, "score": score}[verb].main([*argv, "--out", str(to)])) == ("fssbench", 0)
    return {Result.load(file).identity for file in to.glob("results/*/*.json")}, len(commands)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (
            {"protocol.min_area": 9, "train.scale": "0.8,1.2", "test.normalisation": "imagenet"},
            {"train_seeds": [3], "precision": "bf16"},
        ),
        ({"protocol.min_area": 9, "test.protocol.min_area": 2048, "protocol.novel_images": "keep"}, {}),
        ({"test.protocol.sampler": "class", "protocol.holdout": 1}, {"validation": True, "seeds": [1, 2]}),
        ({"train.validate_every": 1, "train.validate_on": "test", "train.validate_episodes": 2}, {"precision": "tf32"}),
    ],
)
def test_a_training_is_reproduced(settings, options, bench, tmp_path):
    results = bench.run("baseline", settings, name="-it's $ours", episodes=3, **options)
    assert rerun("-it's $ours", bench.out, tmp_path / "again") == ({each.identity for each in results}, 1)
    if not options:
        (scored,) = bench.run("baseline", SCORING | {"normalisation": "imagenet"}, checkpoint="-it's $ours", episodes=3)
        assert rerun(scored.identity, bench.out, tmp_path / "scored") == ({scored.identity}, 1)


def test_a_row_of_a_yaml_file_with_uneven_seeds(bench, tmp_path):
    protocol = f"{write_images(tmp_path / 'my data', range(24))}-2shot-bbox"
    results = bench.run("proto", protocol=protocol, folds=[0, 1], episodes=3)
    results += bench.run("proto", protocol=protocol, seeds=[5], episodes=3)
    label = read_csv(bench.out / "tables/data.csv")[0]["Method"]
    assert rerun(label, bench.out, tmp_path / "again") == ({each.identity for each in results}, 2)
    shutil.rmtree(bench.out / "inputs")
    assert "# The path of data.yaml was not recorded" in reproduce(label, bench.out)
    with pytest.raises(UserError, match="no run named 'other'"):
        reproduce("other", bench.out)


def test_outside_masks_are_scored_again(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("FSSBENCH_DATA", str(tmp_path))
    options, file = (
        {"folds": [0], "episodes": 2, "settings": {"protocol.min_area": 9}},
        write_images(tmp_path, range(12)),
    )
    for name in mask_names(*episode_lists(file, Options.parse(options))[0]):
        save(tmp_path / "theirs" / name, np.ones(SHAPE, np.uint8))
    (scored,) = score.score(file, tmp_path / "theirs", "-Theirs", out=bench.out, **options)
    monkeypatch.chdir(tmp_path)
    assert rerun("-Theirs", bench.out, tmp_path / "again") == ({scored.identity}, 1)
