"""Every benchmark, from files in its publisher's layout."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from pycocotools import mask as rle

from protocols.benchmarks import fss1000
from protocols.check import check
from protocols.data.coco_json import Instances
from protocols.data.masks import read_binary
from protocols.episodes.protocol import Protocol
from registry import UserError
from tests import layouts
from tests.layouts import SQUARE, lines, save, square
from tests.tools import REAL, needs_real_data, read_csv


def names(name, data, **rules):
    protocol = Protocol(f"{name}-1shot", data, rules)
    return [
        [protocol.benchmark.classes[label] for label in protocol.fold(number).tested]
        for number in protocol.fold_numbers([])
    ]


FOLDS = {
    "pascal": [
        "aeroplane, bicycle, bird, boat, bottle",
        "bus, car, cat, chair, cow",
        "dining table, dog, horse, motorbike, person",
        "potted plant, sheep, sofa, train, TV monitor",
    ],
    "coco": [
        "person, airplane, boat, parking meter, dog, elephant, backpack, suitcase, sports ball, skateboard, wine "
        "glass, spoon, sandwich, hot dog, chair, dining table, mouse, microwave, refrigerator, scissors",
        "bicycle, bus, traffic light, bench, horse, bear, umbrella, frisbee, kite, surfboard, cup, bowl, orange, "
        "pizza, couch, toilet, remote, oven, book, teddy bear",
        "car, train, fire hydrant, bird, sheep, zebra, handbag, skis, baseball bat, tennis racket, fork, banana, "
        "broccoli, donut, potted plant, tv, keyboard, toaster, clock, hair drier",
        "motorcycle, truck, stop sign, cat, cow, giraffe, tie, snowboard, baseball glove, bottle, knife, apple, "
        "carrot, cake, bed, laptop, cell phone, sink, vase, toothbrush",
    ],
    "coco2pascal": [
        "aeroplane, boat, chair, dining table, dog, person",
        "bicycle, bus, horse, sofa",
        "bird, car, potted plant, sheep, train, TV monitor",
        "bottle, cat, cow, motorbike",
    ],
    "pascal2xray": ["lungs"],
    "pascal2deepglobe": ["agriculture, urban, rangeland, forest, water, barren"],
}


@pytest.mark.parametrize("name", FOLDS)
def test_the_folds_classes_are_pinned(name, tmp_path):
    assert [", ".join(fold) for fold in names(name, tmp_path)] == FOLDS[name]


def test_the_other_conventions_of_folds(tmp_path):
    assert [(fold[0], fold[-1]) for fold in names("coco", tmp_path, folds="contiguous")] == [
        ("person", "cow"), ("elephant", "bottle"), ("wine glass", "bed"), ("dining table", "toothbrush"),
    ]  # fmt: skip
    assert names("isaid", tmp_path, folds="interleaved")[1][:2] == ["storage tank", "basketball court"]
    assert names("coco2pascal", tmp_path, folds="contiguous")[1] == ["bottle"]
    (fss,) = names("pascal2fss1000", tmp_path)
    assert (len(set(fss)), fss[0], fss[3], fss[-1]) == (240, "abe's_flyingfish", "american_chamelon", "wooden_spoon")


def test_one_model_serves_three_domains_and_is_scored_at_400(bench, published):
    protocols = [f"pascal2{name}-1shot" for name in ("fss1000", "xray", "deepglobe")]
    results = bench.run("baseline", protocol=protocols, data=published)
    assert len(bench.checkpoints()) == len({result.model.weights_hash for result in results}) == 1
    assert {sum(row[2:]) for result in results for row in result.counts} == {400 * 400}
    assert [result.protocol.images for result in results] == [480, 3, 12]
    assert [row.class_id for row in results[2].counts] == [1, 2, 3, 4, 5, 6] * 2
    assert len(bench.job("baseline", protocol=protocols[1], data=published).fold.train_sampler_for(None).classes) == 20


def test_coco2pascal_takes_the_coco_model_and_refuses_another_folds(bench, published, capsys):
    on_coco, on_pascal = bench.run("bam", protocol=["coco-1shot", "coco2pascal-1shot"], data=published)
    assert on_coco.model.weights_hash == on_pascal.model.weights_hash
    assert {sum(row[2:]) for row in on_pascal.counts} == {59 * 70}
    (file,) = bench.out.glob("checkpoints/bam/*/*/weights.safetensors")
    extra = ["--protocol", "coco2pascal-1shot", "--data", published, "--checkpoint", file, "--folds", 1]
    assert "fold 1 tests: bicycle, bus" in bench.refusal(capsys, "bam", *extra)


def test_pascal_trains_and_tests(bench, published):
    (result,) = bench.run("baseline", protocol="pascal-1shot", data=published / "pascal", folds=[3])
    assert (result.model.train_images, result.protocol.images, result.protocol.data) == (40, 40, "other")
    assert {row.true_positive + row.false_negative for row in result.counts} == {2500}


def test_sbds_own_files_and_the_converted_ones_are_the_same_data(published, tmp_path):
    own, converted = (
        Protocol("pascal-1shot", each, {}) for each in (published, layouts.write_pascal(tmp_path, aug=True))
    )
    assert (own.train.hash, own.test.hash) == (converted.train.hash, converted.test.hash)
    assert own.train.split.labels("2008_0073").tolist() == square(7).tolist()
    assert (own.train.split.labels("2008_0072")[0] == 255).all()


def test_pascals_training_lists(tmp_path):
    def listed(**rules):
        return Counter(name[-1] for name in Protocol("pascal-1shot", tmp_path, rules).train.areas)

    layouts.write_pascal(tmp_path)
    assert [listed(), listed(train_list="all"), listed(train_list="voc")] == [
        {"2": 20, "3": 20}, {"2": 20, "3": 20, "4": 20}, {"2": 20},
    ]  # fmt: skip
    lines(tmp_path / "train_noval.txt", ["2008_0014", "2008_0010"])
    assert listed() == {"2": 20, "4": 1}
    shutil.rmtree(tmp_path / "benchmark_RELEASE")
    with pytest.raises(UserError, match=r"needs SBD's labels.*train_list=voc"):
        listed()
    lines(tmp_path / "VOCdevkit/VOC2012/ImageSets/Segmentation/train.txt", ["2008_0010"])
    assert "train.txt and val.txt" in check("pascal-1shot", data=tmp_path).error


def test_a_released_list_is_read_in_place_however_it_is_saved(published, tmp_path):
    root = shutil.copytree(published / "pascal/VOCdevkit/VOC2012", tmp_path / "mes données")
    official = Protocol("pascal-1shot", root, {}).test
    shutil.rmtree(root / "ImageSets")
    listed = [f"../data/VOC2012/JPEGImages/{name}.jpg \tSegmentationClass\\{name}.png" for name in official.areas]
    file = lines(root / "lists/pascal/val.txt", [])
    file.write_text("\r\n\r\n".join(listed), "utf-8-sig")
    assert Protocol("pascal-1shot", root, {}).test.hash == official.hash
    for text, encoding, message in [
        (listed[0], "utf-16", "is not UTF-8"),
        (f"{listed[0]}\n{listed[0][:-5]}1.png", "utf-8", "line 2, gives .* a second mask"),
        ("a b", "utf-8", "line 1, is not an image's path"),
        (f"{listed[0]}\nJPEGImages/gone.jpg a.png", "utf-8", r"line 2, names JPEGImages/gone\.jpg"),
    ]:
        file.write_text(text, encoding)
        with pytest.raises(UserError, match=rf"val\.txt.*{message}"):
            _ = Protocol("pascal-1shot", root, {}).test


def test_r2nets_layout_is_the_same_data(tiles, tmp_path):
    shutil.copytree(tiles / "val/images", tmp_path / "img_dir/val")
    shutil.copytree(tiles / "val/semantic_png", tmp_path / "ann_dir/val")
    assert Protocol("isaid512-1shot", tmp_path, {}).test.hash == Protocol("isaid-1shot", tiles, {}).test.hash
    (tmp_path / "img_dir/val/P0000.png").unlink()
    assert len(Protocol("isaid-1shot", tmp_path, {"unpaired": "skip"}).test.areas) == 104


def drawn(tmp_path, *annotations, encoding="utf-8", change=lambda content: None):
    content = layouts.instances(["a.jpg"], [(0, *each) for each in annotations], {3: "c", 90: "d"})
    change(content)
    (tmp_path / "instances.json").write_text(json.dumps(content), encoding)
    return Instances(tmp_path / "instances.json").draw("a.jpg", {"c": 1, "d": 2})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_instances_cover_earlier_ones_and_crowds_are_background(encoding, tmp_path):
    corner, expected = [[0, 0, 9, 0, 9, 9, 0, 9]], square(1)
    expected[:10, :10] = 2
    assert drawn(tmp_path, (3, SQUARE), (90, corner), encoding=encoding).tolist() == expected.tolist()
    crowd = drawn(
        tmp_path, (3, SQUARE), (90, corner), change=lambda content: content["annotations"][1].update(iscrowd=1)
    )
    assert crowd.tolist() == square(1).tolist()


def test_an_opencv_that_fills_polygons_differently_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("cv2.__version__", "4.10.0")
    with pytest.raises(UserError, match=r"OpenCV 4\.10\.0 .* 4\.11 or later"):
        drawn(tmp_path, (3, SQUARE))


def test_run_length_masks(tmp_path):
    ragged = np.uint8(np.random.RandomState(0).rand(60, 70) > 0.97)
    code = rle.encode(np.asfortranarray(ragged))
    assert np.array_equal(drawn(tmp_path, (3, code | {"counts": code["counts"].decode()})), ragged)
    code = rle.encode(np.asfortranarray(square(1)))
    assert drawn(tmp_path, (90, code | {"counts": code["counts"].decode()})).tolist() == square(2).tolist()
    assert np.argwhere(drawn(tmp_path, (3, {"size": [60, 70], "counts": [61, 2, 4137]}))).tolist() == [[1, 1], [2, 1]]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ((4, SQUARE), "does not list image 0 or category 4"),
        ((3, []), "a 'c' in a.jpg, has no segmentation"),
        ((3, [[1, 2, 3]]), "annotation 0, a 'c' in a.jpg, has a malformed polygon .it has an odd number"),
        ((3, [[1, 2, 9, 9, None, None]]), "a coordinate is null"),
        ((3, [[1, 2, 9, 9, 1e12, 5]]), "far outside any image"),
        ((3, {"size": [60, 70], "counts": [5]}), "run-length mask that does not fit a.jpg"),
        ((3, {"size": [60, 70], "counts": "52"}), "run-length mask that does not fit a.jpg"),
    ],
)
def test_faulty_instances_are_named(annotation, message, tmp_path):
    with pytest.raises(UserError, match=rf"instances\.json.*{message}"):
        drawn(tmp_path, annotation)


def test_coco_is_parsed_again_only_when_it_changes(published, tmp_path, monkeypatch):
    root = shutil.copytree(published / "coco", tmp_path / "coco")
    before = Protocol("coco-1shot", root, {}).test
    assert (len(before.areas), before.areas["COCO_val2014_000000000079.jpg"]) == (160, {80: 2500})
    with monkeypatch.context() as patch:
        patch.setattr(Instances, "_parse", None)
        assert Protocol("coco-1shot", root, {}).test.hash == before.hash
    file = root / "annotations/instances_val2014.json"
    file.write_text(file.read_text().replace("52.2", "53.2"))
    assert Protocol("coco-1shot", root, {}).test.hash != before.hash


@pytest.mark.parametrize("values", [[0, 0, 1, 1], [3, 127, 128, 255], [0, 32767, 32768, 65535]])
def test_a_binary_mask_is_cut_at_half_its_brightest_value(values, tmp_path):
    file = save(tmp_path / "mask.png", np.array([values], np.uint16 if values[-1] > 255 else np.uint8))
    assert read_binary(file).tolist() == [[False, False, True, True]]


def test_the_known_oddities_of_fss_and_xray(published, tmp_path):
    root = shutil.copytree(published / "FSS-1000/fewshot_data/screw", tmp_path / "screw").parent
    layouts.photo(root / "screw/1.jpeg", square(1))
    layouts.photo(root / "screw/8.jpg", square(1))
    save(root / "screw/8.png", square(255).repeat(2, axis=0))
    assert (
        list(Protocol("pascal2fss1000-1shot", root, {}).test.areas.values())
        == [{fss1000.NAMES.index("screw") + 1: 2500}] * 3
    )
    assert len(Protocol("pascal2xray-1shot", published, {"montgomery": "true"}).test.areas) == 4


def test_scarce_classes_can_be_skipped_and_the_score_says_so(bench, tmp_path, capsys):
    data = shutil.copytree(bench.data, tmp_path / "data")
    for number in range(0, 90, 15):
        for file in data.glob(f"val/*/P{number:04}*"):
            file.unlink()
    assert re.search("ship has 1.*protocol.scarce=skip", bench.refusal(capsys, "proto", "--data", data))
    (result,) = bench.run("proto", {"protocol.scarce": "skip"}, data=data)
    assert list(result.scores.class_iou) == [2, 3, 4, 5]
    assert "Partial" in read_csv(bench.out / "tables/isaid-scarce_skip.csv")[0]["Notes"]


@pytest.mark.parametrize("name", [*FOLDS, "pascal2fss1000", "isaid512"])
def test_a_wrong_folder_is_explained(name, bench, tmp_path, capsys):
    assert re.match(
        f"No .* in {tmp_path}.*expected",
        bench.refusal(capsys, "proto", "--protocol", f"{name}-1shot", "--data", tmp_path),
    )


def test_the_check_counts_each_class_and_draws_it(tiles, tmp_path):
    report, error, *_ = check("isaid-5shot", data=tiles, folds=[0], overlays=tmp_path)
    assert "105 images" in report
    assert "the benchmark has 6,363" in report
    assert re.search(r"ship +test +7 +1,392\n", report)
    assert re.search(r"harbor +training +5 +too few", report)
    assert (error, len(list(tmp_path.glob("isaid-*.png")))) == ("", 5)


@needs_real_data
@pytest.mark.parametrize(("name", "images"), [("pascal", 100), ("coco", 48), ("pascal2xray", 30)])
def test_real_samples(name, images):
    assert len(Protocol(f"{name}-1shot", REAL, {}).test.areas) == images


@needs_real_data
def test_real_fss_masks_of_either_kind(tmp_path):
    listed = lines(tmp_path / "classes.txt", ["eiffel_tower", "african_elephant"])
    test = Protocol("pascal2fss1000-1shot", REAL, {"class_list": listed}).test
    assert [0.01 < sum(areas.values()) / 224**2 < 0.7 for areas in test.areas.values()] == [True] * 10
    official = names("pascal2fss1000", REAL, class_list=REAL / "fss1000/fss_test_set.txt")
    assert official == names("pascal2fss1000", REAL)
