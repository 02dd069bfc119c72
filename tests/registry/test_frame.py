import numpy as np
import pytest
import torch

from protocols.pipeline.transforms import MEAN_COLOUR, Augmentation
from registry.frame import Frame


def test_padding_rounds_both_sides_down_to_eight():
    frame = Frame(473, "pad")
    labels, image = frame.labels(np.ones((375, 500), np.uint8)), frame.image(np.full((375, 500, 3), 9, np.uint8))
    assert labels.shape == (473, 473)
    assert (labels[:352, :472] == 1).all()  # 375 · 473 / 500 = 354.75
    assert (labels == 255).sum() == 473**2 - 352 * 472
    assert np.array_equal(image[..., 2] == 9, labels == 1)
    assert image[-1, -1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("shape", [(120, 240), (240, 120)])
def test_restoring_undoes_the_frame(fit, shape):
    frame, mask = Frame(160, fit), np.zeros(shape, np.uint8)
    mask[30:90, 60:105] = 1
    restored = frame.restore(torch.from_numpy(frame.mask(mask) == 1).float()[None, None], shape)
    assert ((restored[0, 0] > 0.5).numpy() != mask).mean() < 0.005


def test_a_tiny_target_survives_shrinking():
    mask = np.zeros((640, 640), np.uint8)
    mask[333, 105] = 1
    assert np.argwhere(Frame(64).mask(mask)).tolist() == [[33, 10]]


def sample(side=96):
    mask = np.zeros((side, side + 20), np.uint8)
    mask[10:50, 15:40] = 1
    return np.repeat(255 * mask[..., None], 3, axis=2), mask


@pytest.mark.parametrize("name", ["none", "flips", "fptrans", "pfenet"])
def test_pixels_and_labels_move_together(name):
    for draw in range(24):
        pixels, mask, _ = Augmentation(Frame(80), name, (0.8, 1.25))(*sample(), draw, keep_target=True)
        assert pixels.shape == (80, 80, 3)
        assert (mask == 1).any()
        assert ((pixels[..., 0] > 127) != (mask == 1))[mask != 255].mean() < 0.025


def test_flips_are_the_eight_symmetries():
    views = [Augmentation(Frame(80), "flips")(*sample(), draw, keep_target=True)[1] for draw in range(8)]
    assert len({view.tobytes() for view in views}) == 8
    assert len({int(view.sum()) for view in views}) == 1


def test_pfenet_pads_with_ignored_pixels_and_fptrans_reflects():
    pixels, mask, _ = Augmentation(Frame(200), "pfenet")(*sample(), 0, keep_target=True)
    assert (tuple(pixels[0, 0]), mask[0, 0]) == (MEAN_COLOUR, 255)
    assert 255 not in Augmentation(Frame(200), "fptrans")(*sample(), 0, keep_target=True)[1]


def test_pfenets_crop_looks_for_the_target():
    kept = [(Augmentation(Frame(64), "pfenet")(*sample(), draw, keep_target=True)[1] == 1).sum() for draw in range(30)]
    assert np.median(kept) >= 0.85 * 40 * 25
