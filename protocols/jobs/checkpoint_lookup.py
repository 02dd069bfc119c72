"""Finds the checkpoint folder of each stage of a training. Nothing here imports torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from protocols.checkpoints import SNAPSHOT, WEIGHTS, CheckpointDir, CheckpointMeta
from protocols.episodes.fold import Fold
from protocols.jobs.config import MethodConfig, StageConfig, with_weights_digest
from protocols.options import Options
from registry import UserError
from registry.episodes import EpisodeList
from registry.storage import digest, file_digest, slug

TRAINING_REVISION = 1
"""Part of every checkpoint's identity. Raise it with any change to the harness that moves what a recipe learns."""
FIXED_MICRO_BATCH = {"agmtr": (2,), "baseline": (2,), "fptrans": (2, 4)}
"""Up to release 0.3 these methods' `paper` recipes set `micro_batch`, so their stored trainings are named with it."""


@dataclass(frozen=True)
class StageCheckpoint(CheckpointDir):
    """A stage's checkpoint folder, named by a digest of all that decides its weights, with the stage's config."""

    config: StageConfig


def stage_checkpoints(
    config: MethodConfig, fold: Fold, seed: int, selection_list: EpisodeList, options: Options
) -> Iterator[StageCheckpoint]:
    """Yields each stage's folder, up to the first unfinished one, as a stage is identified by the weights before it.

    Args:
        config: The method and its stages.
        fold: What it trains on.
        seed: The training seed.
        selection_list: The episodes that choose the checkpoint, under `protocol.checkpoint=best`.
        options: The run's options, for the output folder and `--changed-code`.
    """
    protocol, rules = fold.protocol, fold.protocol.source.rules
    changes = {key: value for key, value in config.changes.items() if not key.startswith("test.")}
    changes |= training_changes(config, fold)
    previous, stages = "", dict[str, Any]()
    for stage in config.stages:
        stages = stages | {stage.name: stage.stage.to_dict()}
        data_identity = [protocol.train.hash, fold.base, fold.novel, fold.held_out or fold.novel]
        identity: list[Any] = [TRAINING_REVISION, *data_identity, seed, previous]
        # K counts below, whether the stage or the protocol gives it, so that tests at several K share a training.
        schedule = {key: value for key, value in stage.stage.non_defaults().items() if key != "shots"}
        identity += [stage.network, with_weights_digest(stage.non_default), schedule]
        if stage.episodic:
            identity += [stage.shots or protocol.shots, rules.min_area, rules.sampler, rules.novel_images]
        if fold.training_copies:
            identity.append(fold.training_copies)
        identities = [identity]
        if stage.episodic and rules.checkpoint == "best":  # 0.2's digest also held a YAML file's name
            full = [*identity, selection_list.hash, *fold.test_identity[3:]]
            if choosing := stage.stage.choosing:
                full.append(choosing)
            identities = [[part for part in full if not part or part != protocol.benchmark.definition], full]
        if stage.network in FIXED_MICRO_BATCH and config.recipe == "paper" and stage.stage.micro_batch is None:
            fields = stage.stage.non_defaults()
            identities += [
                [fields | {"micro_batch": size} if part == fields else part for part in parts]
                for parts in identities
                for size in FIXED_MICRO_BATCH[stage.network]
            ]
        name = slug(f"{fold.trained_as(stage.shots) if stage.episodic else protocol.source.name}-fold{fold.number}")
        parent = _training_folder(options.out / "checkpoints" / slug(stage.network), name, [*map(digest, identities)])
        folder = _code_folder(parent, stage, options.changed_code)
        header = CheckpointMeta(
            network=stage.network,
            code=folder.name,
            settings=stage.settings,
            recipe=config.recipe,
            stages=stages,
            changes=changes,
            purpose=fold.purpose(stage.shots),
            classes=fold.seen_classes,
            data_hash=protocol.train.hash,
            images=len(protocol.train.areas),
            seed=seed,
        )
        yield (stage_dir := StageCheckpoint(folder, header, stage))
        if not stage_dir.weights.exists():
            return
        previous = file_digest(stage_dir.weights)


def trained_for(header: CheckpointMeta, fold: Fold) -> str:
    """Returns a checkpoint's purpose, unless training for this fold's protocol would have given the same one."""
    expected = {fold.purpose(stage.get("shots")) for stage in header.stages.values()} | {fold.purpose(None)}
    return "" if header.purpose in expected else header.purpose


def training_changes(config: MethodConfig, fold: Fold) -> dict[str, Any]:
    """Returns the rules of training that the user changed, and the settings by which its checkpoint is chosen."""
    chosen = fold.protocol.source.rules.checkpoint == "best"
    settings = (item for stage in config.stages if chosen and stage.episodic for item in stage.stage.choosing.items())
    return {f"train.{key}": value for key, value in settings} | fold.protocol.training_changes


def _training_folder(network: Path, name: str, digests: list[str]) -> Path:
    """Returns the folder that ends in one of the digests, even if its protocol has been renamed, or else a new one."""
    named = [folder for key in digests if (folder := network / f"{name}-{key}").is_dir()]
    renamed = (folder for key in digests for folder in sorted(network.glob(f"*-{key}")))
    return next(chain(named, renamed), network / f"{name}-{digests[0]}")


def _code_folder(parent: Path, stage: StageConfig, changed_code: str) -> Path:
    """Decides whether to reuse, resume or retrain, and returns the subfolder. Each version of the code has its own."""
    current = parent / stage.code
    if changed_code == "retrain" or (current / WEIGHTS).exists():
        return current
    finished, unfinished = (
        max(parent.glob(f"*/{name}"), key=lambda file: file.stat().st_mtime_ns, default=None)
        for name in (WEIGHTS, SNAPSHOT)
    )
    resuming = (current / SNAPSHOT).exists() and not (finished and changed_code == "reuse")
    if resuming or not (earlier := finished or unfinished):
        return current
    if changed_code == "reuse":
        return earlier.parent
    raise UserError(
        f"The code of '{stage.network}' has changed since {earlier} was trained. Pass --changed-code retrain to train "
        f"from the start (those weights are kept), or --changed-code reuse to {'score' if finished else 'go on from'} "
        "them with the present code."
    )
