"""The dual constraint aggregation module (DCAM), which updates the prototype from query cells that resemble it."""

from typing import Literal

import torch
from torch import Tensor, nn

from methods.bases.protoformer import WIDTH, FeedForward

AggregationKind = Literal["dual", "vanilla", "masked"]


class Aggregation(nn.Module):
    """One-head attention from the prototype to the query.

    Args:
        kind: `dual` attends by way of guides, the cells that match the prototype best. `vanilla` attends directly,
            and `masked` does so only where the prior exceeds 0.5.
        offsets: How many learned variants of the prototype choose the guides; 0 for the prototype alone.
    """

    def __init__(self, kind: AggregationKind, offsets: int) -> None:
        super().__init__()
        self.kind = kind
        self.offsets = nn.Parameter(0.02 * torch.randn(offsets, WIDTH)) if kind == "dual" and offsets else None
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        self.feed_forward = FeedForward()

    def forward(self, prototype: Tensor, features: Tensor, prior: Tensor, area: Tensor) -> Tensor:
        """Returns the `(B, 64)` prototype, updated from `(B, 64, h, w)` features, prior and `(B,)` support areas."""
        cells = features.flatten(2).mT
        keys = self.key(cells) / WIDTH**0.5
        variants = prototype[:, None] if self.offsets is None else prototype[:, None] + self.offsets
        logits = (self.query(variants) @ keys.mT).amax(dim=1)
        if self.kind == "dual":
            logits = self._through_guides(logits, cells, keys, area)
        elif self.kind == "masked":
            likely = prior.flatten(1) > 0.5
            logits = logits.masked_fill(~likely & likely.any(dim=1, keepdim=True), -torch.inf)
        pooled = (logits.float().softmax(dim=-1)[:, None] @ cells)[:, 0]
        # Choosing guides passes no gradient, so the offsets learn through this residual.
        return self.feed_forward(self.norm(variants.mean(dim=1).float() + self.output(self.value(pooled))))

    def _through_guides(self, matches: Tensor, cells: Tensor, keys: Tensor, area: Tensor) -> Tensor:
        # The paper averages the area over the batch. In evaluation that would make a score depend on its batch.
        counts = ((area.mean().expand_as(area) if self.training else area) / 4).long().clamp(1, cells.shape[1])
        most = int(counts.max()) if counts.is_cpu else max(1, cells.shape[1] // 4)  # asking a GPU would stall it
        best = matches.argsort(dim=1, descending=True, stable=True)[:, :most]
        logits = self.query(cells.take_along_dim(best[..., None], dim=1)) @ keys.mT
        spare = torch.arange(best.shape[1], device=best.device) >= counts[:, None]
        return logits.masked_fill(spare[..., None], -torch.inf).amax(dim=1)
