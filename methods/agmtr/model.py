"""AgMTR, and the baseline of its component study."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from methods.agmtr.aad import AgentAggregationDecoder
from methods.agmtr.ale import AgentLearningEncoder
from methods.agmtr.attention import agent_cosines
from methods.agmtr.sad import SemanticAlignmentDecoder
from methods.bases.recipes import agmtr_recipes
from methods.layers.convs import Upsampler
from methods.layers.losses import boundary_closeness, class_weights, mean_cross_entropy, pixel_weights
from methods.layers.matching import masked_mean, support_cells, to_grid, two_class_logits, unit
from methods.layers.mmseg import GridSettings, grid_encoder
from registry import METHODS
from registry.frame import Frame
from registry.method import Episodes, Features, Method, Prediction, Target, Unlabelled
from registry.network import Task
from registry.recipes import Recipe


class BaselineSettings(GridSettings):
    """The settings that AgMTR shares with its baseline.

    Attributes:
        target_weight: How much more a target pixel weighs in the losses. The paper has 1.
    """

    target_weight: PositiveFloat = 1.0


@METHODS.register("baseline")
class Baseline(Method):
    """AgMTR's baseline: its encoder and upsampler, trained, with one target and one background prototype."""

    title = "Baseline"
    version = 1
    Settings: ClassVar[type[BaselineSettings]] = BaselineSettings

    def __init__(self, settings: BaselineSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = grid_encoder(settings)
        self.upsampler = Upsampler(self.encoder.width, start_plain=True)
        self.side = 2 * self.encoder.grid

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        return agmtr_recipes(benchmark)

    @property
    def frame(self) -> Frame:
        return Frame(self.encoder.size)

    def encode(self, images: Tensor) -> Features:
        # Upsampling is left to later steps: it costs little, and would make each cached image four times as large.
        return {"patches": self.encoder(images)}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        return {**features, "regions": torch.stack(support_cells(masks, self.side), dim=1)}

    def segment(self, episodes: Episodes) -> Prediction:
        query, supports = (self.upsampler(role["patches"]) for role in (episodes.query, episodes.supports))
        return self.match(query, supports, episodes.supports["regions"], episodes.unlabelled)

    def match(self, query: Tensor, supports: Tensor, regions: Tensor, unlabelled: Features) -> Prediction:
        """Returns the prediction from upsampled features. The order of the query's cells does not matter to it.

        Args:
            query: `(B, n, C)` cells.
            supports: `(B, K, n, C)` cells.
            regions: `(B, K, 2, n)` bool: the supports' target cells, then their background cells.
            unlabelled: From `as_unlabelled`.
        """
        prototypes = masked_mean(supports, regions).mean(dim=1)
        extras = {"target_vector": prototypes[:, 0], "query_cells": query}
        return Prediction(self.logits(agent_cosines(prototypes, unit(query))), extras)

    def logits(self, similarity: Tensor) -> Tensor:
        """Returns `(…, 2, h, w)` logits from the `(…, A + 1, n)` cosines between agents and cells (Eq. 14)."""
        return two_class_logits(similarity, similarity.shape[-2] - 1).unflatten(-1, (self.side, self.side))

    def loss_weights(self, masks: Tensor, support_masks: Tensor) -> Features:
        return {"pixels": self._pixel_weights(masks)}

    def _pixel_weights(self, masks: Tensor) -> Tensor:
        return (1 + boundary_closeness(masks)) * class_weights(masks, self.settings.target_weight)

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        weights = pixel_weights(target, self._pixel_weights)
        terms = {"main": mean_cross_entropy(prediction.scores[:, None], target.masks, weights)[0]}
        if (blocks := prediction.extras.get("block_scores")) is not None:  # Eq. 13 and 15
            terms["agents"] = self.settings.gamma * mean_cross_entropy(blocks, target.masks, weights).mean()
        return terms


class AgMTRSettings(BaselineSettings):
    """The switches of the paper's ablations, at the paper's values.

    Attributes:
        ale: Table 4: divide the target between agents. Without it there is one, the prototype.
        aad: Table 4: update the agents from unlabelled images.
        sad: Table 4: update the agents from the query.
        agents: Figure 11: the number of agents for the target.
        agent_init: Table 7: whether the support's prototype is added to the random tokens.
        transport: Table 7: divide by optimal transport, or else by plain masked attention.
        regularisation: 1/λ of Eq. 4.
        iterations: The number of Sinkhorn iterations.
        unlabelled: Table 8: unlabelled images in an episode.
        unlabelled_source: Images known to hold the episode's `class`, as in the paper; any of the `split`; or `none`.
        superpixels: How many superpixels SLIC aims for in each unlabelled image.
        gat: Table 9: pass the superpixels' prototypes through the graph attention layer.
        threshold: δ of Eq. 8.
        blocks: Figure 16: the number of semantic alignment blocks.
        gamma: Table 10: the weight of the agent segmentation loss.
    """

    ale: bool = True
    aad: bool = True
    sad: bool = True
    agents: PositiveInt = 5
    agent_init: Literal["support", "random"] = "support"
    transport: bool = True
    regularisation: PositiveFloat = 0.01
    iterations: PositiveInt = 20
    unlabelled: NonNegativeInt = 5
    unlabelled_source: Literal["class", "split", "none"] = "class"
    superpixels: int = Field(100, ge=1, le=10_000)
    gat: bool = True
    threshold: float = Field(0.5, ge=-1, lt=1)
    blocks: NonNegativeInt = 7
    gamma: NonNegativeFloat = 0.8


@METHODS.register("agmtr")
class AgMTR(Baseline):
    """AgMTR (Bi et al., IJCV): agents mined from the support, unlabelled and query images."""

    title = "AgMTR"
    version = 1
    Settings = AgMTRSettings

    def __init__(self, settings: AgMTRSettings, task: Task) -> None:
        super().__init__(settings, task)
        width = self.encoder.width
        self.ale = self.aad = self.sad = None
        if settings.ale:
            self.ale = AgentLearningEncoder(
                width,
                settings.agents,
                from_support=settings.agent_init == "support",
                transport=settings.transport,
                regularisation=settings.regularisation,
                iterations=settings.iterations,
            )
        if self.unlabelled.count:
            self.aad = AgentAggregationDecoder(width, gat=settings.gat, threshold=settings.threshold)
        if settings.sad and settings.blocks:
            self.sad = SemanticAlignmentDecoder(width, settings.blocks)

    @property
    def unlabelled(self) -> Unlabelled:
        if not self.settings.aad or self.settings.unlabelled_source == "none":
            return Unlabelled()
        return Unlabelled(self.settings.unlabelled, self.settings.unlabelled_source, self.settings.superpixels)

    @property
    def map_names(self) -> list[str]:
        agents = self.settings.agents if self.settings.ale else 1
        return [*(f"Agent {number + 1}" for number in range(agents)), "Background"]

    def as_unlabelled(self, features: Features, inspected: Features) -> Features:
        superpixels = to_grid(inspected["superpixels"], self.side)[:, None] == inspected["superpixel_ids"][:, :, None]
        prototypes = masked_mean(self.upsampler(features["patches"]), superpixels)  # Eq. 7
        return {"prototypes": prototypes, "valid": superpixels.any(dim=-1)}

    def match(self, query: Tensor, supports: Tensor, regions: Tensor, unlabelled: Features) -> Prediction:
        agents = masked_mean(supports, regions).mean(dim=1).float()
        extras = {"prototypes": agents}
        if self.ale is not None:
            parts, extras["division"] = self.ale(agents[:, :1], supports.flatten(1, 2), regions[:, :, 0].flatten(1))
            agents = extras["ale_agents"] = torch.cat([parts, agents[:, 1:]], dim=1)
        if self.aad is not None and unlabelled:
            prototypes, valid = unlabelled["prototypes"].flatten(1, 2), unlabelled["valid"].flatten(1)
            agents = extras["aad_agents"] = self.aad(agents, prototypes, valid)
        if self.sad is not None:
            agents, query, similarities = self.sad(agents, query)
            extras["sad_agents"], extras["block_scores"] = agents, self.logits(similarities)
        similarity = agent_cosines(agents, unit(query))
        extras["activations"] = similarity.unflatten(-1, (self.side, self.side))
        extras |= {"target_vector": agents[:, :-1].mean(dim=1), "query_cells": query}
        return Prediction(self.logits(similarity), extras)
