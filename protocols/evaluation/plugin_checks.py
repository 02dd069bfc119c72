"""What the harness finds out about a plug-in by running it: which files it loads, and whether it keeps the contract."""

import os
from collections.abc import Sequence
from contextlib import suppress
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
from registry.fingerprint import is_built_in
from registry.method import Method
from registry.network import Task
from registry.opened_files import watching

PROBES = 4
TOLERANCE = 1e-3
"""The share by which an episode's scores may move with its batch. Rounding moves them by about a millionth."""


def loaded_files(cls: type[Method], settings: Any, task: Task) -> tuple[set[Path], bool]:
    """Returns the files that its settings name or that it reads in one generated episode, and whether that ran.

    The file of encoder weights is left out, as it is identified like that of a built-in method.
    """
    ran, values = False, [value for key, value in settings.to_dict().items() if key != "weights"]
    texts = [text for value in values for text in (value if isinstance(value, list) else [value])]
    named = [os.path.expanduser(text) for text in texts if isinstance(text, str)]  # noqa: PTH111  they take any text
    with watching() as files, suppress(Exception), torch.random.fork_rng([]):  # the run itself reports any error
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
    files |= {Path(text).resolve() for text in named if os.path.isfile(text)}  # noqa: PTH113
    return files - {Path(settings.weights).resolve()}, ran


def check_independent(method: Method, fold: Fold, episodes: Sequence[Episode], hardware: Hardware) -> None:
    """Refuses a plug-in whose scores for an episode depend on its batch, on earlier episodes or on unseeded draws."""
    if is_built_in(type(method)):  # the tests hold these to the contract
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

    alone, name = margins(probes, 1), type(method).__name__
    if differ(alone, margins(probes[::-1], 1).flip(0)):
        raise UserError(
            f"{name} scores an episode differently after other episodes, so its score would depend on their order. "
            "Restore whatever it changes while it segments, and draw random numbers from episodes.generators()."
        )
    size = min(PROBES, max(2, hardware.batch_for(method.frame.size)))
    if differ(alone, margins(probes, size)):
        raise UserError(
            f"{name} scores an episode differently in a batch than alone, so its score would depend on --batch-size. "
            "Make each row of every step's output depend on its own input row alone."
        )
