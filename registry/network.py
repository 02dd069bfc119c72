"""What the harness needs from anything that it builds and trains.

Letters used throughout: `B` episodes, `K` shots, `U` unlabelled images, `N` images, `C` channels, `H, W` pixels and
`h, w` feature cells.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from registry.errors import UserError
from registry.frame import Frame
from registry.recipes import Stage
from registry.records import Record


class NetworkSettings(Record):
    """The settings that every network has. Users change one with `--set <field>=…`.

    Attributes:
        backbone: The encoder's name, by which tables group their rows. For our encoders, a timm model name.
        weights: `pretrained` (timm's, for that name), `random`, or the path of a file of encoder weights.
        size: The input's side in pixels. Unless a recipe sets it, it is the benchmark's.
        normalisation: The pixel statistics: those of the pretrained `weights`, or `imagenet`'s, as the papers have it.
    """

    backbone: str = "none"
    weights: str = "pretrained"
    size: int = Field(256, ge=32, le=2048)
    normalisation: Literal["weights", "imagenet"] = "weights"

    def other(self, backbone: str, weights: str = "pretrained") -> "NetworkSettings":
        """Returns the settings of a further pretrained network of the same method. It is random if this one is."""
        weights = "random" if self.weights == "random" else weights
        return NetworkSettings(backbone=backbone, weights=weights, size=self.size, normalisation=self.normalisation)


@dataclass(frozen=True)
class Task:
    """The facts about a run that a network's constructor needs.

    Attributes:
        shots: K, the supports in an episode: the stage's while it trains, and the protocol's when it is scored.
        base_classes: How many classes it is trained on.
    """

    shots: int
    base_classes: int


class Encoder(nn.Module, ABC):
    """A pretrained part of a network. It is built with random weights; a checkpoint or `load_pretrained` follows."""

    @abstractmethod
    def load_pretrained(self) -> None:
        """Loads the weights that the settings name, or raises `UserError`."""

    def files(self) -> Iterable[Path]:
        """Returns the files that decide its weights, beyond those that a setting names. They identify a plug-in."""
        return ()


class Network(nn.Module, ABC):
    """A module with settings and an input frame. Its constructor loads no weights.

    Attributes:
        Settings: The record class of its settings.
        version: Identifies what a built-in network computes, so that checkpoints and results outlive edits to its code.
            Each declares its own, from 1, and raises it when its scores or losses change; `tests/methods` holds it to
            its stored outputs. A plug-in needs none, as it is identified by its files.
    """

    Settings: ClassVar[Any] = NetworkSettings
    version: ClassVar[int] = 0

    def __init__(self, settings: Any, task: Task) -> None:
        super().__init__()
        self.settings = settings
        self.task = task

    @property
    def frame(self) -> Frame:
        """How images are resized for this network."""
        return Frame(self.settings.size)

    @staticmethod
    def inner_products(rows: Tensor, others: Tensor) -> Tensor:
        """Returns `rows @ others.mT`, which the harness makes faster on some CPUs.

        That is `(…, n, m)` from `(…, n, C)` and `(m, C)`, or `(N, n, m)` from `(N, n, C)` and `(N, m, C)`.
        """
        return rows @ others.mT

    def optimiser(self, stage: Stage) -> Optimizer | None:
        """Returns its own optimiser, or None for the stage's. The schedule scales each group's initial rate."""
        return None

    def learning_rate(self, stage: Stage, step: int, steps: int) -> float:
        """Returns the rate at `step`, counted from 0, of a parameter group whose initial rate is `stage.lr`."""
        return stage.rate(step, steps)

    def augment(
        self, pixels: np.ndarray, labels: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a random view of a training image, where the stage has `augment="own"`.

        It runs in the loading processes, so it must not use the device, and it draws only from `random`.

        Args:
            pixels: `(H, W, 3)` uint8 at the original size.
            labels: `(H, W)` integers, of which 255 is ignored.
            random: Seeded for this image in this step.

        Returns:
            The pixels and labels at any one size. The harness then fits them to the frame.
        """
        raise UserError(f"train.augment=own needs an `augment` method, which {type(self).__name__} lacks.")

    def encoders(self) -> Iterator[Encoder]:
        """Returns its submodules that have pretrained weights."""
        return (module for module in self.modules() if isinstance(module, Encoder))


class Segmenter(Network):
    """A plain multi-class network that a stage of a recipe trains on the base classes, such as BAM's PSPNet."""

    @abstractmethod
    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Returns the named scalar loss terms. Training minimises their sum.

        Args:
            images: `(N, 3, H, W)` float32 RGB in [0, 1], in the frame.
            labels: `(N, H, W)` int64 in the frame; 0 background, 1… the base classes in order, 255 ignored.
        """
