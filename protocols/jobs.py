"""One model on one fold: where its weights and results lie, and what is still to do. Nothing here imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from protocols import checkpoints
from protocols.checkpoints import Training
from protocols.options import Options
from protocols.plans import Plan, StagePlan, identifying
from protocols.protocol import Fold
from registry import UserError
from registry.episodes import EpisodeList
from registry.storage import digest, file_digest, slug

SCORING_REVISION = 1
"""Part of every result's identity. Raise it with any change to the harness that moves a given model's score."""


@dataclass(frozen=True)
class Slot:
    """The folder of one stage's training, named after all that decides its weights."""

    folder: Path
    plan: StagePlan
    header: Training

    @property
    def weights(self) -> Path:
        """The finished checkpoint."""
        return self.folder / "weights.safetensors"

    @property
    def snapshot(self) -> Path:
        """The state that an unfinished training resumes from."""
        return self.folder / "resume.safetensors"

    @property
    def log(self) -> Path:
        """The losses of each step."""
        return self.folder / "loss.csv"


@dataclass(frozen=True)
class Job:
    """One method, fold and training seed, with the episode lists to score it on.

    Attributes:
        plan: The method and its settings.
        fold: The fold.
        train_seed: Seeds the initial weights and the training.
        lists: One for each episode seed.
        options: The run's.
        checkpoint: The user's file, which replaces training.
        header: Its record of training, unless it is the authors'.
    """

    plan: Plan
    fold: Fold
    train_seed: int
    lists: Sequence[EpisodeList]
    options: Options
    checkpoint: Path | None = None
    header: Training | None = None

    def __str__(self) -> str:
        return f"{self.plan.title} on {self.fold}" + (f", training seed {self.train_seed}" if self.train_seed else "")

    @property
    def origin(self) -> Literal["training-free", "untrained", "trained", "checkpoint", "imported"]:
        """Where its weights come from."""
        if self.checkpoint:
            return "checkpoint" if self.header else "imported"
        return "trained" if self.plan.stages else "untrained" if self.plan.recipe else "training-free"

    def check_checkpoint(self) -> None:
        """Refuses a checkpoint of ours that has seen the tested classes, or that other code trained."""
        if self.header is None:
            return
        if seen := [pair for pair in self.fold.class_pairs(self.fold.tested) if pair in self.header.classes]:
            raise UserError(
                f"{self.checkpoint} was trained on classes that {self.fold} tests: "
                f"{', '.join(name for _, name in seen)}. Score it on its own fold with --folds, or put "
                "{fold} in the path."
            )
        if self.header.code != self.plan.code and self.options.changed_code != "reuse":
            raise UserError(
                f"The code of '{self.plan.method}' has changed since {self.checkpoint} was trained. Pass "
                "--changed-code reuse to score it with the present code, or drop --checkpoint to retrain."
            )

    def slots(self) -> Iterator[Slot]:
        """Each stage's slot. A stage is identified by the weights before it, so this ends at one that is unfinished."""
        previous, stages = "", {}
        for plan in self.plan.stages:
            stages[plan.name] = plan.stage.plain()
            slot = self._slot(plan, dict(stages), previous)
            yield slot
            if not slot.weights.exists():
                return
            previous = file_digest(slot.weights)

    @property
    def trained(self) -> bool:
        """Whether no training is left."""
        return all(slot.weights.exists() for slot in self.slots())

    def identity(self, episodes: EpisodeList | None = None) -> str:
        """The digest of all that can move a score: on those episodes, or on any. The job must be trained."""
        files = [self.checkpoint] if self.checkpoint else [slot.weights for slot in self.slots()]
        # Our checkpoints hold every weight, so the file that their encoder started from need not be there any more.
        settings = self.plan.settings if self.header else identifying(self.plan.settings)
        model = [self.plan.method, self.plan.code, settings, self.origin, [file_digest(file) for file in files]]
        test = [self.fold.protocol.test.hash, self.fold.tested, self.fold.protocol.shots, self.fold.test_rules]
        return digest(
            [SCORING_REVISION, model, self.train_seed, test, self.options.precision, episodes and episodes.hash]
        )

    def result_path(self, episodes: EpisodeList) -> Path:
        """Where the result on those episodes lies."""
        name = f"{slug(episodes.protocol)}-fold{episodes.fold}-seed{episodes.seed}-{self.identity(episodes)}.json"
        return self.options.out / "results" / slug(self.plan.method) / name

    def unscored(self) -> list[EpisodeList]:
        """The episode lists that have no result yet."""
        trained = self.trained
        return [episodes for episodes in self.lists if not (trained and self.result_path(episodes).exists())]

    def _slot(self, plan: StagePlan, stages: dict[str, Any], previous: str) -> Slot:
        fold, protocol = self.fold, self.fold.protocol
        seen = [protocol.train.hash, fold.base, fold.novel, fold.tested]
        recipe = [plan.network, identifying(plan.settings), plan.stage.essence(), self.train_seed, previous]
        episodes: list[Any] = []
        if plan.episodic:
            rules = protocol.rules
            episodes = [protocol.shots, rules.min_area, rules.sampler, rules.novel_images]
            if rules.checkpoint == "best":
                episodes += [self.lists[0].hash, fold.test_rules]
        name = f"{protocol.name if plan.episodic else protocol.benchmark_name}-fold{fold.number}"
        parent = (
            self.options.out / "checkpoints" / slug(plan.network) / f"{slug(name)}-{digest([seen, recipe, episodes])}"
        )
        changed_rules = protocol.changes(training_only=True)
        header = Training(
            network=plan.network,
            code=(folder := self._code_folder(parent, plan)).name,
            settings=plan.settings,
            recipe=self.plan.recipe,
            stages=stages,
            changes=self.plan.changes | {f"protocol.{key}": value for key, value in changed_rules.items()},
            shots=protocol.shots,
            classes=fold.class_pairs(fold.base),
            data_hash=protocol.train.hash,
            seed=self.train_seed,
        )
        return Slot(folder, plan, header)

    def _code_folder(self, parent: Path, plan: StagePlan) -> Path:
        """Each version of the code trains in a folder of its own, so that no weights are ever overwritten."""
        own, files = parent / plan.code, list(parent.glob("*/*.safetensors"))
        if not files or self.options.changed_code == "retrain" or any(file.parent == own for file in files):
            return own
        latest = max(files, key=lambda file: (file.name.startswith("weights"), file.stat().st_mtime_ns))
        if self.options.changed_code == "reuse":
            return latest.parent
        raise UserError(
            f"The code of '{plan.network}' has changed since {latest} was trained. Pass --changed-code "
            "retrain to train again (those weights are kept), or --changed-code reuse to score them with "
            "the present code."
        )


def find_checkpoint(template: str, method: str, fold: int) -> tuple[Path, Training | None]:
    """The file that `--checkpoint` names for a method and a fold, and its header if it is ours."""
    path = Path(template.replace("{method}", method).replace("{fold}", str(fold))).expanduser()
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. Correct --checkpoint, or drop it to train.")
    text = checkpoints.read_header(path) if checkpoints.is_safetensors(path) else None
    if text is None:
        return path, None
    header = Training.from_json(text, origin=path)
    if header.network != method:
        raise UserError(
            f"{path} holds weights of '{header.network}', not of '{method}'. Give a checkpoint of "
            f"'{method}', or put {{method}} in the path."
        )
    return path, header
