"""R2Net (Lang et al., "Global Rectification and Decoupled Registration for Few-Shot Segmentation…", TGRS 2023)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from methods.bases.bam import BAMBase
from methods.bases.decoder import Decoder, DecoderSettings, decoder_names, quick_recipe
from methods.bases.pfenet import WIDTH
from methods.bases.recipes import changed, pfenet_recipes, with_base_stage
from methods.layers.cnn import import_backbone, to_maps
from methods.layers.convs import PriorMerge, concatenate, conv_relu, favour_prior
from methods.layers.losses import cross_entropy
from methods.layers.matching import cosines, resize, unit
from methods.layers.plain_start import wire
from methods.layers.pretrained import renamed
from methods.layers.prior import prior_mask, prototypes
from registry import METHODS, UserError
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    "base_layer.0.features.": "base_head.pyramid.",
    "base_layer.1.": "base_head.classifier.",
    **decoder_names("decode.{}", "decoder"),
}
RELEASED_SEED = 321


def register(candidates: Tensor, unit_cells: Tensor) -> Tensor:
    """Gives each query cell the candidate nearest to it in each shot, and combines the shots.

    Args:
        candidates: `(B, K, M, C)` prototypes.
        unit_cells: `(B, n, C)`, normalised by `unit`.

    Returns:
        `(B, C, n)`. The shots' weights sum to 1/K, as in the release.
    """
    shots, count = candidates.shape[1:3]
    similarity = cosines(candidates.flatten(1, 2), unit_cells).unflatten(1, (shots, count))
    nearest = similarity.argmax(dim=2, keepdim=True) == torch.arange(count, device=candidates.device)[:, None]
    weights = nearest * similarity.sum(dim=2, keepdim=True).softmax(dim=1) / shots
    return (weights.flatten(1, 2).mT @ candidates.flatten(1, 2)).mT


def area_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Returns the loss on the share of each query that `(B, 2, h, w)` logits call target. Ignored pixels count."""
    margin = resize(logits[:, 1:].float() - logits[:, :1].float(), masks.shape[-2:])
    area = margin.sigmoid().mean(dim=(1, 2, 3)).clamp(1e-20, 1 - 1e-6)  # either logarithm would be infinite
    error = (area - (masks == 1).float().mean(dim=(1, 2))) ** 2
    return -((1 - area) * area.log() + error * (1 - error).clamp(min=1e-6).log()).mean()


@METHODS.register("r2net")
class R2Net(BAMBase):
    """R2Net (Lang et al., TGRS 2023): base-class prototypes, and target and background decoded apart."""

    title = "R2Net"
    version = 1
    Settings = DecoderSettings
    global_prototypes: Tensor

    def __init__(self, settings: DecoderSettings, task: Task) -> None:
        width, classes = settings.width, task.base_classes + 1
        super().__init__(settings, task, width=width)
        self.register_buffer("global_prototypes", torch.randn(classes, width))  # the release never updates this noise
        self.alpha = nn.Parameter(1 + torch.randn(classes, 1))
        self.beta = nn.Parameter(torch.randn(classes, 1))
        self.init_merge = PriorMerge(2 * width + 1, width)
        self.init_merge_bg = conv_relu(2 * width, width)
        self.decoder = Decoder(width, 1)
        favour_prior(self, settings.prior_gain)
        if settings.plain_start:  # the two branches share their biases, so the threshold follows the mean
            wire(self.init_merge[0], 0, {-1: 1})
            wire(self.init_merge_bg[0], 0, {})
            self.decoder.relay(8, of_mean=1.3)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper = pfenet_recipes(benchmark)["paper"]
        if benchmark == "isaid":
            paper = changed(paper, {}, epochs=12)
        quick = quick_recipe(steps=80, target_weight=6.0)
        return with_base_stage({"paper": paper, "quick": quick}, benchmark)

    @torch.no_grad()
    def after_step(self) -> None:
        for tensor in (self.alpha, self.beta, self.global_prototypes):
            tensor.clamp_(0, 1)

    def as_query(self, features: Features) -> Features:
        query = super().as_query(features)
        return query | {"base": self.base_head(to_maps(query["high"])).float().softmax(dim=1)}

    def summarise(self, narrow: Tensor, mask: Tensor, labels: Tensor, third: Tensor) -> Features:
        base = self.base_head(self.encoder.high(third)).float().softmax(dim=1)
        pooled = prototypes(narrow, torch.cat([mask, 1 - mask, base], dim=1))
        return {"target": pooled[:, :1], "background": pooled[:, 1:2], "local": pooled[:, 2:]}

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        local, gate = supports["local"], query["base"][:, :1]
        rectified = self.alpha * self.global_prototypes + self.beta * local
        own, others = local[:, :, :1], rectified  # to the PSPNet, a novel class is background
        if episodes.classes is not None:  # in training the target is itself a base class
            target = episodes.classes.view(-1, 1, 1, 1)
            rest = torch.arange(self.task.base_classes, device=target.device)[:, None]
            own, others = (rectified.take_along_dim(index, dim=2) for index in (target, rest + (rest >= target)))
            gate = gate + query["base"].take_along_dim(target, dim=1)

        narrow, cells = to_maps(query["narrow"]), unit(query["narrow"].flatten(1, 2))
        foreground, background = (
            register(torch.cat(candidates, dim=2), cells).unflatten(2, narrow.shape[2:])
            for candidates in ([supports["target"], own], [supports["background"], others])
        )
        prior = prior_mask(query["high"], supports["high"], self.inner_products).mean(dim=1, keepdim=True)
        foreground = self.init_merge(concatenate(narrow, foreground, prior)) * gate.to(narrow.dtype)
        background = self.init_merge_bg(concatenate(narrow, background))
        scores = torch.cat([self.decoder(background), self.decoder(foreground)], dim=1)
        return Prediction(scores, {"prior": prior, "local": local, "rectified": rectified})

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        local, rectified = (unit(prediction.extras[name].mean(dim=0)) for name in ("local", "rectified"))
        count, pairs = rectified.shape[1], (rectified[:, :, None] * rectified[:, None]).sum(dim=3)
        between = pairs.triu(1).sum(dim=(1, 2)) / (count * (count - 1) / 2)
        return {
            "main": cross_entropy(prediction.scores, target.masks, self.settings.target_weight),
            "area": 0.5 * area_loss(prediction.scores, target.masks),
            "separation": 0.5 * between.mean(),
            "compactness": 0.5 * (1 - (local * rectified).sum(dim=2)).mean(),
        }

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_backbone(renamed(state, RELEASED_NAMES))
        if "alpha" not in state:
            raise UserError(f"{origin} is not a checkpoint of R2Net's second stage. Give its best.pth or latest.pth.")
        # The file omits the global prototypes, so the authors' test script draws them anew too.
        noise = torch.randn(len(state["alpha"]), WIDTH, generator=torch.Generator().manual_seed(RELEASED_SEED))
        return Imported(state | {"global_prototypes": noise}, {"backbone": backbone, "width": WIDTH}, len(noise) - 1)
