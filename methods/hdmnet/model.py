"""HDMNet's network, losses, recipes and importer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.bam import BAMBase, gram, gram_distances, import_with_pspnet
from methods.bases.pfenet import WIDTH, PFENetBaseSettings
from methods.bases.recipes import changed, pfenet_recipes, with_base_stage
from methods.hdmnet.transformer import TOKEN, Matching, Pyramid
from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import concatenate, conv, conv_relu
from methods.layers.matching import resize, support_cells, to_grid
from methods.layers.plain_start import pass_mean
from methods.layers.prior import prior_mask, prototype, soft_mask, target_cells
from registry import METHODS, UserError
from registry.frame import Frame
from registry.method import Episodes, Features, Imported, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe, Stage

PRIOR_FEATURES = ("context", "high")
"""What the prior's two channels compare: the PSPNet's hidden maps, and F4."""
RELEASED_NAMES = {
    "ppm.features.": "base_head.pyramid.",
    "cls.": "base_head.classifier.",
    "base_learnear.2.": "base_head.classifier.4.",
    "transformer.mix_transformer.down_sample_layers.": "pyramid.",
    "transformer.mix_transformer.parse_layers.": "parse.",
    "transformer.mix_transformer.cls.": "cls.",
    **{
        f"transformer.mix_transformer.match_layers.{level}.{old}.": f"{new.format(level)}."
        for level in range(3)
        for old, new in (("0", "match.{}"), ("1.conv", "fuse.{}.0"), ("1.bn", "fuse.{}.1"))
    },
}


class HDMNetSettings(PFENetBaseSettings):
    """HDMNet's settings.

    Attributes:
        width: The hidden channels of the feed-forward layers and the decoder.
        merge_lr: The factor on the learning rate of the layers before the transformer, and of the ensemble.
        plain_start: Whether the untrained network already marks the cells where the prior is high.
    """

    width: PositiveInt = 256
    merge_lr: PositiveFloat = 10.0
    plain_start: bool = False


def bottleneck(width: int, outputs: int) -> list[nn.Module]:
    """Returns a 1×1, a 3×3 and a 1×1 convolution, with batch norm between them and no activation."""
    first, second = conv(TOKEN, width, bias=True), conv(width, width, 3, bias=True)
    return [first, nn.BatchNorm2d(width), second, nn.BatchNorm2d(width), conv(width, outputs, bias=True)]


def resize_centred(maps: Tensor, like: Tensor) -> Tensor:
    """Returns the maps resized bilinearly to the grid of `like`, without aligning the corners."""
    return functional.interpolate(maps, like.shape[-2:], mode="bilinear", align_corners=False)


def distillation(correlations: list[Tensor], masks: Tensor) -> Tensor:
    """Returns the mean KL divergence of each level's correlation map from the next coarser one's.

    Args:
        correlations: `(B, 1, h, w)` float32, the coarsest first. A softmax over its cells makes each a distribution.
        masks: The `(B, H, W)` labels, which teach the coarsest.
    """
    teachers = [torch.where(masks[:, None] == 1, 1.0, -1e9), *(maps.detach() for maps in correlations[:-1])]
    divergences = []
    for student, teacher in zip(correlations, teachers, strict=True):
        wanted, found = (maps.flatten(1).softmax(dim=1) for maps in (resize_centred(teacher, student), student))
        divergences.append((wanted * ((wanted + 1e-12).log() - (found + 1e-12).log())).sum(dim=1))
    return torch.stack(divergences).mean()


@METHODS.register("hdmnet")
class HDMNet(BAMBase):
    """HDMNet (Peng et al., CVPR 2023): dense matching on a pyramid of self-attention, inside BAM's ensemble."""

    title = "HDMNet"
    version = 1
    Settings = HDMNetSettings

    def __init__(self, settings: HDMNetSettings, task: Task) -> None:
        super().__init__(settings, task)
        if self.encoder.is_vgg and settings.size <= 48:
            raise UserError(f"On a VGG, HDMNet needs more than {settings.size} pixels. Use --set size=49 or more.")
        self.frozen_encode = False  # `encode` does no work that would be worth a cache
        self.query_merge, self.supp_merge = conv_relu(2 * WIDTH + 2, TOKEN), conv_relu(2 * WIDTH, TOKEN)
        self.query_merge.get_parameter("0.weight").data[:, -2:] *= settings.prior_gain
        self.pyramid = Pyramid(settings.width)
        self.match = nn.ModuleList(Matching(settings.width) for _ in range(3))
        self.fuse = nn.ModuleList(conv_relu(TOKEN + 2, TOKEN, 3, norm=True) for _ in range(3))
        for layers in self.fuse:
            nn.init.kaiming_normal_(layers.get_parameter("0.weight"), mode="fan_out", nonlinearity="relu")
        self.parse = nn.ModuleList(
            nn.Sequential(*bottleneck(settings.width, TOKEN), nn.BatchNorm2d(TOKEN), nn.ReLU()) for _ in range(3)
        )
        self.cls = nn.Sequential(*bottleneck(settings.width, 2))
        self.add_ensemble()
        if self.kshot_rw is not None:  # the release never gives it to the optimiser
            self.kshot_rw.requires_grad_(False)
        if settings.plain_start:
            self.start_plain()

    def start_plain(self) -> None:
        """Makes the finest level's first channel carry the prior of F4 to the logits."""
        gain, threshold, first = 20.0, 0.42, slice(1)  # ResNet-50's cosines lie on both sides of this threshold
        pass_mean(self.get_submodule("fuse.0.0"), first, slice(-1, None), gain=gain)
        for name in ("parse.0.0", "parse.0.2", "parse.0.4", "cls.0", "cls.2"):
            pass_mean(self.get_submodule(name), first, first)
        pass_mean(self.cls[4], slice(1, 2), first, bias=-gain * threshold)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper, quick = (pfenet_recipes(benchmark)[name] for name in ("paper", "quick"))
        size, batch = ({"size": 633}, 24) if benchmark == "coco" else ({}, 4)
        paper = changed(paper, {**size}, batch=batch, optimiser="adamw", lr=1e-4, weight_decay=0.01, augment="hdmnet")
        quick = changed(quick, {"prior_gain": 1.0, "merge_lr": 1.0, "plain_start": True}, steps=150)
        return with_base_stage({"paper": paper, "quick": quick}, benchmark)

    def optimiser(self, stage: Stage) -> torch.optim.Optimizer:
        merges = (self.down_query, self.down_supp, self.query_merge, self.supp_merge, self.gram_merge, self.cls_merge)
        transformer = (self.pyramid, self.match, self.fuse, self.parse, self.cls)
        groups = [
            {"params": [parameter for module in modules for parameter in module.parameters()], "lr": factor * stage.lr}
            for modules, factor in ((transformer, 1.0), (merges, self.settings.merge_lr))
        ]
        return torch.optim.AdamW(groups, weight_decay=stage.weight_decay)

    @property
    def frame(self) -> Frame:
        return Frame(self.settings.size)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):  # in the release even the decoder's statistics never adapt
                module.eval()
        return self

    def encode(self, images: Tensor) -> Features:
        """Returns the pixels. A support is masked before the backbone, so the roles share no features."""
        return {"pixels": to_rows(images)}

    def backbone(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Returns the images' mid-level maps, the maps that the prior compares, and the Gram matrices."""
        second, third = self.encoder.middle(images)
        high = self.encoder.high(third)
        deep = {"context": self.base_head.features(high), "high": high}
        return concatenate(third, second), deep, gram(to_rows(second), self.inner_products)

    def as_query(self, features: Features) -> Features:
        middle, deep, grams = self.backbone(to_maps(features["pixels"]))
        query = {name: to_rows(maps) for name, maps in (deep | {"narrow": self.down_query(middle)}).items()}
        return query | {"gram": grams, "base_logits": self.base_head.classify(deep["context"])}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        masked = torch.where(masks[..., None] == 1, features["pixels"], self.encoder.mean.flatten())
        middle, deep, grams = self.backbone(to_maps(masked))
        narrow = self.down_supp(middle)
        vector = prototype(narrow, soft_mask(masks, narrow.shape[-2:]))
        levels = self.pyramid(self.supp_merge(concatenate(narrow, vector)))
        # A small target may vanish from the coarser grids, as in the release, but never from the finest.
        flat = [support_cells(masks, narrow.shape[-1])[0], *(to_grid(masks, each.shape[1]) == 1 for each in levels[1:])]
        targets = [mask.float().view(-1, 1, *each.shape[1:3]) for mask, each in zip(flat, levels, strict=True)]
        blocks: Any = self.match
        return {
            "gram": grams,
            "prototype": vector,
            "areas": torch.stack([mask.sum(dim=1) for mask in flat], dim=1),
            **{name: target_cells(maps, targets[0]) for name, maps in deep.items()},
            **{f"memory{level}": blocks[level].memory(levels[level], targets[level]) for level in range(3)},
        }

    def prior(self, episodes: Episodes) -> Tensor:
        """Returns the `(B, 2, h, w)` best cosines of each query cell with the masked supports, averaged over shots."""
        query, supports = episodes.query, episodes.supports
        cosines = [prior_mask(query[key], supports[key], self.inner_products, scaled=False) for key in PRIOR_FEATURES]
        best = torch.stack(cosines, dim=2)
        # A cosine can be negative here, and any cell outside the mask then wins with its zero.
        has_background = supports["areas"][:, :, 0, None, None, None] < best.shape[-2:].numel()
        return torch.where(has_background, best.clamp(min=0), best).mean(dim=1)

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports, prior = episodes.query, episodes.supports, self.prior(episodes)
        merged = self.query_merge(concatenate(to_maps(query["narrow"]), supports["prototype"].mean(dim=1), 10 * prior))
        extras, decoded = {"prior": prior, "base_logits": query["base_logits"]}, None
        for level, tokens in reversed(list(enumerate(self.pyramid(merged)))):
            tokens, logits = self.match[level](tokens, supports[f"memory{level}"], self.inner_products)
            extras[f"correlation{level}"] = logits / supports["areas"][..., level].sum(1).clamp(min=1).view(-1, 1, 1, 1)
            maps = self.fuse[level](concatenate(to_maps(tokens), resize(prior, tokens.shape[1:3])))
            coarser = 0 if decoded is None else resize_centred(decoded, maps)
            decoded = coarser + self.parse[level](maps + coarser)
        meta, distances = self.cls(decoded).float(), gram_distances(episodes)
        if self.kshot_rw is not None:  # the release does not put the sorted shots' weights back in order
            logits = self.kshot_rw(distances.sort(dim=1).values[..., None, None])
            distances = distances * logits.flatten(1).float().softmax(dim=1)
        return Prediction(self.ensemble(meta, distances.sum(dim=1), episodes), extras | {"meta_logits": meta})

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        correlations = [prediction.extras[f"correlation{level}"] for level in (2, 1, 0)]
        return super().losses(prediction, target) | {"distillation": distillation(correlations, target.masks)}

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        wrappers = re.compile(r"(?<=\.)(attn\.)+|(?<=\.ffn\.)layers\.")
        flat = {wrappers.sub("", key): tensor for key, tensor in state.items()}
        return import_with_pspnet(flat, RELEASED_NAMES, origin, cls.title)
