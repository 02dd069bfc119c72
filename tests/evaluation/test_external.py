"""Exported episodes, and masks that other code made for them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from protocols import cli
from protocols.data.masks import decode
from protocols.episodes.protocol import Protocol
from protocols.export import export
from protocols.score import score
from registry import UserError
from tests.data.test_annotations import WALL, labelme
from tests.layouts import SHAPE, lines, save
from tests.tools import read_csv


@pytest.mark.parametrize("rules", [{}, {"protocol.score_size": 50}], ids=str)
def test_our_masks_scored_as_an_outside_models_give_the_same_counts(rules, bench, tmp_path):
    ours = bench.run("agmtr", rules, seeds=[0, 1])
    assert bench.run("agmtr", rules, seeds=[0, 1], save_masks=tmp_path / "masks") == ours
    shared = {"data": bench.data, "folds": [0], "seeds": [0, 1], "episodes": 12, "settings": rules, "out": bench.out}
    theirs = score("isaid-1shot", tmp_path / "masks/agmtr", "../50%_a&b #1", **shared)
    assert [each.counts for each in theirs] == [each.counts for each in ours]
    assert score("isaid-1shot", tmp_path / "masks/agmtr", "../50%_a&b #1", **shared) == theirs
    own, outside = read_csv(min(bench.out.glob("tables/*.csv"), key=lambda file: len(file.name)))
    assert (outside["Method"], outside["1-shot Fold-0"]) == ("../50%_a&b #1", own["1-shot Fold-0"])
    assert "Masks from other code" in outside["Notes"]
    assert len(bench.results()) == 4


@pytest.fixture
def outside(bench, tmp_path):
    """Another program, which calls every pixel the target; and the command that scores it."""
    flags = ["--protocol", "isaid-2shot-bbox", "--data", str(bench.data), "--folds", "1", "--episodes", "6"]
    assert cli.main(["export", *flags, "--to", str(tmp_path / "export")]) == 0
    episodes = json.loads((tmp_path / "export/episodes.json").read_text())["episodes"]
    files = [save(tmp_path / "masks" / each["prediction"], np.ones((72, 80), np.uint8)) for each in episodes]
    return (
        episodes,
        files,
        ["score", *flags, "--masks", str(tmp_path / "masks"), "--name", "all", "--out", str(bench.out)],
    )


def test_an_export_holds_the_episodes_with_their_weak_supports(outside, bench):
    episodes, _, command = outside
    job = bench.job("proto", protocol="isaid-2shot", folds=[1], episodes=6)
    for listed, episode in zip(episodes, job.lists[0].episodes, strict=True):
        assert listed["query"].endswith(f"{episode.query}.png")
        expected = job.fold.protocol.test.split.mask(episode.supports[1], episode.class_id, "bbox")
        assert np.array_equal(decode(Path(listed["supports"][1]["mask"])).pixels, expected)
    assert cli.main(command) == 0
    (row,) = read_csv(bench.out / "results.csv")
    assert (row["origin"], row["episodes_hash"]) == ("outside", job.lists[0].hash)


FAULTS = {
    r"is missing \(1 of 6": lambda file: file.unlink(),
    "is 72×80, but its query is 80×72": lambda file: Image.new("L", (72, 80)).save(file),
    "holds 1, 255": lambda file: save(file, np.tile(np.uint8([1, 255]), (72, 40))),
    "cannot be read": lambda file: file.write_bytes(b""),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_mask_is_an_error(message, outside, bench, capsys):
    _, files, command = outside
    FAULTS[message](files[4])
    assert cli.main(command) == 1
    assert re.search(f"{files[4].name} {message}", capsys.readouterr().err)
    assert not bench.results()


def test_a_palette_prediction_counts_by_its_colours(outside, bench):
    _, files, command = outside
    assert cli.main(command) == 0
    save(files[0], np.zeros((72, 80), np.uint8), [(255, 255, 255), (0, 0, 0)])
    assert cli.main(command) == 0
    assert len(bench.results()) == 1


def test_masks_of_other_episodes_are_not_taken(outside, bench, tmp_path, capsys):
    data = shutil.copytree(bench.data, tmp_path / "edited")
    Image.new("RGB", (80, 72)).save(data / "val/images/P0000.png")
    assert cli.main([*outside[2], "--data", str(data)]) == 1
    assert "6 of 6 are" in capsys.readouterr().err
    (tmp_path / "episodes.json").write_text("mine")
    with pytest.raises(UserError, match="would be lost"):
        export("isaid-1shot", tmp_path, data=data)


def test_deep_and_turned_images_are_exported_as_methods_see_them(tmp_path):
    noise, turned = np.random.RandomState(0).randint(0, 4000, (3, *SHAPE)), Image.Exif()
    turned[274] = 3
    save(tmp_path / "own/deep.png", noise[0].astype(np.uint16))
    save(tmp_path / "own/plain.png", noise[1].astype(np.uint8))
    Image.fromarray(noise[2].astype(np.uint8)).save(tmp_path / "own/turned.png", exif=turned)
    for name in ("deep", "plain", "turned"):
        labelme(tmp_path / f"own/{name}.json", [("a", WALL)])
    keys = ["images: own", "annotations: own", "test_share: 1", "exif: apply", "range: [0, 4000]"]
    for declared in (keys, keys[:-1]):
        file = lines(tmp_path / "own.yaml", declared)
        split = Protocol(str(file), tmp_path, {}).test.split
        listed = json.loads(export(file, tmp_path / "export", episodes=3).read_text())["episodes"]
        paths = {Path(path) for each in listed for path in (each["query"], each["supports"][0]["image"])}
        assert len(paths) == 3
        for path in paths:
            assert np.array_equal(Image.open(path).convert("RGB"), split.image(re.split("[_.]", path.name)[0] + ".png"))
    assert tmp_path / "own/plain.png" in paths
