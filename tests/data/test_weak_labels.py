import cv2
import numpy as np
import pytest

from protocols.data.weak_labels import _longest_paths, bezier, boxes, scribble
from protocols.pipeline import loader
from tests.tools import read_csv


def test_boxes_by_hand():
    target = np.zeros((6, 8), np.uint8)
    target[[0, 1, 4], [0, 1, 7]] = 1
    expected = np.zeros_like(target)
    expected[:3, :3] = expected[4:, 7] = 1
    assert boxes(target).tolist() == expected.tolist()


def test_the_curve_is_de_casteljaus():
    controls = np.random.RandomState(0).rand(900, 2) * 500
    points, time = controls, 333 / 999
    while len(points) > 1:
        points = (1 - time) * points[:-1] + time * points[1:]
    assert bezier(controls)[[0, 333, -1]] == pytest.approx(np.array([controls[0], points[0], controls[-1]]))


def test_paths_skip_branches_and_specks_and_open_cycles():
    axis = np.zeros((12, 12), bool)
    axis[1, :9] = axis[2:4, 4] = axis[6, :3] = True
    axis[8, 7:11] = axis[11, 7:11] = axis[8:, 7] = axis[8:, 10] = True
    line, ring = _longest_paths(axis)
    assert sorted(line.tolist()) == [[x, 1] for x in range(9)]
    assert len(ring) == 12


def test_a_bar_gets_a_stroke_of_20_pixels_along_its_middle():
    target = np.zeros((200, 400), np.uint8)
    target[70:131, 20:380] = 1
    rows = np.flatnonzero(scribble(target, 0)[:, 200])
    assert len(rows) == 20
    assert rows.mean() == pytest.approx(100, abs=1)


def test_a_speck_gets_a_square_about_its_innermost_pixel():
    target = np.zeros((64, 64), np.uint8)
    target[30, 40] = 1
    assert cv2.boundingRect(scribble(target, 0)) == (31, 21, 20, 20)


@pytest.mark.parametrize("seed", range(12))
def test_any_mask_gets_a_repeatable_scribble_that_touches_it(seed):
    noise = cv2.GaussianBlur(np.random.RandomState(seed).rand(96, 80), (0, 0), 1 + seed)
    target = (noise >= np.quantile(noise, [0, 0.5, 0.95][seed % 3])).astype(np.uint8)
    strokes = scribble(target, seed)
    assert (strokes & target).any()
    assert np.array_equal(strokes, scribble(target, seed))


def test_weak_protocols_keep_the_model_the_episodes_and_the_queries_labels(bench, monkeypatch):
    masks, load = {}, loader.Loader.load

    def watched(loader, use):
        loaded = load(loader, use)
        masks.setdefault((loader.training, loader.supports), []).append((loaded.mask == 255).any())
        return loaded

    monkeypatch.setattr(loader.Loader, "load", watched)
    results = bench.run("baseline", protocol=["isaid-1shot-scribble", "isaid-1shot-bbox", "isaid-1shot"])
    assert len(bench.checkpoints()) == len(list(bench.out.glob("episodes/*"))) == 1
    assert {key: any(void) for key, void in masks.items()} == {
        (True, "dense"): True, (False, "dense"): True, (False, "scribble"): False, (False, "bbox"): False,
    }  # fmt: skip
    assert len({tuple(row.true_positive + row.false_negative for row in each.counts) for each in results}) == 1
    assert len({each.counts for each in results}) == 3
    labels = [row["Method"].partition(",")[0] for row in read_csv(bench.out / "tables/isaid.csv")]
    assert labels == ["Baseline (bbox", "Baseline (depth=2", "Baseline (scribble"]
