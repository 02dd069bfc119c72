"""The one-head attention and the MLP of ALE and SAD."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.convs import zeroed
from methods.layers.matching import cosines


def agent_cosines(agents: Tensor, unit_cells: Tensor) -> Tensor:
    """`cosines` for agents, whose length is taken to be at least 1.

    Features are far longer. But a support without background gives a zero agent, and the gradient of its direction
    would be without bound.
    """
    return cosines(agents, unit_cells, shortest=1.0)


def standardise(cells: Tensor) -> Tensor:
    """LayerNorm without its scale and shift, which is the part that every block reading these cells shares."""
    return functional.layer_norm(cells, cells.shape[-1:])


class Mlp(nn.Module):
    """A residual, pre-norm MLP of width 4C."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), zeroed(nn.Linear(4 * width, width))
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.branch(tokens)


class Attention(nn.Module):
    """Pre-norm cross-attention between a few agents and many cells, in either direction.

    By associativity each projection is applied on the agents' side, so no cell is projected. Cells come `standardise`d,
    and their norm's scale and shift are folded in the same way.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.agent_norm = nn.LayerNorm(width)
        self.cell_scale = nn.Parameter(torch.ones(width))
        self.cell_shift = nn.Parameter(torch.zeros(width))
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = zeroed(nn.Linear(width, width, bias=False))
        self.dropout = nn.Dropout(0.1)
        self.scale = width**-0.5

    def normed(self, cells: Tensor) -> Tensor:
        """Completes the LayerNorm of standardised cells, or of a weighted mean of them."""
        return cells * self.cell_scale + self.cell_shift

    def weights(self, agents: Tensor, cells: Tensor, allowed: Tensor) -> Tensor:
        """Eq. 2 and 11: `(B, A, n)` attention of `(B, A, C)` agents to the `allowed` ones of `(B, n, C)` cells.

        An agent that is allowed no cell gets a row of zeros.
        """
        probes = self.query(self.agent_norm(agents)) @ self.key.weight * (self.cell_scale * self.scale)
        logits = (cells @ probes.mT).mT.float()  # the shift adds the same to each cell, which softmax ignores
        return logits.masked_fill(~allowed, torch.finfo(torch.float32).min).softmax(dim=-1) * allowed

    def gather(self, weights: Tensor, cells: Tensor) -> Tensor:
        """The `(B, A, C)` values under `(B, A, n)` weights whose rows sum to 1, or to 0 for nothing."""
        return self.dropout(self.value(self.normed(weights @ cells) * weights.sum(dim=-1, keepdim=True)))

    def scatter(self, agents: Tensor, cells: Tensor) -> Tensor:
        """The other direction: the `(B, n, C)` values that each cell takes from the agents."""
        agents = self.agent_norm(agents)
        probes = self.key(agents) @ self.query.weight * self.scale
        logits = cells @ (probes * self.cell_scale).mT + (probes @ self.cell_shift)[:, None]
        return self.dropout(logits.softmax(dim=-1) @ self.value(agents))
