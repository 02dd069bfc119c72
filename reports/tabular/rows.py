"""Which results share a row of a table, and what sets a row apart from the others."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import stdev
from typing import Any

from registry.results import ModelFacts, ProtocolFacts, Result
from registry.storage import digest
from reports.frame import format_settings, grouped_by
from reports.history import NO_HISTORY, History, model_sets
from reports.tabular.estimates import Estimate, mean_of
from reports.tabular.measures import Measure

BACKBONES = {
    "vit_small_patch16_224.augreg_in21k_ft_in1k": "ViT-S/16",
    "vit_base_patch16_384.augreg_in1k": "ViT-B/16",
    "vit_small_patch14_dinov2.lvd142m": "DINOv2-S/14",
    "vit_base_patch14_dinov2.lvd142m": "DINOv2-B/14",
    "deit_tiny_distilled_patch16_224.fb_in1k": "DeiT-T/16",
    "deit_small_distilled_patch16_224.fb_in1k": "DeiT-S/16",
    "deit_base_distilled_patch16_384.fb_in1k": "DeiT-B/16",
    "resnet50s.gluon_in1k": "ResNet-50",
    "resnet101s.gluon_in1k": "ResNet-101",
    "resnet50.tv_in1k": "ResNet-50 (plain stem)",
    "vgg16_bn.tv_in1k": "VGG-16",
}
"""The papers' names for pretrained weights. Other weights go by their timm name."""


@dataclass(frozen=True)
class Row:
    """Results of one model, which differ only in their shots, folds and seeds.

    Attributes:
        results: The newest is first.
        label: Its name, which no other row of its table and backbone has.
        variant: A digest that no other row of its table has.
        source: The `--checkpoint` or `--masks` that it was last scored from.
        warnings: Footnotes on what later runs changed.
    """

    results: tuple[Result, ...]
    label: str = ""
    variant: str = ""
    source: str = ""
    warnings: tuple[str, ...] = ()
    _estimates: dict[int, Estimate] = field(default_factory=dict, compare=False)

    @property
    def model(self) -> ModelFacts:
        """What its newest result scored."""
        return self.results[0].model

    @property
    def protocol(self) -> ProtocolFacts:
        """What its newest result was scored on."""
        return self.results[0].protocol

    @property
    def name(self) -> str:
        """The newest `--name` that any of its results was given, or nothing."""
        return next((result.model.name for result in self.results if result.model.name), "")

    @property
    def title(self) -> str:
        """Its `--name`, or else its method's title."""
        return self.name or self.model.title

    @cached_property
    def changes(self) -> list[str]:
        """Its changed settings, as its label shows them."""
        return shown_changes(self.model.changes)

    @property
    def backbone(self) -> str:
        """The encoder's name."""
        return backbone_name(self.model.settings)

    def with_shots(self, shots: int) -> list[Result]:
        """Returns its results at that K."""
        return [result for result in self.results if result.protocol.shots == shots]

    def estimate(self, measure: Measure, *, intervals: bool = False) -> Estimate | None:
        """Returns the mean over episode seeds, then training seeds, then folds; or None if a fold is missing."""
        if measure.metric == "spread":
            miou = measure._replace(metric="miou")
            scores = [Row(tuple(group)).estimate(miou) for group in grouped_by(self.results, "train_seed").values()]
            values = [score.value for score in scores if score]
            return Estimate(stdev(values)) if len(values) > 1 else None
        if measure.fold is None:
            folds = range(self.protocol.folds) if self.results else ()
            return mean_of([self.estimate(measure._replace(fold=fold), intervals=intervals) for fold in folds])
        trainings = defaultdict(list)
        for result in self.with_shots(measure.shots):
            if result.protocol.fold == measure.fold:
                trainings[result.model.train_seed].append(self._score(result, measure, intervals))
        return mean_of([mean_of(draws) for draws in trainings.values()])

    def _score(self, result: Result, measure: Measure, intervals: bool) -> Estimate | None:
        if measure.class_id is not None:
            value = result.scores.class_iou.get(measure.class_id)
        elif measure.metric == "false_positive_share":
            return Estimate.of_false_positive_share(result, intervals=intervals)
        elif measure.metric == "miou" and intervals:
            if id(result) not in self._estimates:
                self._estimates[id(result)] = Estimate.of_miou(result)
            return self._estimates[id(result)]
        else:
            value = result.similarity if measure.metric == "similarity" else getattr(result.scores, measure.metric)
        return None if value is None else Estimate(value)

    def episodes_note(self) -> str:
        """Returns a sentence that says how many episodes and which seeds a cell averages."""
        seeds = self._seeds()
        draws = f"mean over seeds {seeds}" if " " in seeds else f"seed {seeds}"
        return f"{len(self.results[0].counts):,} episodes a fold, {draws}."

    def notes(self) -> list[str]:
        """Returns its footnotes: what a reader must know before comparing it with another row."""
        notes = [*dict.fromkeys(note for result in self.results for note in _notes(result)), *self.warnings]
        seeds = self._seeds(training=True)
        return [*notes, f"Mean over training seeds {seeds}."] if " " in seeds else notes

    def _seeds(self, *, training: bool = False) -> str:
        """Returns the episode seeds or the training seeds that its cells average, cell by cell if they differ."""
        cells = defaultdict(set)
        for result in self.results:
            facts, train_seed = result.protocol, result.model.train_seed
            cells[facts.shots, facts.fold, 0 if training else train_seed].add(train_seed if training else facts.seed)
        lists = [" ".join(map(str, sorted(seeds))) for _, seeds in sorted(cells.items())]
        return lists[0] if len(set(lists)) == 1 else " / ".join(lists)


def backbone_name(settings: Mapping[str, Any]) -> str:
    """Returns the encoder's name in tables, without the config that follows an mmsegmentation backbone's name."""
    return BACKBONES.get(name := settings["backbone"], name.partition(" {")[0])


def row_name(row: Row, rows: Sequence[Row]) -> str:
    """Returns a row's label, followed by its backbone unless all of `rows` have the same one."""
    return row.label if all(other.backbone == row.backbone for other in rows) else f"{row.label}, {row.backbone}"


def rows_of(results: Iterable[Result], history: History = NO_HISTORY) -> list[Row]:
    """Returns one table's results as a labelled row for each model, sorted by backbone and then by label."""
    newest_first = sorted(results, key=lambda result: (history.last_used(result), result.identity), reverse=True)
    latest_code = {result.model.method: result.model.code for result in reversed(newest_first) if result.model.code}
    rows = []
    for settings, group in grouped_by(newest_first, "variant").items():
        model = group[0].model
        for number, model_set in enumerate(model_sets(group, history)):
            warnings = []
            if model.code not in ("", latest_code.get(model.method)):
                warnings.append("A later run of this method used other code.")
            if model_set.replaced:
                warnings.append("A later run scored other checkpoints or masks in its place.")
            members = sorted(model_set.results.values(), key=lambda result: result.provenance.created, reverse=True)
            variant = digest([settings, number]) if number else settings
            rows.append(Row(tuple(members), variant=variant, source=model_set.source, warnings=tuple(warnings)))
    return sorted(labelled([(row, row.changes) for row in rows]), key=lambda row: (row.backbone, row.label))


def labelled(rows: Iterable[tuple[Row, Collection[str]]]) -> list[Row]:
    """Returns each row with a label: its title, any weak supports, those settings, and what else tells it apart."""
    same_name = defaultdict(list)
    for row, settings in rows:
        weak = [] if row.protocol.supports == "dense" else [row.protocol.supports]
        same_name[row.backbone, row.title, *weak, *settings].append(row)
    return [
        replace(row, label=label)
        for (_, title, *details), alike in same_name.items()
        for row, label in _labelled(alike, title, details)
    ]


def shown_changes(changes: Mapping[str, Any]) -> list[str]:
    """Returns the changed settings that a label shows: all but the backbone, which has its own column."""
    return format_settings({key: value for key, value in changes.items() if key != "backbone"})


def _descriptions(row: Row) -> list[str]:
    """Returns what may tell a row from others with its label, the most telling first."""
    result, model = row.results[0], row.model
    return [
        model.method,
        model.origin,
        f"recipe {model.recipe or 'none'}",
        f"{len(result.counts)} episodes",
        result.provenance.precision,
        f"code {model.code[:6]}",
        f"trained by code {(model.trained_code or model.code)[:6]}",
        f"encoder {model.encoder_weights[:6]}",
        row.source,
        f"training data {model.train_data_hash[:6]}",
        f"result {result.identity[:6]}",
        f"variant {row.variant[:6]}",
    ]


def _labelled(rows: Sequence[Row], title: str, details: list[str], level: int = 0) -> Iterator[tuple[Row, str]]:
    """Yields each row with its label: the title, the details, and the descriptions that tell it from the others."""
    if len(rows) == 1 or level == len(_descriptions(rows[0])):
        yield from ((row, f"{title} ({', '.join(details)})" if details else title) for row in rows)
        return
    groups = defaultdict(list)
    for row in rows:
        groups[_descriptions(row)[level]].append(row)
    for description, same in groups.items():
        telling = len(groups) > 1 and description
        yield from _labelled(same, title, [*details, description] if telling else details, level + 1)


def _notes(result: Result) -> Iterable[str]:
    model = result.model
    if model.unlabelled:
        images = "images" if model.unlabelled > 1 else "image"
        by_class = model.unlabelled_source == "class"
        source = "known to hold the episode's class" if by_class else "from anywhere in the split"
        yield f"Also uses up to {model.unlabelled} unlabelled {images} {source}."
    if model.class_names:
        yield "Also uses the name of the episode's class."
    if model.adapts:
        yield "Adapts to each test episode."
    if model.origin == "untrained":
        yield "Not trained."
    elif model.recipe == "quick":
        yield "Short recipe (quick), not the paper's."
    if model.settings.get("weights") == "random":
        yield "Random encoder weights, not pretrained ones."
    if model.origin == "outside":
        yield "Masks from other code; how it was trained and what it saw are not verified."
    if model.origin == "checkpoint":
        yield "Checkpoint supplied by the user."
    if model.trained_for:
        yield f"Trained for {model.trained_for}."
    if model.origin == "imported":
        yield "Imported checkpoint; its training and its fold are not verified."
    if model.trained_code:
        yield "Trained by an earlier version of the method's code."
    if model.changes.get("protocol.checkpoint") == "best":
        kind = "held-out episodes that it is scored on" if result.protocol.validation else "test episodes"
        yield f"Checkpoint chosen on the {kind}."
    if {"protocol.novel_images", "protocol.train_list"} & model.changes.keys():
        yield "Another filter on training images than the benchmark's."
    if result.provenance.precision not in ("fp32", "unknown"):
        yield f"Scored in {result.provenance.precision}."
    if result.partial:
        yield "Partial: a class drew no episode, and is missing from the mean."
