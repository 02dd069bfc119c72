"""Plain prototype matching, the reference method that needs no training."""

import torch
from torch import Tensor
from torch.nn import functional

from methods.layers.matching import cosines, masked_mean, two_class_logits, unit
from methods.layers.mmseg import GridSettings, grid_encoder
from registry import METHODS
from registry.frame import Frame
from registry.method import Episodes, Features, Method, Prediction
from registry.network import Task


@METHODS.register("proto")
class Proto(Method):
    """One target and one background prototype on a frozen ViT, matched by cosine. No training."""

    title = "Prototype"
    version = 1
    Settings = GridSettings

    def __init__(self, settings: GridSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = grid_encoder(settings).requires_grad_(False)

    @property
    def frame(self) -> Frame:
        return Frame(self.encoder.size, align_corners=False, antialias=True)

    def encode(self, images: Tensor) -> Features:
        return {"cells": unit(self.encoder(images)).flatten(1, 2)}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        regions = torch.stack([masks == 1, masks == 0], dim=1).float()
        shares = functional.adaptive_avg_pool2d(regions, self.encoder.grid).flatten(2)
        return {"prototypes": masked_mean(features["cells"], shares)}

    def segment(self, episodes: Episodes) -> Prediction:
        similarity = cosines(episodes.supports["prototypes"].mean(dim=1), episodes.query["cells"])
        return Prediction(two_class_logits(similarity, 1).unflatten(-1, (self.encoder.grid, -1)))
