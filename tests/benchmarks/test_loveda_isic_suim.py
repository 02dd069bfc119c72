"""LoveDA, ISIC and SUIM, from files in their publishers' layouts."""

import shutil

import numpy as np
import pytest

from protocols.benchmarks import isic
from protocols.episodes.protocol import Protocol
from protocols.prepare import prepare
from registry import UserError
from tests.layouts import SHAPE, lines, photo, save, square


def test_loveda_is_cut_into_nine_tiles_with_dmnets_ids(tmp_path):
    labels = np.ones((1024, 1024), np.uint8)
    labels[:100, :50], labels[-10:, :], labels[300:400, 900:] = 2, 0, 7
    for folder, scene in (("Train/Rural", 0), ("Val/Val/Urban", 4190)):
        save(tmp_path / f"raw/{folder}/masks_png/{scene}.png", labels)
        save(tmp_path / f"raw/{folder}/images_png/{scene}.png", np.dstack([labels + (scene > 0)] * 3))
    protocol = Protocol("loveda-1shot", prepare("loveda", tmp_path / "raw", tmp_path / "loveda").parent, {})
    empty = {f"4190_{top}_{left}": {} for top in (0, 256, 512) for left in (0, 256, 512)}
    farmland = {"4190_0_512": {6: 12_400}, "4190_256_512": {6: 12_400}}
    assert protocol.test.areas == empty | farmland | {"4190_0_0": {1: 5000}}
    assert (protocol.test.others["4190_512_0"], len(protocol.train.areas)) == ([502 * 512, 10 * 512], 9)
    assert [[protocol.benchmark.classes[label] for label in protocol.fold(n).tested] for n in range(3)] == [
        ["building", "road"], ["water", "barren"], ["forest", "agriculture"],
    ]  # fmt: skip


def test_isic_takes_its_classes_from_patnets_table_or_from_sorted_folders(tmp_path, monkeypatch):
    def index(data=tmp_path / "raw"):
        return Protocol("pascal2isic-1shot", data, {}).test

    raw, diagnoses = tmp_path / "raw", ["melanoma", "nevus", "nevus", "seborrheic_keratosis", "melanoma", "nevus"]
    for number in range(6):
        photo(raw / f"{isic.IMAGES}/ISIC_{number}.jpg", square(1))
        save(raw / f"{isic.MASKS}/ISIC_{number}_segmentation.png", square(255))
    lines(raw / f"{isic.IMAGES}/LICENSE.txt", ["CC0"])
    with pytest.raises(UserError, match=r"Nothing says which diagnosis.*class_id\.csv"):
        index()
    rows = ["ID,Class", *(f"ISIC_{number},{name}" for number, name in enumerate(diagnoses))]
    (raw / "class_id.csv").write_text("\r\n".join(rows), "utf-8-sig")
    listed = index()
    assert list(listed.areas.values()) == [{label: 2500} for label in (2, 1, 1, 3, 2, 1)]
    assert index(prepare("isic", raw, tmp_path / "isic")).hash == listed.hash
    lines(raw / "class_id.csv", [*rows[:-1], "ISIC_5,melanoma"])
    assert index().areas["ISIC_5"] == {2: 2500}
    lines(raw / "class_id.csv", rows[:-1])
    with pytest.raises(UserError, match="lacks ISIC_5"):
        index()

    (raw / "class_id.csv").unlink()
    monkeypatch.setattr(isic, "COUNTS", dict(zip(isic.COUNTS, (3, 2, 1), strict=True)))
    for number, folder in enumerate("322132"):
        (raw / isic.IMAGES / folder).mkdir(exist_ok=True)
        shutil.copy(raw / f"{isic.IMAGES}/ISIC_{number}.jpg", raw / isic.IMAGES / folder)
    assert index().hash == listed.hash


def test_suim_joins_both_parts_and_reads_bright_colours(tmp_path):
    colours = {
        "fish and vertebrates": (255, 255, 0), "human divers": (0, 0, 255), "plants and sea-grass": (0, 255, 0),
        "reefs and invertebrates": (255, 0, 255), "robots": (255, 0, 0), "sea-floor and rocks": (255, 255, 255),
        "wrecks and ruins": (127, 128, 250),
    }  # fmt: skip
    mask = np.zeros((*SHAPE, 3), np.uint8)
    for row, colour in enumerate(colours.values()):
        mask[row, : row + 1] = colour
    for part, name, labels in (("train_val", "a", mask.repeat(2, axis=0)), ("TEST", "b", mask)):
        photo(tmp_path / f"raw/{part}/images/{name}.jpg", square(1))
        save(tmp_path / f"raw/{part}/masks/{name}.bmp", labels)
    save(tmp_path / "raw/TEST/masks/FV/b.bmp", square(255))
    protocol = Protocol("pascal2suim-1shot", prepare("suim", tmp_path / "raw", tmp_path / "suim").parent, {})
    assert list(protocol.benchmark.classes.values()) == list(colours)
    assert protocol.test.areas == {name: {label: label for label in range(1, 8)} for name in "ab"}
    assert [episode.class_id for episode in protocol.fold(0).episodes(0, 8).episodes] == [1, 2, 3, 4, 5, 6, 7, 1]
