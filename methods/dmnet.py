"""DMNet (Bi et al., "Not Just Learning From Others but Relying on Yourself…", TGRS 2023).

The released known-class suppressor outputs zero everywhere, so it is left out, with the class memory that it reads.
"""

from collections.abc import Mapping
from math import isqrt
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.decoder import Decoder, DecoderSettings, decoder_names, quick_recipe
from methods.bases.pfenet import WIDTH, PFENetBase
from methods.bases.recipes import changed, pfenet_recipes
from methods.layers.cnn import import_backbone, to_maps, to_rows
from methods.layers.convs import PriorMerge, concatenate, double_conv, favour_prior
from methods.layers.losses import cross_entropy
from methods.layers.matching import cosines, masked_mean, resize, unit
from methods.layers.plain_start import wire
from methods.layers.pretrained import renamed
from methods.layers.prior import InnerProducts, prior_mask
from registry import METHODS, UserError
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    "coatten_linear.": "coattention.position.",
    "coatten_linear_channel.": "coattention.channel.",
    "fuse_conv.": "coattention.fuse.",
    **{f"afha{index}": f"coattention.alpha{index}" for index in (1, 2)},
    **{f"beta{index}": f"coattention.beta{index}" for index in (1, 2)},
    **decoder_names("{}", "decoder"),
}
UNUSED = ("extra_gate.", "alpha_conv.", "inner_cls.")
"""Modules that the release builds or lists for its optimiser, and never calls."""
FALLBACK_CELLS = 12


class CoAttention(nn.Module):
    """Mixes a query's and its supports' features by attention over positions and over channels (CPRM).

    Args:
        width: The features' channels.
        grid: The side on which channels are compared. The weights have a row and a column for each of its cells.
    """

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.position = nn.Linear(width, width, bias=False)
        self.channel = nn.Linear(grid**2, grid**2, bias=False)
        self.fuse = nn.Linear(width, width, bias=False)
        self.alpha1, self.alpha2, self.beta1, self.beta2 = (nn.Parameter(torch.full((1,), 0.5)) for _ in range(4))

    def by_channel(self, rows: Tensor) -> Tensor:
        """Returns `(N, h, w, C)` features as `(N, C, grid²)`."""
        return resize(to_maps(rows), self.grid).flatten(2)

    def project(self, query: Tensor) -> Features:
        """Returns the projections of `(N, h, w, C)` query features, which `forward` needs beside them."""
        return {"by_position": self.position(query.flatten(1, 2)), "by_channel": self.channel(self.by_channel(query))}

    def forward(self, query: Features, supports: Features, inner_products: InnerProducts) -> tuple[Tensor, ...]:
        """Returns the `(B, C, h, w)` query, the `(B, C)` prototype and the `(B, 1, h, w)` affinity: means over shots.

        Call it without autocast: the softmaxes have no scale, so they would magnify rounding.
        """
        cells, projected = query["narrow"].flatten(1, 2).float(), query["by_position"].float()
        mixed, pooled = [], []
        for rows, mask in zip(supports["narrow"].float().unbind(1), supports["soft_mask"].unbind(1), strict=True):
            support = rows.flatten(1, 2)
            channels = inner_products(query["by_channel"].float(), self.by_channel(rows))
            by_channel = inner_products(support, channels.softmax(dim=2))
            mixed.append(self.alpha1 * attend(projected, support, support) + self.alpha2 * by_channel)
            # The support's side is only pooled, and pooling commutes with the linear steps.
            by_position = masked_mean(attend(support, projected, cells), mask, eps=5e-4)
            by_channel = masked_mean(cells, mask, eps=5e-4) @ channels.softmax(dim=1)
            pooled.append(self.beta1 * by_position + self.beta2 * by_channel)
        fused = self.fuse(cells + torch.stack(mixed).mean(dim=0))
        affinity = (projected @ supports["narrow"].float().mean(dim=(2, 3)).mT).sigmoid().mean(dim=2, keepdim=True)
        fused, affinity = (to_maps(each.unflatten(1, query["narrow"].shape[1:3])) for each in (fused, affinity))
        return fused, self.fuse(torch.cat(pooled, dim=1).mean(dim=1)), affinity


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Returns attention without a scale, of `(B, n, C)` tensors. It never holds all n × n scores."""
    return functional.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None], scale=1.0)[:, 0]


def self_mining(cells: Tensor, coarse: Tensor) -> Tensor:
    """Segments a query by prototypes of its own cells (CSRM): first the sure ones, then those that resemble them.

    Args:
        cells: `(B, n, C)` float32 features.
        coarse: `(B, 2, n)` probabilities of the background and the target.

    Returns:
        `(B, 2, n)` logits. Their gradient reaches only `cells`.
    """

    def pair(background: float, target: float) -> Tensor:
        return torch.stack([coarse.new_full((1,), background), coarse.new_full((1,), target)])

    def grown(regions: Tensor, vectors: Tensor, threshold: Tensor | float) -> Tensor:
        undecided = ~regions.any(dim=1, keepdim=True)
        return regions | (undecided & ((10 * cosines(vectors, directions)).softmax(dim=1) > threshold))

    directions, sure = unit(cells), pair(0.6, 0.7)
    best = coarse.topk(min(FALLBACK_CELLS, coarse.shape[2])).indices
    fallback = torch.zeros_like(coarse, dtype=torch.bool).scatter(2, best, True)
    seeds = torch.where((coarse > sure).any(dim=2, keepdim=True), coarse > sure, fallback)
    first = vectors = masked_mean(cells, seeds, eps=0)
    regions = coarse >= sure
    for threshold in (pair(0.58, 0.65), pair(0.58, 0.65), 0.5):
        regions = grown(regions, vectors, threshold)
        vectors = masked_mean(cells, regions)
    return 10 * cosines(first.lerp(vectors, pair(0.7, 0.9)), directions)


class DMNetSettings(DecoderSettings):
    """DMNet's settings.

    Attributes:
        grid: The side that features are resized to for comparing their channels. The release has 32, its features' own.
    """

    grid: int = Field(32, ge=2, le=128)


@METHODS.register("dmnet")
class DMNet(PFENetBase):
    """DMNet (Bi et al., TGRS 2023): co-attention gives a coarse mask, which the query's own prototypes refine."""

    title = "DMNet"
    version = 1
    Settings = DMNetSettings

    def __init__(self, settings: DMNetSettings, task: Task) -> None:
        width = settings.width
        super().__init__(settings, task, fixed_statistics=True, width=width)
        self.coattention = CoAttention(width, settings.grid)
        self.init_merge = PriorMerge(2 * width + 2, width, channel=2 * width)
        self.beta_conv = double_conv(width)
        self.decoder = Decoder(width, 2)
        favour_prior(self, settings.prior_gain)
        if settings.plain_start:
            wire(self.init_merge[0], 0, {2 * width: 1})
            wire(self.beta_conv[2], 0, {})
            self.decoder.relay(5, threshold=0.6)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper = pfenet_recipes(benchmark)["paper"]
        if benchmark == "loveda":
            paper = changed(paper, {"size": 473, "grid": 60}, batch=4, lr=0.015)
        return {"paper": paper, "quick": quick_recipe(steps=120, target_weight=7.0)}

    def as_query(self, features: Features) -> Features:
        query = super().as_query(features)
        return query | self.coattention.project(query["narrow"])

    def summarise(self, narrow: Tensor, mask: Tensor, labels: Tensor, third: Tensor) -> Features:
        return {"narrow": to_rows(narrow), "soft_mask": mask.flatten(2)}

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports, device = episodes.query, episodes.supports, episodes.query["narrow"].device
        prior = prior_mask(query["high"], supports["high"], self.inner_products).mean(dim=1, keepdim=True)
        with torch.autocast(device.type, enabled=False):
            fused, prototype, affinity = self.coattention(query, supports, self.inner_products)
        merged = self.init_merge(concatenate(fused, prototype, prior, affinity))
        coarse = self.decoder(merged + self.beta_conv(merged)).float()
        with torch.autocast(device.type, enabled=False):
            scores = self_mining(query["narrow"].flatten(1, 2).float(), coarse.detach().flatten(2).softmax(dim=1))
        return Prediction(scores.unflatten(2, coarse.shape[2:]), {"coarse_logits": coarse, "prior": prior})

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        masks, weight = target.masks, self.settings.target_weight
        return {
            "main": cross_entropy(prediction.scores, masks, weight),
            "auxiliary": cross_entropy(prediction.extras["coarse_logits"], masks, weight),
        }

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        used = {key: tensor for key, tensor in state.items() if not key.startswith(UNUSED)}
        state, backbone = import_backbone(renamed(used, RELEASED_NAMES))
        channel, fuse, merge = "coattention.channel.weight", "coattention.fuse.weight", "init_merge.0.weight"
        if not {channel, fuse, merge} <= state.keys():
            raise UserError(f"{origin} is not a checkpoint of DMNet. Give a train…_epoch_….pth file.")
        state |= {fuse: state[fuse].flatten(1), merge: state[merge][:, :-1]}  # the last input is the suppressor's zero
        return Imported(state, {"backbone": backbone, "width": WIDTH, "grid": isqrt(len(state[channel]))})
