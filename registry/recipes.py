"""How a method is trained: settings and a list of stages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from registry.records import Record

WATCHING = {"validate_every", "validate_on", "validate_episodes"}


class Stage(Record):
    """One training run within a recipe. Users change a field with `--set train.<field>=…`.

    Checkpoints are identified by the fields that differ from these defaults, so a default must never change.

    Attributes:
        steps: The length in optimiser steps. Give this or `epochs`.
        epochs: The length in passes over the eligible training images.
        epoch_size: Episodes in an epoch, in place of one for each eligible image.
        batch: Episodes (or images) in a step.
        micro_batch: How many of them are in memory at once; gradients accumulate over the rest. By default the harness
            chooses, for a method whose gradients do not depend on it.
        shots: K in training, for a method that is trained at one K and tested at any. By default it is the protocol's.
        crop: In a stage that trains a part, the input's side, where it is not the method's.
        optimiser: `sgd` has momentum 0.9. A network's `optimiser` method replaces it.
        lr: The learning rate that is applied, before the schedule.
        encoder_lr: The factor on `lr` for the encoder.
        weight_decay: Applied to every trained parameter.
        schedule: `poly` is (1 − t/T)^0.9, `cosine` is (1 + cos(πt/T))/2, and `step` falls at each of the `milestones`.
        milestones: The shares of the stage after which the `step` schedule multiplies the rate by `decay`.
        decay: That factor.
        warmup: The share of the steps over which the rate rises linearly.
        clip: The largest gradient norm.
        augment: The name of an augmentation in `protocols.pipeline.transforms`, or `own` for the network's `augment`.
        scale: The range of its random rescaling.
        unlabelled: The most unlabelled images in a training episode, where that is fewer than in a test episode.
        unlabelled_gradient: Whether gradients pass through unlabelled images.
        precision: `auto` is bf16 where the hardware has it, else scaled fp16 on a GPU and fp32 on a CPU.
        validate_every: The steps between two validations of an episodic stage.
        validate_on: `test` allows them on the test classes, where no base classes are `held-out`.
        validate_episodes: How many of the first episode list they take: by default 200, or all if they choose weights.
    """

    steps: NonNegativeInt | None = None
    epochs: NonNegativeInt | None = None
    epoch_size: PositiveInt | None = None
    batch: PositiveInt = 8
    micro_batch: PositiveInt | None = None
    shots: PositiveInt | None = None
    crop: int | None = Field(None, ge=32, le=2048)
    optimiser: Literal["sgd", "adam", "adamw"] = "adamw"
    lr: PositiveFloat = 1e-4
    encoder_lr: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["poly", "constant", "cosine", "step"] = "poly"
    milestones: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (1 / 3, 2 / 3)
    decay: PositiveFloat = 0.1
    warmup: float = Field(0.0, ge=0, le=1)
    clip: PositiveFloat | None = None
    augment: Literal["none", "flips", "fptrans", "pfenet", "hdmnet", "own"] = "none"
    scale: tuple[PositiveFloat, PositiveFloat] = (0.9, 1.1)
    unlabelled: NonNegativeInt | None = None
    unlabelled_gradient: bool = True
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = "auto"
    validate_every: PositiveInt | None = None
    validate_on: Literal["held-out", "test"] = "held-out"
    validate_episodes: PositiveInt | None = None

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a stage needs either train.steps or train.epochs")
        return self

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values, without those that only watch a training."""
        return self.model_dump(mode="json", exclude=WATCHING)

    def non_defaults(self) -> dict[str, Any]:
        """Returns the fields of `to_dict` that are not at their default."""
        return self.model_dump(mode="json", exclude=WATCHING, exclude_defaults=True)

    @property
    def choosing(self) -> dict[str, Any]:
        """The settings of its validation that are given, and that move the weights under `protocol.checkpoint=best`."""
        return self.model_dump(include={"validate_every", "validate_episodes"}, exclude_defaults=True)

    def changed(self, overrides: Mapping[str, Any]) -> Self:
        """Returns this stage with fields overridden. Overriding either `steps` or `epochs` clears the other."""
        cleared = {"steps": None, "epochs": None} if {"steps", "epochs"} & overrides.keys() else {}
        return self.parse({**dict(self), **cleared, **overrides}, spell="train.{}".format)

    @property
    def skipped(self) -> bool:
        """Whether the stage takes no step."""
        return not (self.steps or self.epochs)

    def epoch_steps(self, images: int) -> int:
        """Returns the number of steps in an epoch over that many eligible images. A last, partial batch is dropped."""
        return max(1, (self.epoch_size or images) // self.batch)

    def length(self, images: int) -> int:
        """Returns the number of steps in the stage, given the number of eligible images."""
        return self.steps or (self.epochs or 0) * self.epoch_steps(images)

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate at `step`, counted from 0, in a stage of `steps` steps."""
        done = step / steps
        decay = {
            "poly": (1 - done) ** 0.9,
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "step": self.decay ** sum(done >= milestone for milestone in self.milestones),
        }[self.schedule]
        return self.lr * decay * min(1.0, (step + 1) / max(1, math.ceil(self.warmup * steps)))


@dataclass(frozen=True)
class Recipe:
    """A named way to build and train a method.

    Attributes:
        settings: The method's settings that differ from its defaults.
        stages: In order. A stage named after one of the method's `parts` trains that network on plain multi-class
            labels; any other trains the method on episodes. A method that does not train has none.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    stages: Mapping[str, Stage] = field(default_factory=dict)
