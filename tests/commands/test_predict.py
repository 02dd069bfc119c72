"""Predicting on users' images, with a method whose answers are known: it matches colours."""

import re
import tracemalloc

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image, PngImagePlugin

from protocols.data.images import read_image
from protocols.data.masks import read_binary
from protocols.data.rasters import ArrayRaster, Reading, opened
from protocols.inference import tiles
from protocols.inference.supports import support_masks
from protocols.predict import Predictor, Support, main, predict
from registry import METHODS, UserError
from tests.layouts import save
from tests.tools import OURS, PLACE, small, write_tiff

COLOURS = """
import torch
from registry import METHODS
from registry.frame import Frame
from registry.method import Method, Prediction

@METHODS.register("colours")
class Colours(Method):
    '''Each pixel goes to the nearer mean colour.'''
    supports = 0
    frame = Frame(256, align_corners=False)

    def encode(self, images):
        return {"pixels": images}

    def as_support(self, features, masks):
        type(self).supports += len(masks)
        weights = torch.stack([masks == 0, masks == 1], dim=1).flatten(2).float()
        return {"means": weights / weights.sum(dim=2, keepdim=True) @ features["pixels"].flatten(2).mT}

    def segment(self, episodes):
        means = episodes.supports["means"].mean(dim=1)[..., None, None]
        return Prediction(-(episodes.query["pixels"][:, None] - means).square().sum(dim=2))
"""


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    (file := tmp_path_factory.mktemp("method") / "colours.py").write_text(COLOURS)
    yield str(file)
    del METHODS.entries["colours"]


def scene(height, width, seed=0, side=40):
    """Red squares on green, and their mask."""
    random, mask = np.random.RandomState(seed), np.zeros((height, width), bool)
    for top, left in random.randint(0, [height - side, width - side], (max(1, height * width // 40_000), 2)):
        mask[top : top + side, left : left + side] = True
    return np.where(mask[..., None], np.uint8([200, 40, 40]), np.uint8([40, 160, 60])), mask


@pytest.fixture
def support(tmp_path):
    pixels, mask = scene(256, 256)
    return save(tmp_path / "support.png", pixels), save(tmp_path / "support mask.png", mask * np.uint8(255))


def test_files_and_folders_get_masks_at_their_size_and_supports_are_encoded_once(colours, support, tmp_path):
    truths = {"a": scene(512, 256, 1), "é.b": scene(256, 256, 2), "c": scene(256, 512, 3)}
    for name, (pixels, _) in truths.items():
        save(tmp_path / ("more" if name == "c" else "my queries") / f"{name}.PNG", pixels)
    argv = [
        "--method",
        colours,
        "--support",
        *support,
        "--out",
        tmp_path / "out",
        "--query",
        tmp_path / "my queries",
        tmp_path / "more/c.PNG",
    ]
    assert main(list(map(str, argv))) == 0
    before = METHODS.get("colours").supports
    assert main(list(map(str, argv))) == 0
    assert METHODS.get("colours").supports == before + 1
    for name, (pixels, mask) in truths.items():
        found = read_binary(tmp_path / f"out/{name}.png")
        assert (found & mask).sum() / (found | mask).sum() > 0.94
        assert np.array_equal((read_image(tmp_path / f"out/overlays/{name}.png") != pixels).any(axis=2), found)


@pytest.mark.parametrize("shape", [(700, 900), (100, 1000), (257, 256)])
def test_tiles_blend_into_the_exact_mask(shape, colours):
    predictor, (pixels, mask) = Predictor([scene(800, 700)], colours), scene(*shape, seed=1)
    assert predictor.tile == 256
    assert np.array_equal(predictor(pixels), mask)


def test_a_tiles_edge_leaves_no_seam():
    def wrong_at_the_edges(images):
        return np.pad(np.ones((len(images), 56, 56), np.float32), [(0, 0), (4, 4), (4, 4)], constant_values=-1)

    raster = ArrayRaster("", np.zeros((200, 300, 3), np.uint8), Reading())
    strips = tiles.blend_tiles(raster, tiles.tile_windows(raster.shape, 64, 0.25), 64, wrong_at_the_edges, 3, print)
    assert (np.concatenate(list(strips), axis=1)[0, 4:-4, 4:-4] > 0).all()


def test_crops_take_the_most_target_and_large_objects_need_none():
    labels = np.zeros((1000, 1000), np.uint8)
    labels[900:950, 900:950] = labels[:40, :40] = labels[500, 500] = 1
    assert [np.count_nonzero(labels[crop.slices]) for crop in tiles.best_crops(labels, 256, 5)] == [2500, 1600]
    labels[300:500, 300:500] = 1
    assert tiles.natural_tile(labels) is None


def test_a_geotiff_keeps_its_place_and_its_no_data_and_is_never_held_whole(colours, support, tmp_path, monkeypatch):
    monkeypatch.setattr("protocols.inference.outputs.MAX_SCENE_PIXELS", 0)
    monkeypatch.setattr("protocols.inference.outputs.OVERLAY_SIDE", 200)
    pixels, mask = scene(9000, 700, 1)
    pixels[:300, :500] = 0
    query = write_tiff(tmp_path / "scene.tif", pixels.transpose(2, 0, 1), nodata=0)
    predict([support], support[0], tmp_path / "out", colours)
    tracemalloc.start()
    (file,) = predict([support], query, tmp_path / "out", colours, batch_size=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with rasterio.open(file) as dataset:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (*PLACE.values(), 255)
        assert np.array_equal(dataset.read(1), np.where(pixels.any(axis=2), mask, 255))
    assert peak < pixels.nbytes / 2


def seen(file, **reading):
    with opened(file, Reading(**reading)) as raster:
        return raster.read(raster.whole)[0]


def test_deep_samples_and_many_bands(tmp_path):
    ramp = np.tile(np.arange(101, dtype=np.uint16) * 40, (4, 2, 1))
    many = write_tiff(tmp_path / "many.tif", ramp * np.uint16([1, 2, 3, 4])[:, None, None])
    with pytest.raises(UserError, match=r"many\.tif has 4 bands.*--bands"):
        seen(many)
    assert seen(many, bands=(4, 1, 2), range=(0, 4000))[0, 25].tolist() == [255, 64, 128]
    cv2.imwrite(tmp_path / "colour.png", ramp[:3].transpose(1, 2, 0))
    for stretched in (
        seen(many, bands=(3,)),
        seen(save(tmp_path / "grey.png", ramp[0])),
        seen(tmp_path / "colour.png"),
    ):
        assert stretched[0, [2, 26, 98]].tolist() == [[0] * 3, [64] * 3, [255] * 3]


def test_no_data_in_one_band_stays_out_of_its_stretch(tmp_path):
    ramp = np.tile(np.arange(101, dtype=np.float32), (3, 2, 1))
    ramp[0, 0] = -9999
    assert seen(write_tiff(tmp_path / "a.tif", ramp, nodata=-9999))[:, 26].tolist() == [[0, 64, 64], [64] * 3]


def test_a_mask_keeps_an_unusual_place_and_a_complex_query_is_named(colours, support, tmp_path):
    pixels, out = scene(64, 64)[0].transpose(2, 0, 1), tmp_path / "out"
    points = [rasterio.control.GroundControlPoint(*each) for each in ((0, 0, 1, 2), (0, 64, 2, 2), (64, 0, 1, 3))]
    queries = [
        write_tiff(tmp_path / "radar.tif", pixels.astype(np.complex64)),
        write_tiff(tmp_path / "sidecar.tif", pixels, crs="+proj=eqearth +lon_0=10 +datum=WGS84"),
        write_tiff(tmp_path / "points.tif", pixels, gcps=points, crs=rasterio.CRS(), transform=None),
    ]
    with pytest.raises(UserError, match=r"(?s)radar\.tif has complex samples.*The other 2 masks"):
        predict([support], queries, out, colours)
    with rasterio.open(out / "sidecar.tif") as mask, rasterio.open(queries[1]) as query:
        assert mask.crs == query.crs is not None
    with rasterio.open(out / "points.tif") as mask:
        assert [(point.x, point.y) for point in mask.gcps[0]] == [(1, 2), (2, 2), (1, 3)]
    assert not list(out.glob(".*"))
    with rasterio.open(*predict([support], write_tiff(queries[1], pixels), out, colours)) as mask:
        assert mask.crs == PLACE["crs"]


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_mask_that_was_corrected_in_place_is_kept(suffix, colours, support, tmp_path):
    query, file = write_tiff(tmp_path / "a.tif", scene(64, 64)[0].transpose(2, 0, 1)), tmp_path / f"out/a.{suffix}"
    predict([support], query, tmp_path / "out", colours)
    if suffix == "tif":
        with rasterio.open(file, "r+") as dataset:
            dataset.write(np.ones((64, 64), np.uint8), 1)
    else:
        (notes := PngImagePlugin.PngInfo()).add_text("Software", Image.open(file).info["Software"])
        Image.new("L", (64, 64), 255).save(file, pnginfo=notes)
    corrected = file.read_bytes()
    with pytest.raises(UserError, match=rf"a\.{suffix} was not written by predict, or has been edited"):
        predict([support], query, tmp_path / "out", colours)
    assert file.read_bytes() == corrected


def layer(mask):
    return np.dstack([np.zeros((*mask.shape, 3), np.uint8), mask * np.uint8(255)])


MASKS = {
    "0 and 1": lambda file, mask: save(file, mask.astype(np.uint8)),
    "one bit": lambda file, mask: save(file, mask),
    "16-bit": lambda file, mask: save(file, mask * np.uint16(700)),
    "red": lambda file, mask: save(file, mask[..., None] * np.uint8([255, 0, 0])),
    "palette": lambda file, mask: save(file, mask * np.uint8(2), [(0, 0, 0), (1, 2, 3), (0, 9, 0)]),
    "white first": lambda file, mask: save(file, (~mask).astype(np.uint8), [(255, 255, 255), (0, 0, 0)]),
    "black on a clear layer": lambda file, mask: save(file, layer(mask)),
    "JPEG": lambda file, mask: save(file.with_suffix(".jpg"), mask * np.uint8(255)),
    "soft edges": lambda file, mask: save(file, cv2.blur(mask * np.uint8(255), (3, 1))),
    "GeoTIFF on no data": lambda file, mask: write_tiff(
        file.with_suffix(".tif"), np.where(mask[None], 1, np.nan), nodata=np.nan
    ),
    "GeoTIFF": lambda file, mask: write_tiff(file.with_suffix(".tif"), mask[None].astype(np.uint8), nodata=0),
}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_is_the_same_however_it_is_saved(form, tmp_path):
    mask = scene(256, 256, side=43)[1]
    assert np.array_equal(
        *support_masks([Support("", MASKS[form](tmp_path / "mask.png", mask))], [mask.shape], None).masks, mask
    )


def test_masks_of_several_classes_boxes_and_scribbles():
    def labels(label=None, shape=(1, 4), **kind):
        return support_masks([Support("image", **kind)], [shape], label).masks[0]

    several = np.uint8([[0, 3, 7, 255]])
    assert [labels(each, mask=several)[0].tolist() for each in ("7", "any")] == [[0, 0, 1, 255], [0, 1, 1, 255]]
    painted = np.uint8([[(0, 0, 0), (0, 0, 127), (0, 127, 127), (5, 0, 0)]])
    assert labels("0,0,127+5,0,0", mask=painted).tolist() == [[0, 1, 0, 1]]
    with pytest.raises(UserError, match=r"holds 0 and 0,0,127 and 0,127,127 and 5,0,0.*--label any"):
        labels("9", mask=painted)
    assert labels(boxes=[(0, 0, 1, 1), (2, 0, 3, 1)]).tolist() == [[1, 0, 1, 0]]
    strokes = np.zeros((64, 64), np.uint8)
    strokes[30:33] = 255
    assert labels(shape=(64, 64), scribble=strokes)[:, 9].sum() == 20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--support support.png empty.png", r"empty\.png is empty"),
        ("--support support.png small.png", r"small\.png is 9×9, but its image is 256×256 \(support\.png"),
        ("--support gone.png mask.png", r"no file gone\.png"),
        ("--box support.png 10 10 300 20", "does not lie in"),
        ("--box support.png 1 2 3 x", "four numbers"),
        ("", "Give from 1 to 100 labelled images"),
        ("--box support.png 1 1 9 9 --out .", r"query\.png is an input"),
        ("--box support.png 1 1 9 9 --out truths", r"query\.png was not written by predict"),
        ("--box support.png 1 1 9 9 --query truths", "would both give"),
        ("--box support.png 1 1 9 9 --query nothing", "holds no images"),
        ("--box support.png 1 1 9 9 --tile 5", "--tile=5"),
        ("--box support.png 1 1 9 9 --method agmtr", "must be trained first.*--checkpoint"),
        ("--box support.png 1 1 9 9 --unlabelled mask.png", "takes no unlabelled images"),
    ],
)
def test_refusals_change_nothing(words, message, colours, support, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nothing").mkdir()
    for name, side in (("empty", 256), ("mask", 256), ("small", 9), ("query", 9), ("truths/query", 9)):
        save(tmp_path / f"{name}.png", np.full((side, side), name != "empty", np.uint8))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    assert main(["--method", colours, "--query", "query.png", *words.split()]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_a_damaged_query_is_named_and_the_others_are_done(colours, support, tmp_path):
    whole = write_tiff(tmp_path / "cut.tif", scene(300, 300)[0].transpose(2, 0, 1))
    whole.write_bytes(whole.read_bytes()[:9000])
    with pytest.raises(UserError, match=r"(?s)cut\.tif cannot be used.*The other 1 masks"):
        predict([support], [whole, support[0]], tmp_path / "out", colours)
    assert [file.name for file in (tmp_path / "out").glob("*.*")] == ["support.png"]


@pytest.mark.parametrize("name", OURS)
def test_any_method_predicts_what_the_benchmark_counts(name, bench, monkeypatch):
    monkeypatch.setattr("protocols.episodes.sampler.draw_seed", lambda *_: 0)  # the seed that predict gives FPTrans
    (result,), job = bench.run(name, episodes=1), bench.job(name, episodes=1)
    (episode,), split = job.lists[0].episodes, job.fold.protocol.test.split
    trained = list(bench.out.glob(f"checkpoints/{name}/*/*/weights.safetensors"))
    options = {"checkpoint": trained[0]} if trained else {"settings": small(name)}
    others = job.fold.test_sampler.unlabelled(episode, result.model.unlabelled, "class")
    shots = [(split.files[each][0], split.mask(each, episode.class_id)) for each in episode.supports]
    found = Predictor(shots, name, unlabelled=[split.files[each][0] for each in others], **options)(
        split.image(episode.query)
    )
    truth = split.mask(episode.query, episode.class_id)
    assert [(found & (truth == label)).sum() for label in (1, 0)] == pytest.approx(list(result.counts[0][2:4]), abs=2)
