"""FPTrans (Zhang et al., "Feature-Proxy Transformer for Few-Shot Segmentation", NeurIPS 2022)."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.recipes import agmtr_recipes, changed
from methods.layers.convs import Upsampler
from methods.layers.losses import boundary_closeness, class_weights, mean_cross_entropy, pixel_weights
from methods.layers.matching import cosines, masked_mean, support_cells, to_grid, two_class_logits, unit
from methods.layers.pretrained import renamed
from methods.layers.vit import DEIT_B, ViT, ViTSettings
from registry import IGNORE, METHODS, UserError
from registry.frame import Frame
from registry.method import Episodes, Features, Imported, Method, Prediction, Target, sent
from registry.network import Task
from registry.recipes import Recipe

REGIONS = 5
"""Background proxies for each support."""
TOKENS = 12
"""Prompt tokens for each proxy."""

RELEASED_NAMES = {
    "encoder.backbone.prompt_tokens": "pool",
    "encoder.backbone.": "encoder.model.",
    "original_encoder.": "frozen.model.",
    "purifier.": "upsampler.",
}
RELEASED_BACKBONES = {  # by width, and whether there is a distillation token
    (192, True): "deit_tiny_distilled_patch16_224.fb_in1k",
    (384, True): "deit_small_distilled_patch16_224.fb_in1k",
    (768, True): DEIT_B,
    (192, False): "vit_tiny_patch16_224",
    (384, False): "vit_small_patch16_224",
    (768, False): "vit_base_patch16_384.augreg_in1k",
}
RELEASED_VIT_B = "B_16-i1k-300ep-lr_0.001-aug_medium1-wd_0.1-do_0.0-sd_0.0--imagenet2012-steps_20k-lr_0.01-res_384.npz"


def partition(background: Tensor, first: Tensor) -> Tensor:
    """Divides each background into five regions, the cells nearest to five seeds that lie far apart.

    Args:
        background: `(…, n)` bool on a square grid. If under five cells are set, the grid's first five are added.
        first: `(…)` in [0, 1): how far through the background's cells, in row-major order, the first seed lies.

    Returns:
        The regions' masks, `(…, 5, n)` bool.
    """
    indices = torch.arange(background.shape[-1], device=background.device)
    rows, columns = indices // (side := math.isqrt(len(indices))), indices % side
    background = background | ((background.sum(dim=-1, keepdim=True) < REGIONS) & (indices < REGIONS))
    counted = background.cumsum(dim=-1)
    seed = (counted <= (first[..., None] * counted[..., -1:]).long()).sum(dim=-1, keepdim=True)
    distances = []
    for _ in range(REGIONS):
        distances.append((rows - seed // side) ** 2 + (columns - seed % side) ** 2)
        nearest, owner = torch.stack(distances, dim=-2).min(dim=-2)
        seed = nearest.masked_fill(~background, -1).argmax(dim=-1, keepdim=True)
    return (owner[..., None, :] == indices[:REGIONS, None]) & background[..., None, :]


def proxies(cells: Tensor, masks: Tensor, first: Tensor, *, eps: float) -> Tensor:
    """Returns the `(B, 1 + 5K, C)` proxies: the target's mean feature, then each background region's, shot by shot.

    Args:
        cells: `(B, K, n, C)`.
        masks: `(B, K, H, W)`.
        first: `(B, K)`, for `partition`.
        eps: Added to the target's area.
    """
    regions = support_cells(masks.flatten(0, 1), math.isqrt(cells.shape[2]))
    target, background = (region.unflatten(0, masks.shape[:2]) for region in regions)
    means = masked_mean(cells, target[:, :, None], eps).mean(dim=1)
    return torch.cat([means, masked_mean(cells, partition(background, first), 0).flatten(1, 2)], dim=1)


def pair_counts(query_labels: Tensor, support_labels: Tensor) -> Tensor:
    """Returns how many pairs `pairwise_loss` keeps in each episode, from `(B, n)` and `(B, m)` labels."""
    query_target, query_rest, target, rest = (
        (labels == value).sum(dim=1) for labels in (query_labels, support_labels) for value in (1, 0)
    )
    return (target * (query_target + query_rest) + rest * query_target).float()


def pairwise_loss(query: Tensor, supports: Tensor, query_labels: Tensor, support_labels: Tensor) -> Tensor:
    """Returns the binary cross-entropy of "same label" over pairs of `(B, n, C)` query and `(B, m, C)` support cells.

    Pairs in which both cells are background, or either is ignored, are left out.
    """
    rows, columns = support_labels[:, :, None], query_labels[:, None]
    kept = (rows != IGNORE) & (columns != IGNORE) & ((rows == 1) | (columns == 1))
    logits = 10 * (unit(supports) @ unit(query).mT).float()
    return (functional.softplus(torch.where(rows == columns, -logits, logits)) * kept).sum() / (kept.sum() + 1e-6)


class FPTransSettings(ViTSettings):
    """FPTrans's settings.

    Attributes:
        pair_weight: λ, the weight of the pairwise loss.
        byte_weights: Whether boundary weights run to 255 and not to 1, as the release's COCO preparation leaves them.
        target_weight: How much more a target pixel weighs in the cross-entropies. The paper has 1.
        plain_start: Whether the upsampler starts as plain bilinear doubling, which a short recipe needs.
    """

    pair_weight: NonNegativeFloat = 0.02
    byte_weights: bool = False
    target_weight: PositiveFloat = 1.0
    plain_start: bool = False


@METHODS.register("fptrans")
class FPTrans(Method):
    """FPTrans (Zhang et al., NeurIPS 2022): a ViT prompted by the support, and a linear head of proxies."""

    title = "FPTrans"
    version = 1
    Settings = FPTransSettings

    def __init__(self, settings: FPTransSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = ViT(settings)
        self.frozen = ViT(settings).requires_grad_(False)
        if self.encoder.grid**2 < REGIONS:
            raise UserError(f"Cannot use size={settings.size}: FPTrans needs at least three patches a side.")
        self.vectors = 1 + REGIONS * task.shots
        self.pool = nn.Parameter(0.02 * torch.randn(task.base_classes * self.vectors, TOKENS, self.encoder.width))
        self.upsampler = Upsampler(self.encoder.width, start_plain=settings.plain_start)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        """Returns its recipes. On iSAID, and any other benchmark that its paper lacks, they are AgMTR's."""
        paper, quick = (agmtr_recipes(benchmark)[name] for name in ("paper", "quick"))
        if benchmark in ("pascal", "coco"):
            batch = 4 if benchmark == "pascal" else 16 if shots == 1 else 8
            paper = changed(paper, {}, epochs=30, batch=batch, lr=1e-3, schedule="constant")
        if benchmark == "coco":
            paper = changed(paper, {"depth": 12, "pair_weight": 1e-4, "byte_weights": True})
        return {"paper": paper, "quick": changed(quick, {"plain_start": True})}

    @property
    def frame(self) -> Frame:
        return Frame(self.encoder.size)

    def encode(self, images: Tensor) -> Features:
        return {"pixels": images}  # the trained encoder needs the episode's prompts

    def as_support(self, features: Features, masks: Tensor) -> Features:
        return {**features, "mask": masks, "frozen": self.frozen(features["pixels"]).flatten(1, 2)}

    def draw(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """Returns random `(B, 1 + 5K)` distinct pool entries, and `(B, 2, K)` first seeds for the two partitions."""
        generators = episodes.generators()
        entries = [torch.randperm(len(self.pool), generator=generator)[: self.vectors] for generator in generators]
        firsts = [torch.rand(2, self.task.shots, generator=generator) for generator in generators]
        return sent(torch.stack(entries), self.pool.device), sent(torch.stack(firsts), self.pool.device)

    def segment(self, episodes: Episodes) -> Prediction:
        supports, side = episodes.supports, 2 * self.encoder.grid
        entries, firsts = self.draw(episodes)
        vectors = proxies(supports["frozen"], supports["mask"], firsts[:, 0], eps=1e-6)
        images = torch.cat([supports["pixels"], episodes.query["pixels"][:, None]], dim=1)
        patches, prompts = self.prompted(images, (self.pool[entries] + vectors[:, :, None]).flatten(1, 2))
        cells = self.upsampler(patches)
        support_features, query = cells[:, :-1], unit(cells[:, -1])

        def logits(vectors: Tensor) -> Tensor:
            return two_class_logits(cosines(vectors, query), 1).unflatten(-1, (side, side))

        scores = logits(proxies(support_features, supports["mask"], firsts[:, 1], eps=1e-5))
        if not self.training:
            return Prediction(scores)
        # As released, the background prompts form five groups whatever K is.
        target = prompts[:, :TOKENS].mean(dim=1, keepdim=True)
        groups = torch.cat([target, prompts[:, TOKENS:].unflatten(1, (REGIONS, -1)).mean(dim=2)], dim=1)
        extras = {
            "prompt_scores": logits(self.upsampler(groups[:, :, None, None])[:, :, 0]),
            "query_cells": query,
            "support_cells": support_features.flatten(1, 2),
            "support_labels": to_grid(supports["mask"].flatten(0, 1), side).view(len(query), -1),
        }
        return Prediction(scores, extras)

    def prompted(self, images: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Encodes an episode's images, and averages every token but the patches over them after each block.

        Args:
            images: `(B, K + 1, 3, H, W)`.
            prompts: `(B, P, C)`.

        Returns:
            The `(B, K + 1, h, w, C)` patch features, and the `(B, P, C)` prompts, which skip the final norm.
        """
        model, sequences = self.encoder.model, images.shape[:2]
        tokens = self.encoder.embed(images.flatten(0, 1)).unflatten(0, sequences)
        # Attention ignores order, so the prompts can go beside the other shared tokens, in front of the patches.
        tokens = torch.cat([prompts[:, None].expand(-1, sequences[1], -1, -1), tokens], dim=2)
        shared = prompts.shape[1] + model.num_prefix_tokens
        for block in model.blocks:
            tokens = block(tokens.flatten(0, 1)).unflatten(0, sequences)
            tokens[:, :, :shared] = tokens[:, :, :shared].mean(dim=1, keepdim=True)
        patches = model.norm(tokens[:, :, shared:]).unflatten(2, (self.encoder.grid, -1))
        return patches, tokens[:, 0, : prompts.shape[1]]

    def loss_weights(self, masks: Tensor, support_masks: Tensor) -> Features:
        side = 2 * self.encoder.grid
        support_labels = to_grid(support_masks.flatten(0, 1), side).view(len(masks), -1)
        return {"pixels": self._pixel_weights(masks), "pairs": pair_counts(to_grid(masks, side), support_labels)}

    def _pixel_weights(self, masks: Tensor) -> Tensor:
        closeness = boundary_closeness(masks)
        weights = 1 + ((255 * closeness).floor() if self.settings.byte_weights else closeness)
        return weights * class_weights(masks, self.settings.target_weight)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        extras, masks = prediction.extras, target.masks
        logits = torch.stack([prediction.scores, extras["prompt_scores"]], dim=1)
        features, prompts = mean_cross_entropy(logits, masks, pixel_weights(target, self._pixel_weights))
        query_labels = to_grid(masks, prediction.scores.shape[-1])
        pairs = pairwise_loss(extras["query_cells"], extras["support_cells"], query_labels, extras["support_labels"])
        if "pairs" in target.weights:  # from a mean over these episodes' pairs to their part of the batch's mean
            pairs = pairs * target.weights["pairs"].mean()
        return {"features": features, "prompts": prompts, "pairs": self.settings.pair_weight * pairs}

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state = renamed(state, RELEASED_NAMES)
        distilled, pool = "encoder.model.dist_token" in state, state.get("pool")
        positions = state.get("encoder.model.pos_embed")
        if pool is None or positions is None or (pool.shape[-1], distilled) not in RELEASED_BACKBONES:
            raise UserError(f"{origin} is not a checkpoint of FPTrans on a ViT or DeiT. Give a bestckpt.pth file.")
        # The pool has classes × (1 + 5K) entries, and the released files are for 15 or 60 classes.
        released = {classes * (1 + REGIONS * count): count for classes in (15, 60) for count in (1, 5)}
        base_classes, rest = divmod(len(pool), 1 + REGIONS * shots)
        if rest or released.get(len(pool), shots) != shots:
            raise UserError(
                f"{origin} was not trained at {shots} shots: FPTrans's pool of {len(pool)} prompts is tied "
                "to K. Use the protocol with the checkpoint's K."
            )
        settings = {
            "backbone": RELEASED_BACKBONES[pool.shape[-1], distilled],
            "depth": sum(key.startswith("encoder.") and key.endswith(".norm1.weight") for key in state),
            "size": 16 * math.isqrt(positions.shape[1] - 1 - distilled),
        }
        if any(key.startswith("frozen.") for key in state):
            return Imported(state, settings, base_classes)
        needed = "" if distilled else f"the file that it was trained from (for the released ViT-B, {RELEASED_VIT_B})"
        return Imported(state, settings, base_classes, rebuilt="frozen", weights_file=needed)
