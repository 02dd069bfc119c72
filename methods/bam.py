"""BAM (Lang et al., "Learning What Not to Segment: A New Perspective on Few-Shot Segmentation", CVPR 2022)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from methods.bases.pfenet import WIDTH, PFENetBase, PFENetBaseSettings
from methods.bases.pspnet import PSPNet, PyramidHead
from methods.bases.recipes import pfenet_recipes, with_base_stage
from methods.layers.aspp import ASPP
from methods.layers.cnn import import_backbone, to_maps
from methods.layers.convs import PriorMerge, classifier, concatenate, conv, conv_relu, double_conv, favour_prior
from methods.layers.losses import cross_entropy
from methods.layers.pretrained import renamed
from methods.layers.prior import InnerProducts, prior_mask
from registry import METHODS, UserError
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    "learner_base.0.features.": "base_head.pyramid.",
    "learner_base.1.": "base_head.classifier.",
    **{f"ASPP_meta.layer6_{branch}.0.": f"aspp.branches.{branch}." for branch in range(5)},
}


def gram(second: Tensor, inner_products: InnerProducts) -> Tensor:
    """Returns the Gram matrix of `(N, h, w, C)` features: the `(N, C, C)` float32 cosines between their channels."""
    with torch.autocast(second.device.type, enabled=False):
        images = second.flatten(1, 2).mT.float().contiguous()
        products = inner_products(images, images)
        lengths = products.diagonal(dim1=1, dim2=2).sqrt()
        return products / (lengths[:, :, None] * lengths[:, None] + 1e-7)


class Merge(nn.Module):
    """A learned weighted sum of two maps, initialised to return the first."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 0.0]).view(1, 2, 1, 1))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.weight[:, :1] * first + self.weight[:, 1:] * second


@METHODS.register("bam")
class BAM(PFENetBase):
    """BAM (Lang et al., CVPR 2022): a meta learner, corrected by a PSPNet that knows the base classes."""

    title = "BAM"
    version = 1
    Settings = PFENetBaseSettings
    parts = {"base": PSPNet}  # noqa: RUF012

    def __init__(self, settings: PFENetBaseSettings, task: Task) -> None:
        super().__init__(settings, task, fixed_statistics=True)
        self.base_head = PyramidHead(self.encoder.widths[2], task.base_classes).requires_grad_(False)
        self.init_merge = PriorMerge(2 * WIDTH + 1, WIDTH)
        favour_prior(self, settings.prior_gain)
        self.aspp = ASPP(WIDTH)
        self.res1_meta = conv_relu(5 * WIDTH, WIDTH)
        self.res2_meta = double_conv(WIDTH)
        self.cls_meta = classifier(WIDTH, WIDTH)
        self.gram_merge, self.cls_merge = Merge(), Merge()
        self.kshot_rw = None
        if task.shots > 1:
            hidden = conv(task.shots, 2, bias=True)
            nn.init.uniform_(hidden.get_parameter("bias"), 0.1, 0.5)  # a negative start can leave both units dead
            self.kshot_rw = nn.Sequential(hidden, nn.ReLU(), conv(2, task.shots, bias=True))

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        return with_base_stage(pfenet_recipes(benchmark), benchmark)

    def adopt(self, name: str, part: PSPNet) -> None:
        self.encoder.load_state_dict(part.encoder.state_dict())
        self.base_head.load_state_dict(part.head.state_dict())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.base_head.modules():
            if isinstance(module, nn.BatchNorm2d):  # its dropout stays on, as in the release
                module.eval()
        return self

    def as_query(self, features: Features) -> Features:
        query = super().as_query(features) | {"gram": gram(features["second"], self.inner_products)}
        return query | {"base_logits": self.base_head(to_maps(query["high"]))}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        return super().as_support(features, masks) | {"gram": gram(features["second"], self.inner_products)}

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        differences = (query["gram"][:, None] - supports["gram"]).norm(dim=(2, 3)) / query["gram"].shape[-1]
        weights = self.shot_weights(differences)
        priors = prior_mask(query["high"], supports["high"], self.inner_products)
        prior = (weights[..., None, None] * priors).sum(dim=1, keepdim=True)
        prototype = (weights[..., None] * supports["prototype"]).sum(dim=1)
        fused = self.res1_meta(self.aspp(self.init_merge(concatenate(to_maps(query["narrow"]), prototype, prior))))
        meta = self.cls_meta(fused + self.res2_meta(fused)).float()

        base = query["base_logits"].float().softmax(dim=1)
        others = base[:, 1:].sum(dim=1, keepdim=True)
        if episodes.classes is not None:  # in training the target is itself a base class
            others = others - base.take_along_dim(episodes.classes.view(-1, 1, 1, 1), dim=1)
        scene = (weights * differences).sum(dim=1).view(-1, 1, 1, 1)
        background, target = self.gram_merge(meta.softmax(dim=1), scene).split(1, dim=1)
        scores = torch.cat([self.cls_merge(background, others), target], dim=1)
        return Prediction(scores, {"meta_logits": meta, "base_logits": query["base_logits"], "prior": prior})

    def shot_weights(self, differences: Tensor) -> Tensor:
        """Returns `(B, K)` weights that sum to 1, from the `(B, K)` Gram distances between supports and query."""
        if self.kshot_rw is None:
            return torch.ones_like(differences)
        ranked, order = differences.sort(dim=1, stable=True)
        return self.kshot_rw(ranked[..., None, None]).flatten(1).float().gather(1, order.argsort(dim=1)).softmax(dim=1)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        outputs = {"ensemble": prediction.scores, "meta": prediction.extras["meta_logits"]}
        weight = self.settings.target_weight
        return {name: cross_entropy(logits, target.masks, weight) for name, logits in outputs.items()}

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_backbone(renamed(state, RELEASED_NAMES))
        if (logits := state.get("base_head.classifier.4.bias")) is None:
            raise UserError(f"{origin} is not a checkpoint of BAM's second stage. Give a train…_epoch_….pth file.")
        return Imported(state, {"backbone": backbone}, base_classes=len(logits) - 1)
