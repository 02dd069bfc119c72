"""A method that takes gradient steps on each test episode. Run it with `--method examples/adapting.py`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.matching import TEMPERATURE, masked_mean, support_cells, unit
from methods.layers.vit import ViT, ViTSettings
from registry import METHODS
from registry.method import Episodes, Features, Method, Prediction
from registry.network import Task


class AdaptingSettings(ViTSettings):
    """The length and the rate of the fine-tuning."""

    iterations: int = 10
    rate: float = 0.02


@METHODS.register("adapting")
class Adapting(Method):
    """Prototype matching, under a scale and a shift of each channel that are fitted to the episode's supports."""

    Settings = AdaptingSettings
    adapts = True  # `segment` gets one episode, with gradients on, and `scale` and `shift` are restored after it

    def __init__(self, settings: AdaptingSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = ViT(settings).requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(self.encoder.width))
        self.shift = nn.Parameter(torch.zeros(self.encoder.width))

    def encode(self, images: Tensor) -> Features:
        return {"cells": self.encoder(images).flatten(1, 2)}  # (N, n, C), cached as for any method

    def as_support(self, features: Features, masks: Tensor) -> Features:
        target, background = support_cells(masks, self.encoder.grid)
        return {**features, "regions": torch.stack([background, target], dim=-1)}  # (N, n, 2)

    def segment(self, episodes: Episodes) -> Prediction:
        supports = episodes.supports["cells"].flatten(1, 2)  # (1, K·n, C)
        regions = episodes.supports["regions"].flatten(1, 2).mT  # (1, 2, K·n)

        def scores(cells: Tensor) -> Tensor:
            prototypes = masked_mean(supports * self.scale + self.shift, regions)
            return TEMPERATURE * unit(prototypes) @ unit(cells * self.scale + self.shift).mT

        optimiser = torch.optim.Adam([self.scale, self.shift], self.settings.rate)  # a new one for each episode
        for _ in range(self.settings.iterations):
            optimiser.zero_grad()
            functional.cross_entropy(scores(supports), regions.float()).backward()
            optimiser.step()
        return Prediction(scores(episodes.query["cells"]).unflatten(-1, (self.encoder.grid, -1)))
