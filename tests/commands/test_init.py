"""`fssbench init` on the layouts that tools export."""

import json

import numpy as np
import pytest

from protocols.commands.init import init, main
from protocols.episodes.protocol import Protocol
from tests.data.test_annotations import WALL, feature, geojson, labelme, region, yolo
from tests.layouts import SQUARE, instances, lines, photo, save, square

NAMES = {"train": ["a", "b"], "valid": ["c", "d", "e"]}


def each(image, label):
    """A layout with one file of labels for each image."""

    def write(root):
        for split, names in NAMES.items():
            for name in names:
                photo(root / image.format(split=split, name=name), square(1))
                label(root, split, name)

    return write


def coco(images, file):
    def label(root, split, _):
        files = [f"{name}.jpg" for name in NAMES[split]]
        content = instances(files, [(n, 1, SQUARE) for n in range(len(files))], {0: "all", 1: "roof"})
        lines(root / file.format(split=split, Split=split.title()), [json.dumps(content)])

    return each(images + "/{name}.jpg", label)


def roboflow_masks(root, split, name):
    save(root / f"{split}/{name}_mask.png", square(1))
    lines(root / f"{split}/_classes.csv", ["Pixel Value, Class", "0, background", "1, roof"])


def cvat_masks(root, split, name):
    for folder in ("SegmentationClass", "SegmentationObject"):
        save(root / f"{folder}/{name}.png", np.dstack([square(250), square(50), square(83)]))
    lines(root / "labelmap.txt", ["# label:color_rgb:parts:actions", "background:0,0,0::", "roof:250,50,83::"])
    lines(root / f"ImageSets/Segmentation/{split.title()}.txt", NAMES[split])


def yolo_export(root, split, name):
    yolo(root / f"{split}/labels/{name}.txt", [(0, WALL)])
    lines(root / "data.yaml", ["train: ../train/images", "val: ../valid/images", "names: [roof]"])


def via_export(root, split, _):
    entries = {name: {"filename": f"{name}.jpg", "regions": [region(WALL, name="polygon")]} for name in NAMES[split]}
    lines(root / f"{split}/via_region_data.json", [json.dumps(entries)])


WITH_SPLITS = {
    "Roboflow COCO": (coco("{split}", "{split}/_annotations.coco.json"), "roof"),
    "CVAT COCO": (coco("images/{split}", "annotations/instances_{Split}.json"), "roof"),
    "COCO over one folder": (coco("images", "{split}.json"), "roof"),
    "Roboflow masks": (each("{split}/{name}.jpg", roboflow_masks), "roof"),
    "CVAT masks": (each("JPEGImages/{name}.jpg", cvat_masks), "roof"),
    "YOLO": (each("{split}/images/{name}.jpg", yolo_export), "roof"),
    "VIA": (each("{split}/{name}.jpg", via_export), "foreground"),
    "mmsegmentation": (
        each("img_dir/{split}/{name}.jpg", lambda at, s, n: save(at / f"ann_dir/{s}/{n}.png", square(1))),
        "foreground",
    ),
}
WHOLE = {
    "LabelMe": each("{name}.jpg", lambda at, _, n: labelme(at / f"{n}.json", [("no: 1", WALL)])),
    "GeoJSON": each("slides/{name}.jpg", lambda at, _, n: geojson(at / f"shapes/{n}.geojson", feature(WALL))),
    "masks": each("my images/{name}.png", lambda at, _, n: save(at / f"Masks/{n}.png", square(255))),
    "suffixes": each("{name}_sat.jpg", lambda at, _, n: save(at / f"{n}_mask.png", square(255))),
    "two image folders": each(
        "images/{name}.jpg", lambda at, _, n: [save(at / f"{to}/{n}.png", square(255)) for to in ("depth", "masks")]
    ),
    "PNG beside JPEG": each("{name}.jpg", lambda at, _, n: save(at / f"{n}.png", square(255))),
}


@pytest.mark.parametrize("layout", WITH_SPLITS)
def test_an_exports_classes_and_splits_are_used(layout, tmp_path):
    write, name = WITH_SPLITS[layout]
    write(tmp_path / "data")
    own = Protocol(str(init(tmp_path / "data", tmp_path / "out/mine.yaml")), tmp_path, {})
    assert own.benchmark.classes == {1: name}
    assert ([*own.train.areas.values()], [*own.test.areas.values()]) == ([{1: 2500}] * 2, [{1: 2500}] * 3)


@pytest.mark.parametrize("layout", WHOLE)
def test_a_folder_without_splits_is_read_and_shown(layout, tmp_path, monkeypatch, capsys):
    WHOLE[layout](tmp_path / "my roofs")
    monkeypatch.chdir(tmp_path)
    assert main(["my roofs"]) == 0
    shown = capsys.readouterr().out
    assert "12,500" in shown
    assert "fssbench run --method dino --protocol 'my roofs.yaml'" in shown


def test_nothing_is_lost_and_faults_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photo(tmp_path / "data/a.jpg", square(1))
    assert (main(["data"]), list(tmp_path.glob("*.yaml"))) == (1, [])
    assert "images, but no labels" in capsys.readouterr().err
    WHOLE["LabelMe"](tmp_path / "data")
    assert main(["data"]) == main(["data"]) == 0
    edited = lines(tmp_path / "data.yaml", ["size: 64"])
    assert (main(["data"]), edited.read_text()) == (1, "size: 64\n")
    assert "data.yaml exists" in capsys.readouterr().err
