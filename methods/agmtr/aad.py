"""The Agent Aggregation Decoder (AAD), which updates the agents from superpixels of unlabelled images."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.agmtr.attention import agent_cosines
from methods.layers.convs import zeroed
from methods.layers.matching import TEMPERATURE, cosines, unit

EXCLUDED = torch.finfo(torch.float32).min


class GraphAttention(nn.Module):
    """Eq. 8: one residual, pre-norm GAT layer with one head, between nodes whose cosine exceeds a threshold."""

    def __init__(self, width: int, threshold: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = zeroed(nn.Linear(width, width, bias=False))
        self.ends = nn.Linear(width, 2, bias=False)
        self.threshold = threshold

    def forward(self, nodes: Tensor, valid: Tensor) -> Tensor:
        """Returns the updated `(B, m, C)` nodes. Only those marked in `(B, m)` `valid` are in the graph."""
        with torch.no_grad():
            linked = (cosines(nodes, unit(nodes)) > self.threshold) & valid[:, None]
        projected = self.project(self.norm(nodes))
        source, neighbour = self.ends(projected).float().unbind(dim=-1)
        logits = functional.leaky_relu(source[:, :, None] + neighbour[:, None], 0.1)
        return nodes + functional.elu(logits.masked_fill(~linked, EXCLUDED).softmax(dim=-1) @ projected)


class AgentAggregationDecoder(nn.Module):
    """Eq. 8 and 9: adds to each agent a mean of the superpixels' prototypes, weighted by their similarity to it."""

    def __init__(self, width: int, *, gat: bool, threshold: float) -> None:
        super().__init__()
        self.graph = GraphAttention(width, threshold) if gat else None
        self.beta = nn.Parameter(torch.tensor(0.4))

    def forward(self, agents: Tensor, prototypes: Tensor, valid: Tensor) -> Tensor:
        """Returns the `(B, A + 1, C)` agents, updated from the `(B, m, C)` prototypes that are `(B, m)` `valid`."""
        if self.graph is not None:
            prototypes = self.graph(prototypes, valid)
        logits = TEMPERATURE * agent_cosines(agents, unit(prototypes))
        weights = logits.masked_fill(~valid[:, None], EXCLUDED).softmax(dim=-1) * valid[:, None]
        return agents + self.beta * (weights @ prototypes)
