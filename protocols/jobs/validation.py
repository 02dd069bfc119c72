"""Decides which episodes a training is scored on as it goes, and whether they choose its checkpoint."""

from functools import partial

from protocols.evaluation.evaluator import evaluate
from protocols.jobs.build import for_validation
from protocols.jobs.config import StageConfig
from protocols.jobs.job import Job
from protocols.runtime.device import Hardware
from protocols.training.loop import Validation
from registry import UserError
from registry.episodes import Episode
from registry.method import Method
from registry.metrics import score

WATCHED_EPISODES = 200


def validation_of(job: Job, config: StageConfig, method: Method, hardware: Hardware) -> Validation | None:
    """Returns the validation of an episodic stage, or None if the user asked for none."""
    protocol, stage = job.fold.protocol, config.stage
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
    episodes = job.validation_list.episodes[: stage.validate_episodes or (None if chooses else WATCHED_EPISODES)]
    miou = partial(_miou, method, config, job, hardware)
    return Validation(miou, episodes, "held-out" if protocol.validate else "test", chooses)


def _miou(method: Method, config: StageConfig, job: Job, hardware: Hardware, episodes: tuple[Episode, ...]) -> float:
    method = for_validation(job.model, config, method).to(hardware.device)
    batches = evaluate(method, job.fold, episodes, hardware)
    return score([outcome.counts for batch in batches for outcome in batch.values()]).miou
