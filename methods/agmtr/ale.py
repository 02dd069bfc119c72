"""The Agent Learning Encoder (ALE), which makes agents that each describe one part of the support's target."""

import math

import torch
from torch import Tensor, nn

from methods.agmtr.attention import Attention, Mlp, standardise
from methods.layers.matching import cosines, unit


def transport_plan(cost: Tensor, valid: Tensor, *, regularisation: float, iterations: int) -> Tensor:
    """Solves the optimal transport of Eq. 4 and 5 by Sinkhorn's iteration in the log domain, with gradients.

    Args:
        cost: `(B, A, n)` float32.
        valid: `(B, n)` bool: the cells that hold mass, at least one in each row.
        regularisation: 1/λ.
        iterations: Pairs of updates. The last makes the rows exact.

    Returns:
        `(B, A, n)`: rows sum to 1/A, valid columns tend to equal sums, and the other columns are zero.
    """
    kernel = -cost / regularisation
    column_mass = (valid / valid.sum(dim=-1, keepdim=True)).log()[:, None]
    rows = torch.zeros_like(kernel[..., :1])
    for _ in range(iterations):
        columns = column_mass - (kernel + rows).logsumexp(dim=1, keepdim=True)
        rows = -math.log(cost.shape[1]) - (kernel + columns).logsumexp(dim=2, keepdim=True)
    return (kernel + rows + columns).exp()


class AgentLearningEncoder(nn.Module):
    """Eq. 1 to 6: assigns the target's cells to the agents, and pools each agent from its cells."""

    def __init__(
        self, width: int, agents: int, *, from_support: bool, transport: bool, regularisation: float, iterations: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(agents, width))
        self.attention = Attention(width)
        self.mlp = Mlp(width)
        self.from_support, self.transport = from_support, transport
        self.regularisation, self.iterations = regularisation, iterations

    def forward(self, prototype: Tensor, cells: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Makes the target's agents.

        Args:
            prototype: `(B, 1, C)`, the supports' mean target feature.
            cells: `(B, n, C)`, the cells of all shots.
            target: `(B, n)` bool.

        Returns:
            The `(B, A, C)` agents, and each one's `(B, A, n)` weights over the cells, which sum to 1.
        """
        attention, standard = self.attention, standardise(cells)
        initial = self.tokens + prototype if self.from_support else self.tokens.expand(len(cells), -1, -1)
        if self.transport:
            keys = unit(attention.key(attention.normed(standard)))
            cost = 1 - cosines(attention.query(attention.agent_norm(initial)), keys)
            plan = transport_plan(cost, target, regularisation=self.regularisation, iterations=self.iterations)
            weights = plan * len(self.tokens)
        else:
            weights = attention.weights(initial, standard, target[:, None])
        return self.mlp((weights @ cells).float() + attention.gather(weights, standard)), weights
