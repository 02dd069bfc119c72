"""SCCAN's transformer. Each window of the query attends to itself and to the support window most like it.

The support never reads the query, so its whole stream runs first and leaves a `Memory` for each block.
"""

from typing import NamedTuple

import torch
from timm.layers import Mlp
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.cyctr import join_heads, split_heads
from methods.layers.matching import masked_mean, unit

WINDOW = 8


class Memory(NamedTuple):
    """What one block's query reads of the support.

    Attributes:
        windows: `(B, m, 64, C)` normalised tokens. Windows that hold some of the target come first.
        means: `(B, m, C)` float32, the mean target token of each. It is zero for a window without target.
    """

    windows: Tensor
    means: Tensor


def to_windows(cells: Tensor, margin: int) -> Tensor:
    """Returns `(B, h, h, C)` cells as `(B, windows, 64, C)`, after padding every side with `margin` zeros."""
    padded = functional.pad(cells, (0, 0, *[margin] * 4)) if margin else cells
    return padded.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def from_windows(windows: Tensor, side: int, margin: int) -> Tensor:
    """Returns the `(B, side, side, C)` cells that `to_windows` made these windows of."""
    blocks = windows.unflatten(2, (WINDOW, WINDOW)).unflatten(1, ((side + 2 * margin) // WINDOW, -1))
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, margin : margin + side, margin : margin + side]


def pick(windows: Tensor, indices: Tensor) -> Tensor:
    """Returns `(B, n, …)`: the entries of `(B, m, …)` at `(B, n)` indices."""
    starts = windows.shape[1] * torch.arange(len(windows), device=windows.device)[:, None]
    return windows.flatten(0, 1).index_select(0, (starts + indices).flatten()).unflatten(0, indices.shape)


def remember(windows: Tensor, mask: Tensor) -> Memory:
    """Returns the memory of `(B, m, 64, C)` support windows under a `(B, m, 64, 1)` soft mask.

    No query picks a window without target, so a CPU drops those. A GPU would have to wait to learn their number.
    """
    valid = mask.sum(dim=(2, 3)) + 5e-4 != 5e-4  # the release's test, which a trace of rounding fails
    with torch.autocast(windows.device.type, enabled=False):
        means = masked_mean(windows.detach().float(), mask.mT, eps=5e-4)[:, :, 0] * valid[..., None]
    kept = max(1, int(valid.sum(dim=1).max())) if valid.is_cpu else None
    order = (~valid).argsort(dim=1, stable=True)[:, :kept]
    return Memory(pick(windows, order), pick(means, order))


@torch.no_grad()
def align(windows: Tensor, means: Tensor) -> Tensor:
    """Returns `(B, n)`: for each of the query's `(B, n, 64, C)` windows, the nearest of a memory's means by cosine."""
    with torch.autocast(windows.device.type, enabled=False):
        own, lengths = windows.float().mean(dim=2), means.norm(dim=-1)[:, None]
        cosines = own @ means.mT / (own.norm(dim=-1, keepdim=True) * lengths + 1e-7)
        return ((1 + cosines) * (lengths > 0)).argmax(dim=2)


class WindowAttention(nn.Module):
    """Multi-head attention within each window, and to a window of the support if given one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.kv, self.proj = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, windows: Tensor, memory: Memory | None = None) -> Tensor:
        """Returns the update of `(B, n, 64, C)` windows."""
        queries = split_heads(self.q(windows))
        keys, values = map(split_heads, self.kv(windows).chunk(2, dim=-1))
        if memory is None:
            queries, keys, values = (part.flatten(0, 1) for part in (queries, keys, values))
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            return self.proj(join_heads(attended).reshape(windows.shape))
        chosen = align(windows, memory.means)
        other_keys, other_values = map(split_heads, self.kv(memory.windows).chunk(2, dim=-1))
        # The calibration: support tokens score a bare cosine, so they cannot outweigh a good match in the window.
        keys = torch.cat([keys * keys.shape[-1] ** -0.5, pick(unit(other_keys).to(keys.dtype), chosen)], dim=-2)
        logits = queries @ keys.mT
        logits[..., WINDOW**2 :] /= queries.norm(dim=-1, keepdim=True) + 1e-7
        return self.proj(join_heads(logits.softmax(dim=-1) @ torch.cat([values, pick(other_values, chosen)], dim=-2)))


class Block(nn.Module):
    """A pre-norm block for the query and one for the support, which share their norms.

    Args:
        width: The tokens' channels.
        shifted: Whether its windows are offset by half their side.
        last: Whether no block follows, so that the support needs no update.
    """

    def __init__(self, width: int, *, shifted: bool, last: bool) -> None:
        super().__init__()
        self.margin = WINDOW // 2 if shifted else 0
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn_q, self.mlp_q = WindowAttention(width), Mlp(width)
        if not last:
            self.attn_s, self.mlp_s = WindowAttention(width), Mlp(width)

    def windows(self, cells: Tensor) -> Tensor:
        """Returns the normalised `(B, n, 64, C)` windows of `(B, h, h, C)` cells."""
        return to_windows(self.norm1(cells), self.margin)

    def update_query(self, cells: Tensor, memory: Memory) -> Tensor:
        """Returns the query's `(B, h, h, C)` cells after this block."""
        return self._add(cells, self.attn_q(self.windows(cells), memory), self.mlp_q)

    def update_support(self, cells: Tensor, windows: Tensor) -> Tensor:
        """Returns the support's `(B, h, h, C)` cells after this block, given their `windows`."""
        return self._add(cells, self.attn_s(windows), self.mlp_s)

    def _add(self, cells: Tensor, attended: Tensor, mlp: nn.Module) -> Tensor:
        cells = cells + from_windows(attended, cells.shape[1], self.margin)
        return cells + mlp(self.norm2(cells))


class Transformer(nn.Module):
    """A stack of blocks, of which every second has shifted windows."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, shifted=i % 2 == 1, last=i == blocks - 1) for i in range(blocks))
        self.norm0 = nn.LayerNorm(width)

    def memories(self, support: Tensor, mask: Tensor) -> list[Memory]:
        """Returns each block's memory of a `(B, h, h, C)` support with a `(B, h, h, 1)` soft mask."""
        memories = []
        for block in self._blocks():
            windows = block.windows(support)
            memories.append(remember(windows, to_windows(mask, block.margin)))
            if block is not self.blocks[-1]:
                support = block.update_support(support, windows)
        return memories

    def forward(self, query: Tensor, memories: list[Memory]) -> Tensor:
        """Returns the query's `(B, h, h, C)` cells after every block and the last norm."""
        for block, memory in zip(self._blocks(), memories, strict=True):
            query = block.update_query(query, memory)
        return self.norm0(query)

    def _blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]
