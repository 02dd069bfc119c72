"""BAM (Lang et al., "Learning What Not to Segment: A New Perspective on Few-Shot Segmentation", CVPR 2022)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from methods.bases.bam import BAMBase, gram, gram_distances, import_with_pspnet
from methods.bases.pfenet import WIDTH, PFENetBaseSettings
from methods.bases.recipes import pfenet_recipes, with_base_stage
from methods.layers.aspp import ASPP
from methods.layers.cnn import to_maps
from methods.layers.convs import PriorMerge, classifier, concatenate, conv_relu, double_conv, favour_prior
from methods.layers.prior import prior_mask
from registry import METHODS
from registry.method import Episodes, Features, Imported, Prediction
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    "learner_base.0.features.": "base_head.pyramid.",
    "learner_base.1.": "base_head.classifier.",
    **{f"ASPP_meta.layer6_{branch}.0.": f"aspp.branches.{branch}." for branch in range(5)},
}


@METHODS.register("bam")
class BAM(BAMBase):
    """BAM (Lang et al., CVPR 2022): a meta learner, corrected by a PSPNet that knows the base classes."""

    title = "BAM"
    version = 1
    Settings = PFENetBaseSettings

    def __init__(self, settings: PFENetBaseSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.init_merge = PriorMerge(2 * WIDTH + 1, WIDTH)
        favour_prior(self, settings.prior_gain)
        self.aspp = ASPP(WIDTH)
        self.res1_meta = conv_relu(5 * WIDTH, WIDTH)
        self.res2_meta = double_conv(WIDTH)
        self.cls_meta = classifier(WIDTH, WIDTH)
        self.add_ensemble()

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        return with_base_stage(pfenet_recipes(benchmark), benchmark)

    def as_query(self, features: Features) -> Features:
        query = super().as_query(features) | {"gram": gram(features["second"], self.inner_products)}
        return query | {"base_logits": self.base_head(to_maps(query["high"]))}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        return super().as_support(features, masks) | {"gram": gram(features["second"], self.inner_products)}

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        differences = gram_distances(episodes)
        weights = self.shot_weights(differences)
        priors = prior_mask(query["high"], supports["high"], self.inner_products)
        prior = (weights[..., None, None] * priors).sum(dim=1, keepdim=True)
        prototype = (weights[..., None] * supports["prototype"]).sum(dim=1)
        fused = self.res1_meta(self.aspp(self.init_merge(concatenate(to_maps(query["narrow"]), prototype, prior))))
        meta = self.cls_meta(fused + self.res2_meta(fused)).float()
        scores = self.ensemble(meta, (weights * differences).sum(dim=1), episodes)
        return Prediction(scores, {"meta_logits": meta, "base_logits": query["base_logits"], "prior": prior})

    def shot_weights(self, differences: Tensor) -> Tensor:
        """Returns `(B, K)` weights that sum to 1, from the `(B, K)` Gram distances between supports and query."""
        if self.kshot_rw is None:
            return torch.ones_like(differences)
        ranked, order = differences.sort(dim=1, stable=True)
        return self.kshot_rw(ranked[..., None, None]).flatten(1).float().gather(1, order.argsort(dim=1)).softmax(dim=1)

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        return import_with_pspnet(state, RELEASED_NAMES, origin, cls.title)
