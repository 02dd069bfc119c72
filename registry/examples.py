"""Pictures of a few of a result's episodes, from which figures are drawn without the data or the model."""

import base64
import io
from pathlib import Path

import numpy as np

from registry.metrics import Counts
from registry.records import Record
from registry.storage import Stored

SHARED = 6
EXTREMES = 3


class Example(Record):
    """One episode. Each picture is a small image file in base64, and masks hold 1 for the target.

    Attributes:
        support: The first support.
        support_mask: Its label, as the method got it.
        query: The query.
        truth: Its label.
        found: The prediction.
        activations: The maps that the method returns under that name, each scaled to its own range.
    """

    support: str
    support_mask: str
    query: str
    truth: str
    found: str
    activations: tuple[str, ...] = ()


class Examples(Stored):
    """Some episodes by their place in the result's list."""

    episodes: dict[int, Example]


def examples_path(out: Path, identity: str) -> Path:
    """Where the examples of a result lie."""
    return out / "examples" / f"{identity}.json"


def shared_places(counts: tuple[Counts, ...]) -> list[int]:
    """The first episode of each of the first classes to come up. Every method has the same, and none is picked."""
    firsts: dict[int, int] = {}
    for place, row in enumerate(counts):
        firsts.setdefault(row.class_id, place)
    return list(firsts.values())[:SHARED]


def extreme_places(counts: tuple[Counts, ...]) -> tuple[list[int], list[int]]:
    """The best episodes by IoU, then the worst. Among equals, those with more target pixels come first."""
    areas = [row.true_positive + row.false_negative for row in counts]
    best, worst = (
        sorted(range(len(counts)), key=lambda place: (sign * counts[place].iou, -areas[place]))[:EXTREMES]
        for sign in (-1, 1)
    )
    return best, worst


def pack(pixels: np.ndarray) -> str:
    """A uint8 array as text: lossy if it has colours, and exact if it has one channel."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG" if pixels.ndim == 3 else "PNG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


def unpack(text: str) -> np.ndarray:
    """The inverse of `pack`."""
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))
