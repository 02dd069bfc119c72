"""Training-free matching on a frozen DINOv2, refined on the query.

Each support is clustered into a few target and background prototypes. Matching them with the query's cells in both
directions gives each cell a score, called its evidence. The evidence is then smoothed between query cells that are near
and alike, and the cells with the highest and the lowest evidence serve as a second support from the query itself.

Letters: `n` = h·w cells, and `P` prototypes of a region.
"""

from collections.abc import Mapping

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional

from methods.layers.matching import TEMPERATURE, cosines, masked_mean, unit
from methods.layers.vit import ViT, ViTSettings
from registry import METHODS
from registry.frame import Frame
from registry.method import Episodes, Features, Method, Prediction
from registry.network import Task
from registry.recipes import Recipe

DINOV2_S = "vit_small_patch14_dinov2.lvd142m"
SIZE = 448

# Factors on cosines or on evidence before a softmax.
CLUSTER_SHARPNESS = 50.0
FORWARD_SHARPNESS = 14.0
BACKWARD_SHARPNESS = 50.0
SEED_SHARPNESS = (7.0, 35.0)  # the background is varied, so its seed is the broader one

CLUSTER_ROUNDS = 3
LEAST_CLAIM = 0.05  # bounds what a cell loses when no prototype picks it
UNSEEN_BACKGROUND = 0.35  # stands in for the background's cosine when no support shows any
PRESENT = 0.03  # if the query's best cells have less evidence than this, the target may be absent
ALIKE = 0.63  # nine in ten supports have a lower likeness between their target and their background


class DinoSettings(ViTSettings):
    """Settings of `dino`. The defaults serve every data set, and were chosen on iSAID training tiles with DINOv2-S.

    Attributes:
        early_weight: The share of a cosine that comes from the block at three quarters of the depth. The last block
            gives the rest.
        position_rank: How many directions that encode position are removed from each block's features. It is at most
            a quarter of the channels, and of the cells.
        prototypes: P, for each support's target and for its background.
        backward: The weight of matching from the target's prototypes to the query.
        feature_affinity: How much the cosine of two query cells adds to their log-affinity.
        colour_affinity: How much the distance between their mean colours, as RGB in [0, 1], takes from it.
        reach: The standard deviation of the affinity's Gaussian window, as a share of the frame's side.
        self_target: The weight of a cell's likeness to the query's cells of highest evidence.
        self_background: The weight of its likeness to those of lowest evidence.
        doubt: How fast all scores fall as the highest evidence sinks under `PRESENT`.
        caution: How fast the threshold rises as the cosine between a support's target and background passes `ALIKE`.
            In a uniform scene, all cells resemble the target.
        threshold: The score over which a cell is target. Raise it for fewer false positives.
    """

    backbone: str = DINOV2_S
    early_weight: float = Field(0.4, ge=0, le=1)
    position_rank: NonNegativeInt = 48
    prototypes: PositiveInt = 8
    backward: NonNegativeFloat = 0.04
    feature_affinity: NonNegativeFloat = 4.0
    colour_affinity: NonNegativeFloat = 11.0
    reach: float = Field(0.1, ge=0.001)
    self_target: NonNegativeFloat = 0.45
    self_background: NonNegativeFloat = 0.17
    doubt: NonNegativeFloat = 1.5
    caution: NonNegativeFloat = 0.5
    threshold: float = 0.13


class PositionDebiasedViT(ViT):
    """A ViT that joins two blocks' features, after projecting out the directions that encode a cell's position.

    Those directions would make a support's target match whatever lies at the same position in the query.

    Attributes:
        positions: `(2, rank, C)` orthonormal directions for each block. They follow from the weights, so they are not
            stored, and are zero until those are loaded.
    """

    positions: Tensor

    def __init__(self, settings: DinoSettings) -> None:
        super().__init__(settings)
        self.shares = settings.early_weight, 1 - settings.early_weight
        rank = min(settings.position_rank, self.width // 4, self.grid**2 // 4)
        self.register_buffer("positions", torch.zeros(2, rank, self.width), persistent=False)

    @torch.no_grad()
    def load_pretrained(self) -> None:
        """Loads the weights and finds `positions`: the main directions of variation over a faintly noisy grey image."""
        super().load_pretrained()
        noise = torch.rand(1, 3, self.size, self.size, generator=torch.Generator().manual_seed(0))
        cells = self.tapped(0.5 + 0.1 * (noise.to(self.positions.device) - 0.5))[0]
        directions = torch.linalg.svd(cells - cells.mean(dim=1, keepdim=True), full_matrices=False).Vh
        self.positions.copy_(directions[:, : self.positions.shape[1]])

    def tapped(self, images: Tensor) -> Tensor:
        """Returns `(N, 2, n, C)` unit cells of the early and the last block, for `(N, 3, H, W)` RGB in [0, 1]."""
        blocks = self.model.blocks
        split = max(1, 3 * len(blocks) // 4)
        early = blocks[:split](self.embed(images))
        tokens = torch.stack([early, blocks[split:](early)], dim=1)
        return unit(self.model.norm(tokens)[:, :, self.model.num_prefix_tokens :])

    def forward(self, images: Tensor) -> Tensor:
        """Returns the `(N, h, w, 2C)` float32 unit cells of `(N, 3, H, W)` RGB images in [0, 1]."""
        cells = self.tapped(images)
        with torch.autocast(cells.device.type, enabled=False):
            blocks = unit(cells - cells @ self.positions.mT @ self.positions).unbind(dim=1)
        joined = torch.cat([block * share**0.5 for block, share in zip(blocks, self.shares, strict=True)], dim=-1)
        return joined.unflatten(1, (self.grid, self.grid))


def cluster(cells: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Clusters a region's cells by soft spherical k-means, starting from cells evenly spaced through its area.

    Args:
        cells: `(N, n, C)` float32 unit vectors.
        weights: `(N, n)`, the share of each cell that lies in the region.
        count: P.

    Returns:
        `(N, P, C)` unit prototypes, and their `(N, P)` shares of the region. Both are zero for an empty region.
    """
    covered = weights.cumsum(dim=1)
    area = covered[:, -1:]
    starts = torch.searchsorted(covered, area * (torch.arange(count, device=cells.device) + 0.5) / count)
    prototypes = cells.take_along_dim(starts[..., None], dim=1)
    for _ in range(CLUSTER_ROUNDS):
        members = (CLUSTER_SHARPNESS * cosines(prototypes, cells)).softmax(dim=1) * weights[:, None]
        prototypes = unit(masked_mean(cells, members))
    return prototypes, functional.normalize(members.sum(dim=2), p=1, dim=1)


def soft_nearest(similarity: Tensor, shares: Tensor) -> Tensor:
    """Returns the `(B, n)` soft maxima of `(B, M, n)` cosines over prototypes, whose `(B, M)` shares sum to 1."""
    return (FORWARD_SHARPNESS * similarity + shares.log()[..., None]).logsumexp(dim=1) / FORWARD_SHARPNESS


def claims(similarity: Tensor, shares: Tensor) -> Tensor:
    """Returns how much of the target picks each query cell as its match: `(B, n)`, mean 1. See `soft_nearest`."""
    picks = (BACKWARD_SHARPNESS * similarity).softmax(dim=2)
    return similarity.shape[2] * (shares[..., None] * picks).sum(dim=1)


@METHODS.register("dino")
class Dino(Method):
    """Two-way prototype matching on a frozen DINOv2, refined by the query's own affinities. No training."""

    title = "DINO matching"
    version = 1
    Settings = DinoSettings
    settings: DinoSettings

    def __init__(self, settings: DinoSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = PositionDebiasedViT(settings).requires_grad_(False)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        return dict.fromkeys(("paper", "quick"), Recipe({"size": SIZE}))

    @property
    def frame(self) -> Frame:
        return Frame(self.encoder.size, align_corners=False, antialias=True)

    def encode(self, images: Tensor) -> Features:
        """Returns `cells`, `(N, n, 2C)` float16 unit vectors, and their mean `colours`, `(N, n, 3)`."""
        colours = functional.adaptive_avg_pool2d(images, self.encoder.grid).flatten(2).mT
        return {"cells": self.encoder(images).flatten(1, 2).half(), "colours": colours}

    def as_query(self, features: Features) -> Features:
        """Returns `cells`, and their `affinity` to one another: `(N, n, n)` float16 whose rows sum to 1."""
        settings, grid, cells = self.settings, self.encoder.grid, features["cells"].float()
        steps = torch.arange(grid, device=cells.device) / (grid * settings.reach)
        window = (steps[:, None] - steps).square() / 2
        with torch.autocast(cells.device.type, enabled=False):
            logits = settings.feature_affinity * cosines(cells, cells)
            logits -= (window[:, None, :, None] + window[None, :, None, :]).view(grid**2, -1)
            colours = features["colours"].float()
            # The quicker form, by a matrix product, is inexact for colours that are nearly equal.
            distances = torch.cdist(colours, colours, compute_mode="donot_use_mm_for_euclid_dist")
            affinity = (logits - settings.colour_affinity * distances).softmax(dim=2)
        return {"cells": features["cells"], "affinity": affinity.half()}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        """Returns `prototypes`, `(N, 2, P, 2C)`, and their `shares`, `(N, 2, P)`: background first, then target."""
        regions = torch.stack([masks == 0, masks == 1], dim=1).float()
        weights = functional.adaptive_avg_pool2d(regions, self.encoder.grid).flatten(2)
        cells = features["cells"].float()
        with torch.autocast(cells.device.type, enabled=False):
            clusters = [cluster(cells, region, self.settings.prototypes) for region in weights.unbind(dim=1)]
        prototypes, shares = (torch.stack(pair, dim=1) for pair in zip(*clusters, strict=True))
        return {"prototypes": prototypes, "shares": shares}

    def segment(self, episodes: Episodes) -> Prediction:
        cells, affinity = episodes.query["cells"].float(), episodes.query["affinity"].float()
        with torch.autocast(cells.device.type, enabled=False):
            evidence = self.evidence(cells, episodes.supports)
            margin = self.refine(evidence, cells, affinity) - self.threshold_offset(episodes.supports)
        scores = TEMPERATURE * torch.stack([torch.zeros_like(margin), margin], dim=1)
        return Prediction(scores.unflatten(-1, (self.encoder.grid, -1)))

    def evidence(self, cells: Tensor, supports: Features) -> Tensor:
        """Returns `(B, n)` scores of the query's `(B, n, 2C)` cells against the supports, positive for the target."""
        prototypes = supports["prototypes"].transpose(1, 2).flatten(1, 3)
        shares = functional.normalize(supports["shares"].transpose(1, 2).flatten(2), p=1, dim=2)
        background, target = cosines(prototypes, cells).chunk(2, dim=1)
        seen = shares[:, 0].any(dim=1, keepdim=True)
        rival = torch.where(seen, soft_nearest(background, shares[:, 0]), UNSEEN_BACKGROUND)
        backward = (claims(target, shares[:, 1]) + LEAST_CLAIM).log()
        return soft_nearest(target, shares[:, 1]) - rival + self.settings.backward * backward

    def threshold_offset(self, supports: Features) -> Tensor:
        """Returns the threshold's `(B, 1)` rise, from the mean cosine between target and background prototypes."""
        background, target = (supports["prototypes"] * supports["shares"][..., None]).sum(dim=3).unbind(dim=2)
        return self.settings.caution * ((background * target).sum(dim=2).mean(dim=1, keepdim=True) - ALIKE).relu()

    def refine(self, evidence: Tensor, cells: Tensor, affinity: Tensor) -> Tensor:
        """Returns `(B, n)` margins from `(B, n)` evidence, the query's `(B, n, 2C)` cells and `(B, n, n)` affinity."""

        def spread(values: Tensor) -> Tensor:
            return (values[:, None] @ affinity.mT)[:, 0]

        settings, shared = self.settings, spread(evidence)
        worst, best = (-SEED_SHARPNESS[0] * shared).softmax(dim=1), (SEED_SHARPNESS[1] * shared).softmax(dim=1)
        direction = (settings.self_target * best - settings.self_background * worst)[:, None] @ cells
        likeness = (direction @ cells.mT)[:, 0]
        # Every query has a best cell, target or not, so its likeness alone would always find something.
        shortfall = (PRESENT - (best * shared).sum(dim=1, keepdim=True)).relu()
        return spread((evidence + shared) / 2 + spread(likeness)) - settings.doubt * shortfall - settings.threshold
