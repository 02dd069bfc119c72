"""The one-head attention and the MLP of ALE and SAD."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.convs import zeroed
from methods.layers.matching import cosines


def agent_cosines(agents: Tensor, unit_cells: Tensor) -> Tensor:
    """Returns `cosines` between agents and cells, dividing by an agent's length or by 1, whichever is larger.

    Real features are far longer than 1. The floor is for a support without background, whose zero agent would
    otherwise get an unbounded gradient.
    """
    return cosines(agents, unit_cells, shortest=1.0)


def standardise(cells: Tensor) -> Tensor:
    """Returns the cells after LayerNorm without scale and shift, computed once for all the blocks that read them."""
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

    Matrix products are associative, so every projection is applied to the few agents and never to the cells. The cells
    must come from `standardise`; their LayerNorm's scale and shift are also applied on the agents' side.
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
        """Returns standardised cells, or a weighted mean of them, with their LayerNorm's scale and shift applied."""
        return cells * self.cell_scale + self.cell_shift

    def weights(self, agents: Tensor, cells: Tensor, allowed: Tensor) -> Tensor:
        """Returns the `(B, A, n)` attention of `(B, A, C)` agents to the `allowed` `(B, n, C)` cells (Eq. 2, 11).

        An agent that is allowed no cell gets a row of zeros.
        """
        probes = self.query(self.agent_norm(agents)) @ self.key.weight * (self.cell_scale * self.scale)
        logits = (cells @ probes.mT).mT.float()  # the shift adds the same to each cell, which softmax ignores
        return logits.masked_fill(~allowed, torch.finfo(torch.float32).min).softmax(dim=-1) * allowed

    def gather(self, weights: Tensor, cells: Tensor) -> Tensor:
        """Returns the `(B, A, C)` values that agents take from cells, under `(B, A, n)` rows that sum to 1 or 0."""
        return self.dropout(self.value(self.normed(weights @ cells) * weights.sum(dim=-1, keepdim=True)))

    def scatter(self, agents: Tensor, cells: Tensor) -> Tensor:
        """Returns the `(B, n, C)` values that the cells take from the agents, attending the other way."""
        agents = self.agent_norm(agents)
        probes = self.key(agents) @ self.query.weight * self.scale
        logits = cells @ (probes * self.cell_scale).mT + (probes @ self.cell_shift)[:, None]
        return self.dropout(logits.softmax(dim=-1) @ self.value(agents))
