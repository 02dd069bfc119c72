"""ProtoFormer (Cao et al., "Prototype as Query for Few Shot Semantic Segmentation"), which APM builds on."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from methods.bases.protoformer import WIDTH, FeedForward, ProtoFormerBase, ProtoFormerSettings, dot
from methods.bases.recipes import protoformer_recipes
from methods.layers.convs import favour_prior
from methods.layers.enrichment import PASCAL_SCALES, Enrichment
from methods.layers.losses import dice
from methods.layers.positions import sine_code
from registry import METHODS
from registry.method import Episodes, Prediction, Target
from registry.network import Task
from registry.recipes import Recipe


class PrototypeDecoder(nn.Module):
    """One post-norm DETR decoder layer, whose only token is the prototype and whose memory is the query."""

    def __init__(self) -> None:
        super().__init__()
        self.own, self.cross = (nn.MultiheadAttention(WIDTH, 4, dropout=0.1, batch_first=True) for _ in range(2))
        self.own_norm, self.cross_norm, self.last_norm = (nn.LayerNorm(WIDTH) for _ in range(3))
        self.feed_forward = FeedForward()
        self.dropout = nn.Dropout(0.1)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)
        self.position = nn.Parameter(torch.randn(WIDTH))

    def forward(self, prototype: Tensor, query: Tensor) -> Tensor:
        """Returns the `(B, 64)` prototype, refined by attending to the query's `(B, 64, h, w)` maps."""
        token, memory = prototype[:, None].float(), query.flatten(2).mT.float()
        placed = token + self.position
        token = self.own_norm(token + self.dropout(self.own(placed, placed, token)[0]))
        keys = memory + sine_code(query.new_ones(query.shape[-2:], dtype=torch.bool), WIDTH)
        token = self.cross_norm(token + self.dropout(self.cross(token + self.position, keys, memory)[0]))
        return self.last_norm(self.feed_forward(token))[:, 0]


@METHODS.register("protoformer")
class ProtoFormer(ProtoFormerBase):
    """ProtoFormer (Cao et al.): the prototype is a transformer's query, and then a dynamic kernel."""

    title = "ProtoFormer"
    version = 1
    Settings = ProtoFormerSettings

    def __init__(self, settings: ProtoFormerSettings, task: Task) -> None:
        super().__init__(settings, task, dilate_first_blocks=False)
        self.decoder = PrototypeDecoder()
        self.enrichment = Enrichment(2 * WIDTH + 1, WIDTH, settings.scales, norm=True)
        favour_prior(self, settings.prior_gain)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        scales = {"scales": PASCAL_SCALES} if benchmark in ("pascal", "coco") else {}  # on any backbone's grid
        return protoformer_recipes(benchmark, epochs=30 if benchmark == "coco" else 60, batch=32, **scales)

    def segment(self, episodes: Episodes) -> Prediction:
        query, prototype, prior, _ = self.guidance(episodes)
        enriched, _ = self.enrichment(query, prototype, prior)
        return Prediction(self.scores(dot(enriched, self.decoder(prototype, query)).sigmoid()), {"prior": prior})

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        return {"dice": dice(prediction.scores[:, 1:], (target.masks == 1).long())}  # void is background, as released
