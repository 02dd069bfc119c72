import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from protocols.benchmarks.isaid import ISaid, ISaid512
from protocols.benchmarks.pascal import Pascal
from protocols.data.images import read_image
from protocols.data.preparation import tile_origins
from protocols.episodes.protocol import Protocol
from protocols.prepare import main, prepare
from registry import UserError
from tests import layouts
from tests.tools import REAL, needs_real_data


def state(folder):
    return {file: (file.stat().st_mtime_ns, file.stat().st_ctime_ns) for file in folder.rglob("[!.]*")}


@pytest.fixture
def scenes(tmp_path):
    return layouts.write_isaid_scenes(tmp_path / "iSAID brut é")


def test_tiles_start_as_in_the_release():
    assert [tile_origins(length, 256, 206) for length in (100, 256, 462, 463, 700)] == [
        [0], [0], [0, 206], [0, 206, 207], [0, 206, 412, 444],
    ]  # fmt: skip


def test_isaid_scenes_become_the_tiles_with_a_large_object(scenes, tmp_path):
    before = state(scenes)
    protocol = Protocol("isaid-1shot", prepare("isaid", scenes, tmp_path / "tiles"), {})
    assert protocol.test.areas == {"P0003_0_256_244_500": {1: 3000}}
    whole = read_image(scenes / "val/images/part1/P0003.png")
    assert np.array_equal(protocol.test.split.image("P0003_0_256_244_500"), whole[:256, 244:])
    assert (protocol.train.split.labels("P0005_0_256_0_256")[100:] == 255).all()
    assert state(scenes) == before


def test_r2nets_tiles_all_hold_a_class_and_empty_ones_from_before_are_removed(scenes, tmp_path, monkeypatch):
    layouts.photo(scenes / "val/images/part1/P0003.png", labels := np.zeros((512, 1024), np.uint8))
    labels[0, 0] = 1
    layouts.save(next(scenes.glob("val/Semantic_masks/images/*")), labels)
    with monkeypatch.context() as patch:
        patch.setattr(ISaid512, "tile_area", 0)
        patch.setattr(ISaid512, "revision", 0)
        assert len(Protocol("isaid512-1shot", prepare("isaid512", scenes, tmp_path / "tiles"), {}).test.areas) == 2
    tiles = Protocol("isaid512-1shot", prepare("isaid512", scenes, tmp_path / "tiles"), {}).test
    assert tiles.areas == {"P0003_0_512_0_512": {1: 1}}


def test_a_stopped_preparation_is_refused_and_then_finished(scenes, tmp_path, monkeypatch):
    cut, to = ISaid._cut, tmp_path / "tiles"

    def failing(self, files, part, *rest):
        if part == "val":
            raise KeyboardInterrupt
        return cut(self, files, part, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(ISaid, "_cut", failing)
        assert main(["isaid", "--from", str(scenes), "--to", str(to)]) == 130
    with pytest.raises(UserError, match="only partly prepared"):
        _ = Protocol("isaid-1shot", to, {}).train
    done = state(to / "train")
    assert main(["isaid", "--from", str(scenes), "--to", str(to)]) == 0
    assert state(to / "train") == done != {}


def test_a_changed_scene_replaces_its_tiles_and_a_lost_tile_returns(scenes, tmp_path):
    to = prepare("isaid", scenes, tmp_path / "tiles")
    (to / "train/images/P0005_0_256_0_256.png").unlink()
    (mask,) = scenes.glob("val/Semantic_masks/images/*")
    layouts.save(mask, read_image(mask)[:, ::-1])
    protocol = Protocol("isaid-1shot", prepare("isaid", scenes, to), {})
    assert (list(protocol.test.areas), len(protocol.train.areas)) == (["P0003_0_256_0_256"], 1)


def test_deepglobe_keeps_the_tiles_whose_rarest_colour_is_common_enough(published):
    test = Protocol("pascal2deepglobe-1shot", published, {}).test
    tiles = {f"{n + 1}/{scene}_{n // 3}{n % 3}": {n + 1: 408 * 204} for n in range(6) for scene in (7, 8)}
    assert test.areas == tiles


def refusal(capsys, *argv):
    assert main(list(map(str, argv))) == 1
    return capsys.readouterr().err.rpartition("error: ")[2]


def test_refusals(scenes, tmp_path, capsys):
    to = tmp_path / "tiles"
    assert "never changed" in refusal(capsys, "isaid", "--from", scenes, "--to", scenes / "tiles")
    assert "already holds files" in refusal(capsys, "isaid", "--from", scenes, "--to", tmp_path)
    assert "no stable public address" in refusal(capsys, "isaid", "--download")
    assert "Did you mean 'pascal'" in refusal(capsys, "pascl", "--download")
    for name in ("deepglobe", "pascal", "fss1000"):
        assert "expected" in refusal(capsys, name, "--from", scenes, "--to", to)
    (scenes / "train/images/part1/P0005.png").unlink()
    assert "P0005_instance_color_RGB.png has no image" in refusal(capsys, "isaid", "--from", scenes, "--to", to)
    assert not to.exists()
    assert main(["isaid", "--from", str(scenes), "--to", str(to), "--skip-unpaired"]) == 0
    assert "holds isaid, not isaid512" in refusal(capsys, "isaid512", "--from", scenes, "--to", to, "--skip-unpaired")
    layouts.save(next(scenes.glob("val/Semantic_masks/images/*")), np.full((300, 500, 3), (1, 2, 3), np.uint8))
    assert "the colour 1,2,3" in refusal(capsys, "isaid", "--from", scenes, "--to", to, "--skip-unpaired")


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("name", "folder", "protocol"),
    [
        ("pascal", "pascal", "pascal"),
        ("coco", "coco", "coco"),
        ("xray", "xray", "pascal2xray"),
        ("fss1000", "FSS-1000", "pascal2fss1000"),
    ],
)
def test_other_data_sets_are_copied_or_unpacked_whole(name, folder, protocol, archived, published, tmp_path):
    raw = (
        Path(shutil.make_archive(tmp_path / "raw/archive", "zip", published / folder)).parent if archived else published
    )
    ready, original = (
        Protocol(f"{protocol}-1shot", each, {}) for each in (prepare(name, raw, tmp_path / "to"), published)
    )
    assert ready.test.hash == original.test.hash
    assert name not in ("pascal", "coco") or ready.train.hash == original.train.hash


def test_only_the_archives_that_add_something_are_unpacked_and_none_is_removed(published, tmp_path):
    raw = tmp_path / "to/.downloads"
    shutil.copytree(published / "coco/annotations", raw / "annotations")
    for name, folder in (("val", "coco/val2014"), ("labels", "coco/annotations"), ("unrelated", "xray")):
        shutil.make_archive(raw / name, "zip", published, folder)
    to = prepare("coco", raw, tmp_path / "to")
    assert sorted(file.relative_to(to).as_posix() for file in to.glob("[!.]*/*"))[-1] == "coco/val2014"
    assert not (to / "coco/annotations").exists()
    assert len(list(raw.glob("*.zip"))) == 3


@pytest.fixture
def server(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{serving.server_port}", asked
        serving.shutdown()


def test_a_download_is_checked_unpacked_and_not_repeated(server, published, tmp_path, monkeypatch, capsys):
    (address, asked), to = server, tmp_path / "pascal"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    archives = [
        Path(shutil.make_archive(tmp_path / "served" / name, kind, published / "pascal", name))
        for name, kind in (("VOCdevkit", "tar"), ("benchmark_RELEASE", "gztar"))
    ]
    sums = {f"{address}/{file.name}": hashlib.md5(file.read_bytes()).hexdigest() for file in archives}
    monkeypatch.setattr(Pascal, "downloads", sums)
    assert "404" in refusal(capsys, "pascal", "--mirror", f"{address}/elsewhere", "--to", to)
    whole = archives[1].read_bytes()
    archives[1].write_bytes(whole[:-9])
    assert "its checksum is wrong" in refusal(capsys, "pascal", "--download", "--to", to)
    archives[1].write_bytes(whole)
    asked.clear()
    for _ in range(2):
        assert main(["pascal", "--download", "--to", str(to)]) == 0
    assert asked == ["/benchmark_RELEASE.tar.gz"]
    assert Protocol("pascal-1shot", to, {}).train.hash == Protocol("pascal-1shot", published, {}).train.hash


@needs_real_data
def test_real_scenes(tmp_path):
    tiles = {file.name for file in prepare("deepglobe", REAL, tmp_path / "deepglobe").rglob("*.jpg")}
    assert [sum(tile.startswith(f"{scene}_") for tile in tiles) for scene in (104113, 19627, 855)] == [7, 6, 4]
    with pytest.raises(UserError, match=r"P0002_instance_color_RGB\.png has no image"):
        prepare("isaid", REAL / "isaid-scenes", tmp_path / "isaid")
    ready = prepare("isaid", REAL / "isaid-scenes", tmp_path / "isaid", skip_unpaired=True)
    assert {label for areas in Protocol("isaid-1shot", ready, {}).test.areas.values() for label in areas} == {2, 8, 9}
