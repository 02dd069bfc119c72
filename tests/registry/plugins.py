"""Writes small plug-ins, each a change to one tiny method."""

import textwrap

from registry import METHODS

TINY = """
import torch
from torch import nn
from torch.nn import functional as F
from registry import METHODS
from registry.method import Method, Prediction
from registry.recipes import Recipe, Stage

class Tiny(Method):
    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.head = nn.Linear(3, 8)

    def encode(self, images):
        return {"cells": F.adaptive_avg_pool2d(images, 4).flatten(2).mT}

    def as_support(self, features, masks):
        return {**features, "target": F.adaptive_avg_pool2d((masks == 1).float(), 4).flatten(1)}

    def match(self, cells, episodes):
        target = episodes.supports["target"].flatten(1)
        weights = torch.stack([1 - target, target], 1)
        means = weights @ self.head(episodes.supports["cells"].flatten(1, 2)) / (weights.sum(2, keepdim=True) + 1e-6)
        return -20 * (means[:, :, None] - self.head(cells)[:, None]).square().sum(3)

    def segment(self, episodes):
        return Prediction(self.match(episodes.query["cells"], episodes).unflatten(2, (4, 4)))

    def support_loss(self, episodes):
        scores = self.match(episodes.supports["cells"].flatten(1, 2), episodes)
        return F.cross_entropy(scores, (episodes.supports["target"].flatten(1) > 0.5).long())

    def losses(self, prediction, target):
        masks = F.adaptive_max_pool2d((target.masks == 1).float(), 4).long()
        return {"main": F.cross_entropy(prediction.scores, masks)}
"""
TRAINS = """
@classmethod
def recipes(cls, benchmark, shots):
    return {"quick": Recipe(stages={"episodic": Stage(steps=2, batch=2, lr=0.1, precision="fp32")})}
"""


def plugin(folder, *members, top=""):
    """Returns the file of a method derived from `Tiny` with those members, under a name of its own."""
    name = f"tiny{len(METHODS.entries)}"
    body = "".join(textwrap.indent(textwrap.dedent(member), "    ") + "\n" for member in members or ["pass"])
    (file := folder / f"{name}.py").write_text(f'{TINY}\n{top}\n@METHODS.register("{name}")\nclass Mine(Tiny):\n{body}')
    METHODS.add_file(file)
    return file


def run(bench, file, settings=None, protocol="isaid-1shot", **options):
    """Returns the one result of a small run of such a plug-in."""
    unset = dict.fromkeys(["backbone", "train.steps", "train.batch"], ...)
    (result,) = bench.run(file, unset | (settings or {}), protocol, **options)
    return result
