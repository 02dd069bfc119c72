import pytest
import torch
from torch.nn import functional

from methods.fptrans import pairwise_loss, partition
from tests.tools import build, episodes_of, random_batch


@pytest.mark.parametrize("share", [0.0, 0.04, 0.5, 1.0])
@pytest.mark.parametrize("first", [0.0, 0.5, 0.999])
def test_the_partition_against_a_loop(share, first):
    background = torch.rand(49) < share
    cells = background.nonzero()[:, 0].tolist()
    cells = sorted({*cells, *range(5)}) if len(cells) < 5 else cells

    def distance(a, b):
        return (a // 7 - b // 7) ** 2 + (a % 7 - b % 7) ** 2

    seeds = [cells[int(first * len(cells))]]
    while len(seeds) < 5:
        seeds.append(max(cells, key=lambda cell: min(distance(cell, seed) for seed in seeds)))
    expected = [[cell for cell in cells if min(seeds, key=lambda s: distance(cell, s)) == seed] for seed in seeds]
    assert [region.nonzero()[:, 0].tolist() for region in partition(background, torch.tensor(first))] == expected


def test_the_pairwise_loss_drops_background_pairs_and_ignored_cells():
    query, supports = torch.randn(1, 3, 8), torch.randn(1, 3, 8)
    logits = 10 * functional.cosine_similarity(supports[0, :, None], query[0], dim=-1)
    expected = functional.binary_cross_entropy_with_logits(logits[[0, 0, 1], [0, 1, 1]], torch.tensor([0.0, 1.0, 0.0]))
    found = pairwise_loss(query, supports, torch.tensor([[0, 1, 255]]), torch.tensor([[1, 0, 255]]))
    torch.testing.assert_close(found, expected)


def test_its_draws_follow_the_episodes_seed():
    method, (batch, _) = build("fptrans"), random_batch(1)
    first, again, other = (method.segment(episodes_of(method, *batch, seeds=[seed])).scores for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
