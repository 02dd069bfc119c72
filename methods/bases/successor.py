"""The base class of NTRENet, ASGNet and SCL, which extend PFENet's decoder."""

import torch
from pydantic import Field

from methods.bases.pfenet import WIDTH
from methods.pfenet import PFENet, PFENetSettings
from registry.network import Task

CARRIERS = 8
"""The channels that carry the prior mask through an untrained decoder: enough that dropout never takes them all."""


class SuccessorSettings(PFENetSettings):
    """PFENet's settings, and two more.

    Attributes:
        width: The channels of the reduced features and of the decoder.
        prior_threshold: If given, the untrained decoder marks the cells whose prior mask is above it. The papers start
            at random, which costs a short training many of its steps.
    """

    width: int = Field(WIDTH, ge=CARRIERS, le=1024)
    prior_threshold: float | None = Field(None, gt=0, lt=1)


class Successor(PFENet):
    """PFENet at any width, whose decoder reads `guides` inputs of that width beside the query and the prior mask."""

    def __init__(self, settings: SuccessorSettings, task: Task, *, guides: int = 1) -> None:
        super().__init__(settings, task, width=settings.width, guides=guides)
        if settings.prior_threshold is not None:
            self._follow_prior(settings.prior_threshold)

    @torch.no_grad()
    def _follow_prior(self, threshold: float) -> None:
        """Sets a few channels' weights so that the logits differ by about 8 × (smoothed prior − threshold)."""

        def cleared(block: torch.nn.Module) -> torch.Tensor:
            return block.get_parameter("0.weight")[:CARRIERS].zero_()

        width, same = self.settings.width, torch.eye(CARRIERS)[..., None, None]
        joined = cleared(self.enrichment.res1)
        for level in range(2):  # the two coarser scales would blur small objects away
            cleared(self.enrichment.init_merge[level])[:, -1] = 4  # well above what the residual branches add
            joined[:, level * width : level * width + CARRIERS] = same / 2
        cleared(self.cls)[:, :CARRIERS] = same / 9
        signs = torch.tensor([-1.0, 1.0])
        self.cls.get_parameter("3.weight")[:, :CARRIERS, 0, 0] = signs[:, None] / CARRIERS
        self.cls.get_parameter("3.bias").copy_(-4 * threshold * signs)
