"""The profile file: what a method costs on one device."""

from typing import Any

from registry.records import Record
from registry.storage import Stored


class Cost(Record):
    """The number of parameters, of learnable ones, and of multiply-accumulates in one uncached episode."""

    parameters: int = 0
    learnable: int = 0
    macs: int = 0

    @property
    def flops(self) -> int:
        """The floating-point operations: two for each multiply-accumulate."""
        return 2 * self.macs


class Profile(Stored):
    """A method's costs, with random weights on generated images.

    Attributes:
        identity: The digest of the method, its settings, the task, the precision and the device.
        method: The registered name.
        title: The name in tables.
        code: The digest of the method's code.
        settings: Every setting of the method.
        changes: The settings that the user changed.
        benchmark: The benchmark whose recipe it follows.
        unlabelled: Unlabelled images in an episode.
        size: The input's side.
        components: The cost of each attribute of the method, with the remainder under `other`. Work that a CPU
            skips outside a support's target is counted too, so the figures are the same on any device.
        latency_ms: The median time of one uncached episode, from pixels in memory to a mask in memory.
        latency_p95_ms: The 95th percentile of that time.
        inspect_ms: The median of the part that superpixels and `inspect_unlabelled` take.
        repeats: How many episodes were timed.
        cached_fps: Episodes a second in batches, once all their images are encoded.
        batch_size: The size of the batches behind `cached_fps`.
        peak_bytes: The most that tensors take at once in an uncached episode, weights included.
        precision: `fp32`, `tf32` or `bf16`.
        device: The processor's or the GPU's name.
        versions: The versions of Python, fssbench and its libraries.
        created: When it was measured, in UTC.
    """

    identity: str
    method: str
    title: str
    code: str
    settings: dict[str, Any]
    changes: dict[str, Any]
    benchmark: str
    shots: int
    unlabelled: int
    size: int
    components: dict[str, Cost]
    latency_ms: float
    latency_p95_ms: float
    inspect_ms: float
    repeats: int
    cached_fps: float
    batch_size: int
    peak_bytes: int
    precision: str
    device: str
    versions: dict[str, str]
    created: str

    @property
    def total(self) -> Cost:
        """The sum of the components."""
        return Cost(**{key: sum(getattr(cost, key) for cost in self.components.values()) for key in Cost.model_fields})

    @property
    def fps(self) -> float:
        """Uncached episodes a second, one at a time, as the papers measure it."""
        return 1000 / self.latency_ms
