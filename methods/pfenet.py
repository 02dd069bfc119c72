"""PFENet (Tian et al., "Prior Guided Feature Enrichment Network for Few-Shot Segmentation", TPAMI)."""

import re
from collections.abc import Mapping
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
from registry.method import Episodes, Imported, Prediction, Target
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


@METHODS.register("pfenet")
class PFENet(PFENetBase):
    """PFENet (Tian et al., TPAMI): a training-free prior mask and multi-scale feature enrichment."""

    title = "PFENet"
    version = 1
    Settings = PFENetSettings

    def __init__(self, settings: PFENetSettings, task: Task) -> None:
        super().__init__(settings, task, fixed_statistics=not settings.batch_statistics)
        self.enrichment = Enrichment(2 * WIDTH + 1, WIDTH, settings.scales, norm=False)
        self.inner_cls = nn.ModuleList(classifier(WIDTH, WIDTH) for _ in range(4))
        self.cls = classifier(WIDTH, WIDTH)
        favour_prior(self, settings.prior_gain)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper, quick = (pfenet_recipes(benchmark)[name] for name in ("paper", "quick"))
        if benchmark == "pascal":
            paper = changed(paper, {"scales": PASCAL_SCALES}, batch=4, lr=0.025)
        elif benchmark == "coco":  # four GPUs, each with its own batch statistics
            paper = changed(paper, {"backbone": VGG_16}, batch=32, micro_batch=8, lr=0.2)
        return {"paper": paper, "quick": changed(quick, {"batch_statistics": False}, steps=550)}

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        prior = prior_mask(query["high"], supports["high"], self.inner_products).mean(dim=1, keepdim=True)
        enriched, inner = self.enrichment(to_maps(query["narrow"]), supports["prototype"].mean(dim=1), prior)
        extras = {"prior": prior}
        if self.training:
            extras |= {f"scale{level}": head(inner[level]) for level, head in enumerate(self.inner_cls)}
        return Prediction(self.cls(enriched), extras)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        outputs = [prediction.scores, *(prediction.extras[f"scale{level}"] for level in range(4))]
        main, *inner = (cross_entropy(logits, target.masks, self.settings.target_weight) for logits in outputs)
        return {"main": main, "auxiliary": sum(inner[1:], inner[0]) / len(inner)}

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_backbone(state)
        enrichment = re.compile(r"^(?=(init_merge|alpha_conv|beta_conv|res1|res2)\.)")
        return Imported({enrichment.sub("enrichment.", key): state[key] for key in state}, {"backbone": backbone})
