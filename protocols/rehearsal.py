"""Before a run starts: how long its training will take, and whether every method can be built."""

import time
from collections import defaultdict
from collections.abc import Sequence

from protocols import building
from protocols.console import duration, say
from protocols.hardware import Hardware
from protocols.jobs import Job
from protocols.lessons import Lessons, lessons_for
from protocols.loading import chunks, prefetch, threads
from protocols.train import Position, Trainer

LONG_SECONDS = 3600


def rehearse(jobs: Sequence[Job], hardware: Hardware) -> None:
    """Meets, before any training, the errors that each method would otherwise meet hours later."""
    alike = defaultdict(list)
    for job in jobs:
        alike[job.plan.method, job.fold.protocol.name].append(job)
    for group in alike.values():
        if untrained := [job for job in group if not job.trained]:
            _announce(untrained, hardware)
    for first, *_ in list(alike.values())[1:]:  # the very first job is about to fetch its weights anyway
        if first.trained:
            building.final(first)
        else:
            building.pretrained(building.blank(first))


def _announce(jobs: Sequence[Job], hardware: Hardware) -> None:
    first, seconds, steps = jobs[0], 0.0, 0
    for place, plan in enumerate(first.plan.stages):
        network, left = building.blank(first, plan).to(hardware.device), 0
        for job in jobs:
            lessons = lessons_for(network, job.fold, plan.stage, job.train_seed, hardware)
            left += plan.stage.length(lessons.images)
            for slot in list(job.slots())[place : place + 1]:
                if slot.weights.exists():
                    left -= plan.stage.length(lessons.images)
                elif slot.snapshot.exists():
                    left -= Position.of(slot.snapshot).step
        if left:
            steps, seconds = steps + left, seconds + left * plan.stage.batch * _seconds_per_item(lessons)
    long = seconds > LONG_SECONDS and first.plan.recipe != "quick"
    say(
        f"Training {first.plan.title} on {first.fold.protocol.name} with recipe {first.plan.recipe}: {steps:,} steps "
        f"to go, about {duration(seconds)} on {hardware.name}."
        + (" For a result in minutes, stop and use --recipe quick." if long else "")
    )


def _seconds_per_item(lessons: Lessons) -> float:
    """Times a few small steps, loading included. They change the network, which must then be thrown away."""
    on_cpu = lessons.hardware.device.type == "cpu"
    count, trainer = min(2, lessons.stage.batch) if on_cpu else lessons.stage.batch, Trainer(lessons)
    with threads(lessons.hardware.workers) as pool:
        for items in chunks(list(lessons.items(range(3 * count))), count):
            start = time.perf_counter()
            trainer.learn(*next(prefetch(pool, [items], lessons.needs, lessons.load)))
            trainer.step = 0
            if (elapsed := time.perf_counter() - start) > 3 and on_cpu:
                break  # long enough for the warm-up not to matter
    return elapsed / count
