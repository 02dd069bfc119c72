"""Deep and many-band images in a user's protocol."""

import numpy as np
import pytest

from protocols.data.rasters import Reading, opened
from protocols.data.splits import Index, Split
from protocols.episodes.protocol import Protocol
from registry import UserError
from tests.data.test_annotations import WALL, labelme
from tests.layouts import SHAPE, lines, photo, save, square
from tests.tools import write_tiff


def protocol(root, keys=""):
    sections = [f"{part}: {{images: {part}, masks: {part} masks}}" for part in ("train", "test")]
    return Protocol(str(lines(root / "mine.yaml", [*sections, keys])), root, {})


def write(root, **images):
    for part, samples in images.items():
        (root / part).mkdir(exist_ok=True)
        save(root / f"{part} masks/a.png", square(1))
        if samples.ndim == 2:
            save(root / f"{part}/a.png", samples)
        else:
            write_tiff(root / f"{part}/a.tif", samples, photometric="MINISBLACK", nodata=0)
    return root


def halves(left, right, bands=()):
    return np.broadcast_to(np.repeat(np.uint16([left, right]), SHAPE[1] // 2), (*bands, *SHAPE)).copy()


@pytest.mark.parametrize("bands", [(), (3,)])
def test_all_images_share_one_stretch_which_is_part_of_the_identity(bands, tmp_path):
    own = protocol(write(tmp_path, train=halves(1000, 2000, bands), test=halves(2000, 6000, bands)))
    assert [index.split.image("a")[0, [0, -1], 0].tolist() for index in (own.train, own.test)] == [[0, 51], [51, 255]]
    fixed = protocol(tmp_path, "range: [0, 4000]")
    assert fixed.train.split.image("a")[0, [0, -1], 0].tolist() == [64, 128]
    hashes = own.train.hash, fixed.train.hash
    write(tmp_path, test=halves(2000, 9000, bands))
    changed = protocol(tmp_path)
    assert len({*hashes, changed.train.hash}) == 3
    assert protocol(tmp_path, "range: [0, 4000]").train.hash == hashes[1]
    assert own.train.pixels == fixed.train.pixels == changed.train.pixels  # by which leaks are found


def test_a_method_trains_and_is_scored_on_deep_images_with_shapes(bench, tmp_path):
    for number in range(8):
        save(tmp_path / f"deep/{number}.png", np.random.RandomState(number).randint(0, 4000, SHAPE).astype(np.uint16))
        labelme(tmp_path / f"deep/{number}.json", [("ab"[number % 2], WALL)])
    (result,) = bench.run("baseline", protocol=lines(tmp_path / "deep.yaml", ["images: deep", "annotations: deep"]))
    assert (result.protocol.classes, result.model.train_images, len(result.counts)) == ({1: "a"}, 4, 12)


def test_no_data_is_black_and_takes_no_part(tmp_path):
    own = protocol(write(tmp_path, train=halves(0, 3000, [1]), test=halves(1000, 6000, [1])))
    assert own.train.split.image("a")[0, [0, -1], 0].tolist() == [0, 102]


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_many_bands_are_read_as_predict_reads_them(kind, tmp_path):
    samples = np.random.RandomState(0).randint(1, 250, (4, *SHAPE)).astype(kind)
    with pytest.raises(UserError, match=r"a\.tif has 4 bands.*'bands: \[RED, GREEN, BLUE\]'"):
        _ = protocol(write(tmp_path, train=samples, test=samples)).test
    own = protocol(tmp_path, "bands: [4, 2, 1]").test
    with opened(tmp_path / "test/a.tif", Reading(bands=(4, 2, 1))) as raster:
        assert np.array_equal(own.split.image("a"), raster.read(raster.whole)[0])
    assert own.areas == {"a": {1: 2500}}
    assert own.hash != protocol(tmp_path, "bands: 2").test.hash


def test_plain_images_keep_their_hashes(tmp_path):
    photo(write(tmp_path, train=halves(1, 999, [3]), test=square(1)) / "test/a.png", square(1))
    own = protocol(tmp_path).test
    plain = Index.of(Split("own", tmp_path, own.split.files, own.split.classes, {}))
    assert (own.hash, own.pixels) == (plain.hash, plain.pixels)
    swapped = protocol(tmp_path, "bands: [3, 2, 1]").test
    assert np.array_equal(swapped.split.image("a"), plain.split.image("a")[..., ::-1])
    assert (swapped.hash != plain.hash, swapped.pixels) == (True, plain.pixels)
