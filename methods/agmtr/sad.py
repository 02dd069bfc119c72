"""The Semantic Alignment Decoder (SAD), which updates the agents from the query itself."""

import torch
from torch import Tensor, nn

from methods.agmtr.attention import Attention, Mlp, agent_cosines, standardise
from methods.layers.matching import unit


class AlignmentBlock(nn.Module):
    """Eq. 10 and 11: each agent attends to the cells that are nearer to it than to any other agent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width)
        self.mlp = Mlp(width)

    def forward(self, agents: Tensor, cells: Tensor, similarity: Tensor) -> Tensor:
        """Returns new `(B, A + 1, C)` agents, given standardised `(B, n, C)` cells and `(B, A + 1, n)` cosines."""
        owned = similarity.argmax(dim=1, keepdim=True) == torch.arange(agents.shape[1], device=agents.device)[:, None]
        return self.mlp(agents + self.attention.gather(self.attention.weights(agents, cells, owned), cells))


class SemanticAlignmentDecoder(nn.Module):
    """Eq. 12: a stack of alignment blocks, after which the query's cells attend to the aligned agents."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(AlignmentBlock(width) for _ in range(blocks))
        self.attention = Attention(width)
        self.mlp = Mlp(width)

    def forward(self, agents: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Aligns `(B, A + 1, C)` agents and the query's `(B, n, C)` cells.

        Returns:
            The new agents, the new cells, and the `(B, blocks, A + 1, n)` cosines behind each block's pseudo-masks.
        """
        standard, directions = standardise(cells), unit(cells)
        similarities = []
        for block in self.blocks:
            similarities.append(agent_cosines(agents, directions))
            agents = block(agents, standard, similarities[-1])
        return agents, self.mlp(cells + self.attention.scatter(agents, standard)), torch.stack(similarities, dim=1)
