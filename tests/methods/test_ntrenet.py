"""NTRENet's memory of negatives, which is empty in the parity cases."""

import math

import pytest
import torch

from methods.ntrenet import NegativeMemory
from registry.method import Target
from tests.tools import build, episodes_of, random_batch


def test_the_memory_keeps_each_classes_newest_negatives():
    memory, lists = NegativeMemory(3, 4, persistent=True, capacity=7, drawn=7), [[], [], []]
    for _ in range(12):
        vectors, classes = torch.randn(6, 4), torch.randint(3, (6,))
        memory.add(vectors, classes)
        lists = [[*vectors[classes == index], *old][:7] for index, old in enumerate(lists)]
        anchor, positive = torch.randn(2, 1, 4)
        negatives = torch.cosine_similarity(anchor, torch.stack(lists[classes[0]]))
        expected = negatives.logsumexp(0) - torch.cosine_similarity(anchor, positive)[0]
        torch.testing.assert_close(memory.contrast(anchor, positive, classes[:1]), expected)


def test_a_long_memory_is_drawn_from_uniformly_and_without_replacement():
    """Of three negatives with cosines 1, 0 and −1, two are drawn."""
    memory, classes = NegativeMemory(1, 2, persistent=True, capacity=5, drawn=2), torch.zeros(3, dtype=torch.long)
    memory.add(torch.tensor([[2.0, 0], [0, 0], [-3, 0]]), classes)
    anchor, positive = torch.eye(2)[:, None]
    sums = torch.stack([memory.contrast(anchor, positive, classes[:1]) for _ in range(300)]).exp()
    counts = [int((sums - pair).abs().lt(1e-4).sum()) for pair in (math.e + 1, math.e + 1 / math.e, 1 + 1 / math.e)]
    assert sum(counts) == 300
    assert counts == pytest.approx([100] * 3, abs=30)


def test_the_memory_is_in_checkpoints_and_only_training_fills_it():
    method, (batch, truth) = build("ntrenet"), random_batch(2)
    method.segment(episodes_of(method, *batch))
    method.train().losses(method.segment(episodes_of(method, *batch)), Target(truth))
    assert method.state_dict()["memory.counts"].tolist() == [4] + [0] * 9
