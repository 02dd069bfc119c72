"""The SCCAN method: its prior mask, its steps, its recipes and its importer."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from methods.bases.cyctr import CyCTRBase, CyCTRBaseSettings, import_body
from methods.bases.recipes import changed, pfenet_recipes
from methods.layers.aspp import ASPP
from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import classifier, concatenate, conv, conv_relu, double_conv
from methods.layers.losses import two_class_dice
from methods.layers.matching import resize
from methods.layers.pretrained import renamed
from methods.layers.prior import InnerProducts, prototype, soft_mask
from methods.sccan.transformer import WINDOW, Memory, Transformer
from registry import METHODS
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe

RELEASED_NAMES = {
    "init_merge_query.0.": "merge_query.",
    "init_merge_supp.0.": "merge_support.",
    "transformer.layers.0.": "transformer.",
    **{f"ASPP_meta.layer6_{branch}.0.": f"aspp.branches.{branch}." for branch in range(5)},
}
UNUSED = ("transformer.blocks.7.attn_s.", "transformer.blocks.7.mlp_s.")


class SCCANSettings(CyCTRBaseSettings):
    """SCCAN's settings.

    Attributes:
        grid: The side of the grid that the transformer and the head work on, whatever the input's size.
        blocks: How many transformer blocks it has.
    """

    transformer_lr: PositiveFloat = 6e-5
    grid: int = Field(64, ge=WINDOW, le=256, multiple_of=WINDOW)
    blocks: int = Field(8, ge=1, le=32)


@torch.no_grad()
def aggregated_prior(query: Tensor, support: Tensor, lengths: Tensor, mask: Tensor, products: InnerProducts) -> Tensor:
    """Computes each query cell's mean of the support's mask, weighted by a softmax of cosines and scaled to [0, 1].

    Args:
        query: `(B, h, w, C)` high-level features.
        support: `(B, h', w', C)` high-level features, which count as resized to the mask's grid.
        lengths: `(B, 1, g, g)`, their norms after that resizing.
        mask: `(B, 1, g, g)`, the soft mask.
        products: The network's `inner_products`.

    Returns:
        `(B, 1, h, w)` float32. It is computed in float32 too, since the scaling magnifies any rounding.
    """
    with torch.autocast(query.device.type, enabled=False):
        cells = query.flatten(1, 2).float()
        # Resizing is linear, so it can follow the products, of which there are then fewer.
        dots = to_maps(products(support.flatten(1, 2).float(), cells).unflatten(1, support.shape[1:3]))
        dots = resize(dots, mask.shape[-2:]).flatten(2).mT
        weights = dots.div_((lengths.flatten(2).mT * cells.norm(dim=-1)[:, None]).add_(1e-7)).exp_()
        total = weights.sum(dim=1)
        shares = weights.mul_(mask.flatten(2).mT).sum(dim=1) / total
        low, high = shares.aminmax(dim=1, keepdim=True)
        return ((shares - low) / (high - low + 1e-7)).view(-1, 1, *query.shape[1:3])


@METHODS.register("sccan")
class SCCAN(CyCTRBase):
    """SCCAN (Xu et al., ICCV 2023): each query window attends to itself and to its best-matching support window."""

    title = "SCCAN"
    version = 1
    Settings = SCCANSettings
    transformer: Transformer

    def __init__(self, settings: SCCANSettings, task: Task) -> None:
        super().__init__(settings, task)
        width, self.grid = settings.width, (settings.grid, settings.grid)
        self.merge_query, self.merge_support = conv(2 * width + 1, width), conv(2 * width + 1, width)
        self.merge_query.weight.data[:, -1] *= settings.prior_gain
        self.transformer = Transformer(width, settings.blocks)
        self.aspp = ASPP(width)
        self.res1_meta, self.res2_meta = conv_relu(5 * width, width), double_conv(width)
        self.cls_meta = classifier(width, width)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        shared = pfenet_recipes(benchmark)
        return {
            "paper": changed(shared["paper"], {"size": 473} if benchmark == "coco" else {}),
            "quick": changed(shared["quick"], {"grid": 32, "blocks": 4, "width": 128}, steps=170),
        }

    def as_support(self, features: Features, masks: Tensor) -> Features:
        high = to_maps(features["high"])
        fitted = resize(high.float(), self.grid)
        support = {
            "narrow": to_rows(self.down_supp(to_maps(features["middle"]))),
            "mask": soft_mask(masks, self.grid),
            "high": to_rows(fitted if fitted.numel() < high.numel() else high),
            "lengths": to_rows(fitted).norm(dim=-1)[:, None],
        }
        if self.task.shots == 1 and not self.training:  # only then does the support's stream depend on one image
            support |= self.read_supports(support["narrow"][:, None], support["mask"][:, None])
        return support

    def read_supports(self, narrow: Tensor, masks: Tensor) -> Features:
        """Returns the `prototype` and each block's memory, from the shots averaged cell by cell.

        Args:
            narrow: `(B, K, h, w, C)` reduced features.
            masks: `(B, K, 1, g, g)` soft masks on the head's grid.
        """
        maps, flat = resize(to_maps(narrow.flatten(0, 1)), self.grid), masks.flatten(0, 1)
        vector, target, mask = (
            part.unflatten(0, masks.shape[:2]).mean(dim=1)
            for part in (prototype(maps, flat), to_rows(maps * flat), to_rows(flat))
        )
        merged = self.merge_support(concatenate(to_maps(target), vector, to_maps(mask)))
        features = {"prototype": vector}
        for index, memory in enumerate(self.transformer.memories(to_rows(merged).float(), mask)):
            features |= {f"windows{index}": memory.windows, f"means{index}": memory.means}
        return features

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        if "prototype" in supports and supports["mask"].shape[1] == 1:
            read = {name: tensor[:, 0] for name, tensor in supports.items()}
        else:
            read = self.read_supports(supports["narrow"], supports["mask"])
        shots = zip(*(supports[name].unbind(1) for name in ("high", "lengths", "mask")), strict=True)
        priors = [
            aggregated_prior(query["high"], high, lengths, mask, self.inner_products) for high, lengths, mask in shots
        ]
        prior = resize(torch.stack(priors).mean(dim=0), self.grid)
        merged = self.merge_query(concatenate(resize(to_maps(query["narrow"]), self.grid), read["prototype"], prior))
        memories = [Memory(read[f"windows{index}"], read[f"means{index}"]) for index in range(self.settings.blocks)]
        fused = self.res1_meta(self.aspp(to_maps(self.transformer(to_rows(merged).float(), memories).relu())))
        return Prediction(self.cls_meta(fused + self.res2_meta(fused)), {"prior": prior})

    def loss_weights(self, masks: Tensor, support_masks: Tensor) -> Features:
        """Weighs all episodes alike, which lets the harness split a batch that does not fit in memory."""
        return {"episodes": torch.ones(len(masks))}

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        return {"dice": two_class_dice(prediction.scores, target.masks, self.settings.target_weight)}

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_body(renamed(state, RELEASED_NAMES))
        return Imported({key: state[key] for key in state if not key.startswith(UNUSED)}, {"backbone": backbone})
