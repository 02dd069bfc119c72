"""What the harness finds out about a plug-in by running it: what it loads, whether it adapts, what sways its scores."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from protocols.episodes.fold import Fold
from protocols.evaluation.fixed_support import FixedSupportModel
from protocols.evaluation.predictions import predictions
from protocols.runtime.device import Hardware
from registry import UserError
from registry.episodes import Episode
from registry.fingerprint import is_built_in, own_sources
from registry.method import Method
from registry.network import Task
from registry.opened_files import watching
from registry.pretrained_loads import staying_random

PROBES = 4
TOLERANCE = 1e-3
"""The share by which an episode's scores may move with its batch. Rounding moves them by about a millionth."""


class Probe(NamedTuple):
    """What a plug-in did in a generated episode.

    Attributes:
        files: Those that it read, or that its settings or its source name. The file of encoder weights is left out, as
            it is identified like that of a built-in method.
        ran: Whether it came to the end.
        adapts: Whether it took gradients, or changed its parameters or buffers.
    """

    files: set[Path]
    ran: bool
    adapts: bool


def probe(cls: type[Method], settings: Any, task: Task, *, from_checkpoint: bool = False) -> Probe:
    """Builds a plug-in and runs it on a generated episode.

    Raises:
        UserError: If it loads pretrained weights under `weights=random`, unless a checkpoint will replace them.
    """
    ran, adapts, values = False, False, [value for key, value in settings.to_dict().items() if key != "weights"]
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    named = [Path(text) for text in texts if isinstance(text, str)]
    # A script that defines a method also names its protocols and its tables.
    skipped = (".py", ".yaml", ".yml", ".csv", ".tex", ".md") if cls.__module__ == "__main__" else (".py",)
    for file, source in own_sources(cls)[0].items():
        names = [text for text in source.strings if not text.endswith(skipped)]
        named += [folder / name for name in names for folder in (file.parent, Path())]
    random = settings.weights == "random" and not from_checkpoint
    guard = staying_random(cls) if random else nullcontext()
    declared = set[Path]()  # kept apart from `files`, which drops what has only just been downloaded
    with guard, watching() as files, suppress(Exception), torch.random.fork_rng([]):  # the run itself reports any error
        files.update(named)
        method = cls(settings, task)
        for encoder in method.encoders():
            declared |= {file.resolve() for file in encoder.files() if file.is_file()}
            if random or not type(encoder).load_pretrained.__module__.startswith("methods.layers."):
                encoder.load_pretrained()
        adapts, ran = _adapts(method), True
    return Probe((files | declared) - {Path(settings.weights).resolve()}, ran, adapts)


def _adapts(method: Method) -> bool:
    """Runs a generated episode, and returns whether the method adapted to it."""
    pixels = np.random.RandomState(0).randint(0, 256, (method.frame.size,) * 2 + (3,), np.uint8)
    supports = [(pixels, np.tri(method.frame.size, dtype=np.uint8))] * method.task.shots
    unlabelled, saved = [pixels] * method.unlabelled.count, list[bool]()
    model = FixedSupportModel(method, supports, unlabelled, Hardware(torch.device("cpu")), "fp32")
    episodes = model.encode([pixels])

    def save(tensor: Tensor) -> Tensor:
        saved.append(True)
        return tensor.detach()

    def changes_state() -> bool:
        before = [tensor.clone() for tensor in (*method.parameters(), *method.buffers())]
        model.scores(episodes)
        after = [*method.parameters(), *method.buffers()]
        return len(before) != len(after) or not all(map(torch.equal, before, after))

    if not method.adapts:
        with suppress(RuntimeError, UserError), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            # A buffer that is filled once, by the first call, is no adaptation.
            return (changes_state() and changes_state()) or bool(saved)
    method.adapts = True  # it failed under inference mode, so it adapts if it runs with gradients
    model.scores(episodes)
    return True


def check_any_shots(cls: type[Method], settings: Any, tested: int, trained: Collection[int]) -> None:
    """Raises a `UserError` if weights that are trained at one of those K would not fit the method at the tested K."""

    @cache
    def shapes(shots: int) -> set[tuple[str, torch.Size]]:
        with torch.random.fork_rng([]):
            return {(name, tensor.shape) for name, tensor in cls(settings, Task(shots, 10)).state_dict().items()}

    for shots in sorted({*trained} - {tested}):
        if tied := shapes(shots) ^ shapes(tested):
            raise UserError(
                f"{cls.__name__} cannot be trained with K={shots} and tested with K={tested}, as its {min(tied)[0]} "
                "depends on K. Train it at the protocol's K, with --set train.shots=none."
            )


@contextmanager
def independence_checked(
    method: Method, fold: Fold, episodes: Sequence[Episode], hardware: Hardware, progress: Path | None = None
) -> Iterator[None]:
    """Refuses a plug-in whose scores for an episode depend on its batch, on earlier episodes or on unseeded draws.

    It checks again on leaving, as a memory of earlier episodes may take many of them to show. The `progress` file of
    an evaluation that fails this is removed, so that it is not resumed.
    """
    if is_built_in(type(method)):  # the tests hold these to the contract
        yield
        return
    independence = Independence(method, fold, episodes, hardware)
    independence.check_order(progress)
    independence.check_batch()
    yield
    independence.check_order(progress)


class Independence:
    """Scores a few episodes one at a time, to compare with the same episodes in another order or in a batch.

    Args:
        method: On the hardware's device.
        fold: Where the episodes come from.
        episodes: The first few are used, or the fold's own if there are too few.
        hardware: Where it runs.
        strict: Whether every episode must agree to rounding. Otherwise one may differ, as it can by chance where
            rounding tips a choice such as a top-k.
    """

    def __init__(
        self, method: Method, fold: Fold, episodes: Sequence[Episode], hardware: Hardware, *, strict: bool = False
    ) -> None:
        self.method, self.fold, self.hardware, self.strict = method, fold, hardware, strict
        self.episodes = list(episodes if len(episodes) >= PROBES else fold.episodes(0, PROBES).episodes)[:PROBES]
        self.alone = self._scores(self.episodes, 1)

    def check_order(self, progress: Path | None = None) -> None:
        """Raises a `UserError`, and removes the `progress` file, if the episodes score differently in reverse."""
        if self._differs(self._scores(self.episodes[::-1], 1).flip(0)):
            if progress:
                progress.unlink(missing_ok=True)
            remedy = (
                "Only its parameters and buffers are restored, so make its optimiser and any other state in segment."
                if self.method.adapts
                else "Restore whatever it changes while it segments, or have its parameters and buffers restored with "
                "`adapts = True`, and draw random numbers from episodes.generators()."
            )
            raise UserError(
                f"{type(self.method).__name__} scores an episode differently after other episodes, so its score would "
                f"depend on their order. {remedy}"
            )

    def check_batch(self) -> None:
        """Raises a `UserError` if the episodes score differently in a batch."""
        size = min(PROBES, max(2, self.hardware.batch_for(self.method.frame.size)))
        if self._differs(self._scores(self.episodes, size)):
            raise UserError(
                f"{type(self.method).__name__} scores an episode differently in a batch than alone, so its score would "
                "depend on --batch-size. Make each row of every step's output depend on its own input row alone."
            )

    def _scores(self, order: Sequence[Episode], batch_size: int) -> Tensor:
        hardware = replace(self.hardware, batch_size=batch_size, cache_bytes=0)
        batches = predictions(self.method, self.fold, order, hardware, "fp32")
        return torch.cat([batch.prediction.scores.detach().float() for batch in batches])

    def _differs(self, scores: Tensor) -> bool:
        if self.strict:
            return not torch.allclose(scores, self.alone, rtol=0, atol=2e-4 * float(self.alone.abs().max()))
        first, second = ((each[:, 1] - each[:, 0]).flatten(1) for each in (self.alone, scores))
        return int(((first - second).abs().mean(1) > TOLERANCE * first.abs().mean(1)).sum()) > 1
