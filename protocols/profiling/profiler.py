"""Measures what a method costs. It has random weights and sees generated scenes, so it needs no file."""

import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from torch import nn

from protocols.benchmarks import synthetic_scenes
from protocols.evaluation.fixed_support import FixedSupportModel
from protocols.evaluation.predictions import margins
from protocols.evaluation.results import now, versions
from protocols.jobs.build import build_model
from protocols.jobs.job import ModelSpec
from protocols.options import REPEATS, Options
from protocols.pipeline.loader import inspect
from protocols.profiling.counters import OTHER, PeakMemory, macs_by_component
from protocols.runtime.console import progress
from protocols.runtime.device import Hardware
from registry.labels import resize_labels
from registry.method import Method
from registry.profiles import Cost, Profile
from registry.storage import digest, slug

WARM_UPS = 2
Supports = list[tuple[np.ndarray, np.ndarray]]


def cached_profile(model: ModelSpec, benchmark: str, options: Options) -> Profile:
    """Returns the model's profile from the output folder, and measures it first if it is not there."""
    path = _path(model, benchmark, options)
    return Profile.load(path) if path.exists() else measure_profile(model, benchmark, options, REPEATS)


def measure_profile(model: ModelSpec, benchmark: str, options: Options, repeats: int) -> Profile:
    """Measures the model on that benchmark's recipe, and writes the profile."""
    hardware, config, path = Hardware.of(options), model.config, _path(model, benchmark, options)
    with hardware.oom_hint():
        method: Method = build_model(model).to(hardware.device).eval()
        size, unlabelled_count = method.frame.size, method.unlabelled.count
        images = [_scene(index, size) for index in range(model.shots + unlabelled_count + hardware.batch_for(size))]
        supports, rest = images[: model.shots], [pixels for pixels, _ in images[model.shots :]]
        unlabelled, queries = rest[:unlabelled_count], rest[unlabelled_count:]

        def with_supports(supports: Supports = supports) -> FixedSupportModel:
            return FixedSupportModel(method, supports, unlabelled, hardware, options.precision)

        def episode(supports: Supports = supports) -> None:
            fixed = with_supports(supports)
            (margins(fixed.scores(fixed.encode(queries[:1])), method.frame, (size, size)) > 0).cpu()

        with PeakMemory() as memory:  # first, so that it sees what the method keeps from its first call
            episode()
        latencies = _timed(episode, repeats, hardware, f"Timing {config.title}")
        inspecting = _timed(lambda: [inspect(method, image) for image in unlabelled], min(5, repeats), hardware)
        macs = macs_by_component(method, lambda: episode([(pixels, np.ones_like(mask)) for pixels, mask in supports]))
        encoded = (fixed := with_supports()).encode(queries)
        batches = _timed(lambda: fixed.scores(encoded), -(-repeats // 8), hardware, warm_ups=1)
    profile = Profile(
        identity=path.stem.rpartition("-")[2],
        method=config.method,
        title=config.title,
        code=config.code,
        settings=config.settings,
        changes={key: value for key, value in config.changes.items() if not key.startswith("train.")},
        benchmark=benchmark,
        shots=model.shots,
        unlabelled=unlabelled_count,
        size=size,
        components=_components(method, macs),
        latency_ms=1000 * float(np.median(latencies)),
        latency_p95_ms=1000 * float(np.percentile(latencies, 95)),
        inspect_ms=1000 * float(np.median(inspecting)),
        repeats=repeats,
        cached_fps=len(queries) / float(np.median(batches)),
        batch_size=len(queries),
        peak_bytes=memory.peak + sum(tensor.nbytes for tensor in (*method.parameters(), *method.buffers())),
        precision=options.precision,
        device=hardware.name,
        versions=versions(),
        created=now(),
    )
    profile.save(path)
    return profile


def _path(model: ModelSpec, benchmark: str, options: Options) -> Path:
    config, device = model.config, Hardware.of(options).name
    identity = digest([config.method, config.code, config.settings, benchmark, model.shots, options.precision, device])
    return options.out / "profiles" / f"{slug(config.method)}-{identity}.json"


def _scene(number: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = synthetic_scenes.scene(number, stream=0)
    return cv2.resize(pixels, (size, size)), resize_labels((labels > 0).astype(np.uint8), size, size)


def _timed(
    work: Callable[[], object], repeats: int, hardware: Hardware, label: str = "", *, warm_ups: int = WARM_UPS
) -> list[float]:
    """Returns the seconds of each repeat after the warm-up, including the wait for the device."""
    seconds = []
    with progress(label, warm_ups + repeats, "episode") as bar:
        for _ in range(warm_ups + repeats):
            hardware.synchronise()
            start = time.perf_counter()
            work()
            hardware.synchronise()
            seconds.append(time.perf_counter() - start)
            bar.update()
    return seconds[warm_ups:]


def _components(method: nn.Module, macs: dict[str, int]) -> dict[str, Cost]:
    by_child = {name: list(child.parameters()) for name, child in method.named_children()}
    costs = {
        name: Cost(
            parameters=sum(tensor.numel() for tensor in parameters),
            learnable=sum(tensor.numel() for tensor in parameters if tensor.requires_grad),
            macs=macs.get(name, 0),
        )
        for name, parameters in (by_child | {OTHER: list(method.parameters(recurse=False))}).items()
    }
    return {name: cost for name, cost in costs.items() if cost != Cost()}
