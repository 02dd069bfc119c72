"""The manual's way from an annotation tool's folder to a compiled paper."""

import re
import shlex
import subprocess

import numpy as np
import pytest
from PIL import Image

from protocols import cli
from protocols.predict import Predictor
from registry import METHODS, UserError
from tests.data.test_annotations import dump
from tests.reports.test_paper import HAS_LATEX
from tests.tools import ROOT, read_csv, small

CLASSES = ["flat", "gable", "hip & valley"]


def write_labelme(folder):
    folder.mkdir()
    for number in range(36):
        random, left = np.random.RandomState(number), number % 12
        pixels = random.randint(0, 100, (64, 64, 3), np.uint8)
        pixels[4:54, left : left + 50, number % 3] += 150
        Image.fromarray(pixels).save(folder / f"{number}.png")
        corners = [[left, 4], [left + 49, 4], [left + 49, 53], [left, 53]]
        shapes = [{"label": CLASSES[number % 3], "points": corners, "shape_type": "polygon"}]
        labels = {"shapes": shapes, "imagePath": f"{number}.png", "imageHeight": 64, "imageWidth": 64}
        dump(folder / f"{number}.json", labels)


@pytest.mark.skipif(not HAS_LATEX, reason="needs TeX Live and poppler")
def test_the_manuals_commands_make_a_pdf_with_a_main_table_an_ablation_and_a_figure(tmp_path, monkeypatch):
    manual = (ROOT / "docs/paper.md").read_text("utf-8")
    commands = re.search(r"<!-- from labels to a PDF -->\n```sh\n(.*?)\n```", manual, re.S)[1].splitlines()
    assert len(commands) <= 5
    monkeypatch.chdir(tmp_path)
    write_labelme(tmp_path / "roofs")
    tiny = [f"{key}={value}" for key, value in (small("agmtr") | {"train.steps": 1}).items()]
    for _, *words in map(shlex.split, commands):
        assert cli.main(words + (["--folds", "0", "--episodes", "6", "--set", *tiny] if words[0] == "run" else [])) == 0

    text = subprocess.check_output(["pdftotext", "-layout", "runs/paper/preview.pdf", "-"], text=True)
    main, ablation = (read_csv(tmp_path / f"runs/paper/roofs{kind}.csv") for kind in ("", "-ablation"))
    assert [row["Method"].split()[0] for row in main] == ["AgMTR", "Prototype"]
    assert len(ablation) == 2
    assert all(f"{float(row['miou']):.2f}" in text for row in read_csv(tmp_path / "runs/results.csv"))
    assert all(part in text for part in ("sad", "Figure 1", "Agent mining"))


def test_predict_tells_a_method_the_class_name_or_asks_for_it(monkeypatch):
    monkeypatch.setattr(METHODS.get("proto"), "wants_class_names", True)
    image = np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8)
    supports = [(image, np.tri(64, dtype=bool))]
    with pytest.raises(UserError, match="Give --class-name"):
        Predictor(supports, "proto", settings=small("proto"))
    predictor = Predictor(supports, "proto", settings=small("proto"), class_name="ship")
    assert predictor._models[0].encode([image]).class_names == ("ship",)
