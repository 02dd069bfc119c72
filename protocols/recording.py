"""Writes a result with its episode list, whoever made the predictions. Nothing here imports torch."""

import importlib.metadata
import platform
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from protocols.folds import Fold
from registry.episodes import EpisodeList
from registry.metrics import Counts, score
from registry.results import ModelFacts, Provenance, Result
from registry.storage import slug

LIBRARIES = ("fssbench", "torch", "timm", "numpy", "pillow", "scikit-image", "opencv-python-headless")


def result_path(out: Path, method: str, fold: Fold, episodes: EpisodeList, identity: str) -> Path:
    """Where the result of that identity lies."""
    name = f"{slug(fold.protocol.name)}-fold{fold.number}-seed{episodes.seed}-{identity}.json"
    return out / "results" / slug(method) / name


def save_result(
    out: Path,
    identity: str,
    model: ModelFacts,
    fold: Fold,
    episodes: EpisodeList,
    made: Provenance,
    counts: Sequence[Counts],
    similarity: float | None = None,
) -> None:
    """Scores the counts, and writes them into the output folder."""
    episodes.save(out / "episodes" / episodes.file_name)
    Result(
        identity=identity,
        model=model,
        protocol=fold.facts(episodes),
        provenance=made,
        scores=score(counts),
        similarity=similarity,
        counts=tuple(counts),
    ).save(result_path(out, model.method, fold, episodes, identity))


def provenance(
    device: str, precision: str, batch_size: int, seconds: float, short_of_unlabelled: int = 0
) -> Provenance:
    """Of a score that has just been computed."""
    return Provenance(
        created=now(),
        versions=versions(),
        device=device,
        precision=precision,
        batch_size=batch_size,
        eval_seconds=round(seconds, 3),
        short_of_unlabelled=short_of_unlabelled,
    )


def now() -> str:
    """The time in UTC."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def versions() -> dict[str, str]:
    """Of Python, fssbench and the libraries that can move a score."""
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
