import numpy as np
import pytest
import torch

from protocols.evaluation.evaluator import count
from registry.frame import Frame
from registry.metrics import Counts, bootstrap_interval, score
from reports.tabular.estimates import Estimate


def test_counts_are_pooled_for_each_class_before_dividing():
    scores = score([Counts(1, "a", 90, 10, 0, 100), Counts(1, "b", 0, 5, 5, 190), Counts(4, "c", 20, 20, 40, 120)])
    assert scores.class_iou == pytest.approx({1: 100 * 90 / 110, 4: 25})  # the mean of class 1's episodes would be 45
    assert scores.miou == pytest.approx((100 * 90 / 110 + 25) / 2)
    assert scores.fb_iou == pytest.approx(50 * (110 / 190 + 410 / 490))
    assert scores.class_episodes == {1: 2, 4: 1}


def test_counts_beyond_32_bits():
    assert score([Counts(1, str(n), 2**30, 2**30, 0, 0) for n in range(8)]).miou == 50


def test_ignored_pixels_count_nowhere():
    mask = np.array([[1, 1, 0, 255], [1, 0, 0, 255], [0, 0, 0, 0], [1, 255, 0, 0]], np.uint8)
    target = torch.tensor([[1.0] * 4, [1.0] * 4, [-1.0] * 4, [-1.0] * 4])
    assert count(torch.stack([-target, target])[None], [mask], Frame(4))[0].tolist() == [3, 3, 1, 6]


def test_scores_are_resized_to_the_original_size_before_they_are_compared():
    scores = torch.tensor([[[0.0, 0.0]], [[3.0, -1.0]]])  # the margin crosses zero three quarters of the way across
    mask = np.zeros((3, 10), np.uint8)
    mask[:, :5] = 1
    assert count(scores[None], [mask], Frame(32))[0].tolist() == [15, 6, 0, 9]
    assert count(scores[None], [mask], Frame(32), score_size=20)[0].tolist() == [200, 100, 0, 100]


def test_a_tie_is_background():
    assert count(torch.zeros(1, 2, 2, 2), [np.ones((2, 2), np.uint8)], Frame(2))[0].tolist() == [0, 0, 4, 0]


def draw(random, queries):
    quality = random.beta(2, 3, queries)
    return [Counts(n % 3, f"q{n}", round(1000 * q), 0, 1000 - round(1000 * q), 0) for n, q in enumerate(quality)]


def test_the_interval_matches_the_normal_approximation_and_ignores_order():
    counts = draw(np.random.RandomState(0), 600)
    scores = score(counts)
    assert scores.interval == pytest.approx(scores.miou + np.array([-1.96, 1.96]) * 20 / 600**0.5, abs=0.2)  # σ = 20
    assert score(counts[::-1]) == scores


def test_repeating_a_query_does_not_narrow_the_interval():
    counts = draw(np.random.RandomState(1), 90)
    assert score(counts * 10).interval == pytest.approx(score(counts).interval)


def test_a_resample_that_draws_no_image_does_not_count_as_zero():
    assert score([Counts(1, "a", 30, 70, 0, 0)]).interval == (30, 30)


def test_a_stored_interval_is_the_one_that_tables_compute(bench):
    (result,) = bench.run("proto")
    assert bootstrap_interval(Estimate.of_miou(result).resamples) == result.scores.interval
