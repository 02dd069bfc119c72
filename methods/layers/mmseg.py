"""An mmsegmentation backbone, as the encoder of a method that only needs a grid of features."""

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import field_validator
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from methods.layers.vit import ViT, ViTSettings
from registry import UserError
from registry.errors import cause_of
from registry.extras import MMSEG_PREFIX, mmseg_config, require
from registry.network import Encoder


class GridSettings(ViTSettings):
    """Settings whose backbone is a timm ViT, or `mmseg:` and the path of a config."""

    @field_validator("backbone")
    @classmethod
    def _with_tag(cls, name: str) -> str:
        """Replaces a config's path by its content, so that checkpoints and results do not depend on the file."""
        if not name.startswith(MMSEG_PREFIX):
            return ViTSettings(backbone=name).backbone
        if name.endswith("}"):
            return name
        model = mmseg_config(file := Path(name.removeprefix(MMSEG_PREFIX)).expanduser()).to_dict().get("model") or {}
        if not isinstance((backbone := model.get("backbone") or {}).get("type"), str):
            raise UserError(f"{file} has no model.backbone with a type's name. Give a model's config.")
        pixels = {key: (model.get("data_preprocessor") or {}).get(key) for key in ("mean", "std", "bgr_to_rgb")}
        kept = {key: value for key, value in backbone.items() if key not in ("pretrained", "init_cfg")}
        return f"{MMSEG_PREFIX}{backbone['type']} {json.dumps({'backbone': kept, **pixels}, sort_keys=True)}"


class MmsegEncoder(Encoder):
    """An encoder that gives an mmsegmentation backbone's last feature map. It has `ViT`'s `size`, `grid`, `width`."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: GridSettings) -> None:
        super().__init__()
        self.settings, self.size = settings, settings.size
        name, _, text = settings.backbone.partition(" ")
        config = json.loads(text)
        self.reverse = bool(config["mean"]) and not config["bgr_to_rgb"]  # mmsegmentation reads images as BGR
        for key, default in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            values = torch.tensor(config[key]) / 255 if config[key] else torch.tensor(default)
            self.register_buffer(key, values.view(1, 3, 1, 1), persistent=False)
        models = require("mmseg.models", "mmseg").BACKBONES
        try:
            self.model = require("mmengine.model", "mmseg").revert_sync_batchnorm(models.build(config["backbone"]))
            self.model.init_weights()
            with torch.no_grad():
                _, self.grid, _, self.width = self.eval()(torch.zeros(1, 3, self.size, self.size)).shape
        except Exception as error:  # a config can name any class, and so raise anything
            cause = f"{type(error).__name__}: {cause_of(error)}"
            raise UserError(f"mmsegmentation cannot run {name} ({cause}). Correct it.") from None

    def load_pretrained(self) -> None:
        if (weights := self.settings.weights) == "random":
            return
        if weights == "pretrained":
            raise UserError("An mmsegmentation backbone's weights are not downloaded. Pass --set weights=FILE.")
        try:
            state: Any = torch.load(weights, map_location="cpu", weights_only=True)
            state = state.get("state_dict", state)
            prefix = "backbone." if any(key.startswith("backbone.") for key in state) else ""
            self.model.load_state_dict({key: state[prefix + key] for key in self.model.state_dict()})
        except Exception as error:  # the unpickler raises whatever the damage leads it to
            cause = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
            raise UserError(
                f"{weights} does not hold this backbone's weights as plain tensors ({cause}). Give its state_dict."
            ) from None

    def forward(self, images: Tensor) -> Tensor:
        """Returns the `(N, h, w, C)` features of `(N, 3, H, W)` RGB images in [0, 1]."""
        return self.model(((images.flip(1) if self.reverse else images) - self.mean) / self.std)[-1].permute(0, 2, 3, 1)


def grid_encoder(settings: GridSettings) -> ViT | MmsegEncoder:
    """Returns the ViT or the mmsegmentation encoder that the settings name."""
    return MmsegEncoder(settings) if settings.backbone.startswith(MMSEG_PREFIX) else ViT(settings)
