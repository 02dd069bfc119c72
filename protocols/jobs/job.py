"""One model on one fold: where its weights and results lie, and what is still to do. Nothing here imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from protocols.checkpoints import CheckpointMeta
from protocols.episodes.fold import Fold
from protocols.evaluation.results import SCORING_REVISION, result_path
from protocols.jobs.checkpoint_lookup import StageCheckpoint, stage_checkpoints, training_changes
from protocols.jobs.config import MethodConfig, with_weights_digest
from protocols.options import Options
from registry.episodes import EpisodeList
from registry.examples import examples_path
from registry.storage import digest, file_digest, slug


class ModelSpec(NamedTuple):
    """Everything needed to build a method and load its weights.

    Attributes:
        config: The method and its settings.
        shots: K, the supports in an episode.
        base_classes: How many classes it is trained on, unless a checkpoint says otherwise.
        seed: Seeds its initial weights.
        checkpoint: The user's file, which replaces training.
        header: That file's metadata, or None if the method's authors released it.
    """

    config: MethodConfig
    shots: int
    base_classes: int
    seed: int = 0
    checkpoint: Path | None = None
    header: CheckpointMeta | None = None


@dataclass(frozen=True)
class Job:
    """One method, fold and training seed, with the list of test episodes of each episode seed in `lists`.

    `train_seed` seeds the initial weights and the training. `config`, `checkpoint` and `header` are as in `ModelSpec`.
    """

    config: MethodConfig
    fold: Fold
    train_seed: int
    lists: Sequence[EpisodeList]
    options: Options
    checkpoint: Path | None = None
    header: CheckpointMeta | None = None

    def __str__(self) -> str:
        return f"{self.config.title} on {self.fold}" + (f", training seed {self.train_seed}" if self.train_seed else "")

    @property
    def model(self) -> ModelSpec:
        """The specification from which the job's method is built."""
        shots = self.fold.protocol.shots
        return ModelSpec(self.config, shots, len(self.fold.base), self.train_seed, self.checkpoint, self.header)

    @property
    def origin(self) -> Literal["training-free", "untrained", "trained", "checkpoint", "imported"]:
        """Where its weights come from."""
        if self.checkpoint:
            return "checkpoint" if self.header else "imported"
        return "trained" if self.config.stages else "untrained" if self.config.recipe else "training-free"

    @cached_property
    def validation_list(self) -> EpisodeList:
        """The episodes that watch its training or choose its checkpoint: the same with and without `-absent`."""
        first = self.lists[0]
        return self.fold.usual_episodes(first.seed, len(first.episodes)) if self.fold.protocol.absent else first

    def stage_checkpoints(self) -> Iterator[StageCheckpoint]:
        """Yields each stage's checkpoint folder, up to the first that is unfinished."""
        return stage_checkpoints(self.config, self.fold, self.train_seed, self.validation_list, self.options)

    @property
    def trained(self) -> bool:
        """Whether every stage has its checkpoint."""
        return all(stage_dir.weights.exists() for stage_dir in self.stage_checkpoints())

    @property
    def changes(self) -> dict[str, Any]:
        """The settings and the training rules that the user changed, for the training and for the test."""
        if self.origin == "trained":
            return self.config.changes | training_changes(self.config, self.fold) | self.fold.protocol.test_only_changes
        return (self.header.changes if self.header else {}) | self.config.changes

    @property
    def weight_files(self) -> list[Path]:
        """The user's checkpoint, or else that of each stage."""
        return [self.checkpoint] if self.checkpoint else [stage_dir.weights for stage_dir in self.stage_checkpoints()]

    def identity(self, episodes: EpisodeList | None = None) -> str:
        """Returns the digest of all that can change a score, on those episodes or on any. The job must be trained."""
        files = self.weight_files
        # Our checkpoints hold every weight or its hash, so the file that their encoder started from is not read.
        settings = self.config.settings if self.header else with_weights_digest(self.config.settings)
        model = [self.config.method, self.config.code, settings, self.origin, [file_digest(file) for file in files]]
        # With train.shots at the protocol's K the weights are those of the plain run, but the result is another row's.
        model += sorted(key for key in self.config.changes if key.startswith("train.") and key.endswith(".shots"))
        test = self.fold.test_identity
        return digest(
            [SCORING_REVISION, model, self.train_seed, test, self.options.precision, episodes and episodes.hash]
        )

    def result_path(self, episodes: EpisodeList) -> Path:
        """Returns the path of the result on those episodes."""
        return result_path(self.options.out, self.config.method, self.fold, episodes, self.identity(episodes))

    def unscored(self) -> list[EpisodeList]:
        """Returns the episode lists that have no result yet."""
        trained = self.trained
        return [episodes for episodes in self.lists if not (trained and self.result_path(episodes).exists())]

    @property
    def masks_folder(self) -> Path | None:
        """The folder for its predicted masks, or None without `--save-masks`."""
        name = slug(self.config.method) + (f"-seed{self.train_seed}" if self.train_seed else "")
        return self.options.save_masks and self.options.save_masks / name

    @property
    def lacks_examples(self) -> bool:
        """Whether `--report` needs example pictures that have not been saved. The job must be trained."""
        return self.options.report and not examples_path(self.options.out, self.identity(self.lists[0])).exists()

    @property
    def finished(self) -> bool:
        """Whether it has nothing to train, score or save."""
        return not (self.unscored() or self.masks_folder or self.lacks_examples)
