"""The CyCTR method, as in its authors' revised release of 2022: its steps, its recipes and its importer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from methods.bases.cyctr import CyCTRBase, CyCTRBaseSettings, import_body
from methods.bases.recipes import changed, pfenet_recipes
from methods.cyctr.sampling import Keys, cell_flags, nearest, sample
from methods.cyctr.transformer import LAYERS, Transformer
from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import PriorMerge, classifier, concatenate, conv_relu, double_conv, favour_prior
from methods.layers.losses import two_class_dice
from methods.layers.matching import resize
from methods.layers.pretrained import renamed
from methods.layers.prior import prior_mask, prototype, soft_mask, target_cells
from registry import METHODS, UserError
from registry.method import Episodes, Features, Imported, Prediction, Target, sent
from registry.network import Task
from registry.recipes import Recipe

QUOTA = 300
"""How many target cells, and how many others, the query attends to for each shot."""
RELEASED_NAMES = {
    "adjust_feature_qry.": "down_query.",
    "adjust_feature_supp.": "down_supp.",
    "merge_multi_lvl_reduce.": "res1.",
    "merge_multi_lvl_sum.": "res2.",
    **{
        f"transformer.ffns.{index}.layers.{old}.": f"transformer.ffns.{index}.{new}."
        for index in range(2 * LAYERS)
        for old, new in (("0.0", 0), ("1", 3))
    },
}
UNUSED = "addtional_proj."  # so spelt in the release


@METHODS.register("cyctr")
class CyCTR(CyCTRBase):
    """CyCTR (Zhang et al., NeurIPS 2021): a transformer that attends only to cycle-consistent support cells."""

    title = "CyCTR"
    version = 1
    Settings = CyCTRBaseSettings
    wants_sizes = True

    def __init__(self, settings: CyCTRBaseSettings, task: Task) -> None:
        super().__init__(settings, task)
        width = settings.width
        self.qry_merge_feat, self.supp_merge_feat = PriorMerge(2 * width + 1, width), conv_relu(2 * width, width)
        favour_prior(self, settings.prior_gain)
        self.transformer = Transformer(width)
        self.res1, self.res2, self.cls = conv_relu(width, width), double_conv(width), classifier(width, width)
        self.pred_supp_qry_proj, self.supp_init_merge = conv_relu(width, width), conv_relu(2 * width, width)
        self.supp_beta_conv, self.supp_cls = double_conv(width), classifier(width, width)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        shared = pfenet_recipes(benchmark)
        paper = shared["paper"]
        if benchmark == "pascal":  # the release applies 15 times its configured rates
            paper = changed(paper, {}, batch=4, lr=0.0375)
        elif benchmark == "coco":  # four GPUs, each with its own quota
            paper = changed(paper, {"size": 473}, batch=32, micro_batch=8, lr=0.3)
        # The transformer's norms keep only the prior's ratio to the features, so a larger gain would saturate it.
        return {"paper": paper, "quick": changed(shared["quick"], {"prior_gain": 10.0, "width": 128}, steps=260)}

    def transformer_groups(self) -> list[dict[str, Any]]:
        parameters = dict(self.transformer.named_parameters())
        biases = [parameters.pop(name) for name in list(parameters) if name.endswith("bias")]
        return [{"params": list(parameters.values())}, {"params": biases, "weight_decay": 0.0}]

    def as_support(self, features: Features, masks: Tensor) -> Features:
        narrow = self.down_supp(to_maps(features["middle"]))
        mask = soft_mask(masks, narrow.shape[-2:])
        vector = prototype(narrow, mask)
        target, ignored = cell_flags(masks, narrow.shape[-1])
        support = {
            "prototype": vector,
            "high": target_cells(to_maps(features["high"]), mask),
            "cells": self.supp_merge_feat(concatenate(narrow, vector)).flatten(2).mT,
            "target": target,
            "ignored": ignored,
        }
        return support | {"narrow": to_rows(narrow), "mask": masks} if self.training else support

    def draw(self, generators: list[torch.Generator], shots: int, cells: int) -> tuple[int, Tensor]:
        """Returns the batch's quota, which is random in training, and `(B, 2, cells)` permutations on the CPU."""
        quota = QUOTA * shots
        if self.training:
            factor = torch.empty(()).uniform_(0.6, 4.0 if shots == 1 else 1.4, generator=generators[0])
            quota = int(quota * factor)
        orders = [torch.randperm(cells, generator=generator) for generator in generators for _ in range(2)]
        return quota, torch.stack(orders).unflatten(0, (-1, 2))

    def keys(self, episodes: Episodes) -> list[Keys]:
        """Returns each layer's sample of the supports' cells. In evaluation the layers share one."""
        support = Keys(*(episodes.supports[name].flatten(1, 2) for name in Keys._fields))
        generators, shots = episodes.generators(), episodes.supports["cells"].shape[1]

        def drawn() -> Keys:
            quota, permutations = self.draw(generators, shots, support.cells.shape[1])
            return sample(support, quota, sent(permutations, support.cells.device))

        return [drawn() for _ in range(LAYERS)] if self.training else [drawn()] * LAYERS

    def inside(self, sizes: Tensor, side: int) -> Tensor:
        """Returns `(B, side, side)` bool, false on padding, from the queries' `(B, 2)` heights and widths."""
        if self.training:  # an augmentation moves the padding, so the sizes no longer tell where it is
            return torch.ones(len(sizes), side, side, dtype=torch.bool, device=sizes.device)
        rows, columns = (torch.arange(self.frame.size, device=sizes.device) < sizes[..., None]).unbind(1)
        return nearest(rows[:, :, None] & columns[:, None], side) > 0

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        narrow, side = to_maps(query["narrow"]), query["narrow"].shape[1]
        prior = prior_mask(query["high"], supports["high"], self.inner_products).mean(dim=1, keepdim=True)
        merged = self.qry_merge_feat(concatenate(narrow, supports["prototype"].mean(dim=1), prior))
        cells = self.transformer(merged.flatten(2).mT.float(), self.inside(query["size"], side), self.keys(episodes))
        fused = self.res1(to_maps(cells.unflatten(1, (side, side))))
        fused = fused + self.res2(fused)
        extras = {"prior": prior}
        if self.training:
            described = self.pred_supp_qry_proj(fused) + narrow
            extras |= {"query": described, "supports": supports["narrow"], "support_masks": supports["mask"]}
        return Prediction(self.cls(fused), extras)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        """Returns the query's Dice loss, and that of segmenting each support from the query's true prototype."""
        query, supports, masks = (prediction.extras[name] for name in ("query", "supports", "support_masks"))
        vector = prototype(query, resize((target.masks == 1).float()[:, None], query.shape[-2:]))
        guide = vector.repeat_interleave(supports.shape[1], dim=0)
        merged = self.supp_init_merge(concatenate(to_maps(supports.flatten(0, 1)), guide))
        logits, weight = self.supp_cls(merged + self.supp_beta_conv(merged)), self.settings.target_weight
        return {
            "main": two_class_dice(prediction.scores, target.masks, weight),
            "auxiliary": two_class_dice(logits, masks.flatten(0, 1), weight),
        }

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        state, backbone = import_body(renamed(state, RELEASED_NAMES))
        if (weight := state.get("down_query.0.weight")) is not None and weight.shape[:1] == (384,):
            raise UserError(
                f"{origin} has the 384 channels of CyCTR's first release, which is another network. Give a checkpoint "
                "of the revised release of 2022, which has 256."
            )
        return Imported({key: state[key] for key in state if not key.startswith(UNUSED)}, {"backbone": backbone})
