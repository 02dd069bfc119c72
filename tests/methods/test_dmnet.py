import pytest
import torch

from methods.dmnet import DMNet, self_mining
from registry import UserError
from tests.tools import build, episodes_of, random_batch


def test_undecided_cells_join_the_sure_ones_that_they_resemble():
    cells, target = torch.tensor([[[1.0, 0], [0, 1], [4, 1], [1, 4]]]), torch.tensor([0.9, 0.1, 0.5, 0.5])
    logits = self_mining(cells, torch.stack([1 - target, target])[None])
    expected = torch.tensor([[0.7 * 0.5, 0.3 + 0.7 * 2.5], [0.1 + 0.9 * 2.5, 0.9 * 0.5]])
    torch.testing.assert_close(logits[0], 10 * torch.cosine_similarity(expected[:, None], cells, dim=2))


def test_without_a_sure_target_the_twelve_likeliest_cells_stand_in():
    cells, target = torch.eye(20)[None], torch.linspace(0, 0.3, 20)
    logits = self_mining(cells, torch.stack([1 - target, target])[None])
    assert logits[0, 1].tolist() == pytest.approx([0] * 8 + [10 / 12**0.5] * 12)


@pytest.mark.parametrize(("size", "side"), [(32, 4), (100, 13)])
@torch.no_grad()
def test_the_same_weights_work_at_any_size(size, side):
    method = build("dmnet")
    scores = method.segment(episodes_of(method, *random_batch(1, side=size)[0])).scores
    assert scores.shape == (1, 2, side, side)
    assert scores.isfinite().all()


def test_the_loveda_recipe():
    recipe = DMNet.recipes("loveda", 1)["paper"]
    assert (recipe.settings["size"], recipe.settings["grid"]) == (473, 60)
    assert [(stage.lr, stage.batch, stage.epochs) for stage in recipe.stages.values()] == [(0.015, 4, 200)]


def test_another_methods_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a checkpoint of DMNet"):
        DMNet.import_state({"init_merge.0.weight": torch.ones(256, 513, 1, 1)}, tmp_path, 1)
