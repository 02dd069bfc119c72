"""The distribution branch of the dual classification module, and its distillation loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.bases.protoformer import WIDTH
from methods.layers.convs import classifier, concatenate, conv
from methods.layers.enrichment import Enrichment, Scales


class DistributionBranch(nn.Module):
    """Decodes the query's features before and after each pass, with the passes' spatial attention and the prior."""

    def __init__(self, scales: Scales | None) -> None:
        super().__init__()
        self.spatial = nn.ModuleList(conv(2, 1, 7) for _ in range(2))
        self.enrichment = Enrichment(3 * WIDTH + 3, WIDTH, scales, norm=True)
        self.classifier = classifier(WIDTH, WIDTH)

    def forward(self, query: Tensor, passes: Sequence[Tensor], prior: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the `(B, 2, h, w)` logits, and the two passes' `(B, 2, h, w)` attention in [0, 1]."""
        summaries = (torch.stack([maps.mean(dim=1), maps.amax(dim=1)], dim=1) for maps in passes)
        attention = torch.cat([layer(summary) for layer, summary in zip(self.spatial, summaries, strict=True)], dim=1)
        attention = attention.float().sigmoid()
        return self.classifier(self.enrichment(concatenate(query, *passes, attention, prior))[0]).float(), attention


def distillation(attention: Tensor, truth: Tensor) -> Tensor:
    """Returns the KL loss of two attention maps, `(B, 2, h, w)`.

    The second map's teacher is the `(B, 1, h, w)` ground truth, and the first map's teacher is the second map.
    """
    teachers = torch.cat([attention[:, 1:].detach(), truth], dim=1).flatten(2).log_softmax(dim=-1)
    return functional.kl_div(attention.flatten(2).log_softmax(dim=-1), teachers, reduction="batchmean", log_target=True)
