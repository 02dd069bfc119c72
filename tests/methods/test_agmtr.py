import numpy as np
import pytest
import torch
from torch.nn import functional

from methods.agmtr.aad import AgentAggregationDecoder, GraphAttention
from methods.agmtr.ale import AgentLearningEncoder, transport_plan
from methods.agmtr.attention import Attention, standardise
from methods.agmtr.sad import AlignmentBlock
from protocols.pipeline.superpixels import superpixel_map
from registry.method import Target
from tests.tools import build, episodes_of, random_batch


def noisy(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.eval()


@pytest.mark.parametrize(("regularisation", "iterations", "tolerance"), [(0.05, 200, 1e-6), (0.01, 2000, 1e-5)])
def test_the_transport_plan_is_pots(regularisation, iterations, tolerance):
    ot = pytest.importorskip("ot")
    cost, valid = 1 - 0.2 * torch.randn(3, 5, 40), torch.rand(3, 40) > 0.4
    plans = transport_plan(cost, valid, regularisation=regularisation, iterations=iterations)
    for plan, own, kept in zip(plans, cost, valid, strict=True):
        masses = ot.unif(5), ot.unif(int(kept.sum()))
        expected = ot.sinkhorn(*masses, own[:, kept].double().numpy(), regularisation, "sinkhorn_log", 100_000)
        np.testing.assert_allclose(plan[:, kept], expected, atol=tolerance)
        assert not plan[:, ~kept].any()


def test_the_transport_plan_has_true_gradients():
    cost, valid = torch.rand(1, 3, 6, dtype=torch.double, requires_grad=True), torch.tensor([[True] * 5 + [False]])
    assert torch.autograd.gradcheck(lambda c: transport_plan(c, valid, regularisation=0.1, iterations=5), cost)


@pytest.mark.parametrize("transport", [True, False])
def test_transport_divides_a_two_part_object_between_agents(transport):
    parts = torch.randn(3, 32)
    cells = (parts.repeat_interleave(20, dim=0) + 0.05 * torch.randn(60, 32))[None]
    target = (torch.arange(60) < 40)[None]
    ale = AgentLearningEncoder(32, 2, from_support=True, transport=transport, regularisation=0.01, iterations=20).eval()
    agents, weights = ale(cells[:, :40].mean(dim=1, keepdim=True), cells, target)
    shares = weights[0].view(2, 3, 20).sum(dim=-1)
    assert not shares[:, 2].any()
    torch.testing.assert_close(shares.sum(dim=1), torch.ones(2))
    assert (shares[:, :2].amax(dim=0) > 0.95).all() == transport
    if transport:
        assert (functional.cosine_similarity(agents[0], parts[shares.argmax(dim=1)]) > 0.99).all()


def test_folded_attention_equals_the_equations_as_written():
    attention, agents, cells = noisy(Attention(16)), torch.randn(2, 3, 16), torch.randn(2, 30, 16)
    allowed, standard = torch.rand(2, 3, 30) > 0.5, standardise(cells)
    ours, theirs = (
        attention.agent_norm(agents),
        functional.layer_norm(cells, (16,), attention.cell_scale, attention.cell_shift),
    )
    attend = functional.scaled_dot_product_attention
    expected = attend(attention.query(ours), attention.key(theirs), attention.value(theirs), allowed)
    torch.testing.assert_close(attention.gather(attention.weights(agents, standard, allowed), standard), expected)
    expected = attend(attention.query(theirs), attention.key(ours), attention.value(ours))
    torch.testing.assert_close(attention.scatter(agents, standard), expected)


def test_an_agent_draws_only_on_its_own_cells_and_on_none_if_it_has_none():
    block, agents, cells = noisy(AlignmentBlock(16)), torch.randn(1, 3, 16), torch.randn(1, 10, 16)
    similarity = torch.zeros(1, 3, 10)
    similarity[0, 0, :5] = similarity[0, 1, 5:] = 1
    before = block(agents, cells, similarity)
    after = block(agents, torch.cat([cells[:, :5], torch.randn(1, 5, 16)], dim=1), similarity)
    assert torch.isclose(before, after).all(dim=-1).tolist() == [[True, False, True]]
    torch.testing.assert_close(before[:, 2], block.mlp(agents)[:, 2])


def test_the_graph_layer_against_a_loop():
    graph, nodes = noisy(GraphAttention(4, 0.5)), torch.randn(12, 4)
    valid, projected = torch.arange(12) < 10, graph.project(graph.norm(nodes))
    found = graph(nodes[None], valid[None])[0]
    for node in range(10):
        near = [other for other in range(10) if torch.cosine_similarity(nodes[node], nodes[other], 0) > 0.5]
        logits = torch.stack([graph.ends.weight.flatten() @ projected[[node, other]].flatten() for other in near])
        expected = nodes[node] + functional.elu(functional.leaky_relu(logits, 0.1).softmax(0) @ projected[near])
        torch.testing.assert_close(found[node], expected)


def test_agents_take_from_the_superpixels_that_resemble_them():
    aad, agents = AgentAggregationDecoder(2, gat=True, threshold=0.5), torch.eye(2)[None]
    prototypes = torch.tensor([[[3.0, 0.0], [0.0, 5.0], [9.0, 0.0]]])
    torch.testing.assert_close(
        aad(agents, prototypes, torch.tensor([[True, True, False]]))[0], torch.diag(torch.tensor([2.2, 3.0]))
    )
    assert torch.equal(aad(agents, prototypes, torch.zeros(1, 3, dtype=torch.bool)), agents)


def test_superpixels_partition_the_grid_along_colour_edges():
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[:, 52:] = (200, 30, 30)
    cells = superpixel_map(pixels, 100)[::8, ::8].ravel()
    masks = np.unique(cells)[:, None] == cells
    assert 70 < len(masks) < 130
    assert (masks.sum(axis=0) == 1).all()
    left = np.arange(256) % 16 * 8 < 52
    assert ((masks & left).any(axis=1) != (masks & ~left).any(axis=1)).all()


@pytest.mark.parametrize("shots", [1, 3])
def test_shuffling_the_querys_cells_shuffles_the_prediction(shots):
    method = build("agmtr", shots)
    episodes = episodes_of(method, *random_batch(2, shots)[0])
    query, supports = (method.upsampler(role["patches"]) for role in (episodes.query, episodes.supports))
    regions, order = episodes.supports["regions"], torch.randperm(64)

    def scores(query, supports, regions):
        return method.match(query, supports, regions, episodes.unlabelled).scores.flatten(2)

    plain = scores(query, supports, regions)
    assert plain.std(dim=2).min() > 0.05
    torch.testing.assert_close(scores(query[:, order], supports, regions), plain[..., order], atol=1e-3, rtol=0)
    torch.testing.assert_close(scores(query, supports[:, :, order], regions[..., order]), plain, atol=1e-3, rtol=0)


def test_with_every_component_off_it_is_the_baseline():
    baseline, stripped = build("baseline"), build("agmtr", ale=False, aad=False, sad=False)
    stripped.load_state_dict(baseline.state_dict())
    batch, _ = random_batch(2)
    assert torch.equal(*(method.segment(episodes_of(method, *batch)).scores for method in (baseline, stripped)))


@pytest.mark.parametrize(
    "switch",
    [
        *({"ale": False}, {"aad": False}, {"sad": False}, {"agent_init": "random"}, {"transport": False}),
        *({"gat": False}, {"unlabelled_source": "none"}, {"blocks": 2}, {"superpixels": 9}, {"threshold": 0.9999}),
        *({"regularisation": 0.5}, {"iterations": 1}),
    ],
    ids=str,
)
def test_each_switch_changes_the_prediction(switch):
    whole, ablated = build("agmtr"), build("agmtr", **switch)
    assert not ablated.load_state_dict(whole.state_dict(), strict=False).missing_keys
    batch, _ = random_batch(2)
    first, second = (method.segment(episodes_of(method, *batch)).scores for method in (whole, ablated))
    assert (first - second).abs().max() > 1e-3


def test_gamma_weighs_the_mean_of_the_blocks_losses():
    method = build("agmtr", awake=False, agents=3, gamma=0.5)
    batch, truth = random_batch(2)
    prediction = method.segment(episodes_of(method, *batch))
    assert prediction.extras["activations"].shape == (2, 4, 8, 8)
    assert prediction.extras["block_scores"].shape == (2, 7, 2, 8, 8)
    terms = method.losses(prediction, Target(truth))
    torch.testing.assert_close(terms["agents"], 0.5 * terms["main"])  # untrained, every block predicts the same


def test_a_support_without_background_gives_bounded_gradients():
    method, ((queries, supports, masks, _), truth) = build("agmtr", awake=False, aad=False).train(), random_batch(2)
    prediction = method.segment(episodes_of(method, queries, supports, torch.ones_like(masks)))
    sum(method.losses(prediction, Target(truth)).values()).backward()
    assert max(each.grad.norm() for each in method.parameters()) < 1000
