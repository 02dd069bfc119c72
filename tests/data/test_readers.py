import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from protocols.benchmarks import synthetic_scenes
from protocols.benchmarks.isaid import COLOURS, TABLE, ISaid
from protocols.data import images, splits
from protocols.data.images import read_image
from protocols.data.label_map import LabelMap
from protocols.data.masks import decode
from protocols.data.splits import Index
from protocols.episodes.protocol import Protocol
from registry import UserError
from registry.metrics import Counts, score
from tests.tools import REAL, needs_real_data

LABELS = np.array([[0, 3, 3], [15, 255, 0]], np.uint8)
PALETTE = np.zeros((256, 3), np.uint8)
PALETTE[[*COLOURS.values(), 255]] = [*COLOURS, (255, 255, 255)]


def read_labels(file):
    return LabelMap.of(list(ISaid.classes), COLOURS).labels(decode(file), file)


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


MASKS = {
    "grey": lambda: Image.fromarray(LABELS),
    "grey with alpha": lambda: Image.fromarray(LABELS).convert("LA"),
    "16-bit": lambda: Image.fromarray(LABELS.astype(np.uint16)),
    "grey as RGB": lambda: Image.fromarray(LABELS).convert("RGB"),
    "colours": lambda: Image.fromarray(PALETTE[LABELS]),
    "colours with alpha": lambda: Image.fromarray(PALETTE[LABELS]).convert("RGBA"),
    "the classes' palette": lambda: with_palette(LABELS, PALETTE),
    "another palette": lambda: with_palette(LABELS, np.random.RandomState(0).randint(0, 256, (256, 3))),
    "colours, renumbered by an editor": lambda: Image.fromarray(PALETTE[LABELS]).quantize(4),
    "grey, renumbered by an editor": lambda: with_palette(
        np.uint8([[2, 0, 0], [1, 3, 2]]), np.repeat([3, 15, 0, 255], 3)
    ),
}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_reads_the_same_however_it_is_saved(form, tmp_path):
    MASKS[form]().save(tmp_path / "mask.png")
    assert read_labels(tmp_path / "mask.png").tolist() == LABELS.tolist()


def test_a_palette_that_shows_the_last_class_as_white_keeps_it(tmp_path):
    with_palette(np.array([[0, 15]], np.uint8), np.repeat(17 * np.arange(16), 3)).save(tmp_path / "mask.png")
    assert read_labels(tmp_path / "mask.png").tolist() == [[0, 15]]


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK", "P"])
def test_images_become_rgb(mode, tmp_path):
    Image.new("RGB", (3, 2), (102, 102, 102)).convert(mode).save(tmp_path / "image.tif")
    assert read_image(tmp_path / "image.tif").tolist() == [[[102] * 3] * 3] * 2


def test_an_image_is_turned_as_its_exif_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(np.dstack([LABELS] * 3)).save(tmp_path / "image.png", exif=exif)
    assert read_image(tmp_path / "image.png")[..., 0].tolist() == LABELS[::-1, ::-1].tolist()


def test_the_folds_classes_are_pinned():
    assert [[ISaid.classes[label] for label in fold] for fold in ISaid.folds] == [
        ["ship", "storage tank", "baseball diamond", "tennis court", "basketball court"],
        ["ground track field", "bridge", "large vehicle", "small vehicle", "helicopter"],
        ["swimming pool", "roundabout", "soccer ball field", "plane", "harbor"],
    ]


@pytest.fixture
def copy(tiles, tmp_path):
    return shutil.copytree(tiles, tmp_path / "my données" / "iSAID")


def index(data):
    return Protocol("isaid-1shot", data, {}).test


def test_the_index_counts_pixels_and_masks_keep_one_class(tiles):
    test = index(tiles)
    assert test.areas["P0031"] == {2: 46 * 49, 3: 4}
    values, counts = np.unique(test.split.mask("P0031", 3), return_counts=True)
    assert dict(zip(values.tolist(), counts.tolist(), strict=True)) == {0: 72 * 80 - 9, 1: 4, 255: 5}


def test_the_same_data_has_the_same_hash_wherever_and_however_it_lies(tiles, copy):
    folder = copy / "val" / "images"
    (folder / "P0001.png").rename(folder / "P0001.PNG")
    for stray in ("._P0002.png", ".DS_Store", "Thumbs.db"):
        (folder / stray).write_bytes(b"junk")
    assert index(copy.parent).hash == index(tiles).hash


def test_only_changed_files_are_indexed_again(copy, monkeypatch):
    before, inspected, inspect = index(copy), [], splits._inspect
    monkeypatch.setattr(splits, "_inspect", lambda split, name: inspected.append(name) or inspect(split, name))
    assert index(copy) == before
    Image.fromarray(np.full((72, 80), 9, np.uint8)).save(before.split.files["P0003"][1])
    after = index(copy)
    assert (inspected, after.areas["P0003"]) == (["P0003"], {9: 72 * 80})
    assert after.hash != before.hash


FAULTS = {
    "cannot be read": lambda image, mask: image.write_bytes(image.read_bytes()[:500]),
    "is 8×9, but its image is 80×72": lambda image, mask: Image.new("L", (8, 9)).save(mask),
    "holds the label 16": lambda image, mask: Image.new("L", (80, 72), 16).save(mask),
    "has the colour 1,2,3": lambda image, mask: Image.new("RGB", (80, 72), (1, 2, 3)).save(mask),
    "more than 8 bits": lambda image, mask: Image.new("I;16", (80, 72)).save(image),
    "has more than 8 bits": lambda image, mask: cv2.imwrite(image, np.zeros((72, 80, 3), np.uint16)),
    "holds deep colours, fractions": lambda image, mask: Image.new("F", (80, 72), 0.5).save(mask, "TIFF"),
    "has no mask": lambda image, mask: mask.unlink(),
    "has no image": lambda image, mask: image.unlink(),
    "both the same image": lambda image, mask: shutil.copy(image, image.with_suffix(".jpg")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_file_is_named(message, copy):
    FAULTS[message](copy / "val/images/P0007.png", copy / "val/semantic_png/P0007_instance_color_RGB.png")
    with pytest.raises(UserError, match=f"P0007.*{message}"):
        index(copy)


def test_an_image_past_the_limit_is_refused(tiles, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 72 * 80 - 1)
    with pytest.raises(UserError, match=r"P0000\.png has more than 5,759 pixels"):
        read_image(tiles / "val/images/P0000.png")


def test_only_the_known_counts_are_official(tiles):
    areas = {f"{label}-{n}": {label: 2048} for label, row in enumerate(TABLE, 1) for n in range(row[2])}
    assert ISaid().data_status(Index(None, areas, {}, {}, {}, {})) == "official"
    assert ISaid().data_status(index(tiles)) == "other"


def test_demo_scenes_repeat_and_differ_between_splits():
    first, again, other = (synthetic_scenes.scene(4, stream=stream) for stream in (0, 0, 1))
    assert all(np.array_equal(*pair) for pair in zip(first, again, strict=True))
    assert not np.array_equal(first[0], other[0])
    assert 5 in first[1]


def test_the_demo_can_train_and_test_every_class_at_five_shots(tmp_path):
    protocol = Protocol("demo-5shot", tmp_path, {})
    for number in range(3):
        fold = protocol.fold(number)
        assert (len(fold.test_sampler.classes), len(fold.train_sampler_for(None).classes)) == (5, 10)


@needs_real_data
@pytest.mark.parametrize(("fold", "queries", "all_target"), [(0, 826, 21.0), (1, 742, 15.1), (2, 824, 21.5)])
def test_real_tiles_match_their_known_figures(fold, queries, all_target):
    chosen = Protocol("isaid-1shot", REAL / "isaid-mini", {}).fold(fold)
    assert len(chosen.test_sampler.queries) == queries
    drawn = [(e, chosen.protocol.test.areas[e.query][e.class_id]) for e in chosen.episodes(0, 3000).episodes]
    counts = [Counts(e.class_id, e.query, area, 256**2 - area, 0, 0) for e, area in drawn]
    assert score(counts).miou == pytest.approx(all_target, abs=1.5)
