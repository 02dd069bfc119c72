"""Chooses the device, the batch size and the numeric precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from protocols.options import Options
from protocols.runtime import distributed
from protocols.runtime.console import log_once
from registry import UserError
from registry.errors import cause_of

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CPU_CACHE_BYTES = 3 * 2**30
BYTES_PER_EPISODE = 2**28
"""The GPU memory that is allowed for each episode of an evaluation batch, at 256². Evaluation backs off if need be."""


@dataclass(frozen=True)
class Hardware:
    """The device, threads and memory that a run may use. None of it is part of a result's identity.

    Attributes:
        batch_size: Episodes in an evaluation batch, if the user chose that.
        workers: The number of threads or processes that load data.
        cache_bytes: The feature cache's budget.
        disk_bytes: The disk budget for training features that overflow the cache.
        free_bytes: A GPU's free memory at the start of the run.
        worker_processes: Whether training loads in processes. Threads would hold up the Python that feeds a GPU.
    """

    device: torch.device
    batch_size: int | None = None
    workers: int = 0
    cache_bytes: int = 0
    disk_bytes: int = 0
    free_bytes: int = 0
    worker_processes: bool = False

    @classmethod
    def of(cls, options: Options) -> "Hardware":
        """Returns the hardware that the options ask for, after checking that the device works."""
        name = options.device if options.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        if name.startswith("mps"):
            raise UserError("fssbench does not run on Apple's MPS, where it is untested. Use --device cpu.")
        if options.device == "auto" and torch.backends.mps.is_available():
            log_once("Using the CPU: fssbench does not run on Apple's MPS, where it is untested.")
        try:
            device = torch.device(name)
            if device.type == "cuda":
                device = torch.device("cuda", distributed.LOCAL_RANK if name == "cuda" else device.index)
                torch.cuda.set_device(device)
            torch.zeros(1, device=device).item()
        except (RuntimeError, AssertionError, AttributeError, ImportError) as error:
            raise UserError(
                f"Cannot use --device {name} ({cause_of(error)}). Use --device cpu, or a GPU that is there."
            ) from None
        _reuse_freed_memory()
        default_gb = 64 if device.type == "cpu" else 0  # a GPU encodes an image faster than a disk returns its features
        disk_gb = default_gb if options.disk_cache_gb is None else options.disk_cache_gb
        disk_bytes = disk_gb * 2**30 // distributed.WORLD_SIZE
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        cache_bytes = (free // 4 or CPU_CACHE_BYTES) if options.cache_mb is None else options.cache_mb * 2**20
        return cls(device, options.batch_size, options.workers, cache_bytes, disk_bytes, free, device.type != "cpu")

    @property
    def name(self) -> str:
        """The model of the GPU or the processor, with the number of CPU threads and of processes."""
        processes = f", {distributed.WORLD_SIZE} processes" if distributed.WORLD_SIZE > 1 else ""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device) + processes
        if self.device.type != "cpu":
            return f"{self.device}{processes}"
        return f"{_cpu_info().get('model name') or platform.machine()}, {torch.get_num_threads()} threads{processes}"

    @property
    def batch_multiple(self) -> int:
        """Images are encoded in a multiple of this many, as cuDNN plans its convolutions anew for each batch size."""
        return 8 if self.device.type == "cuda" else 1

    @property
    def steps_between_reads(self) -> int:
        """How many training steps pass before their losses are read, which makes the host wait for a GPU."""
        return 1 if self.device.type == "cpu" else 20

    def batch_for(self, side: int) -> int:
        """Returns the batch size for inputs of this side. By default it falls as they grow, to bound memory."""
        usual = max(8, min(64, self.free_bytes // BYTES_PER_EPISODE // 8 * 8))
        return self.batch_size or max(1, min(usual, usual * 256**2 // side**2))

    def seed(self, seed: int) -> None:
        """Seeds torch's random numbers on the CPU and on this device. `torch.manual_seed` visits every back end."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def synchronise(self) -> None:
        """Waits until the device has finished all queued work."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    @contextmanager
    def oom_hint(self) -> Iterator[None]:
        """Turns running out of device memory into a `UserError` that gives the remedy."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise UserError(
                f"{self.name} ran out of memory. Lower --batch-size and --cache-mb for evaluation, or "
                "train.micro_batch with --set for training."
            ) from None

    def training_precision(self, wanted: str) -> str:
        """Returns the precision, resolving `auto` to bf16 only where it is native: emulated, it is slower than fp32."""
        if wanted != "auto":
            return wanted
        if self.device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        native = self.device.type == "cpu" and {"avx512_bf16", "amx_bf16"} & set(_cpu_info().get("flags", "").split())
        return "bf16" if native else "fp32"

    @contextmanager
    def autocast(self, precision: str) -> Iterator[None]:
        """Runs the block under `float32_rounding`, and under autocast for `bf16` and `fp16`."""
        mixed = torch.autocast(self.device.type, DTYPES.get(precision), enabled=precision in DTYPES)
        with self.float32_rounding(precision), mixed:
            yield

    @contextmanager
    def float32_rounding(self, precision: str) -> Iterator[None]:
        """Lets a GPU round float32 to TF32 within the block only if the precision is `tf32`."""
        backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined,unused-ignore]
        before = [backend.fp32_precision for backend in backends]
        try:
            for backend in backends:
                backend.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            yield
        finally:
            for backend, value in zip(backends, before, strict=True):
                backend.fp32_precision = value


def _reuse_freed_memory() -> None:
    """Stops glibc from returning each large tensor's pages, which the next tensor would have to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option, size in ((trim_threshold, 2**30), (mmap_threshold, 2**28)):
            ctypes.CDLL(None).mallopt(option, size)


def _cpu_info() -> dict[str, str]:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {}
