"""NTRENet (Liu et al., "Learning Non-Target Knowledge for Few-Shot Semantic Segmentation", CVPR 2022)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.recipes import changed
from methods.bases.successor import Successor, SuccessorSettings
from methods.layers.cnn import to_maps
from methods.layers.convs import classifier, concatenate, conv_relu, double_conv, reduction
from methods.layers.enrichment import merge
from methods.layers.matching import cosines, resize, to_grid, unit
from methods.layers.pretrained import renamed
from methods.layers.prior import prototype
from methods.pfenet import enrichment_recipes, scale_logits
from registry import METHODS
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    "init_merge1.": "background_merge.",
    "init_merge2.": "init_merge.",
    "init_merge3.": "distractor_merge.",
    "inital_beta_conv.": "initial_conv.",
    "inital_inner_cls.": "initial_cls.",
}


class NTRENetSettings(SuccessorSettings):
    """NTRENet's settings.

    Attributes:
        save_memory: Whether checkpoints hold the memory of negatives, without which training does not resume exactly.
            It is off for the authors' checkpoints, which lack it.
        plain_start: Whether the merges with the background and the distractors start by passing their maps on. The
            paper's random start weakens the signal at each, which holds a short training back.
    """

    save_memory: bool = True
    plain_start: bool = False


def prefers_second(logits: Tensor) -> Tensor:
    """Returns `(N, 1, h, w)` bool: where the second channel of `(N, 2, h, w)` logits wins. A tie goes to the first."""
    return logits[:, 1:] > logits[:, :1]


def grid_target(labels: Tensor, side: int) -> Tensor:
    """Returns `(N, 1, side, side)` bool: the target of `(N, H, W)` labels, resized by nearest neighbour."""
    return to_grid(labels, side).view(-1, 1, side, side) == 1


@torch.no_grad()
def negative(maps: Tensor, background: Tensor, labels: Tensor) -> Tensor:
    """Returns the `(N, C)` prototype of the distractors: cells that are neither predicted background nor target."""
    return prototype(maps, ~prefers_second(background) & ~grid_target(labels, maps.shape[-1]))


def background_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns a loss that keeps the target out of the background, and draws all pixels, even ignored ones, into it.

    Args:
        logits: `(N, 2, h, w)`, whose second channel means background.
        labels: `(N, H, W)`.
    """
    margin, target = resize((logits[:, 1:] - logits[:, :1]).float(), labels.shape[-2:])[:, 0], labels == 1
    on_target = (functional.softplus(margin) * target).sum(dim=(1, 2)) / (target.sum(dim=(1, 2)) + 1e-5)
    return on_target.mean() + 0.5 * functional.softplus(-margin).mean()


class NegativeMemory(nn.Module):
    """Keeps each base class's latest negatives, in ring buffers, and computes the contrastive loss against them.

    Args:
        classes: The number of base classes.
        width: The channels of a negative.
        persistent: Whether the buffers are in the state dict.
        capacity: The most negatives that a class keeps.
        drawn: The most that an episode is contrasted with.
    """

    vectors: Tensor
    counts: Tensor

    def __init__(self, classes: int, width: int, *, persistent: bool, capacity: int = 2000, drawn: int = 1000) -> None:
        super().__init__()
        self.capacity, self.drawn = capacity, drawn
        self.register_buffer("vectors", torch.zeros(classes, capacity, width), persistent)
        self.register_buffer("counts", torch.zeros(classes, dtype=torch.long), persistent)

    def add(self, vectors: Tensor, classes: Tensor) -> None:
        """Stores `(N, C)` negatives, the newest first, under their `(N,)` classes, counted from 0."""
        older = (classes[:, None] == classes).triu(1).sum(dim=1)
        self.vectors[classes, (self.counts[classes] + older) % self.capacity] = unit(vectors)
        self.counts.index_add_(0, classes, torch.ones_like(classes))

    def contrast(self, anchors: Tensor, positives: Tensor, classes: Tensor) -> Tensor:
        """Returns the mean loss of `(B, C)` anchors, each against its positive and a draw of its class's negatives."""
        filled = torch.arange(self.capacity, device=classes.device) < self.counts[classes, None]
        # The trainer seeds torch at each step, so this draw is repeated on resuming, as dropout's is.
        slots = torch.rand(filled.shape, device=filled.device).masked_fill(~filled, -1).topk(self.drawn).indices
        negatives = cosines(anchors[:, None], self.vectors[classes[:, None], slots])[:, 0].exp()
        positive = (unit(anchors) * unit(positives)).sum(dim=1).exp()
        return -(positive / (negatives * filled.gather(1, slots)).sum(dim=1) + 1e-8).log().mean()


@METHODS.register("ntrenet")
class NTRENet(Successor):
    """NTRENet (Liu et al., CVPR 2022): PFENet that first finds the query's background and distracting objects."""

    title = "NTRENet"
    version = 1
    Settings = NTRENetSettings

    def __init__(self, settings: NTRENetSettings, task: Task) -> None:
        super().__init__(settings, task)
        width = settings.width
        self.bg_prototype = nn.Parameter(torch.zeros(1, width, 1, 1))
        self.down_bg = reduction(2 * width, width)
        self.bg_res1 = double_conv(width)
        self.bg_cls = classifier(width, width)
        self.background_merge = nn.ModuleList(conv_relu(2 * width, width) for _ in range(4))
        self.initial_conv = nn.ModuleList(double_conv(width) for _ in range(4))
        self.initial_cls = nn.ModuleList(classifier(width, width) for _ in range(4))
        self.distractor_merge = nn.ModuleList(conv_relu(2 * width, width) for _ in range(4))
        self.memory = NegativeMemory(task.base_classes, width, persistent=settings.save_memory)
        for block in (*self.background_merge, *self.distractor_merge) if settings.plain_start else ():
            block.get_parameter("0.weight").data[:, :width, 0, 0] = torch.eye(width)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper, quick = enrichment_recipes(benchmark, quick_steps=180)
        if benchmark == "pascal":
            paper = changed(paper, {}, epochs=150)
        quick = changed(quick, {"plain_start": True, "prior_threshold": 0.6}, shots=1)
        return {"paper": changed(paper, {}, shots=1), "quick": quick}

    def background_logits(self, maps: Tensor) -> Tensor:
        """Returns `(N, 2, h, w)` logits of reduced `(N, C, h, w)` maps. The second channel means background."""
        mined = self.down_bg(concatenate(maps, self.bg_prototype.flatten(1).expand(len(maps), -1)))
        return self.bg_cls(mined + self.bg_res1(mined))

    def as_query(self, features: Features) -> Features:
        query = super().as_query(features)
        return query | {"background": self.background_logits(to_maps(query["narrow"]))}

    def summarise(self, narrow: Tensor, mask: Tensor, labels: Tensor, third: Tensor) -> Features:
        support = super().summarise(narrow, mask, labels, third)
        if not self.training:
            return support
        background = self.background_logits(narrow)
        return support | {
            "labels": labels,
            "background": background,
            "positive": prototype(narrow, grid_target(labels, narrow.shape[-1])),
            "negative": negative(narrow, background, labels),
        }

    def segment(self, episodes: Episodes) -> Prediction:
        query, background = to_maps(episodes.query["narrow"]), episodes.query["background"]
        target, prior = self.guidance(episodes)
        pyramid = self.enrichment.pyramid(query)
        merged = merge(self.background_merge, pyramid, self.bg_prototype.flatten(1).expand(len(query), -1))
        merged = merge(self.enrichment.init_merge, merged, target, prior)
        merged = [maps + block(maps) for block, maps in zip(self.initial_conv, merged, strict=True)]
        initial = scale_logits(self.initial_cls, merged, "initial")
        for level, (pooled, logits) in enumerate(zip(pyramid, initial.values(), strict=True)):
            cells = ~prefers_second(resize(background, pooled.shape[-2:])) & ~prefers_second(logits)
            distractors = (pooled * cells).mean(dim=(2, 3))  # over the whole grid, as in the release
            merged[level] = self.distractor_merge[level](concatenate(merged[level], distractors))
        extras = {"prior": prior}
        if episodes.classes is not None:
            extras |= initial | {"query": query, "background": background, "classes": episodes.classes - 1}
            kept = ("labels", "background", "positive", "negative")
            extras |= {f"support_{name}": episodes.supports[name] for name in kept}
        return self.classify(self.enrichment.fuse(merged, query.shape[-2:]), extras)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        """Also adds the batch's negatives to the memory, before they are used."""
        extras, terms = prediction.extras, super().losses(prediction, target)
        query, classes = extras["query"], extras["classes"]
        negatives = [negative(query, extras["background"], target.masks), extras["support_negative"].mean(dim=1)]
        self.memory.add(torch.cat(negatives), classes.repeat(2))
        anchors = prototype(query, prefers_second(prediction.scores))
        backgrounds = torch.cat([extras["background"], extras["support_background"].flatten(0, 1)])
        labels = torch.cat([target.masks, extras["support_labels"].flatten(0, 1).long()])
        return {
            "main": terms["main"],
            "auxiliary": 0.4 * terms["auxiliary"],
            "initial": 0.6 * self.scale_loss(extras, target.masks, "initial"),
            "background": background_loss(backgrounds, labels),
            "contrast": 0.01 * self.memory.contrast(anchors, extras["support_positive"].mean(dim=1), classes),
        }

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        imported = super().import_state(renamed(state, RELEASED_NAMES), origin, shots)
        return Imported(imported.state, imported.settings | {"save_memory": False})
