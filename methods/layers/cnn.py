"""timm's ResNets and VGG, modified as in PFENet and its successors.

F2, F3 and F4 are the outputs of the last three stages. Feature maps are `(N, C, h, w)` tensors in channels-last memory
format. A method's steps pass them to one another as `(N, h, w, C)`.
"""

import re
from typing import Any, Self

import timm
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from methods.layers.matching import resize
from methods.layers.pretrained import TimmEncoder, TimmSettings
from registry import UserError
from registry.network import NetworkSettings

RESNET_50 = "resnet50s.gluon_in1k"
RESNET_101 = "resnet101s.gluon_in1k"
VGG_16 = "vgg16_bn.tv_in1k"
PLAIN_RESNET_50 = "resnet50.tv_in1k"


class CNNSettings(TimmSettings):
    """Settings of a method on a ResNet or a VGG.

    Attributes:
        prior_gain: The factor on the initial weights that read the prior mask. The mask is one channel among hundreds,
            so a short training is slow to make use of it. The papers use 1.
    """

    backbone: str = RESNET_50
    prior_gain: PositiveFloat = 1.0


def to_rows(maps: Tensor) -> Tensor:
    """Returns `(N, C, h, w)` maps as `(N, h, w, C)`, which the harness can stack without reordering memory."""
    return maps.permute(0, 2, 3, 1)


def to_maps(rows: Tensor) -> Tensor:
    """Returns `(N, h, w, C)` features as `(N, C, h, w)` maps: the inverse of `to_rows`."""
    return rows.permute(0, 3, 1, 2)


class CNN(TimmEncoder):
    """An encoder that gives F2, F3 and F4 at one resolution: stride 8 for a dilated ResNet, 16 for VGG.

    Args:
        settings: The method's settings, which name the backbone.
        dilate_first_blocks: Whether a ResNet stage's first block already has that stage's dilation, as in PFENet and
            BAM. In timm and ProtoFormer it has the previous stage's.
        plain: Whether the strides and the pooling stay timm's, so that the stages differ in resolution.

    Attributes:
        widths: The channels of F2, F3 and F4.
        fixed_statistics: Whether batch norm stays in evaluation mode during training.
    """

    def __init__(self, settings: NetworkSettings, *, dilate_first_blocks: bool = True, plain: bool = False) -> None:
        name = settings.backbone
        self.is_vgg = name.startswith("vgg")
        if not self.is_vgg and name.partition(".")[0] not in timm.list_models(module="resnet"):
            raise UserError(
                f"This method needs a ResNet or a VGG, which '{name}' is not. Try --backbone {PLAIN_RESNET_50}."
            )
        super().__init__(settings, **({} if self.is_vgg or plain else {"output_stride": 8}))
        model: Any = self.model
        self.fixed_statistics = False
        if self.is_vgg:
            self.pools = [index for index, layer in enumerate(model.features) if isinstance(layer, nn.MaxPool2d)]
            model.features, model.pre_logits = model.features[: self.pools[4]], nn.Identity()
            for index in self.pools[:4]:
                model.features[index].ceil_mode = not plain
            self.widths = (256, 512, 512)
        else:
            self.widths = tuple(stage["num_chs"] for stage in model.feature_info[2:])
            for stage, dilation in ((model.layer3, 2), (model.layer4, 4)) if dilate_first_blocks and not plain else ():
                for layer in stage[0].children():
                    if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
                        layer.dilation = layer.padding = (dilation, dilation)
        model.to(memory_format=torch.channels_last)

    def freeze(self, *, statistics: bool = True) -> Self:
        """Freezes the weights, and with `statistics` also batch norm's running statistics. Returns the encoder."""
        self.fixed_statistics = statistics
        return self.requires_grad_(False).train(self.training)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.fixed_statistics)

    def middle(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mid-level maps F2 and F3 of `(N, 3, H, W)` RGB images in [0, 1]."""
        model, pixels = self.model, self.normalise(images)
        if self.is_vgg:
            second = model.features[: self.pools[2] + 1](pixels)
            third = model.features[self.pools[2] + 1 : self.pools[3] + 1](second)
            return resize(second, third.shape[-2:]), third
        second = model.layer2(model.layer1(model.maxpool(model.act1(model.bn1(model.conv1(pixels))))))
        return second, model.layer3(second)

    def high(self, third: Tensor) -> Tensor:
        """Returns the high-level map F4, computed from F3."""
        return self.model.features[self.pools[3] + 1 :](third) if self.is_vgg else self.model.layer4(third)


def import_backbone(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    """Returns a PFENet or BAM state dict with `layer0` … `layer4` moved to `encoder`, and the backbone's timm name."""
    vgg = "layer0.0.bias" in state
    renamed = {}
    for key, tensor in state.items():
        if match := re.fullmatch(r"layer([0-4])\.(\d+)\.(.+)", key):
            stage, index, rest = int(match[1]), int(match[2]), match[3]
            if vgg:
                key = f"features.{(0, 7, 14, 24, 34)[stage] + index}.{rest}"
            elif stage == 0:
                key = f"bn1.{rest}" if index == 7 else f"conv1.{index}.{rest}"
            key = f"encoder.model.{key}"
        renamed[key] = tensor
    return renamed, VGG_16 if vgg else RESNET_101 if "layer3.22.conv1.weight" in state else RESNET_50
