"""What identifies a method: a built-in one's version, and all that a plug-in is made of."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from registry import METHODS, UserError
from tests.layouts import lines, save
from tests.tools import ROOT, python

PLUGIN = """
import json
from pathlib import Path
import torch
from safetensors.torch import load_file
from methods.proto import Proto
from registry import METHODS
from registry.method import Prediction

HERE = Path(__file__).parent
{top}

class Settings(Proto.Settings):
    second: str = ""

@METHODS.register("{name}")
class Mine(Proto):
    Settings = Settings
    calls = 0

    def segment(self, episodes):
        scores = super().segment(episodes).scores
        self.calls += 1
        return Prediction({scores})
"""
CODES = """
import sys
from protocols.experiment import method_names
from protocols.jobs.config import resolve_config
from protocols.episodes.protocol_data import RecipeContext
from registry import METHODS

for name in method_names(sys.argv[2:]):
    small = {"backbone": "test_vit", "depth": 1, "size": 32} if name not in ("bam", "apm") else {}
    config = resolve_config(name, RecipeContext("own", 1), "quick", small | {"second": sys.argv[1]})
    print(config.code, *(stage.code for stage in config.stages))
"""


def codes(*methods, second="", path=ROOT):
    process = python("-B", "-P", "-c", CODES, second, *methods, PYTHONPATH=f"{path}{os.pathsep}{ROOT}")
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_an_edit_to_anything_that_a_plugin_loads_changes_its_code(tmp_path):
    plugins = {
        "on_import": ('SIGN = json.loads((HERE / f"{1}.json").read_text())', "scores * SIGN"),
        "in_segment": ("", 'scores * int((HERE / "2.txt").read_text())'),
        "natively": ("", 'scores * load_file(HERE / "parts" / f"{3}.bin")["sign"]'),
        "by_opencv": ("import cv2", 'scores * int(cv2.imread(str(Path(__file__).with_suffix(".png"))).max())'),
        "swapped": ('A, B = ((HERE / f"{n}.ini").read_text() for n in (1, -1))', "scores"),
        "by_package": ("import parts.layers", "scores"),
        "by_name": ('SIGN = __import__("fi" + "ve").SIGN', "scores * SIGN"),
        "only_writes": ("", 'scores * (HERE / "log.txt").write_text(str(id(self)))'),
    }
    files = [
        lines(tmp_path / f"{name}.py", [PLUGIN.format(name=name, top=top, scores=scores)])
        for name, (top, scores) in plugins.items()
    ]
    lines(tmp_path / "parts/layers.py", [])

    def written(sign):
        for name in ("1.json", "2.txt"):
            lines(tmp_path / name, [sign])
        for name in ("parts/__init__.py", "five.py"):
            lines(tmp_path / name, [f"SIGN = {sign}"])
        save_file({"sign": torch.tensor(sign)}, tmp_path / "parts/3.bin")
        save(tmp_path / "by_opencv.png", np.full((1, 1), 2 + sign, np.uint8))
        for name in (1, -1):
            lines(tmp_path / f"{name}.ini", [name * sign])
        return codes(*files)

    first = written(1)
    assert [before != after for before, after in zip(first, written(-1), strict=True)] == [True] * 7 + [False]
    assert written(1) == first


def test_a_file_that_a_setting_names_is_part_of_the_score(bench, tmp_path):
    source = PLUGIN.format(name="two_files", top="", scores='scores * load_file(self.settings.second)["sign"]')
    plugin, scores = lines(tmp_path / "second.py", [source]), []
    for sign in (1, -1):
        save_file({"sign": torch.tensor(sign)}, weights := tmp_path / "weights.bin")
        scores.append(bench.run(plugin, {"second": str(weights)})[0].counts[0])
    assert scores[0].true_positive == scores[1].false_negative != scores[1].true_positive


@pytest.mark.parametrize(
    ("name", "scores", "message"),
    [
        ("batched", "scores - scores.mean(dim=(0, 2, 3), keepdim=True)", "in a batch than alone"),
        ("remembering", "scores * (1 + self.calls / 10)", "after other episodes"),
        ("slow_to_learn", "scores * (1 + (self.calls > 10))", "after other episodes"),
        ("unseeded", "scores + torch.randn_like(scores)", "episodes.generators"),
    ],
)
def test_a_score_that_depends_on_other_episodes_is_refused(name, scores, message, bench, tmp_path):
    plugin = lines(tmp_path / f"{name}.py", [PLUGIN.format(name=name, top="", scores=scores)])
    with pytest.raises(UserError, match=message):
        bench.run(plugin)
    assert not bench.results()
    del METHODS.entries[name]


def test_such_a_plugin_is_refused_before_it_trains(bench, tmp_path):
    source = (ROOT / "examples/nearest.py").read_text().replace('"nearest"', '"by_size"')
    plugin = lines(
        tmp_path / "by_size.py", [source.replace("settings.temperature *", "task.shots * len(episodes.seeds) *")]
    )
    with pytest.raises(UserError, match="in a batch than alone"):
        bench.run(plugin)
    assert not bench.checkpoints()


def test_only_a_raised_version_changes_the_code_of_built_in_methods_and_of_their_users(tmp_path):
    for package in ("registry", "methods", "protocols"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    derived = lines(tmp_path / "derived.py", [PLUGIN.format(name="derived", top="", scores="scores")])

    def edited(*edits):
        for file, old, new in edits:
            (path := tmp_path / "methods" / file).write_text(path.read_text().replace(old, new))
        return codes("agmtr", "bam", "proto", ROOT / "tests/stored/plugin.py", derived, path=tmp_path)

    before = edited(("layers/matching.py", "\nimport torch\n", "\nimport torch\nUNUSED = 1\n"))
    # What release 0.2 called them.
    assert before[:3] == [
        "acd8076b46aeca1d acd8076b46aeca1d",
        "f889942eb7e2242f 4ea565f02ce1a49c f889942eb7e2242f",
        "c8b089fbdb2fdbb0",
    ]
    assert before[3].split()[0] == "83581d7c99abb6d7"
    after = edited(("proto.py", "version = 1", "version = 2"))
    assert (after[2], [a != b for a, b in zip(before, after, strict=True)]) == ("v2", [False, False, True, False, True])
    layers = edited(("layers/__init__.py", "VERSION = 1", "VERSION = 2"))
    assert [a != b for a, b in zip(after, layers, strict=True)] == [False, False, False, True, True]
