"""PFENet (Tian et al., "Prior Guided Feature Enrichment Network for Few-Shot Segmentation", TPAMI)."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from methods.bases.pfenet import WIDTH, PFENetBase, PFENetBaseSettings
from methods.bases.recipes import changed, pfenet_recipes
from methods.layers.cnn import VGG_16, import_backbone, to_maps
from methods.layers.convs import classifier, favour_prior
from methods.layers.enrichment import PASCAL_SCALES, Enrichment, Scales
from methods.layers.losses import cross_entropy
from methods.layers.prior import prior_mask
from registry import METHODS
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe


class PFENetSettings(PFENetBaseSettings):
    """PFENet's settings.

    Attributes:
        scales: The sides of the four enrichment grids; by default 1, ½, ¼ and ⅛ of the features'.
        batch_statistics: Whether the frozen backbone's batch norm goes on adapting in training, as in the release.
    """

    scales: Scales | None = None
    batch_statistics: bool = True


def enrichment_recipes(benchmark: str, quick_steps: int) -> tuple[Recipe, Recipe]:
    """Returns the `paper` and `quick` recipes that PFENet and its successors start from. `paper` is for one GPU."""
    paper, quick = (pfenet_recipes(benchmark)[name] for name in ("paper", "quick"))
    if benchmark == "pascal":
        paper = changed(paper, {"scales": PASCAL_SCALES}, batch=4, lr=0.025)
    return paper, changed(quick, {"batch_statistics": False}, steps=quick_steps)


def scale_logits(heads: nn.ModuleList, pyramid: Sequence[Tensor], name: str = "scale") -> Features:
    """Returns each scale's logits from its own head, under the keys `<name>0` to `<name>3`."""
    return {f"{name}{level}": head(maps) for level, (head, maps) in enumerate(zip(heads, pyramid, strict=True))}


@METHODS.register("pfenet")
class PFENet(PFENetBase):
    """PFENet (Tian et al., TPAMI): a training-free prior mask and multi-scale feature enrichment."""

    title = "PFENet"
    version = 1
    Settings = PFENetSettings

    def __init__(self, settings: PFENetSettings, task: Task, *, width: int = WIDTH, guides: int = 1) -> None:
        """Builds a decoder of `width` channels, which reads the query, `guides` more inputs as wide, and the prior."""
        super().__init__(settings, task, fixed_statistics=not settings.batch_statistics, width=width)
        self.enrichment = Enrichment((1 + guides) * width + 1, width, settings.scales, norm=False)
        self.inner_cls = nn.ModuleList(classifier(width, width) for _ in range(4))
        self.cls = classifier(width, width)
        favour_prior(self, settings.prior_gain)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper, quick = enrichment_recipes(benchmark, quick_steps=550)
        if benchmark == "coco":  # four GPUs, each with its own batch statistics
            paper = changed(paper, {"backbone": VGG_16}, batch=32, micro_batch=8, lr=0.2)
        return {"paper": paper, "quick": quick}

    def segment(self, episodes: Episodes) -> Prediction:
        prototype, prior = self.guidance(episodes)
        return self.classify(self.enrichment(to_maps(episodes.query["narrow"]), prototype, prior), {"prior": prior})

    def guidance(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """Returns the `(B, C)` prototype and the `(B, 1, h, w)` prior mask, both the mean over shots."""
        priors = prior_mask(episodes.query["high"], episodes.supports["high"], self.inner_products)
        return episodes.supports["prototype"].mean(dim=1), priors.mean(dim=1, keepdim=True)

    def classify(self, outputs: tuple[Tensor, list[Tensor]], extras: Features) -> Prediction:
        """Returns the prediction from the enrichment's outputs. In training, each scale's logits join the `extras`."""
        enriched, inner = outputs
        scales = scale_logits(self.inner_cls, inner) if self.training else {}
        return Prediction(self.cls(enriched), extras | scales)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        main = cross_entropy(prediction.scores, target.masks, self.settings.target_weight)
        return {"main": main, "auxiliary": self.scale_loss(prediction.extras, target.masks)}

    def scale_loss(self, logits: Features, masks: Tensor, name: str = "scale") -> Tensor:
        """Returns the mean cross-entropy of the four `scale_logits` of that name."""
        terms = [cross_entropy(logits[f"{name}{level}"], masks, self.settings.target_weight) for level in range(4)]
        return sum(terms[1:], terms[0]) / len(terms)

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_backbone(state)
        enrichment = re.compile(r"^(?=(init_merge|alpha_conv|beta_conv|res1|res2)\.)")
        return Imported({enrichment.sub("enrichment.", key): state[key] for key in state}, {"backbone": backbone})
