"""A whole method in one file. Run it with `--method examples/nearest.py`."""

import torch
from torch import Tensor, nn

from methods.layers.losses import cross_entropy
from methods.layers.matching import support_cells, unit
from methods.layers.vit import ViT, ViTSettings
from registry import METHODS
from registry.method import Episodes, Features, Method, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe, Stage


class NearestSettings(ViTSettings):
    """Each field can be changed with `--set`."""

    temperature: float = 20.0


@METHODS.register("nearest")
class Nearest(Method):
    """Each query cell takes the label of its nearest support cell, under learned channel weights."""

    Settings = NearestSettings
    frozen_encode = True

    def __init__(self, settings: NearestSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = ViT(settings).requires_grad_(False)
        self.channels = nn.Parameter(torch.ones(self.encoder.width))

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> dict[str, Recipe]:
        lengths = {"paper": 2000, "quick": 200}
        return {name: Recipe(stages={"episodic": Stage(steps=steps, lr=1e-2)}) for name, steps in lengths.items()}

    def encode(self, images: Tensor) -> Features:
        return {"cells": self.encoder(images).flatten(1, 2)}  # (N, n, C)

    def as_support(self, features: Features, masks: Tensor) -> Features:
        target, background = support_cells(masks, self.encoder.grid)
        return {**features, "regions": torch.stack([background, target], dim=-1)}  # (N, n, 2)

    def segment(self, episodes: Episodes) -> Prediction:
        query = unit(episodes.query["cells"] * self.channels)  # (B, n, C)
        supports = unit(episodes.supports["cells"].flatten(1, 2) * self.channels)  # (B, K·n, C)
        regions = episodes.supports["regions"].flatten(1, 2)  # (B, K·n, 2)
        nearest = torch.where(regions[..., None], (supports @ query.mT)[:, :, None], -1).amax(dim=1)  # (B, 2, n)
        return Prediction(self.settings.temperature * nearest.unflatten(-1, (self.encoder.grid, -1)))

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        return {"main": cross_entropy(prediction.scores, target.masks)}
