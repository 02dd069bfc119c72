"""ASGNet (Li et al., "Adaptive Prototype Learning and Allocation for Few-Shot Segmentation", CVPR 2021)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn

from methods.bases.recipes import changed
from methods.bases.successor import Successor, SuccessorSettings
from methods.layers.cnn import to_maps, to_rows
from methods.layers.convs import concatenate, conv
from methods.layers.matching import cosines, unit
from methods.layers.pretrained import renamed
from methods.layers.prior import prototype, soft_mask, whole_cells
from methods.pfenet import enrichment_recipes
from registry import METHODS
from registry.method import Episodes, Features, Imported, Prediction
from registry.network import Task
from registry.recipes import Recipe

SEED_AREAS = (0, 150, 251, 350, 451)
"""The least area, in cells, that gets each of the five seeds: one seed for 100 cells, with halves rounded to even."""
CELLS_PER_UNIT = 10
"""How many cells apart count as much, in the clustering, as a distance of 1 between features."""


class ASGNetSettings(SuccessorSettings):
    """ASGNet's settings. Its similarity map takes the prior mask's place, for the settings that name it too.

    Attributes:
        dropout: The share of the reduced features' channels that training drops.
        centre: Whether batch norm centres the reduced features. The paper has none, and its cosines are all alike
            until a long training has removed what the backbone's cells have in common.
    """

    dropout: float = Field(0.5, ge=0, lt=1)
    centre: bool = False


def place_seeds(labels: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Places each seed as far as it can be from the earlier ones, and from the background within the target's box.

    Args:
        labels: `(N, H, H)` masks.
        side: The side of the feature grid.

    Returns:
        The `(N, 5)` seeds, as indices of cells in row-major order, and the `(N,)` numbers of them to use.
    """
    steps = torch.arange(side, device=labels.device)
    pixels = (steps.double() * (1 / (side / labels.shape[-1]))).long()  # OpenCV's nearest, rounding included
    target = labels[:, pixels][:, :, pixels] == 1
    rows, columns = (_spanned(target.any(dim=axis)) for axis in (2, 1))
    box = rows[:, :, None] & columns[:, None]

    # A squared distance transform separates into a pass down the columns and one along the rows.
    squares = (steps[:, None] - steps).square().float()
    distances = torch.where(box & ~target, 0, torch.inf)
    distances = (distances[:, None] + squares[:, :, None]).amin(dim=2)
    distances = (distances[:, :, None] + squares).amin(dim=3).masked_fill(~box, -1).flatten(1)

    # A target that fills its box starts from its last cell, as SciPy's transform has it in the release.
    last = target.flatten(1).cumsum(dim=1).argmax(dim=1)
    placed = [torch.where(distances.isinf().any(dim=1), last, distances.argmax(dim=1))]
    while len(placed) < len(SEED_AREAS):
        from_seed = squares[placed[-1] // side, :, None] + squares[placed[-1] % side, None]
        distances = distances.minimum(from_seed.flatten(1))
        placed.append(distances.argmax(dim=1))

    seeds, area = torch.stack(placed, dim=1), target.sum(dim=(1, 2))
    earned = torch.stack([area >= least for least in SEED_AREAS], dim=1)
    # The release pads its seeds with (0, 0) and counts them again by their non-zero rows or columns.
    by_row, by_column = ((earned & (place > 0)).sum(dim=1) for place in (seeds // side, seeds % side))
    return seeds, by_row.maximum(by_column)


def _spanned(present: Tensor) -> Tensor:
    """Returns `(N, n)` bool that is true from each row's first true value to its last."""
    return (present.cumsum(dim=1) > 0) & (present.flip(1).cumsum(dim=1).flip(1) > 0)


def cluster(maps: Tensor, inside: Tensor, seeds: Tensor, rounds: int) -> Tensor:
    """Moves a centre from each seed to the mean of the target's cells that are near it in features and position.

    Args:
        maps: `(N, C, h, w)` features.
        inside: `(N, 1, h, w)` bool, the target's cells.
        seeds: `(N, M)` indices of cells.
        rounds: How many times the centres move.

    Returns:
        The centres' `(N, M, C)` float32 features.
    """
    with torch.autocast(maps.device.type, enabled=False):
        positions = torch.cartesian_prod(*(torch.arange(length, device=maps.device) for length in maps.shape[-2:]))
        cells = torch.cat([maps.flatten(2).mT.float(), (positions / CELLS_PER_UNIT).expand(len(maps), -1, -1)], dim=2)
        centres = cells.take_along_dim(seeds[..., None], dim=1)
        for _ in range(rounds):
            # Distances are often near 0, where the root would magnify the rounding of a matrix product.
            distances = torch.cdist(centres, cells, compute_mode="donot_use_mm_for_euclid_dist")
            centres = (-distances).masked_fill(~inside.flatten(2), torch.finfo().min).softmax(dim=2) @ cells
        return centres[..., :-2]


@METHODS.register("asgnet")
class ASGNet(Successor):
    """ASGNet (Li et al., CVPR 2021): up to five prototypes for a support, and the best one for each query cell."""

    title = "ASGNet"
    version = 1
    Settings = ASGNetSettings

    def __init__(self, settings: ASGNetSettings, task: Task) -> None:
        super().__init__(settings, task)
        del self.down_query, self.down_supp  # one reduction, without a ReLU, serves both roles
        projection = conv(sum(self.encoder.widths[:2]), settings.width)
        self.down_conv = nn.Sequential(projection, nn.Dropout2d(settings.dropout))
        if settings.centre:
            norm = nn.BatchNorm2d(settings.width)
            nn.init.constant_(norm.weight, settings.width**-0.5)  # cells of length 1, as near each other as without it
            nn.init.normal_(projection.weight)  # large weights move slowly, and so do not learn the base classes
            self.down_conv.insert(1, norm)

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        paper, quick = enrichment_recipes(benchmark, quick_steps=350)
        # Query and support drop different channels, which halves the cosines in training alone.
        return {"paper": paper, "quick": changed(quick, {"dropout": 0.0, "centre": True, "prior_gain": 60.0})}

    def reduce(self, features: Features) -> Tensor:
        """Returns the `(N, width, h, w)` maps of `encode`'s output."""
        return self.down_conv(concatenate(to_maps(features["third"]), to_maps(features["second"])))

    def as_query(self, features: Features) -> Features:
        return {"narrow": to_rows(self.reduce(features))}

    def as_support(self, features: Features, masks: Tensor) -> Features:
        """Returns five `prototypes`, of which those that are not `used` are zero. They pass no gradient."""
        maps = self.reduce(features).detach()
        mask, (seeds, count) = soft_mask(masks, maps.shape[-2:]), place_seeds(masks, maps.shape[-1])
        centres = cluster(maps, whole_cells(mask), seeds, rounds=10 if self.training else 5)
        prototypes = torch.where(count[:, None, None] > 1, centres, prototype(maps, mask)[:, None])
        used = torch.arange(seeds.shape[1], device=seeds.device) < count[:, None].clamp(min=1)
        return {"prototypes": prototypes * used[..., None], "used": used}

    def segment(self, episodes: Episodes) -> Prediction:
        query = episodes.query["narrow"]
        prototypes, used = (episodes.supports[name].flatten(1, 2) for name in ("prototypes", "used"))
        similarities = cosines(prototypes, unit(query.flatten(1, 2), 1e-7), shortest=1e-7)
        best = similarities.masked_fill(~used[..., None], -torch.inf).argmax(dim=1)
        guide = prototypes[torch.arange(len(best), device=best.device)[:, None], best].view(query.shape)
        similarity = similarities.sum(dim=1, keepdim=True).unflatten(2, query.shape[1:3])
        enriched = self.enrichment(concatenate(to_maps(query), to_maps(guide)), similarity)
        return self.classify(enriched, {"similarity": similarity})

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        return super().import_state(renamed(state, {"corr_conv.": "init_merge."}), origin, shots)
