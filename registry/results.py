"""The result file: one method on one fold's episodes, with everything needed to defend the score.

Settings are kept as plain JSON, so that a file stays readable when a method's settings change.
"""

from functools import cache
from typing import Any, ClassVar, Literal

from registry.curves import Curves
from registry.metrics import Counts, Scores, false_positive_share
from registry.recipes import Stage
from registry.records import Record
from registry.storage import Stored


class ModelFacts(Record):
    """The model that was scored: its method, settings and weights.

    Attributes:
        method: The registered name.
        title: The method's name in tables.
        name: The name that the user gave this run, which tables show in place of the title.
        code: The digest of the method's code.
        settings: Every setting of the method.
        recipe: The recipe's name; empty for a method that does not train.
        stages: Every setting of each stage that ran.
        changes: The settings that differ from the recipe's, as the user would write them.
        origin: Where the weights come from. Of an `outside` model, only the masks are known.
        checkpoint: The `--checkpoint` that was given, or an outside model's `--masks`.
        trained_code: The digest of the code that trained the weights, where it differs from `code`.
        train_data_hash: The digest of the training split.
        train_images: The number of images in the training split.
        trained_for: The protocol that a supplied checkpoint was trained for, where that is not the one scored.
        trained_on: The device and the precision that finished the training.
        train_seed: Seeds the initial weights and the training.
        encoder_weights: What the encoder started from: `pretrained`, `random`, or the digest of the user's file.
        weights_hash: The digest of the tensors that were scored.
        unlabelled: The most unlabelled images in an episode.
        unlabelled_source: Where unlabelled images come from: the episode's `class` or the whole `split`.
        class_names: Whether the method was told the name of each episode's class.
        adapts: Whether it adapted to each test episode.
        curves: The course of each stage's training, by the stage's name.
    """

    method: str
    title: str
    name: str = ""
    code: str
    settings: dict[str, Any]
    recipe: str
    stages: dict[str, dict[str, Any]]
    changes: dict[str, Any]
    origin: Literal["training-free", "untrained", "trained", "checkpoint", "imported", "outside"]
    checkpoint: str = ""
    trained_code: str = ""
    train_data_hash: str = ""
    train_images: int = 0
    trained_for: str = ""
    trained_on: str = ""
    train_seed: int
    encoder_weights: str
    weights_hash: str
    unlabelled: int = 0
    unlabelled_source: str = "class"
    class_names: bool = False
    adapts: bool = False
    curves: dict[str, Curves] = {}  # noqa: RUF012

    @property
    def training(self) -> dict[str, dict[str, Any]]:
        """`stages` without the settings at their default, so that a release with more settings trains the same."""
        defaults = _stage_defaults()
        return {
            name: {key: value for key, value in stage.items() if key not in defaults or value != defaults[key]}
            for name, stage in self.stages.items()
        }


@cache
def _stage_defaults() -> dict[str, Any]:
    return Stage(steps=0).to_dict() | {"steps": None}


class ProtocolFacts(Record):
    """The protocol, fold and episodes that a model was scored on.

    Attributes:
        title: The benchmark's name in captions.
        definition: For a user's benchmark, the digest of its classes, folds and rules.
        supports: The supports' labels: `dense`, `bbox` or `scribble`.
        folds: How many folds the benchmark has.
        classes: The names of the tested classes, by id.
        rules: The protocol's rules that affect the score.
        changes: The protocol fields that differ from the benchmark's.
        validation: Whether the classes are held-out base classes, on training images.
        data: `official` if the split has the benchmark's known counts, `generated` for the demo, else `other`.
        data_hash: The digest of the split's images and labels.
        images: How many images the split has.
        seed: The seed that the episodes were drawn with.
        episodes_hash: The digest of the episode list.
    """

    name: str
    benchmark: str
    title: str
    definition: str = ""
    shots: int
    supports: str = "dense"
    fold: int
    folds: int
    classes: dict[int, str]
    rules: dict[str, Any]
    changes: dict[str, Any]
    validation: bool
    data: Literal["official", "generated", "other"]
    data_hash: str
    images: int
    seed: int
    episodes_hash: str

    @property
    def absent(self) -> bool:
        """Whether half of the queries lack their episode's class."""
        return self.name.endswith("-absent")


class Provenance(Record):
    """How the score was computed.

    Attributes:
        created: When it was computed, in UTC.
        versions: The versions of Python, fssbench and the libraries that can change a score.
        device: The processor's or the GPU's name.
        precision: The numeric precision of the evaluation.
        eval_seconds: From the first image read to the last count. Seeds that ran together share it by episode count.
        short_of_unlabelled: Episodes that had fewer unlabelled images than the method wanted.
    """

    created: str
    versions: dict[str, str]
    device: str
    precision: str
    batch_size: int
    eval_seconds: float
    short_of_unlabelled: int = 0


class Result(Stored):
    """A score and its evidence.

    Attributes:
        identity: The digest of everything that can change the score. The same identity is not computed twice.
        scores: The metrics, which are derived from `counts`.
        similarity: The mean cosine between the method's `target_vector` and the queries' true prototypes.
        counts: One row for each episode, in the list's order.
    """

    FORMAT: ClassVar[int] = 3  # earlier formats lack some of the fields that have a default

    identity: str
    model: ModelFacts
    protocol: ProtocolFacts
    provenance: Provenance
    scores: Scores
    similarity: float | None = None
    counts: tuple[Counts, ...]

    @property
    def partial(self) -> bool:
        """Whether a tested class drew no episode, and so is missing from the mean."""
        return self.scores.class_iou.keys() != self.protocol.classes.keys()

    @property
    def false_positive_share(self) -> float | None:
        """Under `-absent`, the percentage of the target-free queries' pixels that are marked."""
        return false_positive_share(self.counts) if self.protocol.absent else None
