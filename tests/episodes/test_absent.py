"""Protocols in which half of the queries lack the class."""

import json
import shutil

import numpy as np
import pytest

from protocols.episodes.protocol import Protocol
from protocols.export import export
from protocols.run import run
from protocols.score import score
from registry import UserError
from registry.examples import extreme_indices
from registry.metrics import Counts, bootstrap_false_positive_share, false_positive_share
from reports.compare import compare
from reports.tables import write_tables
from tests.layouts import photo, save, square
from tests.results import result
from tests.tools import read_csv

ABSENT = "isaid-1shot-absent"


def fold_of(name, data, **options):
    return Protocol(str(name), data, {}, **options).fold(0)


def test_each_pair_is_a_usual_episode_and_its_twin_without_the_class(tiles):
    fold = fold_of("isaid-2shot-absent", tiles)
    episodes, split = fold.episodes(3, 80).episodes, fold.protocol.test.split
    holds = [bool((split.mask(each.query, each.class_id) == 1).any()) for each in episodes]
    present = tuple(each for each, held in zip(episodes, holds, strict=True) if held)
    assert present == fold_of("isaid-2shot", tiles).episodes(3, 40).episodes
    assert holds[::2] == [not held for held in holds[1::2]]
    assert 10 < sum(holds[::2]) < 30
    assert [each._replace(query="") for each in episodes[::2]] == [each._replace(query="") for each in episodes[1::2]]
    for name in ("isaid-2shot-bbox-absent", "isaid-2shot-absent-bbox"):
        weak = fold_of(name, tiles)
        assert (weak.protocol.name, weak.episodes(3, 10).episodes) == ("isaid-2shot-bbox-absent", episodes[:10])
    assert fold.episodes(4, 10).episodes != episodes[:10]
    with pytest.raises(UserError, match="even --episodes, not 7"):
        fold.episodes(0, 7)


@pytest.mark.parametrize("source", ["class", "split"])
def test_the_number_of_unlabelled_images_gives_nothing_away(source, tiles):
    fold = fold_of(ABSENT, tiles)
    counts = [len(fold.test_sampler.unlabelled(each, 500, source)) for each in fold.episodes(0, 20).episodes]
    assert counts[::2] == counts[1::2]


def test_own_data_needs_a_scorable_image_without_the_class(tmp_path):
    def add(name, labels):
        photo(tmp_path / f"images/{name}.png", labels)
        save(tmp_path / f"masks/{name}.png", labels)

    for name in "abc":
        add(name, square(1))
    add("void", np.full_like(square(1), 255))
    add("copy", square(0))
    shutil.copy(tmp_path / "images/a.png", tmp_path / "images/copy.png")
    text = "test: {images: images, masks: masks}\nclasses: {0: background, 1: pond, 255: ignore}\n"
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(UserError, match="every labelled image holds pond"):
        fold_of(tmp_path / "own.yaml-absent", tmp_path).episodes(0, 2)
    add("empty", square(0))
    episodes = fold_of(tmp_path / "own.yaml-2shot-absent", tmp_path).episodes(0, 6).episodes
    assert sorted(each.query for each in episodes) == ["a", "b", "c", "empty", "empty", "empty"]


def test_validation_queries_are_not_trained_on(tiles):
    fold = fold_of(ABSENT, tiles, validate=True)
    assert fold.training_images == fold_of("isaid-1shot", tiles, validate=True).training_images
    assert {each.query for each in fold.episodes(0, 100).episodes}.isdisjoint(fold.training_images)


def test_a_target_free_query_that_training_would_see(bench, tmp_path):
    bench.data = shutil.copytree(bench.data, tmp_path / "tiles")
    job = bench.job("agmtr", protocol=ABSENT)
    query = next(each.query for each in job.lists[0].episodes if each.query not in job.fold.test_pools.queries)
    shutil.copy(bench.data / f"val/images/{query}.png", bench.data / "train/images/P0007.png")
    with pytest.raises(UserError, match=f"Training would see 1 of the target-free queries .*{query}"):
        bench.job("agmtr", protocol=ABSENT)
    skipping = bench.job("agmtr", {"protocol.seen": "skip"}, protocol=ABSENT)
    assert query not in {each.query for each in skipping.lists[0].episodes}
    assert next(skipping.stage_checkpoints()).weights == next(bench.job("agmtr").stage_checkpoints()).weights


@pytest.mark.parametrize("rules", [{}, {"protocol.checkpoint": "best"}], ids=str)
def test_the_training_is_the_usual_protocols(rules, bench):
    usual, absent = (bench.job("agmtr", rules, protocol=name) for name in ("isaid-1shot", ABSENT))
    assert next(absent.stage_checkpoints()).weights == next(usual.stage_checkpoints()).weights
    assert absent.validation_list.hash == usual.lists[0].hash


def test_a_run_is_paired_with_the_usual_one_and_has_its_own_table(bench):
    (usual,), (absent,) = bench.run("proto", episodes=6), bench.run("proto", protocol=ABSENT)
    assert tuple(row for row in absent.counts if not row.target_free) == usual.counts
    marked = sum(row.false_positive for row in absent.counts if row.target_free)
    share = 100 * marked / (6 * (72 * 80 - 5))
    assert [row["false_positive_share"] for row in read_csv(bench.out / "results.csv")] == ["", f"{share:.4f}"]
    assert read_csv(bench.out / "tables/isaid-absent.csv")[0]["1-shot FP Fold-0"] == f"{share:.2f}"
    assert "FP" not in (bench.out / "tables/isaid.csv").read_text("utf-8")
    study = bench.out.parent / "mine.yaml"
    study.write_text("title: Mine\nmethod: proto\nbenchmarks: [isaid]\nheaders: [Row]\nrows:\n- cells: [plain]\n")
    assert run(protocols=ABSENT, study=str(study), **bench.options("proto", {"train.steps": ..., "train.batch": ...}))
    assert read_csv(bench.out / "tables/study-mine-absent.csv")[0]["FP, fold 0"] == f"{share:.2f}"


def test_outside_masks_are_scored_and_compared(bench, tmp_path):
    shared = {"data": bench.data, "folds": [0], "episodes": 12}
    entries = json.loads(export(ABSENT, tmp_path / "export", **shared).read_text())["episodes"]
    for one, other in zip(entries[::2], entries[1::2], strict=True):
        assert {key for key in one if one[key] != other[key]} == {"query", "prediction"}
    job, areas = bench.job("proto", protocol=ABSENT), {}
    for entry, episode in zip(entries, job.lists[0].episodes, strict=True):
        truth = job.fold.protocol.test.split.mask(episode.query, episode.class_id) == 1
        areas.setdefault(episode.class_id, []).append(truth.sum())
        save(tmp_path / "right" / entry["prediction"], truth.astype(np.uint8))
        save(tmp_path / "eager" / entry["prediction"], (truth | ~truth.any()).astype(np.uint8))
    right, eager = (score(ABSENT, tmp_path / name, name, out=bench.out, **shared)[0] for name in ("right", "eager"))
    assert (right.scores.miou, right.false_positive_share, eager.false_positive_share) == (100, 0, 100)
    ious = [100 * sum(each) / (sum(each) + len(each) / 2 * (72 * 80 - 5)) for each in areas.values()]
    assert eager.scores.miou == pytest.approx(np.mean(ious))
    (table,) = compare(bench.out, "right", "eager").tables
    cells = dict(zip((column.title for column in table.columns), table.cells(table.lines[0]), strict=True))
    assert (cells["FP, A − B"].text, cells["FP, A − B"].bounds) == ("-100.00", ("-100.00", "-100.00"))


def test_the_false_positive_share_pools_the_pixels_of_target_free_queries():
    counts = (Counts(1, "a", 5, 90, 5, 0), Counts(1, "b", 0, 10, 0, 90), Counts(2, "c", 0, 0, 0, 300))
    assert false_positive_share(counts) == 2.5
    resamples = bootstrap_false_positive_share(counts, "")
    assert (resamples.min(), np.median(resamples), resamples.max()) == (0, 2.5, 10)
    assert extreme_indices(counts, absent=True) == ([0], [0])


def test_no_published_score_is_quoted(tmp_path):
    for fold in range(3):
        result(40, fold, protocol={"name": ABSENT}).save(tmp_path / f"results/{fold}.json")
    (table,) = write_tables(tmp_path, published=True).tables
    assert (table.name, [line.measured for line in table.lines]) == ("isaid-absent", [True])
    assert "half of the queries lacking the class" in table.caption
