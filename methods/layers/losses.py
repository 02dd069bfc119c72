"""Losses on a query's mask. Masks are `(B, H, W)` int64: 0 background, 1 target, 255 ignored."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from methods.layers.matching import resize
from registry import IGNORE
from registry.method import Target


def boundary_closeness(masks: Tensor) -> Tensor:
    """Returns exp(−d/25) as `(B, H, W)` float32, where d is the distance in pixels to the target's boundary.

    A boundary pixel has both target and non-target in its 3×3 neighbourhood; the image's outside is non-target.
    It is computed on the CPU, so call it from `Method.loss_weights`, where no training step waits for it.
    """
    maps = []
    for target in (masks == 1).to(torch.uint8).cpu().numpy():
        around = cv2.boxFilter(target, -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT)
        away = ((around == 0) | (around == 9)).astype(np.uint8)
        distance = cv2.distanceTransform(away, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        # Squares are whole numbers, where OpenCV's last bits vary. Without a boundary, some builds give 3e38.
        squared = np.square(distance.clip(max=1e4)).round()
        maps.append(np.exp(-np.sqrt(squared) / 25))
    return torch.from_numpy(np.stack(maps)).to(masks.device)


def class_weights(masks: Tensor, target_weight: float) -> Tensor:
    """Returns `(B, H, W)` float32 pixel weights: `target_weight` on the target, and 1 elsewhere."""
    return torch.where(masks == 1, target_weight, 1.0)


def pixel_weights(target: Target, of_masks: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the target's `pixels` weights. For a target without them, returns `of_masks` divided by its mean."""
    if "pixels" in target.weights:
        return target.weights["pixels"]
    weights = of_masks(target.masks)
    return weights / weights.mean()


def weighted_cross_entropy(logits: Tensor, masks: Tensor, weights: Tensor) -> Tensor:
    """Computes FPTrans's pixel-weighted two-class cross-entropy, for each of P predictions of the same queries.

    Args:
        logits: `(B, P, 2, h, w)`, resized here to the masks.
        masks: `(B, H, W)`.
        weights: `(B, H, W)`. The loss is divided by their sum, which includes ignored pixels, as published.

    Returns:
        The `(P,)` losses.
    """
    return mean_cross_entropy(logits, masks, weights) / weights.mean()


def mean_cross_entropy(logits: Tensor, masks: Tensor, weights: Tensor) -> Tensor:
    """Returns `weighted_cross_entropy` divided by the number of pixels, and not by the weights' sum."""
    margin = resize((logits[:, :, 1] - logits[:, :, 0]).float(), masks.shape[-2:])
    wrong = margin * torch.where(masks == 1, -1.0, 1.0)[:, None]
    return (functional.softplus(wrong) * (weights * (masks != IGNORE))[:, None]).mean(dim=(0, 2, 3))


def cross_entropy(logits: Tensor, masks: Tensor, target_weight: float = 1.0) -> Tensor:
    """Returns the cross-entropy of `(B, 2, h, w)` logits, resized to the masks, over the pixels not ignored."""
    return weighted_cross_entropy(logits[:, None], masks, class_weights(masks, target_weight) * (masks != IGNORE))[0]


def dice(probability: Tensor, masks: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Returns the images' mean Dice loss, 1 − 2Σqy / (Σq² + Σy²), of `(B, 1, h, w)` probabilities q, once resized.

    Any `(B, H, W)` pixel weights apply within each sum.
    """
    predicted = resize(probability.float(), masks.shape[-2:])[:, 0] * (masks != IGNORE)
    truth = (masks == 1).float()
    overlap, sizes = ((terms * weights).sum(dim=(1, 2)) for terms in (predicted * truth, predicted**2 + truth))
    return (1 - 2 * overlap / sizes.clamp(min=1e-8)).mean()


def two_class_dice(logits: Tensor, masks: Tensor, target_weight: float = 1.0) -> Tensor:
    """Returns CyCTR's and SCCAN's loss: the sum of `dice` over the sigmoids of `(B, 2, h, w)` logits, once resized.

    As released, an ignored pixel is not left out: it belongs to neither class, so both sigmoids are pushed down there.
    """
    background, target = resize(logits.float(), masks.shape[-2:]).sigmoid().split(1, dim=1)
    weights = class_weights(masks, target_weight)
    return dice(background, (masks == 0).long(), weights) + dice(target, (masks == 1).long(), weights)
