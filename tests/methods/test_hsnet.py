import pytest
import timm
import torch

from methods.hsnet import BlockOutputs, HSNet, HSNetSettings, vote
from registry import UserError
from tests.tools import build, episodes_of, random_batch


@pytest.mark.parametrize(("most", "needed"), [(0, 1), (1, 1), (2, 1), (3, 2), (4, 2), (5, 3)])
def test_a_pixel_needs_half_the_votes_of_its_own_images_best_pixel(most, needed):
    votes = torch.stack([torch.arange(6).clamp(max=most), torch.arange(6)])
    margins = (torch.arange(5)[:, None] < votes[:, None]) * torch.rand(2, 5, 6)  # a tie is no vote
    found = vote(margins[:, torch.randperm(5), None])[:, 0, 0] > 0
    assert torch.equal(found, votes >= torch.tensor([[needed], [3]]))


@torch.no_grad()
def test_a_support_keeps_only_its_target_and_is_rescued_only_if_every_level_loses_it():
    method, masks = build("hsnet"), torch.zeros(2, 64, 64, dtype=torch.uint8)
    masks[0, 9, 9] = masks[1, 4, 4] = 1  # the finest grid samples every ninth pixel
    support = method.as_support(method.encode(torch.rand(2, 3, 64, 64)), masks)
    assert [support[f"mask{level}"].sum(dim=1).tolist() for level in "234"] == [[1, 1], [0, 1], [0, 1]]
    torch.testing.assert_close(support["2"].norm(dim=-1), torch.ones(2, 1, 1))
    assert not support["3"][0].any()


@torch.no_grad()
def test_a_gpus_dense_correlations_give_a_cpus_scores(monkeypatch):
    method, (batch, _) = build("hsnet", 2), random_batch(2, 2)
    expected = method.segment(episodes_of(method, *batch)).scores
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(method.segment(episodes_of(method, *batch)).scores, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_plain_start_marks_the_cells_that_correlate_best():
    method, squeezed = build("hsnet", plain_start=True, awake=False), []
    for block, side in zip(method.squeeze, (16, 8, 4), strict=True):
        cosines = torch.full((1, side, side, side, side, 1), 0.2)
        cosines[:, :, : side // 2] = 0.3
        squeezed.append(block(cosines, method.inner_products))
    found = method.decode(squeezed).argmax(dim=1)
    assert found[..., :12].all()
    assert not found[..., 16:].any()


@torch.no_grad()
def test_vgg_gives_its_last_two_stages_convolutions_and_its_last_pooling():
    encoder = BlockOutputs(HSNetSettings(backbone="vgg11"))
    plain, images = timm.models.VGG(timm.models.vgg.cfgs["vgg11"], mlp_ratio=0.01).features, torch.rand(1, 3, 40, 40)
    plain.load_state_dict(encoder.model.features.state_dict())
    found = [block[0].permute(2, 0, 1) for level in encoder(images) for block in level.unbind(1)]
    expected = [plain[: index + 1](encoder.normalise(images))[0] for index in (11, 13, 16, 18, 20)]
    torch.testing.assert_close(found, expected)


def test_another_methods_checkpoint_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a checkpoint of HSNet"):
        HSNet.import_state({"layer0.0.weight": torch.ones(1)}, tmp_path, 1)
