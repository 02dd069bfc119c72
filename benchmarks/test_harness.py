"""Indexing, sampling, preparing, tables and start-up, on generated files."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from protocols.benchmarks import coco, isaid, synthetic_scenes
from protocols.data.weak_labels import weaken
from protocols.episodes.protocol import Protocol
from protocols.prepare import prepare
from registry.labels import resize_labels
from registry.metrics import Counts
from reports.tables import write_tables
from tests import layouts
from tests.results import counted
from tests.tools import python


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSSBENCH_CACHE", str(tmp_path / "cache"))


def write_large_coco(root, count):
    """Writes a COCO-like data set: seven polygons of 30 vertices an image, and 320 × 240 images that link to a few."""
    random, turn = np.random.RandomState(0), np.linspace(0, 2 * np.pi, 30, endpoint=False)
    photos = [layouts.photo(root / f"{number}.jpg", np.zeros((240, 320), np.uint8)) for number in range(4)]
    (root / "val2014").mkdir()
    images = [{"id": number, "file_name": f"{number}.jpg", "height": 240, "width": 320} for number in range(count)]
    for number in range(count):
        os.link(photos[number % 4], root / f"val2014/{number}.jpg")
    categories = [{"id": number, "name": name} for number, name in coco.CLASSES.items()]
    with layouts.lines(root / "annotations/instances_val2014.json", []).open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        for number in range(7 * count):
            ring = random.uniform(50, 190, 2) + random.uniform(10, 50) * np.stack([np.cos(turn), np.sin(turn)], axis=1)
            shape = {"id": number, "image_id": number // 7, "category_id": random.randint(1, 81), "iscrowd": 0}
            file.write(("," if number else "") + json.dumps(shape | {"segmentation": [ring.round(2).ravel().tolist()]}))
        file.write("]}")


@pytest.mark.parametrize("count", [8200, 82_000])
@pytest.mark.parametrize("work", ["indexing", "a kept index", "sampling"])
def test_data_at_cocos_size(work, count, timed, tmp_path_factory, monkeypatch):
    if not (root := tmp_path_factory.getbasetemp() / f"coco{count}").exists():
        write_large_coco(root, count)
    monkeypatch.setenv("FSSBENCH_CACHE", str(root / "cache"))
    protocol = Protocol("coco-5shot", root, {})
    if work == "sampling":
        # The linked files are copies of four, which episodes would keep apart.
        protocol.test = replace(protocol.test, pixels={name: name for name in protocol.test.pixels})
        timed(
            "sampling, an episode",
            f"{count:,} of as many images",
            lambda: len(protocol.fold(0).episodes(0, count).episodes),
        )
    else:
        timed(f"{work}, an image", f"{count:,} images", lambda: len(protocol.test.areas))


@pytest.mark.parametrize("side", [1000, 6000])
def test_preparing(side, timed, tmp_path):
    palette = np.array(list(isaid.COLOURS), np.uint8)
    for number in range(4):
        pixels, labels = (
            np.tile(array, (side // 125, side // 125, 1)[: array.ndim])
            for array in synthetic_scenes.scene(number, stream=0)
        )
        layouts.save(tmp_path / f"raw/val/P{number}.png", pixels[:side, :side])
        layouts.save(tmp_path / f"raw/val/P{number}{isaid.MASK_SUFFIX}.png", palette[labels[:side, :side] % 255])
    timed(
        "prepare, a megapixel",
        f"four scenes of {side}²",
        lambda: prepare("isaid", tmp_path / "raw", tmp_path / "tiles") and 4 * side**2 / 1e6,
    )


@pytest.mark.parametrize("side", [256, 2048])
def test_scribbles(side, timed):
    masks = [resize_labels(synthetic_scenes.scene(number, stream=0)[1], side, side) > 0 for number in range(20)]
    timed("a scribble", f"{side}²", lambda: len([weaken(mask, "scribble", 0) for mask in masks]))


@pytest.mark.parametrize("intervals", [False, True])
@pytest.mark.parametrize("count", [100, 1000])
def test_tables(count, intervals, timed, tmp_path):
    pixels = np.random.RandomState(0).randint(0, 30_000, (1000, 4)).tolist()
    template = counted([Counts(n % 5 + 1, f"P{n % 800:04}_0_256_206_462", *row) for n, row in enumerate(pixels)], 0)
    for number in range(count):
        model = template.model.model_copy(update={"changes": {"agents": number // 3}})
        protocol = template.protocol.model_copy(update={"fold": number % 3})
        template.model_copy(update={"identity": str(number), "model": model, "protocol": protocol}).save(
            tmp_path / f"results/{number}.json"
        )
    case = f"{count:,} files, with intervals" if intervals else f"{count:,} files"
    timed(
        "tables, a result of 1,000 episodes",
        case,
        lambda: len(write_tables(tmp_path, intervals=intervals).folder.results),
    )


@pytest.mark.parametrize("case", ["--help", "--list", "repeat"])
def test_start_up(case, timed, tmp_path):
    demo = ["--method", "proto", "--protocol", "demo-1shot", "--set", "weights=random", "depth=1", "--out", tmp_path]
    argv = ["-m", "protocols.run", *(demo if case == "repeat" else [case])]
    assert python(*argv).returncode == 0
    timed("start-up", case, lambda: python(*argv).returncode + 1)
