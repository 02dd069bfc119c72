"""The base class of CyCTR and SCCAN, which put a transformer between a frozen ResNet and a convolutional head."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from methods.bases.optimisers import OptimiserPair
from methods.layers.cnn import CNN, CNNSettings, import_backbone, to_maps, to_rows
from methods.layers.convs import concatenate, reduction
from methods.layers.pretrained import renamed
from registry.frame import Frame
from registry.method import Features, Method
from registry.network import Task
from registry.recipes import Stage

HEADS = 8
STEM = {"conv1": 0, "bn1": 1, "conv2": 3, "bn2": 4, "conv3": 6, "bn3": 7}
"""The place in PFENet's `layer0` of each layer of the released stem."""


class CyCTRBaseSettings(CNNSettings):
    """The settings that CyCTR and SCCAN share.

    Attributes:
        width: The channels of the transformer and the head.
        transformer_lr: The transformer's constant AdamW rate, in a stage whose optimiser is `sgd`.
        target_weight: How much more a target pixel weighs in the Dice losses. The papers have 1.
    """

    width: int = Field(256, ge=2 * HEADS, le=1024, multiple_of=HEADS)
    transformer_lr: PositiveFloat = 1e-4
    target_weight: PositiveFloat = 1.0


class CyCTRBase(Method):
    """Encodes with a frozen CNN. In an SGD stage, the subclass's `transformer` is trained by AdamW."""

    frozen_encode = True
    transformer: nn.Module

    def __init__(self, settings: CyCTRBaseSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = CNN(settings, dilate_first_blocks=False).freeze()
        self.down_query, self.down_supp = (reduction(sum(self.encoder.widths[:2]), settings.width) for _ in range(2))

    @property
    def frame(self) -> Frame:
        return Frame(self.settings.size, "pad")

    def encode(self, images: Tensor) -> Features:
        middle = self.encoder.middle(images)
        return {"middle": to_rows(concatenate(*middle)), "high": to_rows(self.encoder.high(middle[1]))}

    def as_query(self, features: Features) -> Features:
        return {"narrow": to_rows(self.down_query(to_maps(features["middle"]))), "high": features["high"]}

    def transformer_groups(self) -> list[dict[str, Any]]:
        """Returns AdamW's parameter groups."""
        return [{"params": list(self.transformer.parameters())}]

    def optimiser(self, stage: Stage) -> Optimizer | None:
        if stage.optimiser != "sgd":
            return None
        apart = set(self.transformer.parameters())
        others = [parameter for parameter in self.parameters() if parameter.requires_grad and parameter not in apart]
        return OptimiserPair(
            SGD(others, stage.lr, momentum=0.9, weight_decay=stage.weight_decay),
            AdamW(self.transformer_groups(), self.settings.transformer_lr, weight_decay=0.01),
        )


def split_heads(tokens: Tensor) -> Tensor:
    """Returns `(…, n, C)` tokens as `(…, heads, n, C / heads)`."""
    return tokens.unflatten(-1, (HEADS, -1)).transpose(-2, -3)


def join_heads(heads: Tensor) -> Tensor:
    """Returns `(…, heads, n, C / heads)` tokens as `(…, n, C)`."""
    return heads.transpose(-2, -3).flatten(-2)


def import_body(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    """Returns a released state dict with `backbone.body` moved to `encoder`, and the backbone's timm name."""
    stem = {f"backbone.body.{name}.": f"layer0.{index}." for name, index in STEM.items()}
    state, backbone = import_backbone(renamed(state, stem | {"backbone.body.": ""}))
    norms = [key.removesuffix("running_var") for key in state if key.endswith("running_var")]
    return {f"{norm}num_batches_tracked": torch.tensor(0) for norm in norms} | state, backbone
