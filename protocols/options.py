"""The options of `run`, besides the methods and the protocols."""

import os
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator

from registry.errors import UserError, unknown
from registry.records import Record

MAX_EPISODES = 1_000_000
REPEATS = 20
"""The number of episodes that a profile times by default."""
EPISODE_OPTIONS = ("data", "folds", "seeds", "episodes", "settings")
"""The options that decide a protocol's test episodes."""


class Options(Record):
    """The options of `run`. Each field's description is the help of its command-line flag."""

    data: Path = Field(
        default_factory=lambda: Path(os.environ.get("FSSBENCH_DATA") or "data"),
        description="a data set's folder, or one that holds data sets by name (default: $FSSBENCH_DATA, else data)",
    )
    out: Path = Field(Path("runs"), description="where checkpoints, results and tables go")
    folds: tuple[NonNegativeInt, ...] = Field((), description="the folds to run (default: all)")
    seeds: tuple[NonNegativeInt, ...] = Field((0,), min_length=1, description="draws of test episodes")
    train_seeds: tuple[NonNegativeInt, ...] = Field((0,), min_length=1, description="trainings of each fold")
    episodes: int | None = Field(
        None, ge=1, le=MAX_EPISODES, description="test episodes for each fold and seed (default: the benchmark's)"
    )
    name: str | None = Field(
        None, max_length=200, description="what to call this run in tables, in ls and for --checkpoint"
    )
    recipe: str | None = Field(None, description="paper or quick (default: paper, but quick on the demo)")
    backbone: str | None = Field(None, description="a timm model name, in place of the recipe's")
    settings: dict[str, Any] = Field(
        {}, description="a method's setting (agents=3), a recipe's (train.lr=1e-4) or a rule (protocol.min_area=1)"
    )
    checkpoint: str | None = Field(
        None, description="score this named run or this file, and do not train; a path may hold {method} and {fold}"
    )
    validation: bool = Field(
        False, description="hold a third of the base classes out and score on them, without opening the test split"
    )
    changed_code: Literal["stop", "retrain", "reuse"] = Field(
        "stop", description="what to do with weights that were trained before the method's code changed"
    )
    precision: Literal["fp32", "tf32", "bf16"] = Field(
        "fp32", description="of the evaluation; tf32 differs from fp32 on a GPU only. See train.precision for training"
    )
    device: str = Field("auto", description="cpu, cuda or cuda:N; auto takes a GPU if there is one")
    batch_size: int | None = Field(
        None, ge=1, le=4096, description="episodes in an evaluation batch (default: up to 8, or what fits a GPU)"
    )
    workers: int = Field(
        default_factory=lambda: min(8, os.cpu_count() or 1),
        ge=0,
        le=256,
        description="threads, or processes in training on a GPU, that load images (default: the cores, up to 8)",
    )
    cache_mb: NonNegativeInt | None = Field(
        None, description="MiB for cached features; 0 for none (default: 3072, or a quarter of a GPU's free memory)"
    )
    disk_cache_gb: NonNegativeInt | None = Field(
        None, description="disk for frozen training features, in GiB (default: 64 on a CPU, 0 on a GPU)"
    )
    log: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = Field(
        (), description="also send the training curves to these services"
    )
    save_masks: Path | None = Field(None, description="also write each episode's predicted mask under this folder")
    report: bool = Field(False, description="also save example episodes, and write the figures and report.html")
    intervals: bool = Field(False, description="show 95 percent intervals in the tables")
    published: bool = Field(False, description="quote the published scores in the tables")

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("name")
    @classmethod
    def _one_line(cls, name: str | None) -> str | None:
        return name and unicodedata.normalize("NFC", " ".join(name.split()))

    @property
    def overrides(self) -> dict[str, Any]:
        """The `--set` settings, with `--backbone` among them."""
        if self.backbone is None:
            return dict(self.settings)
        if self.settings.get("backbone", self.backbone) != self.backbone:
            raise UserError("--backbone and --set backbone=… disagree. Give one of them.")
        return self.settings | {"backbone": self.backbone}

    @classmethod
    def among(cls, names: Collection[str], values: Mapping[str, Any]) -> Self:
        """Parses the keywords of a command that takes only some of the options."""
        for name in values:
            if name not in names:
                raise unknown("option", name, names)
        return cls.parse(values)
