"""What a user's masks mean: the labels come back however they were saved, or there is an error."""

import json
import re

import cv2
import numpy as np
import pytest
import rasterio
import yaml
from PIL import Image

from protocols.benchmarks.custom.mask_meaning import decide
from protocols.check import main as check_main
from protocols.data.label_map import LabelMap
from protocols.data.masks import decode
from protocols.episodes.protocol import Protocol
from protocols.inference.supports import Support, support_masks
from registry import IGNORE, UserError
from tests.layouts import lines, photo, save
from tests.tools import REAL, needs_real_data, write_tiff

SIDE = 96
VALUES = {
    "ids": [0, 1, 2, 3],
    "levels": [0, 85, 170, 255],
    "white on black": [0, 255],
    "black on white": [255, 0],
    "red": [(0, 0, 0), (255, 0, 0)],
    "colours": [(0, 0, 0), (255, 0, 0), (0, 255, 0), (255, 255, 0)],
    "dark colours": [(0, 0, 0), (128, 0, 0), (0, 128, 0), (0, 0, 128)],
    "on white": [(255, 255, 255), (255, 0, 0), (0, 0, 255), (0, 0, 0)],
}
EXACT = ("plain", "RGB", "palette", "renumbered", "TIFF", "GIF")
SHADED = ("JPEG", "poor JPEG", "JPEG as PNG", "shrunk", "sampled", "enlarged", "Lanczos")


def drawing(random, classes, thin):
    """Labels with a disc or a line of each class, which may cover each other."""
    labels = np.zeros((SIDE, SIDE), np.uint8)
    for label in random.permutation(classes) + 1:
        start, end = map(tuple, random.randint(18, SIDE - 18, (2, 2)).tolist())
        if thin:
            cv2.line(labels, (4, start[1]), (SIDE - 4, end[1]), int(label), random.randint(2, 4))
        else:
            cv2.circle(labels, start, random.randint(12, 18), int(label), -1)
    return labels


def saved(file, labels, values, way):
    """Writes the labels in that way, and returns the file and the labels at its size."""
    table = np.uint8(values)
    colours = table if table.ndim == 2 else np.stack([table] * 3, axis=1)
    image = Image.fromarray((colours if way == "RGB" else table)[labels])
    if way == "palette":
        return save(file, labels, colours), labels
    if way == "renumbered":
        used, indices = np.unique(labels, return_inverse=True)
        return save(file, np.uint8(len(used) - 1 - indices).reshape(labels.shape), colours[used[::-1]]), labels
    if "JPEG" in way:
        image.save(file := file.with_suffix(".jpg"), quality=60 if way == "poor JPEG" else 90)
        return (save(file.with_suffix(".png"), np.asarray(Image.open(file))) if "PNG" in way else file), labels
    if way in SHADED:
        side = {"shrunk": 70, "sampled": 77, "enlarged": 200, "Lanczos": 131}[way]
        if way == "sampled":
            image = Image.fromarray(cv2.resize(np.asarray(image), (side, side)))
        image = image.resize((side, side), Image.Resampling.LANCZOS if way == "Lanczos" else Image.Resampling.BILINEAR)
        labels = np.stack([cv2.resize(np.float32(labels == n), (side, side)) for n in range(len(values))]).argmax(0)
    image.save(file := file.with_suffix({"TIFF": ".tif", "GIF": ".gif"}.get(way, ".png")))
    return file, labels


def read_back(folder, kind, way, thin, declare, seed):
    """Returns the share of the marked pixels that have the label that was drawn, or None after an error."""
    random, values = np.random.RandomState(seed), VALUES[kind]
    pairs = [saved(folder / f"{n}.png", drawing(random, len(values) - 1, thin), values, way) for n in range(2)]
    names = ["background", "a", "b", "c"]
    classes = {name: tuple(map(str, np.ravel(value))) for name, value in zip(names, values, strict=False)}
    try:
        found, label_map = decide([file for file, _ in pairs], classes if declare else ())
        read = np.stack([label_map.labels(decode(file), file) for file, _ in pairs])
    except UserError:
        return None
    truth = np.stack([labels for _, labels in pairs])
    if len(found) != len(values) - 1 or (read == IGNORE).any():
        return 0
    if not declare:  # the classes are then numbered by their values
        read = np.array([0, *(np.bincount(truth[read == label], minlength=1).argmax() for label in found)])[read]
    return ((read == truth) & (truth > 0)).sum() / ((read > 0) | (truth > 0)).sum()


@pytest.mark.parametrize("way", EXACT + SHADED)
@pytest.mark.parametrize("kind", VALUES)
def test_labels_come_back_or_there_is_an_error(kind, way, tmp_path):
    for seed, (thin, declare) in enumerate([(False, True), (False, False), (True, True), (True, False)]):
        iou = read_back(tmp_path, kind, way, thin, declare, seed)
        assert iou is None or iou >= (1 if way in EXACT else 0.85 if thin else 0.95)
        separable = kind not in ("ids", "levels") and not (thin and way == "poor JPEG")
        if kind == "white on black" or (declare and (way in EXACT or separable)):
            assert iou is not None


def stripes(*values, dtype=np.uint8):
    """A mask whose border is the first value, with a stripe of 10 × 40 pixels of each other one."""
    mask = np.full((64, 64, *np.shape(values[0])), values[0], dtype)
    for number, value in enumerate(values[1:]):
        mask[4 + 14 * number : 14 + 14 * number, 12:52] = value
    return mask


def meaning(tmp_path, masks, text="[]"):
    """Returns the pixels of each class in the masks, given the YAML of `classes`."""
    files = [each if hasattr(each, "suffix") else save(tmp_path / f"{n}.png", each) for n, each in enumerate(masks)]
    classes, label_map = decide(files, yaml.load(text, yaml.BaseLoader))
    labels = np.stack([label_map.labels(decode(file), file) for file in files])
    counts = {name: int((labels == label).sum()) for label, name in (classes | {IGNORE: "ignored"}).items()}
    return {name: count for name, count in counts.items() if count}


def outlined():
    mask = stripes(0, 255)
    mask[8:10, 14:50] = 1
    return mask


WHITE, RED, BLUE = (255, 255, 255), (255, 0, 0), (0, 0, 255)


@pytest.mark.parametrize(
    ("masks", "classes", "pixels"),
    [
        ([stripes(255, 0)], "{membrane: 0, background: 255}", {"membrane": 400}),
        ([stripes(255, 0)], "{membrane: 0}", {"membrane": 400}),
        ([stripes(255, 0)], "[background, sky]", {"sky": 3696}),
        ([stripes(0, 255)], "[road]", {"road": 400}),
        ([stripes(0, 38)], "[background, road]", {"road": 400}),
        ([outlined()], "[wire]", {"wire": 72, "ignored": 328}),
        ([outlined()], "[]", {"class 1": 72, "ignored": 328}),
        ([stripes(0, 1, 2)], "[__ignore__, _background_, cat, dog]", {"cat": 400, "dog": 400}),
        ([stripes(0, 1, 2)], "[void, cat, dog]", {"cat": 400, "dog": 400, "ignored": 3296}),
        ([stripes(0, 1, 2), stripes(0, 3)], "[a, b, c]", {"a": 400, "b": 400, "c": 400}),
        ([stripes(1, 2)], "[]", {"class 1": 3696, "class 2": 400}),
        ([stripes(0, 65535, dtype=np.uint16)], "[]", {"class 65535": 400}),
    ],
)
def test_what_is_declared_wins_and_a_plain_reading_is_taken(masks, classes, pixels, tmp_path):
    assert meaning(tmp_path, masks, classes) == pixels


@pytest.mark.parametrize(
    ("masks", "classes", "readings"),
    [
        ([stripes(255, 0)], "[]", [{"foreground": 400}, {"foreground": 3696}]),
        ([stripes(255, 0)], "[cell]", [{"cell": 400}, {"cell": 3696}]),
        ([stripes(1, 0)], "[]", [{"foreground": 3696}, {"foreground": 400}]),
        ([stripes(0, 128, 255)], "[]", [{"class 128": 400, name: 400} for name in ("class 255", "ignored")]),
        ([stripes(0, 1, 2)], "[a, b, c]", [{"a": 400, "b": 400}, {"a": 3296, "b": 400, "c": 400}]),
        ([stripes(WHITE, RED)], "[]", [{"class (255, 0, 0)": 400} | more for more in ({}, {"class 255": 3696})]),
        (
            [stripes(WHITE, RED, BLUE)],
            "{'a, b': '#ff0000', c: '#0000ff'}",
            [{"a, b": 400, "c": 400} | more for more in ({"ignored": 3296}, {})],
        ),
        (
            [stripes(0, 1), stripes(0, 255)],
            "[road]",
            [{"road": 400, "ignored": 400}, {"road": 400, "class 255": 400}, {"road": 800}],
        ),
    ],
)
def test_each_plausible_reading_is_shown_as_a_line_that_gives_it(masks, classes, readings, tmp_path):
    with pytest.raises(UserError, match="several ways") as raised:
        meaning(tmp_path, masks, classes)
    shown = re.findall(r"(?m)^  classes: (.*)$", str(raised.value))
    assert [meaning(tmp_path, masks, line) for line in shown] == readings


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("height", [3, 20])
def test_a_colour_that_is_near_no_declared_one_is_an_error(suffix, height, tmp_path):
    mask = stripes((0, 0, 0), RED)
    mask[32 : 32 + height] = BLUE
    with pytest.raises(UserError, match=rf"mask\.{suffix} has (the colour|shades)"):
        meaning(tmp_path, [save(tmp_path / f"mask.{suffix}", mask)], "{a: '#ff0000'}")


def test_a_declared_outline_is_a_class_and_not_a_shade(tmp_path):
    mask = cv2.dilate(stripes(0, 1), None) + stripes(0, 1)
    with pytest.raises(UserError, match="lined with the ids in between"):
        meaning(tmp_path, [mask])
    assert meaning(tmp_path, [mask], "{1: outline, 2: inside}") == {"outline": 104, "inside": 400}
    assert target(mask, "1") == [104, 0]


def test_thin_bands_of_ids_can_be_declared_exact_and_speckle_needs_no_declaration(tmp_path):
    bands = np.tile(np.uint8([0, 0, 0, 1, 2, 3, 3, 3, 2, 1, 0, 0, 0, 1, 0, 0]).repeat(2), (64, 2))
    file = save(tmp_path / "bands.png", bands)
    with pytest.raises(UserError, match="exact_ids: true"):
        decide([file], {"a": "1", "b": "2", "c": "3"})
    assert np.array_equal(decide([file], (), exact=True)[1].labels(decode(file), file), bands)
    speckle = np.random.RandomState(0).randint(0, 4, (64, 64), np.uint8)
    assert meaning(tmp_path, [speckle], "[a, b, c]")["b"] == (speckle == 2).sum()


def test_a_trimaps_thin_band_is_no_shade_but_one_grey_row_is(tmp_path):
    trimap = np.maximum(cv2.dilate(stripes(0, 128), None), stripes(0, 255))
    assert [target(trimap, label)[0] for label in ("255", "128")] == [400, 104]
    with pytest.raises(UserError, match="lined with the ids in between"):
        meaning(tmp_path, [trimap])
    resized = np.zeros((64, 64), np.uint8)
    resized[20:31], resized[21:30] = 128, 255
    assert meaning(tmp_path, [resized]) == {"foreground": 11 * 64}


def test_a_stray_pixel_does_not_make_the_object_void(tmp_path):
    mask = stripes(0, 255)
    mask[0, 0] = 1
    with pytest.raises(UserError, match=r"(?s)several ways.*1: a, 255: a"):
        meaning(tmp_path, [mask], "[a]")
    with pytest.raises(UserError, match="--label 1; --label 255"):
        target(mask)


def test_the_faint_noise_of_a_good_jpeg_is_no_class(tmp_path):
    Image.fromarray(stripes(0, 255)).save(tmp_path / "mask.jpg", quality=99)
    noisy = np.asarray(Image.open(tmp_path / "mask.jpg"))
    assert len(np.unique(noisy)) > 2
    assert (meaning(tmp_path, [noisy]), target(noisy, "255")) == ({"foreground": 400}, [400, 0])


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_paint_on_a_transparent_layer(suffix, tmp_path):
    black, clear = (0, 0, 0, 255), (0, 0, 0, 0)
    file = save(tmp_path / f"black.{suffix}", stripes(clear, black))
    assert [meaning(tmp_path, [file], text) for text in ("[a]", "{a: '#000000'}")] == [{"a": 400}] * 2
    assert target(file, "0") == target(file) == [400, 0]
    file = save(tmp_path / f"both.{suffix}", stripes(clear, black, (255, 0, 0, 255), (0, 0, 255, 100)))
    with pytest.raises(UserError, match="several ways"):
        meaning(tmp_path, [file])
    assert meaning(tmp_path, [file], "{a: 0, b: '#ff0000', c: '#0000ff'}") == {"a": 400, "b": 400, "c": 400}


def test_a_mask_of_one_bit_is_0_and_1_or_black_and_white(tmp_path):
    file = save(tmp_path / "mask.png", stripes(False, True, dtype=bool))
    assert [meaning(tmp_path, [file], text) for text in ("[a]", "{a: 1}", "{a: 255}")] == [{"a": 400}] * 3
    assert LabelMap.of([1], {}).labels(decode(file), file).sum() == 400


def test_a_wide_blur_is_cut_at_half(tmp_path):
    blurred = cv2.GaussianBlur(stripes(0, 255).repeat(8, 0).repeat(8, 1), None, 6)
    assert meaning(tmp_path, [blurred]) == {"foreground": (blurred > 127).sum()}


def test_declared_ids_win_over_palettes_that_disagree(tmp_path):
    files = [save(tmp_path / f"{n}.png", stripes(0, 1), [(0, 0, 0), colour]) for n, colour in enumerate([RED, BLUE])]
    assert meaning(tmp_path, files, "{a: 1}") == {"a": 800}


def test_a_label_leaves_a_ground_of_no_data_as_background(tmp_path):
    assert target(write_tiff(tmp_path / "a.tif", stripes(0, 1, 2)[None], nodata=0), "1") == [400, 0]
    assert target(write_tiff(tmp_path / "b.tif", stripes(0, 255)[None], nodata=255), "255") == [400, 0]


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("uint16", 65535), ("uint8", 9), ("float64", np.nan)])
def test_no_data_is_ignored_unless_it_is_all_the_background_there_is(dtype, nodata, tmp_path):
    def written(*values):
        return [write_tiff(tmp_path / "mask.tif", stripes(*values, dtype=dtype)[None], nodata=nodata)]

    assert meaning(tmp_path, written(0, 1, nodata)) == {"class 1": 400, "ignored": 400}
    assert meaning(tmp_path, written(1, 2, nodata), "[a, b]") == {"a": 3296, "b": 400, "ignored": 400}
    assert meaning(tmp_path, written(nodata, 1), "[a]") == {"a": 400}
    with pytest.raises(UserError, match="several ways"):
        meaning(tmp_path, written(nodata, 1, 2))


@pytest.mark.parametrize("bands", [2, 4, 5])
def test_no_band_of_a_mask_is_dropped(bands, tmp_path, monkeypatch):
    layers = np.stack([stripes(0, *[0] * (band % 4), 255) for band in range(bands)])
    file = write_tiff(tmp_path / "mask.tif", layers)
    assert np.array_equal(decode(file).values(), layers.max(axis=0))
    for more in (layers[:1] // 2, 255 - layers.max(axis=0, keepdims=True)):  # bands that disagree, or cover all
        with pytest.raises(UserError, match=rf"other\.tif has {bands + 1} bands"):
            decode(write_tiff(tmp_path / "other.tif", np.concatenate([layers, more]), photometric="MINISBLACK"))
    Image.fromarray(layers[0]).save(tmp_path / "pages.tif", save_all=True, append_images=[Image.fromarray(layers[1])])
    with pytest.raises(UserError, match=r"pages\.tif has 2 bands or pages"):
        decode(tmp_path / "pages.tif")
    monkeypatch.setattr("protocols.data.masks.find_spec", lambda name: None)
    with pytest.raises(UserError, match="several pages or a no-data value"):
        decode(write_tiff(file, layers[:1], nodata=7))


def test_three_objects_are_not_taken_for_colours(tmp_path):
    layers = np.stack([stripes(0, *[0] * band, 255) for band in range(3)])
    with pytest.raises(UserError, match="a band for each object, but"):
        decide([write_tiff(tmp_path / f"{bands}.tif", layers[:bands]) for bands in (2, 3)], ())


def test_a_tiffs_own_mask_band_is_no_data(tmp_path):
    with rasterio.open(file := write_tiff(tmp_path / "mask.tif", stripes(0, 1)[None]), "r+") as dataset:
        dataset.write_mask(stripes(255, 255, 0))
    assert meaning(tmp_path, [file]) == {"class 1": 400, "ignored": 400}


def target(mask, label=None):
    shape = (mask if isinstance(mask, np.ndarray) else decode(mask).pixels).shape[:2]
    (labels,) = support_masks([Support("image.png", mask)], [shape], label).masks
    return [int((labels == value).sum()) for value in (1, IGNORE)]


def test_predict_reads_masks_as_a_data_set_does(tmp_path):
    palette = [(0, 0, 0), (128, 0, 0), *[(0, 128, 0)] * 253, (224, 224, 192)]
    assert target(save(tmp_path / "voc.png", outlined(), palette)) == target(outlined()) == [72, 328]
    assert [target(stripes(255, 0), label) for label in ("0", "255")] == [[400, 0], [3696, 0]]
    assert target(stripes(True, False, dtype=bool)) == [3696, 0]
    assert target(stripes(WHITE, RED, BLUE), "255,0,0") == [400, 0]
    lossy = save(tmp_path / "mask.jpg", stripes((0, 0, 0), RED, (0, 0, 0), BLUE).repeat(3, 0).repeat(3, 1))
    assert target(lossy, "255,0,0") == pytest.approx([3600, 0], abs=20)
    assert target(lossy, "any") == pytest.approx([7200, 0], abs=40)
    for mask, label, options in [
        (stripes(255, 0), None, "--label 0; --label 255"),
        (stripes(0, 128, 255), "any", r"--label 128\+255; --label 128"),
        (stripes(0, 3, 7), "4", "--label 3; --label 7"),
    ]:
        with pytest.raises(UserError, match=options):
            target(mask, label)


def write_set(root, text, count=4):
    for number in range(count):
        photo(root / f"images/{number}.png", stripes(0, 1, 2))
        save(root / f"masks/{number}.png", stripes(0, 1, 2, 255, 2))
    return lines(root / "data.yaml", ["test: {images: images, masks: masks}", text])


def test_check_counts_each_value_and_fails_where_run_would(tmp_path, capsys):
    argv = ["--protocol", str(write_set(tmp_path, "classes: [cat, dog]")), "--json", str(tmp_path / "out.json")]
    assert check_main(argv) == 1
    printed, counts = capsys.readouterr(), json.loads((tmp_path / "out.json").read_text())
    assert "Too few images" in printed.err
    assert re.search(r"\(background\) +0 +9,984\ncat +1 +1,600\ndog +2 +3,200\n\(ignored\) +255 .* 1,600", printed.out)
    assert (counts["pixels"], counts["ignored"]) == ({"cat": 1600, "dog": 3200}, 1600)
    assert check_main([*argv, "--set", "protocol.min_area=1"]) == 0
    assert check_main([*argv[:3], argv[1]]) == 1
    assert "data.yaml is not from an earlier check" in capsys.readouterr().err


def test_a_mask_of_another_size_can_be_skipped(tmp_path):
    file = str(write_set(tmp_path, ""))
    save(tmp_path / "masks/0.png", np.zeros((9, 8), np.uint8))
    with pytest.raises(UserError, match=r"0\.png is 8×9, but its image is 64×64.*protocol\.unpaired=skip"):
        _ = Protocol(file, tmp_path, {}).test
    assert list(Protocol(file, tmp_path, {"unpaired": "skip"}).test.areas) == ["1", "2", "3"]


@pytest.mark.parametrize("orientation", [3, 6])
def test_an_image_and_a_mask_that_exif_turns_apart_are_not_paired_silently(orientation, tmp_path):
    def indexed(text):
        return Protocol(str(lines(file, [file.read_text().splitlines()[0], text])), tmp_path, {}).test

    file, exif = write_set(tmp_path, ""), Image.Exif()
    exif[0x0112], stored = orientation, Image.open(image := tmp_path / "images/0.png").copy()
    stored.save(image, exif=exif)
    with pytest.raises(UserError, match=r"EXIF tag turns .*0\.png.*'exif: apply'.*'exif: ignore'"):
        indexed("")
    with pytest.raises(UserError, match="EXIF tag turns"):
        list(support_masks([Support(image, tmp_path / "masks/0.png")], [(64, 64)], "1"))
    applied, ignored = indexed("exif: apply"), indexed("exif: ignore")
    assert np.array_equal(ignored.split.image("0"), stored)
    assert np.array_equal(applied.split.image("0"), np.rot90(np.asarray(stored), {3: 2, 6: -1}[orientation]))
    assert applied.hash != ignored.hash
    image.unlink()
    stored.save(image.with_suffix(".tif"), exif=exif)
    with pytest.raises(UserError, match="cannot be ignored in a TIFF"):
        indexed("exif: ignore")


@needs_real_data
def test_real_masks_read_as_their_benchmarks_read_them():
    for name, classes in (("pascal", 20), ("pascal2xray", 1)):
        split = Protocol(f"{name}-1shot", REAL, {}).test.split
        found, label_map = decide([mask for _, mask in split.files.values()], ())
        assert len(found) == classes
        for sample, (_, mask) in split.files.items():
            assert np.array_equal(label_map.labels(decode(mask), mask), split.labels(sample))
