"""Protocols from a user's YAML file."""

import json
import os
import shutil
import sys
import unicodedata

import cv2
import numpy as np
import pytest
from PIL import Image

from protocols.episodes.protocol import Protocol
from registry import UserError
from tests import layouts
from tests.layouts import SQUARE, lines, photo, save, square
from tests.tools import REAL, needs_real_data, python, read_csv

NAMES = ["no", "007", "été"]
COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), (9, 9, 200)], np.uint8)
FOLDERS = "images: mes images\nmasks: masks\n"
LISTED = "classes: [no, 007, été]\n"
PAINTED = "classes:\n  no: [128, 0, 0]\n  007: '#008000'\n  été: 9, 9, 200\n"


def write_data(root, mask=lambda file, labels: save(file, labels)):
    for number in range(18):
        photo(root / f"mes images/site {number % 2}/é{number}.JPG", labels := square(number % 3 + 1))
        mask(root / f"masks/site {number % 2}/é{number}.png", labels)
    (root / "masks/._é0.png").write_bytes(b"junk")
    return root


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def protocol(root, text, suffix="", encoding="utf-8"):
    (root / "mine.yaml").write_bytes(text.encode(encoding))
    return Protocol(f"{root / 'mine.yaml'}{suffix}", root.parent, {})


FORMS = {
    "16-bit": (lambda file, labels: save(file, labels.astype(np.uint16)), LISTED),
    "palette": (lambda file, labels: save(file, labels, COLOURS[[0, 3, 1, 2]]), LISTED),
    "grey as RGB": (lambda file, labels: save(file, np.dstack([labels] * 3)), "classes: [unlabeled, no, 007, été]"),
    "other values": (lambda file, labels: save(file, labels * 85), "classes: {85: no, 170: 007, 255: été}"),
    "large values": (
        lambda file, labels: save(file, labels * np.uint16(999)),
        "classes: {no: 999, 007: 1998, été: 2997}",
    ),
    "colours": (lambda file, labels: save(file, COLOURS[labels]), PAINTED),
    "painted palette": (
        lambda file, labels: save(file, (4 - labels) % 4, [*COLOURS[[0, 3, 2, 1]], (1, 2, 3)]),
        PAINTED,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_give_the_same_episodes_however_they_are_saved(form, data, tmp_path):
    save_mask, classes = FORMS[form]
    plain, other = (
        protocol(data, FOLDERS + LISTED),
        protocol(write_data(tmp_path / "other", save_mask), FOLDERS + classes),
    )
    assert other.benchmark.classes == {1: "no", 2: "007", 3: "été"}
    assert other.fold(1).episodes(0, 9) == plain.fold(1).episodes(0, 9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_as_windows_saves_it(encoding, data):
    text = f"---\n# mine\nimages: .\\mes images\\\nmasks: 'masks'  \n\n{LISTED}".replace("\n", "\r\n")
    other = protocol(data, text, encoding=encoding)
    assert (other.test.hash, other.benchmark.classes[3]) == (protocol(data, FOLDERS + LISTED).test.hash, "été")


def test_decomposed_accents_pair_with_composed_ones(data):
    before = protocol(data, FOLDERS).test.hash
    (data / "masks/site 0/é0.png").rename(data / "masks/site 0" / unicodedata.normalize("NFD", "é0.png"))
    assert protocol(data, FOLDERS).test.hash == before


def test_what_is_not_named_is_derived(data):
    shutil.copy(data / "mes images/site 0/é0.JPG", data / "mes images/copy.jpg")
    shutil.copy(data / "masks/site 0/é0.png", data / "masks/copy.png")
    derived = protocol(data, FOLDERS)
    assert (derived.name, derived.benchmark.folds) == ("mine-1shot", ((1,), (2,), (3,)))
    assert derived.benchmark.classes == {1: "class 1", 2: "class 2", 3: "class 3"}
    assert len(derived.test.areas | derived.train.areas) == len(derived.test.areas) + len(derived.train.areas) == 19
    assert [len({derived.test.images[name] for name in derived.fold(n).test_sampler.queries}) for n in range(3)] == [
        3
    ] * 3
    assert {*derived.test.images.values()}.isdisjoint(derived.train.images.values())
    assert protocol(data, FOLDERS + "split_seed: 1").test.hash != derived.test.hash


BINARY = {
    "white": lambda file: save(file, square(255)),
    "one bit": lambda file: save(file, square(1) > 0),
    "palette": lambda file: save(file, square(1), [(0, 0, 0), (255, 255, 255)]),
    "soft edges": lambda file: save(file, cv2.blur(square(255), (3, 1))),
    "JPEG": lambda file: Image.fromarray(square(255)).save(file, "JPEG"),
    "black on a clear layer": lambda file: save(file, np.dstack([square(0)] * 3 + [square(255)])),
}


@pytest.mark.parametrize("classes", ["", "classes: [road]"])
@pytest.mark.parametrize(
    ("image", "mask", "keys"),
    [("_sat.png", "_mask.png", "mask_suffix: _mask\nimage_suffix: _sat"), (".jpg", ".png", "")],
)
def test_binary_masks_of_any_kind_beside_their_images(image, mask, keys, classes, tmp_path):
    for name, write in BINARY.items():
        photo(tmp_path / f"{name}{image}", square(1))
        write(tmp_path / f"{name}{mask}")
    own = protocol(tmp_path, f"images: .\nmasks: .\ntest_share: 1\n{keys}\n{classes}")
    assert own.test.areas == {name: {1: 2500} for name in BINARY}


def test_derived_classes_follow_palettes_that_agree_and_the_colours_of_others(data, tmp_path):
    tabled = write_data(tmp_path / "tabled", lambda file, labels: save(file, labels, COLOURS))
    floats = write_data(tmp_path / "floats", lambda file, labels: save(file.with_suffix(".tif"), labels.astype("f")))
    assert (
        protocol(tabled, FOLDERS).test.hash == protocol(floats, FOLDERS).test.hash == protocol(data, FOLDERS).test.hash
    )
    optimised = write_data(
        tmp_path / "optimised",
        lambda file, labels: save(file, np.uint8(labels == 0), [COLOURS[labels.max()], (0, 0, 0)]),
    )
    assert {pair for areas in protocol(optimised, FOLDERS).test.areas.values() for pair in areas.items()} == {
        (n, 2500) for n in (1, 2, 3)
    }


def test_neither_a_rule_nor_the_files_name_hides_what_a_model_has_seen(data):
    own = protocol(data, FOLDERS)
    other = Protocol(str(shutil.copy(data / "mine.yaml", data / "other.yaml")), data, {"min_area": 2600})
    assert other.train.hash == own.train.hash
    assert other.fold(0).seen_classes == own.fold(0).seen_classes == (("own", "class 2"), ("own", "class 3"))


def test_named_splits_folds_and_rules(data):
    lines(data / "test.txt", ["site 0/é0.JPG", "", "site 1/é3", "site 0/é6"])
    sections = "train: {images: mes images/site 1, masks: masks/site 1}\ntest: {names: test.txt}\n"
    own = protocol(data, f"{FOLDERS}{LISTED}{sections}folds: [[no]]\nrules: {{min_area: 9}}\nshots: 2", "-bbox")
    assert (own.name, own.rules.min_area, own.fold(0).base, len(own.test.areas)) == ("mine-2shot-bbox", 9, (2, 3), 3)
    with pytest.raises(UserError, match=r"Training would see a test image.*é3"):
        own.fold(0).train_sampler_for(None)


def test_coco_json_trains_bam_and_an_edit_starts_a_new_table(bench, data):
    files = [f"C:\\photos\\é{number}.jpg" for number in range(18)]
    shapes = [(number, 10 * (number % 3) + 5, SQUARE) for number in range(18)]
    content = layouts.instances(files, shapes, {0: "unused", 25: "été", 5: "no", 15: "=1+1"})
    content["annotations"][0]["iscrowd"] = 1
    lines(data / "labels.json", [json.dumps(content)])
    for folds in ("3", "[[no], [été]]"):
        file = lines(data / "mine.yaml", ["images: mes images", "annotations: labels.json", f"folds: {folds}"])
        (result,) = bench.run("bam", protocol=file)
        assert (result.protocol.classes, result.model.train_images) == ({1: "no"}, 9)
        assert result.protocol.images == 9
    assert len(list(bench.out.glob("tables/mine*-classes.csv"))) == 2
    assert "a user's protocol" in read_csv(bench.out / "tables/mine.csv")[0]["Measured"]


WALL, WINDOW = [[0, 0, 49, 0, 49, 49, 0, 49]], [[10, 10, 19, 10, 19, 19, 10, 19]]


def facades(data, *shapes, classes=""):
    content = layouts.instances(["é0.jpg"], [(0, *shape) for shape in shapes], {1: "wall", 2: "window"})
    lines(data / "labels.json", [json.dumps(content)])
    return protocol(data, f"test: {{images: mes images, annotations: labels.json}}\n{classes}").test


def test_in_a_users_polygons_each_class_keeps_its_pixels(data):
    first, second = facades(data, (2, WINDOW), (1, WALL)), facades(data, (1, WALL), (2, WINDOW))
    assert (first.areas["é0.jpg"], first.hash) == ({1: 2500, 2: 100}, second.hash)
    assert [int(first.split.mask("é0.jpg", label).sum()) for label in (1, 2)] == [2500, 100]
    assert np.bincount(first.split.labels_of("é0.jpg", [1, 2]).ravel()).tolist() == [1700, 2400, 100]
    assert facades(data, (2, WINDOW), (1, WALL), classes="classes: [window]").areas["é0.jpg"] == {1: 100}
    assert facades(data, (1, WALL), (2, WINDOW), classes="classes: [wall]").areas["é0.jpg"] == {1: 2500}


@pytest.mark.parametrize(
    ("polygon", "cause"),
    [([1, 1, 30, 30], "fewer than three points"), ([0.1, 0.1, 0.9, 0.1, 0.5, 1], "from 0 to 1"), (["a"] * 6, "")],
)
def test_a_malformed_polygon_is_named(polygon, cause, data):
    with pytest.raises(UserError, match=f"annotation 1, a 'window' in é0.jpg, has a malformed polygon .*{cause}"):
        facades(data, (1, WALL), (2, [polygon]))


@pytest.mark.parametrize("rule", ["last", "best"])
def test_a_renamed_file_keeps_its_training(rule, bench, data):
    file = lines(data / "mine.yaml", [FOLDERS, f"rules: {{checkpoint: {rule}}}"])
    (before,) = bench.run("baseline", protocol=file)
    (after,) = bench.run("baseline", protocol=file.rename(data / "ships.yaml"))
    assert (len(bench.checkpoints()), after.counts, after.protocol.benchmark) == (1, before.counts, "ships")


def test_folds_of_unequal_size_each_train_their_own_base_learner(bench, data):
    file = lines(data / "mine.yaml", [FOLDERS, LISTED, "folds: [[no, 007], [été]]"])
    assert [len(result.protocol.classes) for result in bench.run("bam", protocol=file, folds=[0, 1])] == [2, 1]


def test_a_checkpoint_is_refused_on_its_classes_however_they_are_spelled(bench, data):
    def described(*classes):
        return lines(data / "mine.yaml", [FOLDERS, f"classes: [{', '.join(classes)}]"])

    bench.run("baseline", protocol=described("Été", "storage_tank", "été"))
    scoring = {"settings": {"train.steps": ..., "train.batch": ...}, "checkpoint": str(*bench.checkpoints())}
    (result,) = bench.run("baseline", protocol=data / "mine.yaml", **scoring)
    assert result.protocol.classes == {1: "Été"}  # in one data set, two spellings are two classes
    for name in ("storage_tank", "Storage Tank", "storage-tank", unicodedata.normalize("NFD", "été")):
        with pytest.raises(UserError, match=f"trained on classes that .* tests: {name}"):
            bench.run("baseline", protocol=described(name, "a", "b"), **scoring)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep file names in Unicode")
def test_file_names_that_are_not_utf8(bench, data):
    """An archive from Windows leaves such names."""
    for file in data.rglob("é*"):
        file.rename(file.with_name(os.fsdecode(file.name.encode("cp1252"))))
    (result,) = bench.run("agmtr", protocol=lines(data / "mine.yaml", [FOLDERS, LISTED]), report=True)
    assert (len(result.counts), result.protocol.images) == (12, 9)
    assert "\\udce9" in (bench.out / "report.html").read_text("utf-8")


def test_a_console_that_cannot_show_a_class_name(data):
    file = lines(data / "mine.yaml", [FOLDERS, "classes: [a, b, 桥]"])
    printed = python("-m", "protocols.check", "--protocol", file, PYTHONIOENCODING="ascii")
    assert (printed.returncode, printed.stdout.count("\\u6865")) == (0, 4)


def test_a_list_can_take_a_benchmarks_classes_and_recipes(published, tmp_path):
    official = Protocol("pascal-1shot", published, {})
    lines(tmp_path / "val.txt", [f"{image} {mask}" for image, mask in official.test.split.files.values()])
    own = protocol(tmp_path, "like: pascal\ntest: {list: val.txt}")
    assert (own.test.hash, own.recipe_context, own.fold(2).tested) == (
        official.test.hash,
        official.recipe_context,
        (11, 12, 13, 14, 15),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{FOLDERS}masks: other", "line 3: 'masks' is given twice"),
        (f"{FOLDERS}train:\n\timages: a", "line 4.*indent with spaces"),
        ('images: "C:\\data"', "line 1.*single quotes"),
        ("images:a", "no 'key: value' lines"),
        (f"{FOLDERS}clases: [a]", "Did you mean 'classes'"),
        (f"{FOLDERS}test: {{image: a}}", "Unknown setting 'image' in test"),
        ("masks: masks", "'images' is missing"),
        ("images: gone\nmasks: masks", "'images' names .*gone, which is not there"),
        ("images: masks\nmasks: masks", "holds no images apart from masks"),
        ("images: mes images\nmasks: masks/site 0", "No mask is named like an image"),
        (f"{FOLDERS}annotations: mine.yaml", "Only one of"),
        (f"{FOLDERS}classes: [a, b]", r"é\d+\.png holds the label 3"),
        (f"{FOLDERS}classes: [a, b, a]", "name 'a' twice"),
        (f"{FOLDERS}classes: {{a: 1, b: 1}}", "two meanings"),
        (f"{FOLDERS}classes:\n  a: #ff0000", "'#rrggbb' in quotes"),
        (f"{FOLDERS}{PAINTED}", "holds the label 1, which is no class"),
        (f"{FOLDERS}{LISTED}folds: [[ete]]", "Unknown class 'ete'"),
        (f"{FOLDERS}{LISTED}folds: [[no], [no]]", "in two folds"),
        (f"{FOLDERS}names: mine.yaml", "which has no labelled image"),
        (f"{FOLDERS}names: [a, b]", "Cannot use names="),
        (f"{FOLDERS}names: empty.txt", r"empty\.txt lists no images"),
        (f"{FOLDERS}{LISTED}like: isaid", "brings its own classes"),
        ("classes: " + "[" * 600 + "]" * 600, "nests its lists or keys too deeply"),
        (f"{FOLDERS}scene: '('", "no regular expression"),
        (f"{FOLDERS}scene: '(x)_'", "finds no scene in the name"),
        ("images: masks\nannotations: masks", "holds no file of shapes for each image"),
        (f"{FOLDERS}folds: 4", "only 3 classes"),
        (f"{FOLDERS}test_share: 0,5", "test_share=0,5"),
        (f"{FOLDERS}rules: {{min_aera: 1}}", "Did you mean 'rules.min_area'"),
    ],
)
def test_faults_are_named(text, message, data):
    (data / "empty.txt").touch()
    with pytest.raises(UserError, match=message):
        _ = protocol(data, text).test


def test_a_legacy_encoding_and_lossy_masks_are_refused(data):
    with pytest.raises(UserError, match=r"mine\.yaml is not UTF-8"):
        protocol(data, FOLDERS + LISTED, encoding="cp1252")
    Image.fromarray(square(255)).save(data / "masks/site 0/é0.png", "JPEG")
    with pytest.raises(UserError, match="The masks have shades"):
        protocol(data, FOLDERS)


@needs_real_data
def test_nwpu_from_its_description_alone(tmp_path):
    own = protocol(tmp_path, f"root: {REAL / 'nwpu'}\nimages: positive image set\nannotations: annotations.json")
    assert (len(own.test.areas) + len(own.train.areas), own.benchmark.classes[3]) == (116, "storage_tank")
    assert [len(own.fold(number).test_sampler.classes) for number in range(3)] == [4, 3, 3]
