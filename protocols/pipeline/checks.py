"""Checks that each step of a method returns the kind of thing that the contract asks for.

They read only types and shapes, so they never wait for a device.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from registry import UserError
from registry.method import Features, Method, Prediction
from registry.network import Network
from registry.recipes import Recipe, Stage


def checked_features(method: Method, step_name: str, value: Any, count: int) -> Features:
    """Returns what `encode` or an `as_…` step gave for `count` images, if it is named tensors with a row for each."""
    step = f"{type(method).__name__}.{step_name}"
    remedy = f'Return a dictionary of tensors with a row for each image, such as {{"cells": ({count}, …) tensor}}.'
    if not isinstance(value, Mapping):
        raise UserError(f"{step} returned {_kind(value)}. {remedy}")
    for name, tensor in value.items():
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (count,):
            raise UserError(f"{step} returned {_kind(tensor)} as '{name}', for a batch of {count}. {remedy}")
    return dict(value)


def checked_prediction(method: Method, value: Any, count: int) -> Prediction:
    """Returns what `segment` gave for `count` episodes, if it is a `Prediction` with two maps of scores for each."""
    step = f"{type(method).__name__}.segment"
    if not isinstance(value, Prediction):
        raise UserError(f"{step} returned {_kind(value)}. Return registry.method.Prediction(scores).")
    if not isinstance(value.scores, Tensor):
        raise UserError(f"{step} returned {_kind(value.scores)} as its scores. Return a ({count}, 2, h, w) tensor.")
    if (shape := tuple(value.scores.shape))[:2] != (count, 2) or len(shape) != 4:
        raise UserError(f"{step} returned scores of shape {shape}. Return ({count}, 2, h, w).")
    if not isinstance(value.extras, Mapping):
        raise UserError(f"{step} returned {_kind(value.extras)} as its extras. Return a dictionary of tensors.")
    return value


def checked_losses(network: Network, value: Any) -> dict[str, Tensor]:
    """Returns what `losses` gave, if it is named scalars of which at least one has a gradient."""
    step, remedy = f"{type(network).__name__}.losses", 'Return a dictionary of scalar tensors, such as {"main": loss}.'
    if not isinstance(value, Mapping) or not value:
        raise UserError(f"{step} returned {_kind(value)}. {remedy}")
    for name, loss in value.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"{step} returned {_kind(loss)} as '{name}'. {remedy}")
    if torch.is_grad_enabled() and not any(loss.requires_grad for loss in value.values()):
        raise UserError(f"No term of {step} depends on a trained parameter. Look for a detach() or a no_grad().")
    return dict(value)


def checked_recipes(method: type[Method], benchmark: str, shots: int) -> Mapping[str, Recipe]:
    """Returns what `recipes` gives for that benchmark and K, if it is named recipes of named stages."""
    step = f"{method.__name__}.recipes"
    if next(iter(inspect.signature(method.recipes).parameters), "") in ("self", "cls"):
        raise UserError(f"{step} is called before the method is built. Put @classmethod on it.")
    value: Any = method.recipes(benchmark, shots)
    remedy = 'Return a dictionary such as {"paper": Recipe(settings={…}, stages={"episodic": Stage(…)})}.'
    if not isinstance(value, Mapping):
        raise UserError(f"{step} returned {_kind(value)}. {remedy}")
    for name, recipe in value.items():
        if not isinstance(recipe, Recipe):
            raise UserError(f"{step} returned {_kind(recipe)} as '{name}'. {remedy}")
        for field, held in (("settings", recipe.settings), ("stages", recipe.stages)):
            if not isinstance(held, Mapping):
                raise UserError(f"{step} returned {_kind(held)} as the {field} of '{name}'. {remedy}")
        for stage in recipe.stages.values():
            if not isinstance(stage, Stage):
                raise UserError(f"{step} returned {_kind(stage)} as a stage of '{name}'. {remedy}")
    return value


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "a dictionary" if value else "an empty dictionary"
    return "None" if value is None else f"a value of type {type(value).__name__}"
