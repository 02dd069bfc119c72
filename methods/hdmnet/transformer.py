"""HDMNet's pyramid of self-attention, and its matching. Tokens keep their grid: `(N, h, w, 64)`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import conv
from methods.layers.matching import unit
from methods.layers.prior import InnerProducts, target_cells

TOKEN = 64
TEMPERATURE = 0.1


def layer_norm() -> nn.LayerNorm:
    """Returns a norm over a token's channels."""
    return nn.LayerNorm(TOKEN, eps=1e-6)


class Block(nn.Module):
    """The layers that both kinds of attention have: four projections, and a convolutional feed-forward layer."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2, self.dropout = layer_norm(), layer_norm(), nn.Dropout(0.1)
        self.linear_q, self.linear_k, self.linear_v, self.linear_o = (
            nn.Linear(TOKEN, TOKEN, bias=False) for _ in range(4)
        )
        self.ffn = nn.Sequential(
            conv(TOKEN, width, bias=True),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.GELU(),
            nn.Dropout(0.1),
            conv(width, TOKEN, bias=True),
            nn.Dropout(0.1),
        )

    def by_head(self, tokens: Tensor) -> Tensor:
        """Returns `(N, …, 64)` tokens as `(N, heads, n, 64 / heads)`."""
        return tokens.flatten(1, -2).unflatten(2, (self.heads, TOKEN // self.heads)).transpose(1, 2)

    def updated(self, tokens: Tensor, gathered: Tensor) -> Tensor:
        """Adds to the tokens what each head `gathered`, and then the feed-forward layer's output."""
        tokens = tokens + self.dropout(self.linear_o(gathered.transpose(1, 2).reshape(tokens.shape)))
        return tokens + to_rows(self.ffn(to_maps(self.norm2(tokens))))


class SelfAttention(Block):
    """SegFormer's block, whose keys and values come from a grid that is `reduction` times coarser."""

    def __init__(self, heads: int, width: int, reduction: int) -> None:
        super().__init__(heads, width)
        self.sr = nn.Conv2d(TOKEN, TOKEN, reduction, stride=reduction) if reduction > 1 else nn.Identity()
        self.norm = layer_norm() if reduction > 1 else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        coarse = self.norm(to_rows(self.sr(to_maps(normed))))
        keys, values = self.by_head(self.linear_k(coarse)), self.by_head(self.linear_v(coarse))
        queries = self.by_head(self.linear_q(normed))
        return self.updated(tokens, functional.scaled_dot_product_attention(queries, keys, values))


class Embedding(nn.Module):
    """The convolution that opens a level of the pyramid. With `halve`, it halves the grid."""

    def __init__(self, *, halve: bool) -> None:
        super().__init__()
        self.projection = nn.Conv2d(TOKEN, TOKEN, 3, stride=2, padding=1) if halve else conv(TOKEN, TOKEN, bias=True)
        self.norm = layer_norm()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(to_rows(self.projection(to_maps(tokens))))


class Pyramid(nn.ModuleList):
    """Three levels of self-attention, which the query and each support pass alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        for level, (heads, reduction) in enumerate(((2, 4), (4, 2), (8, 1))):
            blocks = (SelfAttention(heads, width, reduction) for _ in range(2))
            self.append(nn.Sequential(Embedding(halve=level > 0), *blocks, layer_norm()))

    def forward(self, maps: Tensor) -> list[Tensor]:
        """Returns each level's tokens, the finest first, from `(N, 64, h, w)` maps."""
        levels = [to_rows(maps)]
        for level in self:
            levels.append(level(levels[-1]))
        return levels[1:]


class Matching(Block):
    """Cosine attention in which each target token of a support shares its value out among the query's tokens."""

    def __init__(self, width: int) -> None:
        super().__init__(2, width)

    def memory(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Returns the `(N, m, 128)` keys and values of a support's tokens under its `(N, 1, h, w)` mask of 0 and 1.

        Any other rows are zero, so they give the query nothing.
        """
        normed = self.norm1(tokens)
        keys = unit(self.linear_k(normed).unflatten(-1, (self.heads, -1)), 1e-12).flatten(-2)
        return target_cells(to_maps(torch.cat([keys, self.linear_v(normed).float()], dim=-1)), mask)

    def forward(self, tokens: Tensor, memory: Tensor, inner_products: InnerProducts) -> tuple[Tensor, Tensor]:
        """Matches the query's tokens with the shots' `(B, K, m, 128)` memories.

        Returns:
            The new tokens, and `(B, 1, h, w)`: each token's logits, summed over all keys and averaged over the heads.
        """
        projected = self.by_head(self.linear_q(self.norm1(tokens)))
        with torch.autocast(tokens.device.type, enabled=False):
            queries = unit(projected, 1e-12) / TEMPERATURE
            gathered = torch.zeros_like(queries)
            for shot in memory.unbind(1):  # the softmax is over the query, so the shots add up
                keys, values = map(self.by_head, shot.chunk(2, dim=-1))
                shares = inner_products(keys.flatten(0, 1), queries.flatten(0, 1)).softmax(dim=-1)
                gathered = gathered + (shares.mT @ values.flatten(0, 1)).view_as(queries)
            all_keys = self.by_head(memory[..., :TOKEN]).sum(dim=2, keepdim=True)
            logits = (queries * all_keys).sum(dim=-1).mean(dim=1, keepdim=True).unflatten(2, tokens.shape[1:3])
        return self.updated(tokens, gathered), logits
