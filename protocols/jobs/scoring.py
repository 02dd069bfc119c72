"""Evaluates a trained job, resumably, and writes its results."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np

from protocols.checkpoints import CheckpointMeta
from protocols.data.images import write_image
from protocols.evaluation.evaluator import BatchHook, Outcome, evaluate
from protocols.evaluation.external import mask_names
from protocols.evaluation.plugin_checks import independence_checked
from protocols.evaluation.predictions import BatchOutput, margins
from protocols.evaluation.results import provenance, save_result
from protocols.jobs.build import load_job, weights_hash
from protocols.jobs.checkpoint_lookup import trained_for
from protocols.jobs.config import with_weights_digest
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
Outcomes = dict[Episode, Outcome]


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
        method = load_job(job).to(hardware.device)
        with independence_checked(method, job.fold, job.lists[0].episodes, hardware, progress=path):
            outcomes, seconds = _evaluate_resumably(job, method, wanted, path, hardware)

        def save() -> None:
            _save_results(job, method, lists, outcomes, seconds, hardware)
            if outcomes.keys() == wanted:  # otherwise it also holds the work of another, unfinished command
                path.unlink(missing_ok=True)

        distributed.run_on_main(save)


def _evaluate_resumably(
    job: Job, method: Method, episodes: set[Episode], path: Path, hardware: Hardware
) -> tuple[Outcomes, float]:
    """Returns the episodes' outcomes and the seconds that they took. All seeds run together, to share the cache."""
    resume = not job.masks_folder  # masks are written only for the episodes that run now
    before = distributed.run_on_main(lambda: Progress.load(path) if resume and path.exists() else Progress())
    cosines = before.similarities or (None,) * len(before.counted)
    outcomes = {episode: Outcome(row, cosine) for (episode, row), cosine in zip(before.counted, cosines, strict=True)}
    left = episodes - outcomes.keys()
    start = saved = time.perf_counter()

    def seconds() -> float:
        return before.seconds + time.perf_counter() - start

    def save_progress() -> None:
        if distributed.IS_MAIN:
            counted = tuple((episode, outcome.counts) for episode, outcome in outcomes.items())
            similarities = tuple(outcome.similarity for outcome in outcomes.values())
            Progress(counted=counted, similarities=similarities, seconds=seconds()).save(path)

    with progress(f"Scoring {job}", len(episodes), "episode", done=len(episodes) - len(left)) as bar:
        try:
            on_batch = _mask_writer(job, job.masks_folder, method.frame) if job.masks_folder else None
            for batch in evaluate(method, job.fold, left, hardware, job.options.precision, on_batch):
                outcomes.update(batch)
                bar.update(len(batch))
                if time.perf_counter() - saved >= PROGRESS_SECONDS:
                    save_progress()
                    saved = time.perf_counter()
        except KeyboardInterrupt:
            save_progress()
            raise
    return outcomes, seconds()


def _mask_writer(job: Job, folder: Path, frame: Frame) -> BatchHook:
    """Returns a hook that saves each predicted mask under the name that `fssbench score` looks for."""
    names = dict[Episode, str]()
    for episodes in job.lists:
        names.update(zip(episodes.episodes, mask_names(job.fold, episodes), strict=True))

    def write(batch: BatchOutput) -> None:
        for episode, scores, truth in zip(batch.episodes, batch.prediction.scores, batch.truths, strict=True):
            predicted = margins(scores[None], frame, truth.shape, job.fold.protocol.rules.score_size)[0] > 0
            write_image(folder / names[episode], predicted.cpu().numpy() * np.uint8(255))

    return write


def _save_results(
    job: Job, method: Method, lists: Sequence[EpisodeList], outcomes: Outcomes, seconds: float, hardware: Hardware
) -> None:
    """Writes a result for each episode list, with its share of the seconds."""
    model, batch_size = _model_facts(job, method), hardware.batch_for(method.frame.size)
    count, source, sampler = method.unlabelled.count, method.unlabelled.source, job.fold.test_sampler
    for episodes in lists:
        short = sum(len(sampler.unlabelled(episode, count, source)) < count for episode in episodes.episodes)
        listed = [outcomes[episode] for episode in episodes.episodes]
        with_target = [outcome for outcome in listed if not (job.fold.protocol.absent and outcome.counts.target_free)]
        counts, similarity = [outcome.counts for outcome in listed], _mean_similarity(with_target)
        share = seconds * len(listed) / len(outcomes)
        run_info = provenance(hardware.name, job.options.precision, batch_size, share, short)
        save_result(job.options.out, job.identity(episodes), model, job.fold, episodes, run_info, counts, similarity)


def _mean_similarity(outcomes: Sequence[Outcome]) -> float | None:
    """Averages the similarities within each class, then over the classes. Returns None if any is missing."""
    by_class = defaultdict(list)
    for outcome in outcomes:
        if outcome.similarity is None:
            return None
        by_class[outcome.counts.class_id].append(outcome.similarity)
    return fmean(map(fmean, by_class.values())) if by_class else None


def _model_facts(job: Job, method: Method) -> ModelFacts:
    config, stage_dirs = job.config, list(job.stage_checkpoints())
    # A folder may have been trained for another method or recipe name, so this run's header counts, not the stored one.
    header = job.header or (stage_dirs[-1].header if stage_dirs else None)
    trainings = [job.header] if job.header else [CheckpointMeta.of(stage_dir.weights) for stage_dir in stage_dirs]
    stage_codes = [(stage_dir.header.code, stage_dir.config.code) for stage_dir in stage_dirs]
    codes = [(job.header.code, config.code)] if job.header else stage_codes
    return ModelFacts(
        method=config.method,
        title=config.title,
        code=config.code,
        settings=config.settings,
        recipe=header.recipe if header else config.recipe,
        stages=header.stages if header else {},
        changes=job.changes,
        origin=job.origin,
        checkpoint=job.options.checkpoint or "",
        trained_code=" ".join(trained for trained, current in codes if trained != current),
        train_data_hash=header.data_hash if header else "",
        train_images=header.images if header else 0,
        trained_for=trained_for(header, job.fold) if header else "",
        trained_on=trainings[-1].hardware if trainings else "",
        train_seed=job.train_seed,
        encoder_weights=config.settings["weights"] if job.header else with_weights_digest(config.settings)["weights"],
        weights_hash=weights_hash(method),
        unlabelled=method.unlabelled.count,
        unlabelled_source=method.unlabelled.source,
        class_names=method.wants_class_names,
        adapts=method.adapts,
        curves={list(training.stages)[-1]: training.curves for training in trainings if training.curves},
    )
