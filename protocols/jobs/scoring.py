"""Evaluates a trained job, resumably, and writes its results."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np

from protocols.checkpoints import CheckpointMeta
from protocols.data.images import write_image
from protocols.evaluation.evaluator import Outcome, evaluate
from protocols.evaluation.external import mask_names
from protocols.evaluation.plugin_checks import independence_checked
from protocols.evaluation.predictions import BatchOutput, margins
from protocols.evaluation.results import provenance, save_result
from protocols.jobs.build import load_for_eval, weights_hash
from protocols.jobs.config import identifying
from protocols.jobs.job import Job
from protocols.runtime import distributed
from protocols.runtime.console import progress
from protocols.runtime.device import Hardware
from protocols.runtime.locks import exclusive
from registry.episodes import Episode, EpisodeList
from registry.frame import Frame
from registry.method import Method
from registry.metrics import Counts
from registry.results import ModelFacts
from registry.storage import Stored

PROGRESS_SECONDS = 15.0


class Progress(Stored):
    """An unfinished evaluation: the episodes counted so far, their similarities, and the seconds that they took."""

    FORMAT: ClassVar[int] = 2  # 1 has no similarities

    counted: tuple[tuple[Episode, Counts], ...] = ()
    similarities: tuple[float | None, ...] = ()
    seconds: float = 0.0


def score_job(job: Job, hardware: Hardware, *, wait: bool = True) -> None:
    """Writes a result for each of the job's episode lists that has none, and the masks if they are asked for."""
    if not distributed.run_on_main(job.unscored) and not job.masks_folder:
        return
    path = job.options.out / "progress" / f"{job.identity()}.json"
    with exclusive(path.with_suffix(".lock"), job, wait=wait):
        lists = distributed.run_on_main(job.unscored)
        wanted = {episode for episodes in (job.lists if job.masks_folder else lists) for episode in episodes.episodes}
        if not wanted:
            return
        method = load_for_eval(job.model, list(job.stage_checkpoints())).to(hardware.device)
        with independence_checked(method, job.fold, job.lists[0].episodes, hardware, progress=path):
            outcomes, seconds = _count(job, method, wanted, path, hardware)

        def save() -> None:
            model = _model_facts(job, method)
            for episodes in lists:
                _save(
                    job, method, model, episodes, outcomes, seconds * len(episodes.episodes) / len(outcomes), hardware
                )
            if outcomes.keys() == wanted:  # otherwise it also holds the work of another, unfinished command
                path.unlink(missing_ok=True)

        distributed.run_on_main(save)


def _count(
    job: Job, method: Method, episodes: set[Episode], path: Path, hardware: Hardware
) -> tuple[dict[Episode, Outcome], float]:
    """The outcomes of all seeds' episodes, which run together to share the cache, and the seconds that they took."""
    before = distributed.run_on_main(
        lambda: Progress.load(path) if path.exists() and not job.masks_folder else Progress()
    )
    similarities = before.similarities or (None,) * len(before.counted)
    outcomes = {episode: Outcome(row, each) for (episode, row), each in zip(before.counted, similarities, strict=True)}
    left = episodes - outcomes.keys()
    start = saved = time.perf_counter()

    def seconds() -> float:
        return before.seconds + time.perf_counter() - start

    def keep() -> None:
        if distributed.IS_MAIN:
            counted = tuple((episode, outcome.counts) for episode, outcome in outcomes.items())
            similarities = tuple(outcome.similarity for outcome in outcomes.values())
            Progress(counted=counted, similarities=similarities, seconds=seconds()).save(path)

    with progress(f"Scoring {job}", len(episodes), "episode", done=len(episodes) - len(left)) as bar:
        try:
            watch = _mask_writer(job, job.masks_folder, method.frame) if job.masks_folder else None
            for batch in evaluate(method, job.fold, left, hardware, job.options.precision, watch):
                outcomes.update(batch)
                bar.update(len(batch))
                if time.perf_counter() - saved >= PROGRESS_SECONDS:
                    keep()
                    saved = time.perf_counter()
        except KeyboardInterrupt:
            keep()
            raise
    return outcomes, seconds()


def _mask_writer(job: Job, folder: Path, frame: Frame) -> Callable[[BatchOutput], None]:
    """Saves each prediction where `score` looks for an outside model's."""
    names = {
        episode: name
        for episodes in job.lists
        for episode, name in zip(episodes.episodes, mask_names(job.fold, episodes), strict=True)
    }

    def write(batch: BatchOutput) -> None:
        for episode, scores, truth in zip(batch.episodes, batch.prediction.scores, batch.truths, strict=True):
            found = margins(scores[None], frame, truth.shape, job.fold.protocol.rules.score_size)[0] > 0
            write_image(folder / names[episode], found.cpu().numpy() * np.uint8(255))

    return write


def _save(
    job: Job,
    method: Method,
    model: ModelFacts,
    episodes: EpisodeList,
    outcomes: Mapping[Episode, Outcome],
    seconds: float,
    hardware: Hardware,
) -> None:
    wanted, sampler = method.unlabelled, job.fold.test_sampler
    short = sum(len(sampler.unlabelled(each, wanted.count, wanted.source)) < wanted.count for each in episodes.episodes)
    listed = [outcomes[episode] for episode in episodes.episodes]
    save_result(
        job.options.out,
        job.identity(episodes),
        model,
        job.fold,
        episodes,
        provenance(hardware.name, job.options.precision, hardware.batch_for(method.frame.size), seconds, short),
        [outcome.counts for outcome in listed],
        _mean_similarity(listed),
    )


def _mean_similarity(outcomes: Sequence[Outcome]) -> float | None:
    """Within each class, then over the classes."""
    by_class = defaultdict(list)
    for outcome in outcomes:
        if outcome.similarity is None:
            return None
        by_class[outcome.counts.class_id].append(outcome.similarity)
    return fmean(map(fmean, by_class.values()))


def _model_facts(job: Job, method: Method) -> ModelFacts:
    config, stage_dirs = job.config, list(job.stage_checkpoints())
    # A slot may have been filled for another method or under another recipe's name, so this run's own header counts.
    header = job.header or (stage_dirs[-1].header if stage_dirs else None)
    codes = (
        [(job.header.code, config.code)]
        if job.header
        else [(stage_dir.header.code, stage_dir.config.code) for stage_dir in stage_dirs]
    )
    stored = job.header or (CheckpointMeta.of(stage_dirs[-1].weights) if stage_dirs else None)
    return ModelFacts(
        method=config.method,
        title=config.title,
        code=config.code,
        settings=config.settings,
        recipe=header.recipe if header else config.recipe,
        stages=header.stages if header else {},
        changes=(header.changes if header else {})
        | config.changes
        | (job.fold.protocol.test_only_changes if stage_dirs else {}),
        origin=job.origin,
        checkpoint=job.options.checkpoint or "",
        trained_code=" ".join(then for then, now in codes if then != now),
        train_data_hash=header.data_hash if header else "",
        train_images=header.images if header else 0,
        trained_for=header.purpose if header and header.purpose != job.fold.protocol.purpose else "",
        trained_on=stored.hardware if stored else "",
        train_seed=job.train_seed,
        encoder_weights=config.settings["weights"] if job.header else identifying(config.settings)["weights"],
        weights_hash=weights_hash(method),
        unlabelled=method.unlabelled.count,
        unlabelled_source=method.unlabelled.source,
    )
