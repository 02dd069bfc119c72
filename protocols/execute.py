"""Does the work that jobs still need: trains, evaluates and writes results."""

import importlib.metadata
import platform
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from protocols import building
from protocols.console import duration, progress, say
from protocols.evaluate import evaluate
from protocols.hardware import Hardware
from protocols.jobs import Job, Slot
from protocols.lessons import lessons_for
from protocols.options import Options
from protocols.train import Trainer, seconds_per_item
from registry import UserError
from registry.episodes import Episode, EpisodeList
from registry.method import Method
from registry.metrics import Counts, score
from registry.results import ModelFacts, Provenance, Result
from registry.storage import Stored, slug

PROGRESS_SECONDS = 15.0
LONG_SECONDS = 3600
LIBRARIES = ("fssbench", "torch", "timm", "numpy", "pillow", "scikit-image", "opencv-python-headless")


class Progress(Stored):
    """An unfinished evaluation: the episodes counted so far, and the seconds that they took."""

    counted: tuple[tuple[Episode, Counts], ...] = ()
    seconds: float = 0.0


def execute(jobs: Sequence[Job], options: Options) -> None:
    """Checks all the jobs and says how long they will take, then runs them in turn."""
    hardware = Hardware.of(options)
    try:
        _rehearse(jobs, hardware)
        for job in jobs:
            _train(job, hardware)
            _score(job, hardware)
    except torch.OutOfMemoryError:
        raise UserError(
            f"{hardware.name} ran out of memory. Lower --batch-size and --cache-mb for evaluation, or "
            "train.micro_batch with --set for training."
        ) from None


def _rehearse(jobs: Sequence[Job], hardware: Hardware) -> None:
    """Meets, before any training, the errors that each method would otherwise meet hours later."""
    alike = defaultdict(list)
    for job in jobs:
        alike[job.plan.method, job.fold.protocol.name].append(job)
    for group in alike.values():
        if untrained := [job for job in group if not job.trained]:
            _announce(untrained, hardware)
    if len(alike) > 1:  # the first job is about to do this anyway
        for first, *_ in list(alike.values())[1:]:
            building.final(first) if first.trained else building.pretrained(building.blank(first))


def _announce(jobs: Sequence[Job], hardware: Hardware) -> None:
    first, seconds, steps = jobs[0], 0.0, 0
    for place, plan in enumerate(first.plan.stages):
        if not (waiting := [job for job in jobs if sum(slot.weights.exists() for slot in job.slots()) <= place]):
            continue
        network = building.blank(first, plan).to(hardware.device)
        lessons = [lessons_for(network, job.fold, plan.stage, job.train_seed, hardware) for job in waiting]
        length = sum(plan.stage.length(each.images) for each in lessons)
        steps, seconds = steps + length, seconds + length * plan.stage.batch * seconds_per_item(lessons[0])
    advice = " For a result in minutes, stop and use --recipe quick." * (
        seconds > LONG_SECONDS and first.plan.recipe != "quick"
    )
    say(
        f"Training {first.plan.title} on {first.fold.protocol.name} with recipe {first.plan.recipe} is {steps:,} steps "
        f"in all, and will take about {duration(seconds)} on {hardware.name}.{advice}"
    )


def _train(job: Job, hardware: Hardware) -> None:
    finished: list[Slot] = []
    for slot in job.slots():
        if not slot.weights.exists():
            plan = slot.plan
            network = building.after(job, finished) if plan.episodic else building.pretrained(building.blank(job, plan))
            with _exclusive(slot.folder / ".lock", job):
                if not slot.weights.exists():
                    _train_stage(job, slot, network.to(hardware.device), hardware)
        finished.append(slot)


def _train_stage(job: Job, slot: Slot, network: Method, hardware: Hardware) -> None:
    fold, judge = job.fold, None
    if slot.plan.episodic:
        if fold.train_sampler.scarce:
            say(f"Left out of training on {fold}, for too few images: {fold.describe_scarce(fold.train_sampler)}.")
        if fold.protocol.rules.checkpoint == "best":
            judge = partial(_miou, network, job, hardware)
    trainer = Trainer(lessons_for(network, fold, slot.plan.stage, job.train_seed, hardware))
    stage = f" ({slot.plan.name})" if len(job.plan.stages) > 1 else ""
    trainer.run(slot, f"Training {job}{stage}", judge)
    say(f"Saved {slot.weights}")


def _miou(method: Method, job: Job, hardware: Hardware) -> float:
    batches = evaluate(method, job.fold, job.lists[0].episodes, hardware)
    return score([counts for batch in batches for counts in batch.values()]).miou


def _score(job: Job, hardware: Hardware) -> None:
    if not job.unscored():
        return
    method = building.final(job).to(hardware.device)
    path = job.options.out / "progress" / f"{job.identity()}.json"
    with _exclusive(path.with_suffix(".lock"), job):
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
    header = job.header or (slots[-1].header if slots else None)
    codes = [(slot.header.code, slot.plan.code) for slot in slots] + [
        (each.code, plan.code) for each in [job.header] if each
    ]
    return ModelFacts(
        method=plan.method,
        title=plan.title,
        code=plan.code,
        settings=plan.settings,
        recipe=header.recipe if header else plan.recipe,
        stages=header.stages if header else {},
        changes=(header.changes if header else {}) | plan.changes,
        origin=job.origin,
        checkpoint=job.options.checkpoint or "",
        trained_code=" ".join(then for then, now in codes if then != now),
        train_data_hash=header.data_hash if header else "",
        train_seed=job.train_seed,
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


@contextmanager
def _exclusive(path: Path, job: Job) -> Iterator[None]:
    """Keeps two processes from doing the same work. The system frees the lock of one that dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is working on {job}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
