"""The contract between a few-shot method and the harness.

An image passes through `encode`, then through the step for its role: `as_query`, `as_support` or `as_unlabelled`.
`segment` then combines an episode's images. The harness batches the steps and caches their outputs, so in evaluation
each output row must depend on its input row alone. "In the frame" means resized to the method's input by its `frame`.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from registry.errors import UserError
from registry.network import Network, Segmenter
from registry.recipes import Recipe

Features = dict[str, Tensor]
"""Named tensors with a row for each image. Where rows differ in length, the harness pads them with zeros."""


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a CPU tensor copied to the device. Unlike a plain `to`, it does not wait for a GPU to finish its work."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Unlabelled:
    """The unlabelled images that a method wants with each episode.

    Attributes:
        count: The largest number of images that it takes.
        source: Images known to hold the episode's `class`, or any of the `split`.
        superpixels: How many SLIC superpixels to aim for in each, if it wants them. See `Method.as_unlabelled`.
    """

    count: int = 0
    source: Literal["class", "split"] = "class"
    superpixels: int = 0


@dataclass(frozen=True)
class Episodes:
    """A batch of encoded episodes. It holds nothing of the query's label.

    Attributes:
        query: From `as_query`; each tensor is `(B, …)`.
        supports: From `as_support`; each tensor is `(B, K, …)`.
        unlabelled: From `as_unlabelled`; each tensor is `(B, U, …)`, zero where an episode has fewer than U images.
            It is empty if no episode has any.
        seeds: One for each episode, the same in every run.
        classes: In training, `(B,)` int64: each episode's index among the base classes, from 1. None in evaluation.
        class_names: The name of each episode's class, for a method that `wants_class_names`.
    """

    query: Features
    supports: Features
    unlabelled: Features = field(default_factory=dict)
    seeds: tuple[int, ...] = ()
    classes: Tensor | None = None
    class_names: tuple[str, ...] = ()

    def generators(self) -> list[torch.Generator]:
        """Returns a newly seeded CPU generator for each episode, so that draws do not depend on batching or order."""
        return [torch.Generator().manual_seed(seed) for seed in self.seeds]


@dataclass(frozen=True)
class Prediction:
    """A method's output for a batch of episodes.

    Attributes:
        scores: `(B, 2, h, w)` float on any grid that spans the frame: background, then target. The larger one wins,
            after bilinear resizing.
        extras: Named `(B, …)` tensors for the method's own losses and for diagnostics. The report draws `(B, M, h, w)`
            `activations`. Given a `(B, C)` `target_vector` and the `(B, h·w, C)` `query_cells` under the scores, a
            result records how near that vector comes to the query's true prototype.
    """

    scores: Tensor
    extras: Features = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """The ground truth that a training step's losses are computed against.

    Attributes:
        masks: The queries' labels, `(B, H, W)` int64 in the frame; 0 background, 1 target, 255 ignored.
        progress: The share of the stage that is done, in [0, 1).
        weights: These episodes' rows of the method's `loss_weights`, each divided by its mean over the whole batch.
    """

    masks: Tensor
    progress: float = 0.0
    weights: Features = field(default_factory=dict)


@dataclass(frozen=True)
class Imported:
    """A checkpoint that a method's authors released, translated to our keys and settings.

    Attributes:
        state: A state dict for the method. Only `rebuilt` may be absent from it.
        settings: The settings that its shapes imply.
        base_classes: How many classes it was built for, where its shapes tell.
        rebuilt: The attribute of a frozen encoder that the file omits, and that takes its pretrained weights.
        weights_file: Describes the weights that the user must give for `rebuilt`, where timm's are not the authors'.
    """

    state: dict[str, Tensor]
    settings: dict[str, Any]
    base_classes: int | None = None
    rebuilt: str = ""
    weights_file: str = ""


class Method(Network):
    """A few-shot segmenter. Subclasses define `encode` and `segment`, and those that train `recipes` and `losses`.

    Attributes:
        title: Its name in tables; by default, the registered name.
        parts: Multi-class networks to train before the method, by the name of the stage that trains each. See `adopt`.
        frozen_encode: Whether `encode` gives the same output throughout training, so that it may be cached there too.
        adapts: Whether `segment` takes gradient steps or changes the method in evaluation. It then gets one episode at
            a time, with gradients on and torch's generators seeded, and its parameters and buffers are restored after
            each. The harness sets this for a plug-in that it sees doing so.
        wants_class_names: Whether it is told each episode's class by name. Tables mark such a method.
        wants_sizes: Whether the features of every step after `encode` also hold `size`, `(N, 2)` int64: the height and
            width of each image in the frame, without its padding.
    """

    title: ClassVar[str] = ""
    parts: ClassVar[Mapping[str, type[Segmenter]]] = {}
    frozen_encode: bool = False
    adapts: bool = False
    wants_class_names: bool = False
    wants_sizes: bool = False

    @classmethod
    def recipes(cls, benchmark: str, shots: int) -> Mapping[str, Recipe]:
        """Returns its named recipes for that benchmark and K, usually `paper` and `quick`; none if it never trains."""
        return {}

    @property
    def unlabelled(self) -> Unlabelled:
        """How many unlabelled images it takes with each episode, and from where."""
        return Unlabelled()

    @property
    def map_names(self) -> Sequence[str]:
        """What figures call each of the `activations` in its predictions. Those without a name are numbered."""
        return ()

    @abstractmethod
    def encode(self, images: Tensor) -> Features:
        """Returns the features that every role shares, of `(N, 3, H, W)` float32 RGB in [0, 1], in the frame."""

    def as_query(self, features: Features) -> Features:
        """Returns a query's features, after any work on `encode`'s output that does not depend on the episode."""
        return features

    def as_support(self, features: Features, masks: Tensor) -> Features:
        """Returns a support's features, after any work with its mask that does not depend on the episode.

        Args:
            features: From `encode`.
            masks: `(N, H, W)` uint8 in the frame; 0 background, 1 target, 255 ignored. Each has a target pixel.
        """
        return {**features, "mask": masks}

    def inspect_unlabelled(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Returns arrays made by the loading workers from an unlabelled image, `(H, W, 3)` uint8 in the frame."""
        return {}

    def as_unlabelled(self, features: Features, inspected: Features) -> Features:
        """Returns an unlabelled image's features, from the outputs of `encode` and `inspect_unlabelled`.

        If `unlabelled` asks for superpixels, `inspected` also holds `superpixels`, an `(N, H, W)` int16 map of ids in
        the frame, and `superpixel_ids`, `(N, M)`: the ids in each map, padded with 0, which no superpixel has.
        """
        return features

    @abstractmethod
    def segment(self, episodes: Episodes) -> Prediction:
        """Returns the scores of each episode's query."""

    def loss_weights(self, masks: Tensor, support_masks: Tensor) -> Features:
        """Returns the `(B, …)` weights that its losses average with, computed on the CPU by the loading workers.

        A method that returns some promises that each loss is a plain mean over episodes, of values that are multiplied
        by `Target.weights`. Its gradients then do not depend on how a batch is split, so the harness may split it.

        Args:
            masks: The queries' labels, `(B, H, W)` int64 in the frame.
            support_masks: `(B, K, H, W)` uint8 in the frame.
        """
        return {}

    def losses(self, prediction: Prediction, target: Target) -> dict[str, Tensor]:
        """Returns the named loss terms, as weighted scalars. Training minimises their sum."""
        raise UserError(f"{type(self).__name__} has a training stage but no losses. Define its `losses` method.")

    def adopt(self, name: str, part: Any) -> None:
        """Copies in the weights of a trained part. By default they go to the submodule of the same name."""
        self.get_submodule(name).load_state_dict(part.state_dict())

    @classmethod
    def import_state(cls, state: dict[str, Tensor], origin: Path, shots: int) -> Imported:
        """Returns the authors' released state dict, read from `origin`, translated for a run with K `shots`."""
        raise UserError(f"{origin} was not written by fssbench, and {cls.__name__} reads no other checkpoints.")
