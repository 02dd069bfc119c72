"""Encoders that give the chosen layers of any timm or `transformers` image model."""

from collections.abc import Sequence
from typing import Any

import timm
from pydantic import field_validator
from timm.models._features import FeatureGetterNet
from torch import Tensor

from methods.layers.huggingface import TRANSFORMERS_PREFIX, TransformersLayers
from methods.layers.matching import resize
from methods.layers.pretrained import TimmEncoder, TimmSettings
from registry import UserError
from registry.errors import cause_of
from registry.network import NetworkSettings

PLAIN_VITS = ["vision_transformer", "deit", "eva", "beit"]
"""timm's modules of ViTs whose blocks share one final LayerNorm. DINOv3 is in `eva`."""


class BackboneSettings(TimmSettings):
    """Settings whose backbone is a timm model, or `transformers:` and a model's name or folder."""

    backbone: str = "resnet50.tv_in1k"

    @field_validator("backbone")
    @classmethod
    def _with_tag(cls, name: str) -> str:
        return name if name.startswith(TRANSFORMERS_PREFIX) else TimmSettings(backbone=name).backbone


class TimmLayers(TimmEncoder):
    """An encoder that gives the feature maps of some layers of a timm model, and drops the layers after them.

    Args:
        settings: They name the model and its weights.
        layers: Indices into timm's feature list, negative from the end: the blocks of a ViT, each after the final
            LayerNorm, or the stages of other models.
        **options: For `timm.create_model`, such as a ResNet's `output_stride=8`.

    Attributes:
        size: The input's side: the setting, rounded to whole cells if the model is built for one size.
        widths: The channels of each layer.
    """

    def __init__(self, settings: NetworkSettings, layers: Sequence[int] = (-1,), **options: Any) -> None:
        name = TimmSettings(backbone=settings.backbone).backbone
        self.layers, self.options, self.size = tuple(layers), options, settings.size
        self.one_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        try:
            super().__init__(settings)
            stride = max(self.model.feature_info.reduction())
            if self.one_size and self.size % stride:  # or else the last pixels would lie in no patch
                self.size = max(1, round(self.size / stride)) * stride
                self.model = self._create(pretrained=False)
            self.widths = tuple(self.model.feature_info.channels())
        except (AssertionError, IndexError, RuntimeError, TypeError) as error:
            raise UserError(
                f"timm cannot give layers {list(layers)} of '{name}' at size {self.size} ({cause_of(error)}). Choose "
                "layers that it has, another size or another backbone."
            ) from None
        # timm returns the maps from first to last, whatever order they were asked for in.
        depths = [layer % len(self.model.feature_info) for layer in layers]
        self.order = [sorted(set(depths)).index(depth) for depth in depths]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Returns the `(N, h, w, C)` features of each layer, for `(N, 3, H, W)` RGB images in [0, 1]."""
        maps = self.model(self.normalise(resize(images, self.size)))
        channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        return [maps[index] if channels_last else maps[index].permute(0, 2, 3, 1) for index in self.order]

    def _create(self, **options: Any) -> Any:
        options |= self.options | ({"img_size": self.size} if self.one_size else {})
        if self.settings.backbone.partition(".")[0] not in timm.list_models(module=PLAIN_VITS):
            return super()._create(features_only=True, out_indices=self.layers, **options)
        whole = super()._create(**options)  # `features_only` would drop the final LayerNorm
        model = FeatureGetterNet(whole, self.layers, norm=True)
        model.pretrained_cfg = whole.pretrained_cfg
        return model


def layers_of(settings: NetworkSettings, layers: Sequence[int] = (-1,)) -> TimmLayers | TransformersLayers:
    """Returns an encoder for those layers of the timm or `transformers` model that the settings name."""
    from_transformers = settings.backbone.startswith(TRANSFORMERS_PREFIX)
    return TransformersLayers(settings, layers) if from_transformers else TimmLayers(settings, layers)
