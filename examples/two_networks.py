"""A method with a second pretrained network. Run it with `--method examples/two_networks.py`."""

import torch
from torch import Tensor
from torch.nn import functional

from methods.layers.backbones import BackboneSettings, layers_of
from methods.layers.matching import TEMPERATURE, masked_mean, resize, support_cells, unit
from registry import METHODS
from registry.method import Episodes, Features, Method, Prediction
from registry.network import Task


class TwoNetworksSettings(BackboneSettings):
    """`backbone` and `weights` name the first network, and these the second.

    Try `--set second=transformers:facebook/dinov2-small`, or `--backbone convnext_tiny`.
    """

    second: str = "vit_small_patch14_dinov2.lvd142m"
    second_weights: str = "pretrained"


@METHODS.register("two_networks")
class TwoNetworks(Method):
    """Prototype matching on the features of two frozen networks, side by side."""

    Settings = TwoNetworksSettings

    def __init__(self, settings: TwoNetworksSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.grid = settings.size // 8
        # The harness loads the weights of both. Under `weights=random`, `other` makes the second random too.
        self.first = layers_of(settings, layers=[-2]).requires_grad_(False)
        self.second = layers_of(settings.other(settings.second, settings.second_weights)).requires_grad_(False)

    def encode(self, images: Tensor) -> Features:
        layers = [*self.first(images), *self.second(images)]  # each (N, h, w, C), on a grid of its own
        maps = [resize(functional.normalize(layer.permute(0, 3, 1, 2)), self.grid) for layer in layers]
        return {"cells": unit(torch.cat(maps, dim=1).flatten(2).mT)}  # (N, n, C)

    def as_support(self, features: Features, masks: Tensor) -> Features:
        target, background = support_cells(masks, self.grid)
        return {"prototypes": masked_mean(features["cells"], torch.stack([background, target], dim=1))}  # (N, 2, C)

    def segment(self, episodes: Episodes) -> Prediction:
        prototypes = unit(episodes.supports["prototypes"].mean(dim=1))  # (B, 2, C)
        return Prediction(TEMPERATURE * (prototypes @ episodes.query["cells"].mT).unflatten(-1, (self.grid, -1)))
