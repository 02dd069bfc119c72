"""The base class of BAM and HDMNet: a frozen PSPNet, and the ensemble that corrects a meta learner with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from methods.bases.pfenet import WIDTH, PFENetBase, PFENetBaseSettings
from methods.bases.pspnet import PSPNet, PyramidHead
from methods.layers.cnn import import_backbone
from methods.layers.convs import conv
from methods.layers.losses import cross_entropy
from methods.layers.pretrained import renamed
from methods.layers.prior import InnerProducts
from registry import UserError
from registry.method import Episodes, Imported, Prediction, Target
from registry.network import Task


def gram(second: Tensor, inner_products: InnerProducts) -> Tensor:
    """Returns the Gram matrix of `(N, h, w, C)` features: the `(N, C, C)` float32 cosines between their channels."""
    with torch.autocast(second.device.type, enabled=False):
        images = second.flatten(1, 2).mT.float().contiguous()
        products = inner_products(images, images)
        lengths = products.diagonal(dim1=1, dim2=2).sqrt()
        return products / (lengths[:, :, None] * lengths[:, None] + 1e-7)


def gram_distances(episodes: Episodes) -> Tensor:
    """Returns the `(B, K)` distances between the supports' `gram` matrices and the query's."""
    query = episodes.query["gram"]
    return (query[:, None] - episodes.supports["gram"]).norm(dim=(2, 3)) / query.shape[-1]


class Merge(nn.Module):
    """A learned weighted sum of two maps, initialised to return the first."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 0.0]).view(1, 2, 1, 1))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.weight[:, :1] * first + self.weight[:, 1:] * second


class BAMBase(PFENetBase):
    """Holds the PSPNet that the `base` stage trains. A subclass that uses `ensemble` calls `add_ensemble` last."""

    parts = {"base": PSPNet}  # noqa: RUF012

    def __init__(self, settings: PFENetBaseSettings, task: Task, *, width: int = WIDTH) -> None:
        super().__init__(settings, task, fixed_statistics=True, width=width)
        self.base_head = PyramidHead(self.encoder.widths[2], task.base_classes).requires_grad_(False)

    def add_ensemble(self) -> None:
        """Adds the ensemble's weights, and above one shot `kshot_rw`, which weighs the shots by their distances."""
        shots = self.task.shots
        self.gram_merge, self.cls_merge = Merge(), Merge()
        self.kshot_rw = None
        if shots > 1:
            hidden = conv(shots, 2, bias=True)
            nn.init.uniform_(hidden.get_parameter("bias"), 0.1, 0.5)  # a negative start can leave both units dead
            self.kshot_rw = nn.Sequential(hidden, nn.ReLU(), conv(2, shots, bias=True))

    def adopt(self, name: str, part: PSPNet) -> None:
        self.encoder.load_state_dict(part.encoder.state_dict())
        self.base_head.load_state_dict(part.head.state_dict())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.base_head.modules():
            if isinstance(module, nn.BatchNorm2d):  # its dropout stays on, as in the release
                module.eval()
        return self

    def ensemble(self, meta: Tensor, distance: Tensor, episodes: Episodes) -> Tensor:
        """Returns the `(B, 2, h, w)` scores, from the meta learner's logits and the query's `base_logits`.

        Args:
            meta: `(B, 2, h, w)` float32.
            distance: `(B,)`, the weighted mean of the `gram_distances`.
            episodes: The batch.
        """
        base = episodes.query["base_logits"].float().softmax(dim=1)
        others = base[:, 1:].sum(dim=1, keepdim=True)
        if episodes.classes is not None:  # in training the target is itself a base class
            others = others - base.take_along_dim(episodes.classes.view(-1, 1, 1, 1), dim=1)
        background, target = self.gram_merge(meta.softmax(dim=1), distance.view(-1, 1, 1, 1)).split(1, dim=1)
        return torch.cat([self.cls_merge(background, others), target], dim=1)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        outputs = {"ensemble": prediction.scores, "meta": prediction.extras["meta_logits"]}
        weight = self.settings.target_weight
        return {name: cross_entropy(logits, target.masks, weight) for name, logits in outputs.items()}


def import_with_pspnet(state: dict[str, Tensor], prefixes: Mapping[str, str], origin: Path, title: str) -> Imported:
    """Translates a released state dict that holds a PSPNet. `prefixes` renames all of it but the backbone."""
    state, backbone = import_backbone(renamed(state, prefixes))
    if (logits := state.get("base_head.classifier.4.bias")) is None:
        raise UserError(f"{origin} is not a checkpoint of {title}'s second stage. Give a train…_epoch_….pth file.")
    return Imported(state, {"backbone": backbone}, base_classes=len(logits) - 1)
