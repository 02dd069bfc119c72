"""Nothing that a model was trained on, or is asked about, may reach it in a test."""

import shutil

import pytest
from PIL import Image

from protocols import checkpoints
from protocols.benchmarks.class_names import name_forms
from protocols.benchmarks.custom.scene_split import scenes_of
from protocols.checkpoints import CheckpointMeta
from protocols.episodes.protocol import Protocol
from registry import UserError
from tests.layouts import lines, photo, save, square
from tests.tools import read_csv

FOLDERS = "images: images\nmasks: masks\n"
SCORING = {"train.steps": ..., "train.batch": ...}


def write_images(root, names, text=""):
    """Each image holds a square of one of three classes, and a strip of the next."""
    for number, name in enumerate(names):
        labels = square(number % 3 + 1)
        labels[54:] = (number + 1) % 3 + 1
        photo(root / f"images/{name}.png", labels)
        save(root / f"masks/{name}.png", labels)
    return lines(root / "data.yaml", [FOLDERS, text])


def test_a_checkpoint_is_refused_on_its_classes_in_another_data_set(bench, tmp_path):
    bench.run("baseline")
    file = write_images(tmp_path, range(18), "classes: [Harbour, airplanes, ship]\nfolds: 1")
    scoring = {"protocol": file, "checkpoint": str(*bench.checkpoints())}
    with pytest.raises(UserError, match=r"trained on classes that .* tests: Harbour, airplanes\..*seen=skip"):
        bench.run("baseline", SCORING, **scoring)
    (result,) = bench.run("baseline", SCORING | {"protocol.seen": "skip"}, **scoring)
    assert {row.class_id for row in result.counts} == {3}
    (row,) = read_csv(bench.out / "tables/data-seen_skip.csv")
    assert ("Partial" in row["Notes"], "seen=skip" in row["Measured"]) == (True, True)
    assert len(bench.run("baseline", SCORING | {"protocol.seen": "allow"}, **scoring)[0].scores.class_iou) == 3


@pytest.mark.parametrize(("one", "many"), [("bus", "Buses"), ("bench", "benches"), ("ferry", "ferries")])
def test_a_plural_is_the_same_class(one, many):
    assert name_forms(one) & name_forms(many)
    assert not name_forms(one) & name_forms("bridges")


def test_the_published_cross_domain_protocols_take_their_sources_checkpoint(bench, published):
    (trained,) = bench.run("baseline", protocol="pascal2fss1000-1shot", data=published)
    scoring = {"data": published, "checkpoint": str(*bench.checkpoints())}
    assert bench.run("baseline", SCORING, "pascal2fss1000-1shot", **scoring)[0].counts == trained.counts


def test_a_checkpoint_is_refused_on_its_training_images(bench, tmp_path):
    file = write_images(tmp_path, range(48))
    (trained,), seen = bench.run("baseline", protocol=file), set(Protocol(str(file), tmp_path, {}).train.areas)
    (weights,) = bench.checkpoints()
    old = CheckpointMeta.of(weights).model_copy(update={"seen_images": None})
    checkpoints.save(tmp_path / "old.safetensors", checkpoints.read_tensors(weights), old)

    def scored(checkpoint, **rules):
        return bench.run("baseline", SCORING | rules, file, checkpoint=str(checkpoint))[0]

    assert scored(weights).counts == scored(tmp_path / "old.safetensors").counts == trained.counts
    lines(file, [FOLDERS, "split_seed: 1"])
    with pytest.raises(UserError, match=r"trained on \d of the images that .* tests.*seen=skip"):
        scored(weights)
    with pytest.raises(UserError, match="too old to list its images"):
        scored(tmp_path / "old.safetensors")
    job = bench.job("baseline", SCORING | {"protocol.seen": "skip"}, file, checkpoint=str(weights))
    assert seen.isdisjoint(name for each in job.lists[0].episodes for name in (each.query, *each.supports))
    assert seen.isdisjoint(row.query for row in scored(weights, **{"protocol.seen": "skip"}).counts)


def test_an_episode_holds_no_image_twice(tmp_path):
    file = write_images(tmp_path, range(12), "test_share: 1")
    for original in list(tmp_path.glob("*/*.png")):
        Image.open(original).save(original.with_name(f"{original.stem} - Copy.bmp"))
    fold = Protocol(f"{file}-2shot", tmp_path, {}).fold(0)
    for episode in fold.episodes(0, 50).episodes:
        names = [episode.query, *episode.supports, *fold.test_sampler.unlabelled(episode, 5, "class")]
        assert sorted(int(name.split()[0]) for name in names) == [0, 3, 6, 9]
    with pytest.raises(UserError, match=r"needs 5 .*copies apart.*at most 3 shots"):
        _ = Protocol(f"{file}-4shot", tmp_path, {}).fold(0).test_sampler


def test_training_leaves_out_copies_of_test_images_unless_the_splits_are_much_the_same(bench, tmp_path, capsys):
    data = shutil.copytree(bench.data, tmp_path / "data")
    Image.open(data / "val/images/P0000.png").save(data / "train/images/P0009.png", compress_level=0)
    fold = Protocol("isaid-1shot", data, {}).fold(0)
    assert fold.protocol.train.areas.keys() - fold.training_images == {"P0009"}
    assert "P0009" not in fold.train_sampler_for(None).names
    assert "as copies of test images: 1" in capsys.readouterr().err
    for file in sorted(data.glob("val/images/*"))[:40]:
        shutil.copy(file, data / "train/images")
    with pytest.raises(UserError, match=r"Training would see a test image.*share 40 images"):
        Protocol("isaid-1shot", data, {}).fold(0).train_sampler_for(None)


@pytest.mark.parametrize(
    ("name", "scene"),
    [
        ("P1156_2472_2728_206_462", "P1156"),
        ("ships/2_10_0_512_512_1024.png", "2_10"),
        ("P0003__1__0___924", "P0003"),
        ("P0003__0.5__824___0", "P0003"),
        ("north/tile_0_256_0_256", "north/tile"),
        ("a1_jpg.rf.0f3a9c.jpg", "a1_jpg"),
        ("104113_25", "104113"),
        ("camera_2020_01_05_12", None),
        ("2007_000032", None),
    ],
)
def test_a_tiles_name_shows_its_scene(name, scene):
    assert scenes_of([name]).get(name) == scene


@pytest.mark.parametrize(
    ("pattern", "key"), [("P{}_{}_900_0_256", ""), ("site{}-{}", "scene: '^(.*)-'"), ("{}/{}", "scene: folder")]
)
def test_a_scene_stays_on_one_side_and_out_of_its_querys_episode(pattern, key, tmp_path):
    scenes = {pattern.format(number // 6, number): number // 6 for number in range(36)}
    protocol = Protocol(str(write_images(tmp_path, scenes, key)), tmp_path, {"scenes": "different"})
    train, test = ({scenes[name] for name in index.areas} for index in (protocol.train, protocol.test))
    assert (len(train), len(test), train & test) == (3, 3, set())
    assert all(scenes[each.query] != scenes[each.supports[0]] for each in protocol.fold(0).episodes(0, 30).episodes)


def test_the_scene_rule_is_refused_where_no_scene_is_known(tmp_path, published):
    for name, data in ((str(write_images(tmp_path, range(12))), tmp_path), ("pascal-1shot", published)):
        with pytest.raises(UserError, match="scenes=different has nothing to go by"):
            _ = Protocol(name, data, {"scenes": "different"}).fold(0).test_sampler
