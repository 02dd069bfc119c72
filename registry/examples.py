"""Pictures of a few of a result's episodes, from which figures are drawn without the data or the model."""

import base64
import io
from pathlib import Path
from typing import ClassVar

import numpy as np

from registry.metrics import Counts
from registry.records import Record
from registry.storage import Stored

SHARED = 6
EXTREMES = 3


class Example(Record):
    """The pictures of one episode. Each is a small image file in base64, and masks hold 1 for the target.

    Attributes:
        support: The first support.
        support_mask: Its label, as the method got it.
        truth: The query's label.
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
    """The pictures of some episodes, by their index in the result's list, and the method's names for its maps."""

    FORMAT: ClassVar[int] = 2  # format 1 has no names

    episodes: dict[int, Example]
    map_names: tuple[str, ...] = ()


class Selection(Stored):
    """The episodes that a user chose for a figure.

    Attributes:
        name: The end of the figure's name.
        caption: How they were chosen.
        numbers: Each one's index in its list.
        rows: For each of the figure's rows, by its label, the identity of the result that holds each episode.
    """

    name: str
    caption: str
    numbers: tuple[int, ...]
    rows: dict[str, tuple[str, ...]]


def examples_path(out: Path, identity: str) -> Path:
    """Returns the file that holds the examples of the result with this identity."""
    return out / "examples" / f"{identity}.json"


def selection_path(out: Path, table_key: str, shots: int, name: str) -> Path:
    """Returns the file that holds the selection of that name, among one table's episodes at that K."""
    return out / "selections" / f"{table_key}-{shots}shot-{name}.json"


def shared_indices(counts: tuple[Counts, ...]) -> list[int]:
    """Returns the index of the first episode of each of the first classes drawn, which is the same for all methods."""
    firsts: dict[int, int] = {}
    for index, row in enumerate(counts):
        firsts.setdefault(row.class_id, index)
    return list(firsts.values())[:SHARED]


def extreme_indices(counts: tuple[Counts, ...], *, absent: bool = False) -> tuple[list[int], list[int]]:
    """Returns the indices of the best episodes by IoU, and of the worst. Ties go to the larger target.

    With `absent`, target-free episodes are left out, as their IoU is 0 whatever was marked.
    """
    areas = [row.true_positive + row.false_negative for row in counts]
    indices = [index for index, area in enumerate(areas) if area or not absent]
    best, worst = (
        sorted(indices, key=lambda index: (sign * counts[index].iou, -areas[index]))[:EXTREMES] for sign in (-1, 1)
    )
    return best, worst


def pack(pixels: np.ndarray) -> str:
    """Returns a uint8 array as base64 text: a JPEG if it has colours, and a lossless PNG if it has one channel."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG" if pixels.ndim == 3 else "PNG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


def unpack(text: str) -> np.ndarray:
    """Returns the array that `pack` encoded."""
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))
