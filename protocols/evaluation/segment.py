"""Calls a method's `segment` in evaluation."""

import torch

from registry import UserError
from registry.method import Episodes, Method, Prediction


def run_segment(method: Method, episodes: Episodes) -> Prediction:
    """Returns the method's prediction, after checking the shape of its scores."""
    with torch.inference_mode():
        prediction, count = method.segment(episodes), len(episodes.seeds)
    if (shape := tuple(prediction.scores.shape))[:2] != (count, 2) or len(shape) != 4:
        raise UserError(f"{type(method).__name__}.segment returned scores of shape {shape}. Return ({count}, 2, h, w).")
    return prediction
