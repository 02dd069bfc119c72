import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

from methods.bases.pspnet import PyramidHead
from methods.layers import losses
from methods.layers.cnn import CNN, CNNSettings
from methods.layers.matching import resize, support_cells, to_grid
from methods.layers.prior import prior_mask, soft_mask, target_cells
from methods.layers.vit import ViT, ViTSettings
from registry import UserError


@pytest.mark.parametrize(("size", "side"), [(64, 8), (473, 60), (100, 14)])
def test_labels_reach_the_grid_by_nearest_neighbour(size, side):
    labels = torch.randint(0, 200, (2, size, size), dtype=torch.uint8)
    assert torch.equal(to_grid(labels, side), functional.interpolate(labels[None], side)[0].flatten(1))


def test_a_target_that_misses_every_sample_takes_the_cell_it_lies_in():
    masks = torch.zeros(1, 64, 64, dtype=torch.uint8)
    masks[0, 21, 43] = 1
    target, background = support_cells(masks, 8)
    assert target.nonzero().tolist() == soft_mask(masks, (8, 8)).flatten(1).nonzero().tolist() == [[0, 2 * 8 + 5]]
    assert torch.equal(background, ~target)


def test_the_prior_on_target_cells_alone_is_the_prior_on_all_cells():
    query, support = torch.rand(2, 6, 6, 16), torch.rand(2, 16, 6, 6)
    mask = torch.rand(2, 1, 6, 6) * (torch.rand(2, 1, 6, 6) > torch.tensor([0.8, 0.3]).view(2, 1, 1, 1))
    best = functional.cosine_similarity(query.view(2, 36, 16, 1), (support * mask).view(2, 1, 16, 36), dim=2).amax(2)
    low, high = best.aminmax(dim=1, keepdim=True)
    found = prior_mask(query, target_cells(support, mask)[:, None])
    torch.testing.assert_close(found.view(2, 36), (best - low) / (high - low), atol=1e-4, rtol=0)


def test_boundary_closeness_by_hand():
    masks = torch.zeros(1, 20, 20, dtype=torch.long)
    masks[0, :9, :9] = 1
    closeness = losses.boundary_closeness(masks)[0]
    distances = {(0, 0): 0, (8, 4): 0, (9, 9): 0, (4, 4): 4, (4, 15): 6, (12, 13): 5}  # the image's edge is a boundary
    for place, distance in distances.items():
        assert closeness[place] == pytest.approx(math.exp(-distance / 25))


def test_boundary_closeness_is_the_same_in_every_call():
    """OpenCV's distances vary in their last bits with where its buffers lie, which would break exact resuming."""
    masks, kept = torch.zeros(1, 64, 64, dtype=torch.long), []
    masks[0, 20:30, 9] = 1
    for size in range(100):
        kept += [np.zeros(7 * size + 1, np.uint8), losses.boundary_closeness(masks)]
    assert all(torch.equal(each, kept[1]) for each in kept[1::2])


def test_cross_entropies_match_torch():
    logits, weights = torch.randn(2, 2, 5, 5), torch.rand(2, 9, 9)
    masks = torch.from_numpy(np.random.RandomState(0).choice([0, 1, 255], (2, 9, 9)))
    resized = functional.interpolate(logits, 9, mode="bilinear", align_corners=True)
    each = functional.cross_entropy(resized, masks, ignore_index=255, reduction="none")
    found = losses.weighted_cross_entropy(logits[:, None], masks, weights)[0]
    torch.testing.assert_close(found, (each * weights).sum() / weights.sum())
    expected = functional.cross_entropy(resized, masks, torch.tensor([1.0, 3.0]), ignore_index=255)
    torch.testing.assert_close(losses.cross_entropy(logits, masks, 3), expected)


def test_dice_by_hand():
    found = losses.dice(torch.tensor([[[[1.0, 0.5], [0.5, 0.9]]]]), torch.tensor([[[1, 1], [0, 255]]]))
    assert found == pytest.approx(1 - 2 * 1.5 / (1.5 + 2))


@pytest.mark.parametrize(
    ("name", "size"),
    [("vit_tiny_patch16_224", 224), ("deit_tiny_distilled_patch16_224", 224), ("deit3_small_patch16_224", 224)],
)
def test_a_vit_is_timms_with_its_weights(name, size, tmp_path):
    original = timm.create_model(name).eval()
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    encoder = ViT(ViTSettings(backbone=name, weights=str(tmp_path / "weights.safetensors"), size=size, depth=3)).eval()
    encoder.load_pretrained()
    images = torch.rand(1, 3, size, size)
    expected = original.forward_intermediates(encoder.normalise(images), [2], norm=True, intermediates_only=True)[0]
    torch.testing.assert_close(encoder(images), expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4)


def test_position_embeddings_are_resized_bicubically_without_antialiasing(tmp_path):
    state = timm.create_model("deit_tiny_distilled_patch16_224").state_dict()
    torch.save(state, file := tmp_path / "weights.pth")
    encoder = ViT(ViTSettings(backbone="deit_tiny_distilled_patch16_224", weights=str(file), size=100))
    encoder.load_pretrained()
    assert (encoder.size, len(encoder.model.blocks)) == (96, 11)
    grid = functional.interpolate(state["pos_embed"][:, 2:].mT.unflatten(2, (14, 14)), 6, mode="bicubic")
    torch.testing.assert_close(encoder.model.pos_embed, torch.cat([state["pos_embed"][:, :2], grid.flatten(2).mT], 1))


@pytest.mark.parametrize(
    ("name", "grid", "widths"),
    [("resnet18", 10, (128, 256, 512)), ("resnet50s", 10, (512, 1024, 2048)), ("vgg16_bn", 5, (256, 512, 512))],
)
def test_cnn_features_share_a_grid(name, grid, widths):
    encoder = CNN(CNNSettings(backbone=name))
    second, third = encoder.middle(torch.rand(2, 3, 73, 73))
    assert [maps.shape[1:] for maps in (second, third, encoder.high(third))] == [(c, grid, grid) for c in widths]
    assert encoder.widths == widths


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ViT(ViTSettings(backbone="resnet18")), "needs a plain ViT"),
        (lambda: CNN(CNNSettings(backbone="test_vit")), "needs a ResNet"),
        (lambda: CNN(CNNSettings(backbone="resnte18")), "Did you mean 'resnet18'"),
        (lambda: CNN(CNNSettings(backbone="resnet18.a1_in1")), r"Did you mean 'resnet18\.a1_in1k'"),
        (lambda: ViT(ViTSettings(backbone="test_vit", depth=13)), "depth=13"),
        (lambda: ViT(ViTSettings(backbone="test_vit", weights=__file__)).load_pretrained(), "does not hold weights"),
    ],
)
def test_a_wrong_backbone_is_explained(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_file_that_lacks_some_weights_does_not_leave_them_random(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    del state["layer3.0.conv1.weight"]
    save_file(state, file := tmp_path / "weights.safetensors")
    with pytest.raises(UserError, match=r"lacks layer3\.0\.conv1\.weight"):
        CNN(CNNSettings(backbone="test_resnet", weights=str(file))).load_pretrained()


def test_a_backbones_default_weights_are_spelled_out():
    assert CNNSettings(backbone="resnet50s").backbone == "resnet50s.gluon_in1k"


def test_the_pyramid_head_equals_its_plain_form():
    head, high = PyramidHead(16, 3).double().eval(), torch.rand(2, 16, 7, 9, dtype=torch.double)
    levels = [resize(level(high), (7, 9)) for level in head.pyramid]
    torch.testing.assert_close(head(high), head.classifier(torch.cat([high, *levels], dim=1)))


def test_a_mask_without_a_boundary_has_no_boundary_weight(monkeypatch):
    monkeypatch.setattr("cv2.distanceTransform", lambda away, *_: np.full(away.shape, 3e38, np.float32))
    assert not losses.boundary_closeness(torch.zeros(1, 4, 4, dtype=torch.long)).any()
