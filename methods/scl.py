"""SCL on PFENet (Zhang et al., "Self-Guided and Cross-Guided Learning for Few-Shot Segmentation", CVPR 2021)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from methods.bases.recipes import changed
from methods.bases.successor import Successor, SuccessorSettings
from methods.layers.cnn import RESNET_101, to_maps, to_rows
from methods.layers.convs import conv_relu
from methods.layers.enrichment import merge
from methods.layers.losses import cross_entropy
from methods.layers.matching import resize
from methods.layers.prior import prior_mask, prototype, whole_cells
from methods.pfenet import enrichment_recipes, scale_logits
from registry import IGNORE, METHODS
from registry.method import Episodes, Features, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

VECTORS = ("primary", "auxiliary")
"""The prototypes of the target's cells that a support's initial pass finds, and of those that it misses."""
SUPPORT_PASSES = ("initial", "refined")
RELEASED_SHOTS = 5
"""The release divides its sum over shots by this, whatever K is. That leaves the predicted masks as they are."""


def two_class_iou(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the `(N,)` mean IoU of background and target, of `(N, 2, h, w)` logits against `(N, H, W)` labels.

    A class that is in neither the prediction nor the labels has an IoU of 1.
    """
    margin = resize(logits[:, 1:].float() - logits[:, :1].float(), labels.shape[-2:])[:, 0]
    right = (margin > 0) == labels
    wrong = (~right & (labels != IGNORE)).sum(dim=(1, 2))
    hits = torch.stack([(right & (labels == label)).sum(dim=(1, 2)) for label in (0, 1)])
    return torch.where(wrong > 0, hits / (hits + wrong), 1).mean(dim=0)


@METHODS.register("scl")
class SCL(Successor):
    """SCL (Zhang et al., CVPR 2021): PFENet with a second prototype, of what it misses in the support itself."""

    title = "SCL"
    version = 1
    Settings = SuccessorSettings

    def __init__(self, settings: SuccessorSettings, task: Task) -> None:
        super().__init__(settings, task, guides=len(VECTORS))
        self.supp_init_merge = nn.ModuleList(conv_relu(3 * settings.width, settings.width) for _ in range(4))

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper, quick = enrichment_recipes(benchmark, quick_steps=420)
        paper = changed(paper, {"backbone": RESNET_101} if benchmark == "coco" else {}, shots=1)
        return {"paper": paper, "quick": changed(quick, {"prior_threshold": 0.6, "width": 128}, shots=1)}

    def support_pass(self, maps: Features, vectors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Segments supports, guided by two `(N, C)` vectors. Returns the logits and each scale's output.

        Args:
            maps: The supports' `narrow` features. A refined pass also has the initial pass's outputs, `finer0` to
                `finer2`, and reads them in place of its own, as the release does. All are channels last.
            vectors: Of these supports, or of others.
        """
        narrow = to_maps(maps["narrow"])
        borrowed = [to_maps(maps[name]) for name in maps if name.startswith("finer")]
        merged = merge(self.supp_init_merge, self.enrichment.pyramid(narrow), *vectors)
        enriched, inner = self.enrichment.fuse(merged, narrow.shape[-2:], borrowed)
        return self.cls(enriched), inner

    def summarise(self, narrow: Tensor, mask: Tensor, labels: Tensor, third: Tensor) -> Features:
        maps = {"narrow": to_rows(narrow)}
        initial = logits, inner = self.support_pass(maps, [prototype(narrow, mask)] * 2)
        target, found = whole_cells(mask), logits[:, 1:] > logits[:, :1]
        vectors = [prototype(narrow, target & found), prototype(narrow, target & ~found)]
        support = dict(zip(VECTORS, vectors, strict=True))
        if not self.training and self.task.shots == 1:
            return support

        maps |= {f"finer{level}": to_rows(output) for level, output in enumerate(inner[:-1])}
        refined = self.support_pass(maps, vectors)
        if not self.training:
            return support | maps | {"labels": labels, "own_iou": two_class_iou(refined[0], labels)}
        for name, (logits, inner) in zip(SUPPORT_PASSES, (initial, refined), strict=True):
            support |= {name: logits} | scale_logits(self.inner_cls, inner, name)
        return support | {"labels": labels}

    def shot_weights(self, supports: Features) -> Tensor:
        """Returns `(B, K)`: the mean IoU that each shot's two vectors reach on the episode's K supports."""
        total, labels = supports["own_iou"], supports["labels"].flatten(0, 1)
        maps = {name: rows.flatten(0, 1) for name, rows in supports.items() if name.startswith(("narrow", "finer"))}
        for shift in range(1, total.shape[1]):
            logits, _ = self.support_pass(maps, [supports[name].roll(shift, dims=1).flatten(0, 1) for name in VECTORS])
            total = total + two_class_iou(logits, labels).view(total.shape).roll(-shift, dims=1)
        return total / total.shape[1]

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        priors = prior_mask(query["high"], supports["high"], self.inner_products)
        shots, passes = priors.shape[1], []
        for shot in range(shots):
            guides = [*(supports[name][:, shot] for name in VECTORS), priors[:, shot, None]]
            passes.append(self.classify(self.enrichment(to_maps(query["narrow"]), *guides), {}))
        scores, extras = torch.stack([each.scores for each in passes], 1), {"prior": priors.mean(dim=1, keepdim=True)}
        if self.training:  # the release trains at one shot; with more, each counts alike
            extras |= {name: torch.stack([each.extras[name] for each in passes]).mean(0) for name in passes[0].extras}
            extras |= {name: rows for name, rows in supports.items() if name.startswith((*SUPPORT_PASSES, "labels"))}
        elif shots > 1:
            scores = scores * self.shot_weights(supports)[..., None, None, None] * (shots / RELEASED_SHOTS)
        return Prediction(scores.mean(dim=1), extras)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        terms, labels = super().losses(prediction, target), prediction.extras["labels"].flatten(0, 1).long()
        for name in SUPPORT_PASSES:
            logits = {key: rows.flatten(0, 1) for key, rows in prediction.extras.items() if key.startswith(name)}
            terms[name] = cross_entropy(logits[name], labels, self.settings.target_weight)
            terms[f"{name}_auxiliary"] = self.scale_loss(logits, labels, name)
        return terms
