"""Evaluates a trained job, resumably, and writes its results."""

import importlib.metadata
import platform
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from protocols import building
from protocols.checkpoints import Training
from protocols.console import progress
from protocols.evaluate import evaluate
from protocols.hardware import Hardware
from protocols.jobs import Job
from protocols.locks import exclusive
from protocols.plans import identifying
from registry.episodes import Episode, EpisodeList
from registry.method import Method
from registry.metrics import Counts, score
from registry.results import ModelFacts, Provenance, Result
from registry.storage import Stored, slug

PROGRESS_SECONDS = 15.0
LIBRARIES = ("fssbench", "torch", "timm", "numpy", "pillow", "scikit-image", "opencv-python-headless")


class Progress(Stored):
    """An unfinished evaluation: the episodes counted so far, and the seconds that they took."""

    counted: tuple[tuple[Episode, Counts], ...] = ()
    seconds: float = 0.0


def score_job(job: Job, hardware: Hardware) -> None:
    """Writes a result for each of the job's episode lists that has none."""
    if not job.unscored():
        return
    method = building.final(job).to(hardware.device)
    path = job.options.out / "progress" / f"{job.identity()}.json"
    with exclusive(path.with_suffix(".lock"), job):
        if not (lists := job.unscored()):
            return
        wanted = {episode for episodes in lists for episode in episodes.episodes}
        counted, seconds = _count(job, method, wanted, path, hardware)
        model = _model_facts(job, method)
        for episodes in lists:
            _save(job, method, model, episodes, counted, seconds * len(episodes.episodes) / len(counted), hardware)
        if counted.keys() == wanted:  # otherwise it also holds the work of another, unfinished command
            path.unlink(missing_ok=True)


def _count(
    job: Job, method: Method, episodes: set[Episode], path: Path, hardware: Hardware
) -> tuple[dict[Episode, Counts], float]:
    """The counts of all seeds' episodes, which run together to share the cache, and the seconds that they took."""
    before = Progress.load(path) if path.exists() else Progress()
    counted = dict(before.counted)
    left = episodes - counted.keys()
    start = saved = time.perf_counter()

    def seconds() -> float:
        return before.seconds + time.perf_counter() - start

    def keep() -> None:
        Progress(counted=tuple(counted.items()), seconds=seconds()).save(path)

    with progress(f"Scoring {job}", len(episodes), "episode", done=len(episodes) - len(left)) as bar:
        try:
            for batch in evaluate(method, job.fold, left, hardware, job.options.precision):
                counted.update(batch)
                bar.update(len(batch))
                if time.perf_counter() - saved >= PROGRESS_SECONDS:
                    keep()
                    saved = time.perf_counter()
        except KeyboardInterrupt:
            keep()
            raise
    return counted, seconds()


def _save(
    job: Job,
    method: Method,
    model: ModelFacts,
    episodes: EpisodeList,
    counted: dict[Episode, Counts],
    seconds: float,
    hardware: Hardware,
) -> None:
    wanted, sampler = method.unlabelled, job.fold.test_sampler
    counts = tuple(counted[episode] for episode in episodes.episodes)
    provenance = Provenance(
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        versions=_versions(),
        device=hardware.name,
        precision=job.options.precision,
        batch_size=hardware.batch_size,
        eval_seconds=round(seconds, 3),
        short_of_unlabelled=sum(
            len(sampler.unlabelled(episode, wanted.count, wanted.source)) < wanted.count
            for episode in episodes.episodes
        ),
    )
    name = f"{slug(episodes.protocol)}-fold{episodes.fold}-seed{episodes.seed}-{episodes.hash}.json"
    episodes.save(job.options.out / "episodes" / name)
    Result(
        identity=job.identity(episodes),
        model=model,
        protocol=job.fold.facts(episodes),
        provenance=provenance,
        scores=score(counts),
        counts=counts,
    ).save(job.result_path(episodes))


def _model_facts(job: Job, method: Method) -> ModelFacts:
    plan, slots = job.plan, list(job.slots())
    # A slot may have been filled for another method or under another recipe's name, so this run's own header counts.
    header = job.header or (slots[-1].header if slots else None)
    codes = [(job.header.code, plan.code)] if job.header else [(slot.header.code, slot.plan.code) for slot in slots]
    stored = job.header or (Training.of(slots[-1].weights) if slots else None)
    return ModelFacts(
        method=plan.method,
        title=plan.title,
        code=plan.code,
        settings=plan.settings,
        recipe=header.recipe if header else plan.recipe,
        stages=header.stages if header else {},
        changes=(header.changes if header else {})
        | plan.changes
        | (job.fold.protocol.test_only_changes if slots else {}),
        origin=job.origin,
        checkpoint=job.options.checkpoint or "",
        trained_code=" ".join(then for then, now in codes if then != now),
        train_data_hash=header.data_hash if header else "",
        train_images=header.images if header else 0,
        trained_for=header.purpose if header and header.purpose != job.fold.protocol.purpose else "",
        trained_on=stored.hardware if stored else "",
        train_seed=job.train_seed,
        encoder_weights=plan.settings["weights"] if job.header else identifying(plan.settings)["weights"],
        weights_hash=building.weights_hash(method),
        unlabelled=method.unlabelled.count,
        unlabelled_source=method.unlabelled.source,
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
