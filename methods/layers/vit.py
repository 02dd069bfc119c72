"""A timm ViT or DeiT, cut to its first blocks."""

import timm
from pydantic import NonNegativeInt, PositiveInt
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from methods.layers.linear import Linear
from methods.layers.pretrained import TimmEncoder
from registry import UserError
from registry.network import NetworkSettings

VIT_S = "vit_small_patch16_224.augreg_in21k_ft_in1k"
DEIT_B = "deit_base_distilled_patch16_384.fb_in1k"


class ViTSettings(NetworkSettings):
    """Settings of a method on a ViT.

    Attributes:
        depth: How many blocks are kept. By default, as in the papers, 10 of ViT-B/16 and 11 of other 12-block models;
            DINOv2 and models of other depths keep them all.
        frozen_blocks: How many of the first blocks, with the embeddings, do not train.
    """

    backbone: str = VIT_S
    depth: PositiveInt | None = None
    frozen_blocks: NonNegativeInt = 0


class ViT(TimmEncoder):
    """Patch features after the final LayerNorm.

    Attributes:
        size: The input's side: the setting, rounded to whole patches.
        grid: Patches along a side.
        width: C.
    """

    def __init__(self, settings: ViTSettings) -> None:
        name = settings.backbone
        refusal = UserError(f"This method needs a plain ViT or DeiT, which '{name}' is not. Try --backbone {VIT_S}.")
        if timm.is_model(name) and not name.startswith(("vit_", "deit")):
            raise refusal
        super().__init__(settings)
        model = self.model
        if not isinstance(model, VisionTransformer) or hasattr(model.patch_embed, "backbone"):
            raise refusal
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
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
        if settings.frozen_blocks:
            model.requires_grad_(False)
            model.blocks[settings.frozen_blocks :].requires_grad_(True)
            model.norm.requires_grad_(settings.frozen_blocks < depth)

    def adapt(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = 0 if self.model.no_embed_class else self.model.num_prefix_tokens
        state["pos_embed"] = resample_abs_pos_embed(
            state["pos_embed"], [self.grid] * 2, list(self.pretrained_grid), prefix, antialias=False
        )
        return state

    def forward(self, images: Tensor) -> Tensor:
        """`(N, 3, H, W)` RGB in [0, 1] to `(N, h, w, C)`."""
        return self.patches(self.model.forward_features(self.normalise(images)))

    def patches(self, tokens: Tensor) -> Tensor:
        """The `(N, h, w, C)` patch tokens of `(N, T, C)` sequences."""
        first = self.model.num_prefix_tokens
        return tokens[:, first : first + self.grid**2].unflatten(1, (self.grid, self.grid))


def _default_depth(name: str, blocks: int) -> int:
    if blocks != 12 or "dinov2" in name:
        return blocks
    return 10 if name.startswith("vit_base_patch16") else 11
