"""The base class of ProtoFormer and APM, and the layers that they share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from methods.layers.cnn import CNN, CNNSettings, to_maps, to_rows
from methods.layers.convs import concatenate, reduction
from methods.layers.enrichment import Scales
from methods.layers.matching import resize
from methods.layers.prior import prior_mask, prototype, soft_mask, target_cells
from registry.frame import Frame
from registry.method import Episodes, Features, Method
from registry.network import Task

WIDTH = 64


class ProtoFormerSettings(CNNSettings):
    """ProtoFormer's settings, which APM extends.

    Attributes:
        scales: The sides of the four enrichment grids; by default 1, ½, ¼ and ⅛ of the features'.
    """

    scales: Scales | None = None


class Guidance(NamedTuple):
    """What the decoders of ProtoFormer and APM read of a batch of episodes.

    Attributes:
        query: `(B, 64, h, w)`, the query's features.
        prototype: `(B, 64)`, the mean over shots.
        prior: `(B, 1, h, w)`, the prior mask, also the mean over shots.
        area: `(B,)`, the supports' mean target area in cells.
    """

    query: Tensor
    prototype: Tensor
    prior: Tensor
    area: Tensor


class ProtoFormerBase(Method):
    """Encodes with a frozen CNN, and reduces mid-level features to 64 channels. Its scores are probabilities."""

    frozen_encode = True

    def __init__(self, settings: ProtoFormerSettings, task: Task, *, dilate_first_blocks: bool) -> None:
        super().__init__(settings, task)
        self.encoder = CNN(settings, dilate_first_blocks=dilate_first_blocks).freeze()
        self.narrow_query = reduction(sum(self.encoder.widths[:2]), WIDTH, norm=True)
        self.narrow_support = reduction(sum(self.encoder.widths[:2]), WIDTH, norm=True)

    @property
    def frame(self) -> Frame:
        return Frame(self.settings.size, antialias=True)

    def encode(self, images: Tensor) -> Features:
        second, third = self.encoder.middle(images)
        return {"middle": to_rows(concatenate(second, third)), "high": to_rows(self.encoder.high(third))}

    def as_query(self, features: Features) -> Features:
        return {"narrow": to_rows(self.narrow_query(to_maps(features["middle"]))), "high": features["high"]}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        mask = soft_mask(masks, features["high"].shape[1:3])
        return {"middle": features["middle"], "mask": mask, "high": target_cells(to_maps(features["high"]), mask)}

    def guidance(self, episodes: Episodes) -> Guidance:
        """Returns the decoder's inputs. Supports are reduced here, so that batch norm trains on all B·K at once."""
        query, supports = episodes.query, episodes.supports
        masks = supports["mask"]
        prototypes = prototype(self.narrow_support(to_maps(supports["middle"].flatten(0, 1))), masks.flatten(0, 1))
        return Guidance(
            to_maps(query["narrow"]),
            prototypes.unflatten(0, masks.shape[:2]).mean(dim=1),
            prior_mask(query["high"], supports["high"], self.inner_products).mean(dim=1, keepdim=True),
            masks.sum(dim=(2, 3, 4)).mean(dim=1),
        )

    def scores(self, probability: Tensor) -> Tensor:
        """Returns `(B, 2, H, W)` scores at the input's size, from the target's `(B, 1, h, w)` probability."""
        target = resize(probability, self.settings.size)
        return torch.cat([1 - target, target], dim=1)


def dot(maps: Tensor, vector: Tensor) -> Tensor:
    """Returns the `(B, 1, h, w)` float32 dot products of `(B, C, h, w)` maps with a `(B, C)` vector."""
    return (maps.float() * vector.float()[:, :, None, None]).sum(dim=1, keepdim=True)


class FeedForward(nn.Module):
    """The residual, post-norm feed-forward layer of width 16 that ends an update of the prototype."""

    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Linear(WIDTH, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, WIDTH), nn.Dropout(0.1)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens + self.branch(tokens))
