"""Writes a result with its episode list, whoever made the predictions. Nothing here imports torch."""

import importlib.metadata
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from protocols.episodes.fold import Fold
from registry import UserError
from registry.episodes import EpisodeList
from registry.invocations import Invocation, SourceFile
from registry.metrics import Counts, score
from registry.results import ModelFacts, Provenance, Result
from registry.storage import digest, file_digest, slug

SCORING_REVISION = 1
"""Part of every result's identity. Raise it with any change to the harness that moves a given model's score."""
LIBRARIES = ("fssbench", "torch", "timm", "numpy", "pillow", "scikit-image", "opencv-python-headless")


def result_path(out: Path, method: str, fold: Fold, episodes: EpisodeList, identity: str) -> Path:
    """Returns the path of the result with that identity."""
    name = f"{slug(fold.protocol.name)}-fold{fold.number}-seed{episodes.seed}-{identity}.json"
    return out / "results" / slug(method) / name


def save_result(
    out: Path,
    identity: str,
    model: ModelFacts,
    fold: Fold,
    episodes: EpisodeList,
    run_info: Provenance,
    counts: Sequence[Counts],
    similarity: float | None = None,
) -> None:
    """Computes the scores from the counts, and writes the result and its episode list into the output folder."""
    episodes.save(out / "episodes" / episodes.file_name)
    facts = fold.facts(episodes)
    Result(
        identity=identity,
        model=model,
        protocol=facts,
        provenance=run_info,
        scores=score(counts, facts.data_hash),
        similarity=similarity,
        counts=tuple(counts),
    ).save(result_path(out, model.method, fold, episodes, identity))


def save_invocation(
    out: Path, started: str, results: Sequence[Result], source: str, file_of: Callable[[Result], Path]
) -> None:
    """Records that one command asked for these results.

    Args:
        out: The output folder.
        started: When the command started.
        results: Its results, whether new or already there.
        source: Its `--checkpoint` or `--masks`, or nothing.
        file_of: Returns the checkpoint or the folder of masks that a result was scored from, if there is a source.
    """
    files = {}
    for result in results if source else ():
        path = file_of(result)
        files[result.identity] = SourceFile(
            method=result.model.method, path=relative_path(path, out), digest=_content_digest(path)
        )
    invocation = Invocation(
        started=(started,),
        results=tuple(sorted({result.identity for result in results})),
        source=source,
        location=source and relative_path(Path(source).expanduser(), out),
        files=files,
        replaced=_replaced(out, files) if source else (),
    )
    path = out / "invocations" / f"{digest(invocation.model_dump(mode='json', exclude={'started'}))}.json"
    with suppress(OSError, UserError):
        invocation = invocation.model_copy(update={"started": (*Invocation.load(path).started, started)})
    invocation.save(path)


def _replaced(out: Path, files: dict[str, SourceFile]) -> tuple[str, ...]:
    """Returns the identities of the same methods' earlier results whose files now have other content."""
    methods, digests = {file.method for file in files.values()}, defaultdict(set)
    for path in out.glob("invocations/**/*.json"):
        with suppress(OSError, UserError):  # the tables name a damaged file
            for identity, file in Invocation.load(path).files.items():
                if file.method in methods and identity not in files:
                    digests[identity, file.path].add(file.digest)
    changed, intact = set[str](), set[str]()
    for (identity, relative), known in digests.items():
        with suppress(OSError):  # a file may be cleared away once it is scored
            current = _content_digest(Path(os.path.normpath(out.absolute() / relative)))
            (intact if current in known else changed).add(identity)
    return tuple(sorted(changed - intact))


def _content_digest(path: Path) -> str:
    """Returns the digest of a file, or of the masks in a folder."""
    if masks := sorted(path.glob("*.png")):
        return digest([digest(mask.read_bytes()) for mask in masks])
    return file_digest(path)


def relative_path(path: Path, out: Path) -> str:
    """Returns the path relative to the output folder, or else absolute."""
    with suppress(ValueError):  # on another drive
        return os.path.relpath(path, out)
    return str(path.absolute())


def provenance(
    device: str, precision: str, batch_size: int, seconds: float, short_of_unlabelled: int = 0
) -> Provenance:
    """Returns the record of when, where and how a score has just been computed."""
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
    """Returns the current time in UTC, in ISO format."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def versions() -> dict[str, str]:
    """Returns the versions of Python, fssbench and the libraries that can change a score."""
    installed = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            installed[name] = importlib.metadata.version(name)
    return installed
