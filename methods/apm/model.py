"""APM, and the variants of its ablations."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from methods.apm.dcam import Aggregation, AggregationKind
from methods.apm.dcm import DistributionBranch, distillation
from methods.apm.tem import AttentionKind, FeedForwardKind, TargetEnhancement
from methods.bases.protoformer import WIDTH, ProtoFormerBase, ProtoFormerSettings, dot
from methods.bases.pspnet import PSPNet
from methods.bases.recipes import protoformer_recipes, with_base_stage
from methods.layers.convs import favour_prior
from methods.layers.enrichment import Enrichment
from methods.layers.losses import cross_entropy, dice
from methods.layers.matching import resize
from registry import METHODS
from registry.method import Episodes, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe


class APMSettings(ProtoFormerSettings):
    """The switches of the paper's ablations. With `tem`, `dcam` and `dcm` off it is their baseline.

    Attributes:
        tem: The target enhancement module. Without it, features are only merged with the prototype and the prior.
        tem_attention: The paper's `local` attention, full `self` attention (SA), or scale-aware `modulation` (SAM).
        tem_feed_forward: The paper's invertible `coupling` block, or an `mlp`.
        dcam: The dual constraint aggregation module. Without it, attention is `vanilla`.
        dcam_attention: The paper's `dual` attention, `vanilla` (VA) or `masked` (MA).
        offsets: Learned variants of the prototype; 0 turns IDR off.
        dcm: The dual classification module. Without it there is one pass, then ProtoFormer's decoding.
        dcm_branches: `both`, or only the `similarity` or the `distribution` map, each with its own losses.
        distillation: λ, the weight of the KL term at the start of training.
    """

    tem: bool = True
    tem_attention: AttentionKind = "local"
    tem_feed_forward: FeedForwardKind = "coupling"
    dcam: bool = True
    dcam_attention: AggregationKind = "dual"
    offsets: NonNegativeInt = 4
    dcm: bool = True
    dcm_branches: Literal["both", "similarity", "distribution"] = "both"
    distillation: NonNegativeFloat = 10.0


@METHODS.register("apm")
class APM(ProtoFormerBase):
    """APM (Chen et al., IJCAI 2024), in our reading: features and prototype refine each other, twice."""

    title = "APM"
    version = 1
    Settings = APMSettings
    parts = {"base": PSPNet}  # noqa: RUF012

    def __init__(self, settings: APMSettings, task: Task) -> None:
        super().__init__(settings, task, dilate_first_blocks=True)
        passes = 2 if settings.dcm else 1
        self.by_similarity = not settings.dcm or settings.dcm_branches != "distribution"
        self.enhancements = nn.ModuleList(
            TargetEnhancement(
                enabled=settings.tem, attention=settings.tem_attention, feed_forward=settings.tem_feed_forward
            )
            for _ in range(passes)
        )
        self.aggregations = nn.ModuleList(  # only the similarity map reads the last prototype
            Aggregation(settings.dcam_attention if settings.dcam else "vanilla", settings.offsets)
            for _ in range(passes if self.by_similarity else passes - 1)
        )
        self.enrichment = None if settings.dcm else Enrichment(2 * WIDTH + 1, WIDTH, settings.scales, norm=True)
        self.distribution = None
        if settings.dcm and settings.dcm_branches != "similarity":
            self.distribution = DistributionBranch(settings.scales)
        favour_prior(self, settings.prior_gain)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        epochs, batch = 100 if benchmark == "coco" else 50, 20 if shots == 1 else 15
        return with_base_stage(protoformer_recipes(benchmark, epochs=epochs, batch=batch), benchmark)

    def adopt(self, name: str, part: PSPNet) -> None:
        self.encoder.load_state_dict(part.encoder.state_dict())

    def segment(self, episodes: Episodes) -> Prediction:
        query, prototype, prior, area = self.guidance(episodes)
        passes = [query]
        for index, enhance in enumerate(self.enhancements):
            passes.append(enhance(passes[-1], prototype, prior))
            if index < len(self.aggregations):
                prototype = self.aggregations[index](prototype, passes[-1], prior, area)
        extras, maps = {"prior": prior}, []
        if self.enrichment is not None:
            maps.append(dot(self.enrichment(passes[-1], prototype, prior)[0], prototype).sigmoid())
        elif self.by_similarity:
            extras["similarity"] = (dot(passes[-1], prototype) / WIDTH**0.5).sigmoid()
            maps.append(extras["similarity"])
        if self.distribution is not None:
            extras["logits"], extras["attention"] = self.distribution(query, passes[1:], prior)
            maps.append(extras["logits"].softmax(dim=1)[:, 1:])
        return Prediction(self.scores(torch.stack(maps).mean(dim=0)), extras)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        extras, masks = prediction.extras, target.masks
        terms = {"final": dice(prediction.scores[:, 1:], masks)} if self.by_similarity else {}
        if self.distribution is not None:
            if self.by_similarity:
                terms["similarity"] = dice(extras["similarity"], masks)
            terms["distribution"] = cross_entropy(extras["logits"], masks)
            truth = resize((masks == 1).float()[:, None], extras["attention"].shape[-2:])
            weight = self.settings.distillation * (1 - target.progress)
            terms["distillation"] = weight * distillation(extras["attention"], truth)
        return terms
