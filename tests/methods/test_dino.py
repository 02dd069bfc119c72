import math

import pytest
import torch

from methods.dino import (
    BACKWARD_SHARPNESS,
    FORWARD_SHARPNESS,
    LEAST_CLAIM,
    PRESENT,
    UNSEEN_BACKGROUND,
    claims,
    cluster,
    soft_nearest,
)
from methods.layers.matching import unit
from methods.layers.vit import ViT
from registry.method import Episodes
from tests.tools import build, episodes_of, random_batch, scenes

GRID = 4  # of the small encoder
RED, GREEN, BLUE = torch.eye(3)


def painted(*columns):
    """The features of an image whose columns of cells have those colours, which serve as their vectors too."""
    cells = torch.stack(columns).repeat(GRID, 1)[None]
    return {"cells": cells, "colours": cells}


def striped(*labels):
    """The mask whose columns of cells have those labels."""
    return torch.tensor(labels, dtype=torch.uint8).repeat_interleave(16).expand(1, 64, 64)


def stacked(method, supports):
    rows = [method.as_support(*support) for support in supports]
    return {name: torch.stack([row[name] for row in rows], dim=1) for name in rows[0]}


def margins(method, query, *supports):
    scores = method.segment(Episodes(method.as_query(query), stacked(method, supports))).scores[0]
    return scores[1] - scores[0]


def test_clusters_are_a_regions_parts_with_their_areas():
    cells, weights = torch.stack([RED, RED, BLUE, GREEN])[None], torch.tensor([[1, 0.5, 0, 1]])
    prototypes, shares = cluster(cells, weights, 2)
    torch.testing.assert_close(prototypes[0], torch.stack([RED, GREEN]))
    torch.testing.assert_close(shares[0], torch.tensor([0.6, 0.4]))


def test_a_region_smaller_than_a_cell_is_that_cell_and_an_empty_one_is_zero():
    cells = torch.stack([RED, GREEN, BLUE]).expand(2, 3, 3)
    prototypes, shares = cluster(cells, torch.tensor([[0, 0, 1 / 196], [0, 0, 0]]), 4)
    torch.testing.assert_close(prototypes, torch.stack([BLUE, torch.zeros(3)])[:, None].expand(2, 4, 3))
    assert shares.tolist() == [[0.25] * 4, [0] * 4]


def test_the_soft_nearest_prototype_is_weighed_by_its_share():
    similarity, shares = torch.tensor([[[0.5, 1], [0.5, -1], [1, 1]]]), torch.tensor([[0.25, 0.75, 0]])
    expected = torch.tensor([[0.5, 1 + math.log(0.25) / FORWARD_SHARPNESS]])
    torch.testing.assert_close(soft_nearest(similarity, shares), expected)


def test_each_prototype_divides_its_share_among_its_best_matches():
    thrice = math.log(3) / BACKWARD_SHARPNESS
    similarity, shares = torch.tensor([[[1, 0, 0, 0], [0, 0.5, 0.5 + thrice, 0]]]), torch.tensor([[0.2, 0.8]])
    torch.testing.assert_close(claims(similarity, shares), 4 * torch.tensor([[0.2, 0.2, 0.6, 0]]))


@pytest.mark.parametrize(("rest", "rival"), [(0, [0, 1, 0, 0]), (255, [UNSEEN_BACKGROUND] * 4)])
def test_evidence_by_hand_with_and_without_a_background(rest, rival):
    method = build("dino", backward=0.1)
    supports = stacked(method, [(painted(RED, GREEN, BLUE, BLUE), striped(1, rest, 255, 255))])
    found = method.evidence(painted(RED, GREEN, BLUE, BLUE)["cells"], supports)
    target = torch.tensor([1.0, 0, 0, 0])
    torch.testing.assert_close(found[0, :GRID], target - torch.tensor(rival) + 0.1 * (4 * target + LEAST_CLAIM).log())


def test_affinity_against_a_loop():
    method = build("dino", feature_affinity=2, colour_affinity=3, reach=0.5)
    cells, colours = unit(torch.randn(GRID**2, 5)), torch.rand(GRID**2, 3)
    expected = torch.zeros(GRID**2, GRID**2)
    for one in range(GRID**2):
        for other in range(GRID**2):
            apart = math.dist(divmod(one, GRID), divmod(other, GRID)) / (0.5 * GRID)
            likeness = 2 * cells[one] @ cells[other] - 3 * math.dist(colours[one], colours[other])
            expected[one, other] = math.exp(likeness - apart**2 / 2)
    found = method.as_query({"cells": cells[None], "colours": colours[None]})["affinity"][0]
    torch.testing.assert_close(found, (expected / expected.sum(dim=1, keepdim=True)).half())


def test_self_support_recovers_a_cell_that_looks_like_the_best_one():
    method = build("dino", self_target=0.5, self_background=0.2, threshold=0.1)
    cells, evidence = torch.stack([RED, RED, GREEN])[None], torch.tensor([[1, -0.1, -3]])
    torch.testing.assert_close(method.refine(evidence, cells, torch.eye(3)[None]), torch.tensor([[1.4, 0.3, -3.3]]))


def test_half_of_the_evidence_is_spread_once_and_half_twice():
    method = build("dino", self_target=0, self_background=0, threshold=0)
    affinity = torch.tensor([[[1, 0], [0.5, 0.5]]])
    found = method.refine(torch.tensor([[1.0, 0]]), torch.stack([RED, GREEN])[None], affinity)
    torch.testing.assert_close(found, torch.tensor([[1, (0.5 + 0.75) / 2]]))


@pytest.mark.parametrize(("evidence", "loss"), [(PRESENT + 0.1, 0.0), (PRESENT - 0.1, 0.2)])
def test_doubt_lowers_only_a_query_without_convincing_cells(evidence, loss):
    arguments = torch.full((1, 2), evidence), torch.stack([RED, GREEN])[None], torch.eye(2)[None]
    trusting, doubting = (build("dino", doubt=doubt).refine(*arguments) for doubt in (0, 2))
    torch.testing.assert_close(trusting - doubting, torch.full((1, 2), loss))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ((GREEN, BLUE, GREEN, RED), [False, False, False, True]),
        ((GREEN, GREEN, GREEN, GREEN), [False] * 4),
        ((RED, RED, RED, RED), [True] * 4),
    ],
)
def test_the_target_is_found_wherever_it_lies_and_only_if_it_is_there(query, expected):
    found = margins(build("dino"), painted(*query), (painted(RED, GREEN, GREEN, BLUE), striped(1, 0, 0, 0)))
    assert (found > 0).tolist() == [expected] * GRID


def test_the_order_of_shots_and_repeating_them_change_nothing():
    method, query = build("dino"), painted(RED, GREEN, BLUE, BLUE)
    first = painted(RED, GREEN, GREEN, GREEN), striped(1, 0, 0, 0)
    second = painted(BLUE, BLUE, RED, RED), striped(1, 1, 1, 1)
    expected = margins(method, query, first, second)
    assert (expected[0] > 0).tolist() == [True, False, True, True]
    torch.testing.assert_close(margins(method, query, *[second, first] * 50), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("depth", "early"), [(1, 1), (2, 1), (4, 3)])
def test_a_cosine_mixes_those_of_two_blocks(depth, early):
    method, images = build("dino", depth=depth, early_weight=0.3), scenes(1)[0]
    cells, expected = method.encoder(images).flatten(0, 2), 0
    for share, kept in ((0.7, depth), (0.3, early)):
        method.encoder.model.blocks = method.encoder.model.blocks[:kept]
        plain = unit(ViT.forward(method.encoder, images)).flatten(0, 2)
        expected += share * plain @ plain.T
    torch.testing.assert_close(cells @ cells.T, expected)


def test_loading_finds_and_removes_the_directions_of_position():
    encoder, state = build("dino", position_rank=2, awake=False).encoder, torch.get_rng_state()
    planted = torch.zeros(2, encoder.width)
    planted[0, :2] = planted[1, 2:4] = torch.tensor([1, -1]) / math.sqrt(2)  # of zero mean, so layer norm keeps them
    turns = torch.arange(encoder.model.pos_embed.shape[1]) * math.tau / GRID**2
    encoder.model.pos_embed.copy_(100 * torch.stack([turns.cos(), turns.sin()], dim=1) @ planted)
    images = scenes(1)[0]

    def share_of_position():
        return (encoder(images).unflatten(-1, (2, -1)) @ planted.T).square().sum(dim=(-2, -1))

    assert share_of_position().min() > 0.95
    encoder.load_pretrained()
    assert share_of_position().max() < 0.05
    assert torch.equal(torch.get_rng_state(), state)


def test_mixed_precision_affects_the_encoder_alone():
    method, ((queries, supports, masks, _), _) = build("dino"), random_batch(1)
    query, support = method.encode(queries), (method.encode(supports[0]), masks[0])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = margins(method, query, support)
        assert method.segment(episodes_of(method, queries, supports, masks)).scores.isfinite().all()
    assert torch.equal(mixed, margins(method, query, support))


@pytest.mark.parametrize("recipe", ["paper", "quick"])
def test_recipes_set_the_size_and_train_nothing(recipe, bench):
    config = bench.job("dino", {"size": ...}, recipe=recipe).config
    assert (config.settings["size"], config.stages) == (448, ())


def test_the_threshold_rises_only_where_the_background_is_like_the_target():
    prototypes = torch.tensor([[[1, 0], [0.83, 0]], [[1, 0], [0.5, 0.5]]])[:, None, :, None]
    found = build("dino").threshold_offset({"prototypes": prototypes, "shares": torch.ones(2, 1, 2, 1)})
    torch.testing.assert_close(found, torch.tensor([[0.1], [0]]))
