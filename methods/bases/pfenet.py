"""The base class of PFENet and BAM."""

from pydantic import PositiveFloat
from torch import Tensor

from methods.layers.cnn import CNN, CNNSettings, to_maps, to_rows
from methods.layers.convs import concatenate, reduction
from methods.layers.prior import prototype, soft_mask, target_cells
from registry.frame import Frame
from registry.method import Features, Method
from registry.network import Task

WIDTH = 256


class PFENetBaseSettings(CNNSettings):
    """The settings that PFENet and BAM share.

    Attributes:
        target_weight: How much more a target pixel weighs in the cross-entropies. The papers have 1.
    """

    target_weight: PositiveFloat = 1.0


class PFENetBase(Method):
    """Encodes with a frozen CNN: mid-level features for the prototype, and high-level ones for the prior mask."""

    def __init__(self, settings: PFENetBaseSettings, task: Task, *, fixed_statistics: bool, width: int = WIDTH) -> None:
        super().__init__(settings, task)
        self.encoder = CNN(settings).freeze(statistics=fixed_statistics)
        self.frozen_encode = fixed_statistics
        self.down_query = reduction(sum(self.encoder.widths[:2]), width)
        self.down_supp = reduction(sum(self.encoder.widths[:2]), width)

    @property
    def frame(self) -> Frame:
        return Frame(self.settings.size, "pad")

    def encode(self, images: Tensor) -> Features:
        second, third = self.encoder.middle(images)
        return {"second": to_rows(second), "third": to_rows(third)}

    def as_query(self, features: Features) -> Features:
        second, third = to_maps(features["second"]), to_maps(features["third"])
        narrow = self.down_query(concatenate(third, second))
        return {"narrow": to_rows(narrow), "high": to_rows(self.encoder.high(third))}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        second, third = to_maps(features["second"]), to_maps(features["third"])
        mask = soft_mask(masks, third.shape[-2:])
        return {
            **self.summarise(self.down_supp(concatenate(third, second)), mask, masks, third),
            "high": target_cells(self.encoder.high(third * mask.to(third.dtype)), mask),  # masked before and after
        }

    def summarise(self, narrow: Tensor, mask: Tensor, labels: Tensor, third: Tensor) -> Features:
        """Returns what is kept of supports' reduced `(N, C, h, w)` maps, given their soft mask, labels and F3."""
        return {"prototype": prototype(narrow, mask)}
