"""A timm ViT or DeiT, cut to its first blocks."""

import timm
from pydantic import PositiveInt
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from methods.layers.matching import resize
from methods.layers.pretrained import TimmEncoder, TimmSettings
from registry import UserError

VIT_S = "vit_small_patch16_224.augreg_in21k_ft_in1k"
DEIT_B = "deit_base_distilled_patch16_384.fb_in1k"


class ViTSettings(TimmSettings):
    """Settings of a method on a ViT.

    Attributes:
        depth: How many blocks are kept. By default, as in the papers, 10 of ViT-B/16 and 11 of other 12-block models;
            DINOv2 and models of other depths keep them all.
    """

    backbone: str = VIT_S
    depth: PositiveInt | None = None


class ViT(TimmEncoder):
    """An encoder that gives a ViT's patch features after the final LayerNorm.

    Attributes:
        size: The input's side: the setting, rounded to whole patches.
        grid: Patches along a side.
        width: The number of channels, C.
    """

    def __init__(self, settings: ViTSettings) -> None:
        name = settings.backbone
        if name.partition(".")[0] not in timm.list_models(module=["vision_transformer", "deit"]):
            raise UserError(f"This method needs a plain ViT or DeiT, which '{name}' is not. Try --backbone {VIT_S}.")
        super().__init__(settings)
        model = self.model
        patch = model.patch_embed.patch_size[0]
        self.grid = max(1, round(settings.size / patch))
        self.size, self.width = self.grid * patch, model.embed_dim
        self.pretrained_grid = model.patch_embed.grid_size
        model.set_input_size(img_size=(self.size, self.size))

        depth = settings.depth or _default_depth(name, len(model.blocks))
        if depth > len(model.blocks):
            raise UserError(f"Cannot use depth={depth}: '{name}' has {len(model.blocks)} blocks.")
        model.blocks = model.blocks[:depth]
        model.attn_pool, model.fc_norm = None, nn.Identity()

    def adapt(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = 0 if self.model.no_embed_class else self.model.num_prefix_tokens
        state["pos_embed"] = resample_abs_pos_embed(
            state["pos_embed"], [self.grid] * 2, list(self.pretrained_grid), prefix, antialias=False
        )
        return state

    def embed(self, images: Tensor) -> Tensor:
        """Returns the first block's `(N, T, C)` input tokens, patches last, for `(N, 3, H, W)` RGB in [0, 1]."""
        model, pixels = self.model, self.normalise(resize(images, self.size))
        return model.norm_pre(model._pos_embed(model.patch_embed(pixels)))

    def forward(self, images: Tensor) -> Tensor:
        """Returns the `(N, h, w, C)` patch features of `(N, 3, H, W)` RGB images in [0, 1]."""
        tokens = self.model.norm(self.model.blocks(self.embed(images)))
        return tokens[:, self.model.num_prefix_tokens :].unflatten(1, (self.grid, self.grid))


def _default_depth(name: str, blocks: int) -> int:
    if blocks != 12 or "dinov2" in name:
        return blocks
    return 10 if name.startswith("vit_base_patch16") else 11
