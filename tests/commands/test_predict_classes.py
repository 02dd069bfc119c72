"""Several classes in `predict`, with their legend, scores and polygons."""

import json

import numpy as np
import pytest
import rasterio.features
import rasterio.warp
from PIL import Image

from protocols.inference.classes import class_map, map_classes
from protocols.inference.supports import support_masks
from protocols.predict import Predictor, Support, main, predict
from registry import METHODS, UserError
from tests.commands.test_predict import colours  # noqa: F401
from tests.layouts import save
from tests.tools import PLACE, write_tiff


@pytest.fixture
def method(request):
    return request.getfixturevalue("colours")


def scene(height=256, width=256, values=(3, 7)):
    """A red square with a hole, and a magenta one, on green. Alone, either class would take both."""
    mask, paints = np.zeros((height, width), np.uint8), np.full((8, 3), (40, 160, 60), np.uint8)
    mask[10:50, 10:50], mask[20:30, 20:30], mask[-60:-20, -60:-20] = values[0], 0, values[1]
    paints[3], paints[7] = (200, 40, 40), (200, 40, 120)
    return paints[mask], mask


def test_classes_compete_and_each_tile_is_encoded_once(method, monkeypatch):
    pixels, mask = scene(300, 448)
    assert Predictor([scene()], method, label=3, tile=256)(pixels)[mask == 7].all()
    predictor, encoded = Predictor([scene()], method, tile=256), []
    assert np.array_equal(predictor(pixels), mask)
    monkeypatch.setattr(
        METHODS.get("colours"), "encode", lambda _, images: encoded.extend(images) or {"pixels": images}
    )
    scores = predictor.scores(pixels)
    assert len(encoded) == 4
    for score, label in zip(scores, (3, 7), strict=True):  # the method sees single pixels, so blending changes nothing
        alone = Predictor([scene()], method, label=label).scores(scene()[0])[0]
        assert score[[0, 15, -30], [0, 15, -30]] == pytest.approx(alone[[0, 15, -30], [0, 15, -30]], abs=1e-5)


def test_a_class_uses_the_supports_that_show_it(method):
    supports, (pixels, mask) = [scene(values=(3, 3)), scene(values=(3, 0)), scene(values=(0, 7))], scene()
    predictor = Predictor(supports, method)
    assert np.array_equal(predictor(pixels), mask)
    assert predictor.scores(pixels)[1] == pytest.approx(Predictor(supports[2:], method).scores(pixels)[0], abs=1e-6)


def test_values_are_kept_where_they_fit():
    labels = ["0,0,127", "255", "4+1", "class 2", "300", "roof", "0", "2"]
    assert [each.value for each in map_classes(labels)] == [3, 5, 4, 2, 6, 7, 8, 9]
    scores = np.float32([[[0, 2, 1, 1, np.nan]], [[-1, 1, 2, 1, np.nan]]])
    assert class_map(scores, map_classes(["9", "5"])).tolist() == [[0, 9, 5, 9, 255]]


def test_shapes_and_scribbles_of_several_classes(tmp_path):
    boxes = {"window": [[20, 20], [29, 29]], "wall": [[10, 10], [59, 59]]}
    shapes = [{"label": name, "shape_type": "rectangle", "points": points} for name, points in boxes.items()]
    labelled = {"imagePath": "a.png", "imageHeight": 256, "imageWidth": 256, "shapes": shapes}
    (tmp_path / "a.json").write_text(json.dumps(labelled))
    support = Support(save(tmp_path / "a.png", scene()[0]), tmp_path / "a.json")
    (mask,), labels = support_masks([support], [(256, 256)], None)
    assert (labels, np.bincount(mask.ravel())[1:].tolist()) == (["wall", "window"], [2400, 100])
    masks, _ = support_masks([support, Support(*scene())], [(256, 256)] * 2, ["window+7", "3"])
    assert [np.bincount(mask.ravel())[1:].tolist() for mask in masks] == [[100], [1600, 1500]]
    strokes = np.zeros((64, 64), np.uint8)
    strokes[20], strokes[36] = 1, 2
    (mask,), _ = support_masks([Support("", scribble=strokes)], [(64, 64)], ["1", "2"])
    assert [(mask[:, 0] == value).sum() for value in (1, 2, 255)] == [16, 16, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [3, 9]}, "No support shows --label 9"),
        ({"labels": [3, "7+3"]}, "Two --label options name 3"),
        ({"labels": [3, "any"]}, "--label any alone"),
        ({"labels": [3], "label": 7}, "either one label"),
        ({"class_name": "roof"}, "once for each class, in this order: 3; 7"),
    ],
)
def test_refusals(options, message, method):
    with pytest.raises(UserError, match=message):
        Predictor([scene()], method, **options)


def test_the_files_of_a_georeferenced_scene(method, tmp_path):
    pixels, mask = scene(300, 600)
    pixels[100:200, :300], mask[100:200, :300] = 0, 255
    query, out = write_tiff(tmp_path / "q.tif", pixels.transpose(2, 0, 1), nodata=0), tmp_path / "out"
    support = [save(tmp_path / name, array) for name, array in zip(("s.png", "m.png"), scene(), strict=True)]
    words = "--label 7 --label 3 --class-name forêt --class-name roof --scores --polygons --tile 256"
    argv = [*map(str, ["--method", method, "--support", *support, "--query", query, "--out", out]), *words.split()]
    assert main(argv) == main(argv) == 0
    assert np.array_equal(Image.open(out / "q.png"), mask)
    legend = json.loads((out / "legends/q.json").read_bytes())
    assert [(each["value"], each["name"]) for each in legend["classes"]] == [(7, "forêt"), (3, "roof")]
    with rasterio.open(out / "q.tif") as found, rasterio.open(out / "scores/q.tif") as scores:
        assert np.array_equal(found.read(1), mask)
        assert (scores.descriptions, scores.transform) == (("forêt", "roof"), PLACE["transform"])
        assert np.array_equal(class_map(scores.read(), map_classes(["7", "3"])), mask)
    features = json.loads((polygons := out / "polygons/q.geojson").read_bytes())["features"]
    back = [
        (rasterio.warp.transform_geom("EPSG:4326", PLACE["crs"], each["geometry"]), each["properties"]["value"])
        for each in features
    ]
    assert np.array_equal(rasterio.features.rasterize(back, mask.shape, transform=PLACE["transform"]), mask % 255)
    rings = [(np.array(ring) - ring[0]).T for each in features for ring in each["geometry"]["coordinates"]]
    assert [x[:-1] @ y[1:] > x[1:] @ y[:-1] for x, y in rings] == [True, False, True]

    polygons.write_bytes(edited := polygons.read_bytes().replace(b"roof", b"shed"))
    with pytest.raises(UserError, match=r"q\.geojson was not written by predict, or has been edited"):
        predict([support], query, out, method, polygons=True)
    predict([support], query, out, method, label=3)
    assert [*out.glob("legends/*"), *out.glob("scores/*"), polygons.read_bytes()] == [edited]
    (out / "legends/q.json").write_text("{}")
    with pytest.raises(UserError, match=r"q\.json was not written by predict"):
        predict([support], query, out, method)
    with pytest.raises(UserError, match=r"s\.png has no map CRS"):
        predict([support], support[0], out, method, polygons=True)
