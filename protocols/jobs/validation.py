"""Decides which episodes a training is scored on as it goes, and whether they choose its checkpoint."""

from functools import partial

from protocols.evaluation.evaluator import evaluate
from protocols.jobs.job import Job
from protocols.runtime.device import Hardware
from protocols.training.loop import Validation
from registry import UserError
from registry.episodes import Episode
from registry.method import Method
from registry.metrics import score
from registry.recipes import Stage

WATCHED_EPISODES = 200


def validation_of(job: Job, stage: Stage, method: Method, hardware: Hardware) -> Validation | None:
    """Returns the validation of an episodic stage, or None if the user asked for none."""
    protocol = job.fold.protocol
    chooses = protocol.source.rules.checkpoint == "best"
    if protocol.validate and stage.validate_on == "test":
        raise UserError("--validate never opens the test split, so it cannot take train.validate_on=test. Drop one.")
    if not (chooses or stage.validate_every):
        return None
    if not (protocol.validate or chooses or stage.validate_on == "test"):
        raise UserError(
            "train.validate_every needs classes that are not trained on. Add --validate to hold some base classes out, "
            "or --set train.validate_on=test to watch the test classes, which then choose nothing."
        )
    episodes = job.lists[0].episodes[: stage.validate_episodes or (None if chooses else WATCHED_EPISODES)]
    classes = "held-out" if protocol.validate else "test"
    return Validation(partial(_miou, method, job, hardware), episodes, classes, chooses)


def _miou(method: Method, job: Job, hardware: Hardware, episodes: tuple[Episode, ...]) -> float:
    batches = evaluate(method, job.fold, episodes, hardware)
    return score([outcome.counts for batch in batches for outcome in batch.values()]).miou
