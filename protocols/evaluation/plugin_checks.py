"""What the harness finds out about a plug-in by running it: which files it loads, and whether it keeps the contract."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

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

PROBES = 4
TOLERANCE = 1e-3
"""The share by which an episode's scores may move with its batch. Rounding moves them by about a millionth."""


def loaded_files(cls: type[Method], settings: Any, task: Task) -> tuple[set[Path], bool]:
    """Returns the files that its settings or source name or that it reads in a generated episode, and whether that ran.

    The file of encoder weights is left out, as it is identified like that of a built-in method.
    """
    ran, values = False, [value for key, value in settings.to_dict().items() if key != "weights"]
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    named = [Path(text) for text in texts if isinstance(text, str)]
    # A script that defines a method also names its protocols and its tables.
    skipped = (".py", ".yaml", ".yml", ".csv", ".tex", ".md") if cls.__module__ == "__main__" else (".py",)
    for file, source in own_sources(cls)[0].items():
        names = [text for text in source.strings if not text.endswith(skipped)]
        named += [folder / name for name in names for folder in (file.parent, Path())]
    with watching() as files, suppress(Exception), torch.random.fork_rng([]):  # the run itself reports any error
        files.update(named)
        method = cls(settings, task)
        for encoder in method.encoders():
            if not type(encoder).load_pretrained.__module__.startswith("methods.layers."):
                encoder.load_pretrained()
        pixels = np.random.RandomState(0).randint(0, 256, (method.frame.size,) * 2 + (3,), np.uint8)
        supports = [(pixels, np.tri(method.frame.size, dtype=np.uint8))] * task.shots
        model = FixedSupportModel(
            method, supports, [pixels] * method.unlabelled.count, Hardware(torch.device("cpu")), "fp32"
        )
        model.scores(model.encode([pixels]))
        ran = True
    return files - {Path(settings.weights).resolve()}, ran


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
    probes = list(episodes) if len(episodes) >= PROBES else list(fold.episodes(0, PROBES).episodes)
    probes = probes[:PROBES]

    def margins(order: Sequence[Episode], batch_size: int) -> Tensor:
        batches = predictions(method, fold, order, replace(hardware, batch_size=batch_size, cache_bytes=0), "fp32")
        scores = torch.cat([batch.prediction.scores.detach().float() for batch in batches])
        return (scores[:, 1] - scores[:, 0]).flatten(1)

    def differ(first: Tensor, second: Tensor) -> bool:
        """One episode may differ by chance, where rounding tips a choice such as a top-k."""
        return int(((first - second).abs().mean(1) > TOLERANCE * first.abs().mean(1)).sum()) > 1

    def check_order() -> None:
        if differ(alone, margins(probes[::-1], 1).flip(0)):
            if progress:
                progress.unlink(missing_ok=True)
            raise UserError(
                f"{name} scores an episode differently after other episodes, so its score would depend on their order. "
                "Restore whatever it changes while it segments, and draw random numbers from episodes.generators()."
            )

    alone, name = margins(probes, 1), type(method).__name__
    check_order()
    size = min(PROBES, max(2, hardware.batch_for(method.frame.size)))
    if differ(alone, margins(probes, size)):
        raise UserError(
            f"{name} scores an episode differently in a batch than alone, so its score would depend on --batch-size. "
            "Make each row of every step's output depend on its own input row alone."
        )
    yield
    check_order()
