"""ASGNet's seeds and clustering."""

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage

from methods.asgnet import cluster, place_seeds
from tests.tools import build


def reference_seeds(labels, side):
    """One image at a time, with OpenCV's resizing and SciPy's distance transform."""
    target = cv2.resize((labels == 1).astype(np.uint8), (side, side), interpolation=cv2.INTER_NEAREST)
    rows, columns = ndimage.find_objects(target)[0]
    box, seeds = target[rows, columns], []
    for _ in range(min(round(target.sum() / 100), 5)):
        row, column = np.unravel_index(ndimage.distance_transform_edt(box).argmax(), box.shape)
        box[row, column] = 0
        seeds.append((rows.start + row, columns.start + column))
    count = np.count_nonzero(np.reshape(seeds, (-1, 2)), axis=0).max()
    return [row * side + column for row, column in seeds[:count]] if count > 1 else []


@pytest.mark.parametrize(("size", "side"), [(256, 32), (257, 33), (553, 70)])
def test_seeds_are_those_of_a_distance_transform(size, side):
    random, masks = np.random.RandomState(size), np.zeros((30, size, size), np.uint8)
    for number, mask in enumerate(masks):
        for _ in range(1 + number % 3):
            top, left = random.randint(-size // 4, size // 2, 2).clip(0)
            height, width = random.randint(size // 5, size, 2)
            mask[top : top + height, left : left + width] = 1
    masks[0], masks[1, -20:] = 1, 255
    found = [
        seeds[:count].tolist() if count > 1 else []
        for seeds, count in zip(*place_seeds(torch.from_numpy(masks), side), strict=True)
    ]
    assert found == [reference_seeds(mask, side) for mask in masks]


def test_a_seed_for_each_100_cells_with_halves_rounded_to_even():
    areas = torch.tensor([149, 150, 250, 251, 349, 350, 450, 451, 900])
    masks = torch.nn.functional.pad(torch.arange(900).lt(areas[:, None]).view(-1, 30, 30).byte(), (1, 1, 1, 1))
    assert place_seeds(masks, 32)[1].tolist() == [1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_centre_far_from_every_target_cell_moves_to_the_nearest():
    maps, inside = torch.tensor([[[[0.0, 500, 900]]]]), torch.tensor([[[[False, True, True]]]])
    assert cluster(maps, inside, torch.tensor([[0, 2]]), rounds=1).flatten().tolist() == [500, 900]


@torch.no_grad()
def test_a_small_target_has_one_prototype_and_a_large_one_several():
    """The large one's seeds are its corners and its centre, and the release counts the three that are not in row 0."""
    method, masks = build("asgnet", size=192), torch.ones(2, 192, 192, dtype=torch.uint8)
    masks[0, 40:] = 0
    support = method.as_support(method.encode(torch.rand(2, 3, 192, 192)), masks)
    assert support["used"].sum(dim=1).tolist() == [1, 3]
    assert torch.equal(support["prototypes"].any(dim=2), support["used"])
