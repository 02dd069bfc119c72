"""HSNet (Min, Kang and Cho, "Hypercorrelation Squeeze for Few-Shot Segmentation", ICCV 2021)."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.recipes import QUICK_CNN
from methods.layers.cnn import CNN, PLAIN_RESNET_50, to_maps, to_rows
from methods.layers.conv4d import CentrePivot, Squeeze, resize_query
from methods.layers.convs import conv, zeroed
from methods.layers.losses import class_weights, mean_cross_entropy, pixel_weights
from methods.layers.matching import resize
from methods.layers.plain_start import pass_mean
from methods.layers.pretrained import TimmSettings, renamed
from methods.layers.prior import soft_mask
from registry import METHODS, UserError
from registry.frame import Frame
from registry.method import Episodes, Features, Imported, Method, Prediction, Target
from registry.network import NetworkSettings, Task
from registry.recipes import Recipe, Stage

LEVELS = ("2", "3", "4")
"""The backbone's stages at strides 8, 16 and 32."""


class HSNetSettings(TimmSettings):
    """HSNet's settings.

    Attributes:
        target_weight: How much more a target pixel weighs in the cross-entropy. The paper has 1.
        plain_start: Whether the untrained network already marks the cells that correlate best with the target.
    """

    backbone: str = PLAIN_RESNET_50
    target_weight: PositiveFloat = 1.0
    plain_start: bool = False


class BlockOutputs(CNN):
    """An undilated CNN that gives the output of every block at strides 8 to 32, before the block's last ReLU.

    Attributes:
        depths: How many outputs each level has. VGG's blocks are its convolutions, and its last level is one pooling.
    """

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__(settings, plain=True)
        model = self.model
        if self.is_vgg:
            stages = [model.features[self.pools[index] : self.pools[index + 1]] for index in (2, 3)]
            levels = [[layer for layer in stage if isinstance(layer, nn.ReLU)] for stage in stages]
        else:
            stages = [model.layer2, model.layer3, model.layer4]
            levels = [[getattr(block, "act3", block.act2) for block in stage] for stage in stages]
        self.activations = levels
        self.depths = [len(level) for level in levels] + ([1] if self.is_vgg else [])

    def forward(self, images: Tensor) -> list[Tensor]:
        """Returns each level's `(N, blocks, h, w, C)` features, from `(N, 3, H, W)` RGB images in [0, 1]."""
        levels: list[list[Tensor]] = [[] for _ in LEVELS]
        with ExitStack() as hooks:
            for kept, activations in zip(levels, self.activations, strict=False):

                def keep(_: nn.Module, inputs: tuple[Tensor], kept: list[Tensor] = kept) -> None:
                    kept.append(to_rows(inputs[0]).clone())  # the ReLU works in place

                for activation in activations:
                    hooks.enter_context(activation.register_forward_pre_hook(keep))
            last = self.high(self.middle(images)[1])
        if self.is_vgg:
            levels[2].append(to_rows(functional.max_pool2d(last, 2)))
        return [torch.stack(level, dim=1) for level in levels]


def normalised(cells: Tensor) -> Tensor:
    """Returns the cells divided by their length plus 1e-5, which leaves zeros as they are."""
    return cells / (cells.norm(dim=-1, keepdim=True) + 1e-5).to(cells.dtype)


def vote(margins: Tensor) -> Tensor:
    """Combines the shots' `(B, K, H, W)` margins, the target's logit minus the background's, into `(B, 1, H, W)`.

    A pixel is target if it gets at least half as many votes as the image's best pixel. To have r votes is to have a
    positive r-th largest margin, so that margin is returned: unlike a count, it can be resized and blended.
    """
    most = (margins > 0).sum(dim=1, keepdim=True).amax(dim=(2, 3), keepdim=True).clamp(min=1)
    return margins.sort(dim=1, descending=True).values.take_along_dim((most - 1) // 2, dim=1)


@METHODS.register("hsnet")
class HSNet(Method):
    """HSNet (Min et al., ICCV 2021): 4-D convolutions on the correlations of every block's features."""

    title = "HSNet"
    version = 1
    Settings = HSNetSettings
    frozen_encode = True

    def __init__(self, settings: HSNetSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = BlockOutputs(settings).freeze()
        shapes = (((5, 5, 3), (4, 4, 2)), ((5, 3, 3), (4, 2, 2)), ((3, 3, 3), (2, 2, 2)))
        self.squeeze = nn.ModuleList(
            Squeeze((depth, 16, 64, 128), *shape) for depth, shape in zip(self.encoder.depths, shapes, strict=True)
        )
        self.mix = nn.ModuleList(Squeeze([128] * 4, (3, 3, 3), (1, 1, 1)) for _ in range(2))
        self.decoder1 = nn.Sequential(conv(128, 128, 3, bias=True), nn.ReLU(), conv(128, 64, 3, bias=True), nn.ReLU())
        self.decoder2 = nn.Sequential(conv(64, 64, 3, bias=True), nn.ReLU(), conv(64, 2, 3, bias=True))
        if settings.plain_start:
            self.start_plain()

    @torch.no_grad()
    def start_plain(self) -> None:
        """Makes the first quarter of each layer's channels, one group of its norm, carry the mean correlation.

        The norms standardise that mean over the query, and the target starts half a deviation above its average.
        """
        lift = 2.0  # keeps the standardised values clear of the ReLUs
        for layer in self.modules():
            if isinstance(layer, nn.GroupNorm):
                layer.bias[: layer.num_channels // 4] = lift
            elif isinstance(layer, CentrePivot):
                group, inputs = layer.conv2.out_channels // 4, layer.conv2.in_channels
                read = inputs if group == 4 else inputs // 4  # a level's first layer reads every block
                for parameter in layer.parameters():
                    parameter[:group] = 0
                layer.conv2.weight[:group, :read] = 4 / read  # the norm undoes the 4, which slows the weights' drift
        pass_mean(self.decoder1[0], slice(32), slice(32))
        pass_mean(self.decoder1[2], slice(16), slice(32))
        pass_mean(self.decoder2[0], slice(16), slice(16))
        pass_mean(zeroed(self.decoder2[2]), slice(1, 2), slice(16), bias=-lift - 0.5)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        # The authors give no length, and stop by hand. These epochs are PFENet's.
        epochs, batch = (50, 40) if benchmark == "coco" else (200, 20)
        paper = Stage(epochs=epochs, batch=batch, shots=1, optimiser="adam", lr=1e-3, schedule="constant")
        size = {"size": 400} if benchmark in ("pascal", "coco") else {}
        quick = QUICK_CNN.changed({"shots": 1, "steps": 450, "lr": 6e-4})
        return {
            "paper": Recipe({"normalisation": "imagenet", **size}, {"episodic": paper}),
            "quick": Recipe({"target_weight": 10.0, "plain_start": True}, {"episodic": quick}),
        }

    @property
    def frame(self) -> Frame:
        return Frame(self.settings.size, antialias=True)

    def encode(self, images: Tensor) -> Features:
        return dict(zip(LEVELS, self.encoder(images), strict=True))

    def as_query(self, features: Features) -> Features:
        return {level: normalised(features[level]) for level in LEVELS}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        """Returns each level's masked cells, `(N, m, blocks, C)`, and its `(N, h·w)` mask.

        A CPU keeps only the cells under the mask, in order. The others are zero, and would fill the cache.
        """
        grids = {level: features[level].shape[2:4] for level in LEVELS}
        sampled = {level: resize((masks == 1).float()[:, None], grid).flatten(1) for level, grid in grids.items()}
        seen = torch.cat(list(sampled.values()), dim=1).any(dim=1, keepdim=True)
        support: Features = {}
        for level, grid in grids.items():
            mask = weights = torch.where(seen, sampled[level], soft_mask(masks, grid).flatten(1))
            cells = features[level].flatten(2, 3).transpose(1, 2)
            if mask.is_cpu:
                order = (mask == 0).argsort(dim=1, stable=True)[:, : int(mask.count_nonzero(dim=1).max())]
                cells, weights = cells[torch.arange(len(cells))[:, None], order], mask.gather(1, order)
            support |= {level: normalised(cells * weights[..., None, None]).to(cells.dtype), f"mask{level}": mask > 0}
        return support

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = episodes.query, episodes.supports
        count, shots = supports["mask2"].shape[:2]
        # A CPU takes one episode at a time, so as to skip each support's empty cells.
        parts = [slice(row, row + 1) for row in range(count)] if query["2"].is_cpu else [slice(None)]

        def run(rows: slice, shot: int) -> Tensor:
            volumes = (
                self.correlations(query[level][rows], supports[level][rows, shot], supports[f"mask{level}"][rows, shot])
                for level in LEVELS
            )
            squeezed = [block(volume, self.inner_products) for block, volume in zip(self.squeeze, volumes, strict=True)]
            return self.decode(squeezed)

        logits = torch.cat([torch.stack([run(rows, shot) for shot in range(shots)], dim=1) for rows in parts]).float()
        if shots == 1:
            return Prediction(logits[:, 0], {"shot_logits": logits})
        margin = vote(resize(logits[:, :, 1] - logits[:, :, 0], self.settings.size))
        return Prediction(torch.cat([torch.zeros_like(margin), margin], dim=1), {"shot_logits": logits})

    def correlations(self, query: Tensor, support: Tensor, mask: Tensor) -> Tensor:
        """Returns a level's `(B, h, w, h, w, blocks)` cosines, clipped at zero, for one shot. B is 1 on a CPU."""
        count, blocks, *grid, _ = query.shape
        cells = query.flatten(2, 3).flatten(0, 1)
        if mask.is_cpu:
            cosines = cells.new_zeros(cells.shape[1], mask.shape[1], blocks)
            if len(target := mask[0].nonzero()[:, 0]):
                products = self.inner_products(cells, support[0, : len(target)].transpose(0, 1)).relu_()
                cosines[:, target] = products.permute(1, 2, 0).to(cells.dtype)
        else:
            products = self.inner_products(cells, support.transpose(1, 2).flatten(0, 1)).relu_()
            cosines = products.unflatten(0, (count, blocks)).movedim(1, -1)
        return cosines.reshape(count, *grid, *grid, blocks)

    def decode(self, squeezed: list[Tensor]) -> Tensor:
        """Mixes the levels' squeezed volumes from the coarsest up, and returns `(B, 2, 2h, 2w)` logits."""
        mixed = squeezed[2]
        for level in (1, 0):
            finer = squeezed[level]
            mixed = self.mix[level](finer + resize_query(mixed, finer.shape[1:3]), self.inner_products)
        maps = self.decoder1(to_maps(mixed.mean(dim=(3, 4))))
        return self.decoder2(resize(maps, (2 * maps.shape[2], 2 * maps.shape[3])))

    def loss_weights(self, masks: Tensor, support_masks: Tensor) -> Features:
        return {"pixels": class_weights(masks, self.settings.target_weight)}

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        weights = pixel_weights(target, lambda masks: class_weights(masks, self.settings.target_weight))
        labels = (target.masks == 1).long()  # the release trains on ignored pixels as background
        return {"main": mean_cross_entropy(prediction.extras["shot_logits"], labels, weights).mean()}

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        if "hpn_learner.decoder1.0.weight" not in state:
            raise UserError(f"{origin} is not a checkpoint of HSNet. Give one of its best_model.pt files.")
        resnet = "resnet101.tv_in1k" if "backbone.layer3.22.conv1.weight" in state else PLAIN_RESNET_50
        backbone = "vgg16.tv_in1k" if "backbone.features.0.weight" in state else resnet
        blocks = {"2": "squeeze.0", "3": "squeeze.1", "4": "squeeze.2", "3to2": "mix.0", "4to3": "mix.1"}
        prefixes = {f"hpn_learner.encoder_layer{old}.": f"{new}." for old, new in blocks.items()}
        used = {key: state[key] for key in state if not key.startswith(("backbone.fc.", "backbone.classifier."))}
        ours = renamed(used, prefixes | {"hpn_learner.": "", "backbone.": "encoder.model."})
        return Imported(ours, {"backbone": backbone})
