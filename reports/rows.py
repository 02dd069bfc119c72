"""Which results share a row of a table, and what sets a row apart from the others."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from registry.results import Result
from registry.storage import digest

BACKBONES = {
    "vit_small_patch16_224.augreg_in21k_ft_in1k": "ViT-S/16",
    "vit_base_patch16_384.augreg_in1k": "ViT-B/16",
    "vit_small_patch14_dinov2.lvd142m": "DINOv2-S/14",
    "vit_base_patch14_dinov2.lvd142m": "DINOv2-B/14",
    "deit_tiny_distilled_patch16_224.fb_in1k": "DeiT-T/16",
    "deit_small_distilled_patch16_224.fb_in1k": "DeiT-S/16",
    "deit_base_distilled_patch16_384.fb_in1k": "DeiT-B/16",
}
"""The papers' names for pretrained weights. Other weights go by their timm name."""


@dataclass(frozen=True)
class Row:
    """Results of one model, which differ only in their shots, folds and seeds."""

    results: tuple[Result, ...]
    label: str = ""
    outdated: bool = False

    @property
    def backbone(self) -> str:
        """The encoder's name."""
        name = self.results[0].model.settings["backbone"]
        return BACKBONES.get(name, name)

    def fold_score(self, shots: int, fold: int, metric: str = "miou") -> float | None:
        """The mean over seeds, if that fold has been run."""
        scores = [
            getattr(result.scores, metric)
            for result in self.results
            if (result.protocol.shots, result.protocol.fold) == (shots, fold)
        ]
        return fmean(scores) if scores else None

    def mean(self, shots: int, metric: str = "miou") -> float | None:
        """The mean over folds, unless one is missing."""
        scores = [self.fold_score(shots, fold, metric) for fold in range(self.results[0].protocol.folds)]
        known = [score for score in scores if score is not None]
        return fmean(known) if len(known) == len(scores) else None

    def notes(self) -> list[str]:
        """What a reader must know before comparing this row with another."""
        notes = list(dict.fromkeys(note for result in self.results for note in _notes(result)))
        return [*notes, "A later run of this method used other code."] if self.outdated else notes

    def seeds(self, *, training: bool = False) -> str:
        """The draws of episodes, or the training seeds, that its cells average; cell by cell where they differ."""
        cells = defaultdict(set)
        for result in self.results:
            cells[result.protocol.shots, result.protocol.fold].add(
                result.model.train_seed if training else result.protocol.seed
            )
        lists = [" ".join(map(str, sorted(seeds))) for _, seeds in sorted(cells.items())]
        return lists[0] if len(set(lists)) == 1 else " / ".join(lists)


def rows_of(results: Iterable[Result]) -> list[Row]:
    """Groups results into labelled rows, by backbone and then by name. Different models are never averaged."""
    variants, latest_code = defaultdict(list), dict[str, str]()
    for result in sorted(results, key=lambda result: (result.provenance.created, result.identity), reverse=True):
        variants[variant(result)].append(result)
        latest_code.setdefault(result.model.method, result.model.code)
    rows = [Row(tuple(run)) for group in variants.values() for run in _consistent(group)]
    labelled = [
        Row(row.results, _label(row, rows), (model := row.results[0].model).code != latest_code[model.method])
        for row in rows
    ]
    return sorted(labelled, key=lambda row: (row.backbone, row.label))


def variant(result: Result) -> str:
    """A digest that results share if they differ only in their shots, folds, seeds and the weights that follow."""
    model = result.model.model_dump(
        exclude={"title", "train_seed", "weights_hash", "stages", "trained_for", "trained_on", "checkpoint"}
    )
    # Our checkpoints describe themselves. The authors' have only their paths, whose numbers follow the fold.
    family = re.sub(r"\{fold\}|\d+", "", result.model.checkpoint) if result.model.origin == "imported" else ""
    weak = [result.protocol.supports] if result.protocol.supports != "dense" else []
    return digest([model, family, result.provenance.precision, len(result.counts), *weak])


def spell(settings: Mapping[str, Any]) -> list[str]:
    """Settings as `--set` takes them."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return value if isinstance(value, str) else str(value).lower()

    return [f"{key}={text(value)}" for key, value in sorted(settings.items())]


def _consistent(results: Sequence[Result]) -> list[list[Result]]:
    """Parts results, newest first, that cannot be one model, as after a checkpoint was replaced."""
    groups: list[tuple[dict[Any, Any], list[Result]]] = []
    for result in results:
        shots, fold, model = result.protocol.shots, result.protocol.fold, result.model
        claims = {
            (shots,): (model.stages, model.trained_for),
            (shots, fold, model.train_seed): model.weights_hash,
            (shots, fold, model.train_seed, result.protocol.seed): result.identity,
        }
        for known, members in groups:
            if all(known.get(key, value) == value for key, value in claims.items()):
                known.update(claims)
                members.append(result)
                break
        else:
            groups.append((claims, [result]))
    return [members for _, members in groups]


def _plain_label(row: Row) -> list[str]:
    model, supports = row.results[0].model, row.results[0].protocol.supports
    return [
        model.title,
        *[supports] * (supports != "dense"),
        *spell({key: value for key, value in model.changes.items() if key != "backbone"}),
    ]


DIFFERENCES: tuple[Callable[[Result], str], ...] = (
    lambda result: result.model.method,
    lambda result: result.model.origin,
    lambda result: f"recipe {result.model.recipe or 'none'}",
    lambda result: f"{len(result.counts)} episodes",
    lambda result: result.provenance.precision,
    lambda result: f"code {result.model.code[:6]}",
    lambda result: f"trained by code {(result.model.trained_code or result.model.code)[:6]}",
    lambda result: f"encoder {result.model.encoder_weights[:6]}",
    lambda result: result.model.checkpoint,
    lambda result: f"training data {result.model.train_data_hash[:6]}",
    lambda result: f"result {result.identity[:6]}",
)


def _label(row: Row, rows: Sequence[Row]) -> str:
    """The title with the user's changes, then as much more as it takes to tell the row from its namesakes."""
    title, *details = plain = _plain_label(row)
    alike = [other for other in rows if other.backbone == row.backbone and _plain_label(other) == plain]
    for describe in DIFFERENCES:
        own = describe(row.results[0])
        same = [other for other in alike if describe(other.results[0]) == own]
        if len(same) < len(alike):
            details.append(own)
            alike = same
    return f"{title} ({', '.join(details)})" if details else title


def _notes(result: Result) -> Iterable[str]:
    model = result.model
    if model.unlabelled:
        source = (
            "known to hold the episode's class" if model.unlabelled_source == "class" else "from anywhere in the split"
        )
        yield f"Also uses up to {model.unlabelled} unlabelled images {source}."
    if model.origin == "untrained":
        yield "Not trained."
    elif model.recipe == "quick":
        yield "Short recipe (quick), not the paper's."
    if model.settings.get("weights") == "random":
        yield "Random encoder weights, not pretrained ones."
    if model.origin == "checkpoint":
        yield "Checkpoint supplied by the user."
    if model.trained_for:
        yield f"Trained for {model.trained_for}."
    if model.origin == "imported":
        yield "Imported checkpoint; its training and its fold are not verified."
    if model.trained_code:
        yield "Trained by an earlier version of the method's code."
    if model.changes.get("protocol.checkpoint") == "best":
        yield "Checkpoint chosen on the test episodes."
    if {"protocol.novel_images", "protocol.train_list"} & model.changes.keys():
        yield "Another filter on training images than the benchmark's."
    if result.provenance.precision != "fp32":
        yield f"Scored in {result.provenance.precision}."
    if result.partial:
        yield "Partial: a class drew no episode, and is missing from the mean."
