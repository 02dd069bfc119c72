"""CyCTR's transformer: deformable self-attention in the query, and cycle-consistent attention to the support."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.cyctr import HEADS, join_heads, split_heads
from methods.cyctr.sampling import Keys
from methods.layers.convs import zeroed
from methods.layers.positions import sine_code

LAYERS = 2
POINTS = 9


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Returns a linear layer without bias, with Xavier's uniform initialisation."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(layer.weight)
    return layer


def thinned(flags: Tensor, dropout: nn.Dropout) -> Tensor:
    """Returns the bool flags, each cleared in training with the dropout's probability."""
    return dropout(flags.float()) > 0


class DeformableAttention(nn.Module):
    """Deformable DETR's attention on one level: each head of a cell averages values at nine learned offsets."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.sampling_offsets = zeroed(nn.Linear(width, HEADS * POINTS * 2))
        self.attention_weights = zeroed(nn.Linear(width, HEADS * POINTS))
        self.value_proj, self.output_proj = linear(width, width), linear(width, width)
        self.dropout = nn.Dropout(0.1)
        angles = torch.arange(HEADS) * 2 * math.pi / HEADS  # each head starts on a ray of its own
        rays = functional.normalize(torch.stack([angles.cos(), angles.sin()], dim=1), p=math.inf)
        self.sampling_offsets.bias = nn.Parameter((rays[:, None] * torch.arange(1, POINTS + 1)[:, None]).flatten())

    def forward(self, cells: Tensor, positions: Tensor, inside: Tensor) -> Tensor:
        """Returns the update of `(B, n, C)` cells, given their position codes and the transformer's `inside`."""
        side, placed = inside.shape[1], cells + positions
        values = self.value_proj(cells) * thinned(inside, self.dropout).flatten(1)[..., None]
        maps = split_heads(values).flatten(0, 1).mT.unflatten(2, (side, side))
        steps = torch.arange(side, device=cells.device) + 0.5
        centres = torch.cartesian_prod(steps, steps).flip(1)[:, None]
        offsets = split_heads(self.sampling_offsets(placed)).flatten(0, 1).unflatten(2, (POINTS, 2))
        samples = functional.grid_sample(maps.float(), 2 * (centres + offsets) / side - 1, align_corners=False)
        weights = self.dropout(split_heads(self.attention_weights(placed)).softmax(dim=-1)).flatten(0, 1)
        heads = (samples * weights[:, None]).sum(dim=-1).mT.unflatten(0, (-1, HEADS))
        return self.dropout(self.output_proj(join_heads(heads)))


@torch.no_grad()
def inconsistent(scores: Tensor, target: Tensor) -> Tensor:
    """Returns `(B, heads, M)` bool: whether a key's best query cell has, as its own best key, one of the other label.

    Args:
        scores: `(B, heads, n, M)` between query cells and keys.
        target: `(B, M)` bool, the keys' labels.
    """
    labels = target[:, None].expand(-1, scores.shape[1], -1)
    return labels != labels.gather(2, scores.argmax(dim=3).gather(2, scores.argmax(dim=2)))


class CycleAttention(nn.Module):
    """Cross-attention to the support's keys, without those that are ignored or not cycle-consistent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_fc, self.k_fc, self.v_fc, self.proj = (linear(width, width) for _ in range(4))
        self.dropout = nn.Dropout(0.1)

    def forward(self, cells: Tensor, keys: Keys) -> Tensor:
        """Returns the update of the query's `(B, n, C)` cells."""
        queries, others = split_heads(self.q_fc(cells)).float(), split_heads(self.k_fc(keys.cells)).float()
        with torch.autocast(cells.device.type, enabled=False):  # in half precision many best matches would tie
            scores = (queries * queries.shape[-1] ** -0.5) @ others.mT
        barred = thinned(inconsistent(scores, keys.target), self.dropout) | keys.ignored[:, None]
        weights = self.dropout(scores.sub_(10_000.0 * barred[:, :, None]).softmax(dim=-1))
        return self.dropout(self.proj(join_heads(weights @ split_heads(self.v_fc(keys.cells)))))


def feed_forward(width: int) -> nn.Sequential:
    """Returns the branch of a residual feed-forward block."""
    widen, narrow = linear(width, 3 * width), linear(3 * width, width)
    return nn.Sequential(widen, nn.ReLU(), nn.Dropout(0.1), narrow, nn.Dropout(0.1))


class Transformer(nn.Module):
    """Two post-norm layers, each of self-attention and cross-attention with a feed-forward block after either."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.level_embed = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, width)))
        self.qry_self_layers = nn.ModuleList(DeformableAttention(width) for _ in range(LAYERS))
        self.cross_layers = nn.ModuleList(CycleAttention(width) for _ in range(LAYERS))
        self.ffns = nn.ModuleList(feed_forward(width) for _ in range(2 * LAYERS))
        self.layer_norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4 * LAYERS))

    def forward(self, cells: Tensor, inside: Tensor, keys: list[Keys]) -> Tensor:
        """Returns the query's `(B, n, C)` cells, given `(B, h, h)` bool, false on padding, and each layer's keys."""
        positions = sine_code(inside, cells.shape[-1]) + self.level_embed
        norms, ffns = iter(self.layer_norms), iter(self.ffns)
        for own, cross, chosen in zip(self.qry_self_layers, self.cross_layers, keys, strict=True):
            for attention, context in ((own, (positions, inside)), (cross, (chosen,))):
                cells = next(norms)(cells + attention(cells, *context))
                cells = next(norms)(cells + next(ffns)(cells))
        return cells
