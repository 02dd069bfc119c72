"""The one form that all annotation formats take, which is COCO's: polygons and run-length masks.

Vertices are truncated, and each polygon is filled by OpenCV, outline included. The COCO benchmark follows FPTrans's
rule, the only one that is published in full: a later annotation covers an earlier one. In a user's files, every class
keeps all its pixels, so classes may overlap.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from protocols.data.images import MAX_PIXELS, MAX_SCENE_PIXELS
from registry import IGNORE, UserError
from registry.errors import cause_of

MAX_COORDINATE = 10**6
Outline = tuple[bytes, ...] | dict[str, Any]
"""Polygons as the bytes of int32 x, y pairs, or else a run-length code."""


class NoOutline(Exception):
    """A shape that has no area to draw. The message goes on from its name, and ends with the remedy."""


class Shape(NamedTuple):
    """An annotation.

    Attributes:
        id: What messages call it.
        category: The name of its class.
        outline: What it covers.
        fault: Why it cannot be drawn, if it cannot.
        erases: If it is no class's, the label that it paints over all earlier shapes: 0 or `IGNORE`.
    """

    id: Any
    category: Any
    outline: Outline
    fault: str = ""
    erases: int | None = None


class Picture(NamedTuple):
    """An image's size, and its shapes in file order.

    Attributes:
        file: The file that holds the shapes.
        name: The image's name.
    """

    file: Path
    name: str
    height: int
    width: int
    shapes: list[Shape]

    @property
    def categories(self) -> list[str]:
        """The classes that have a shape, in file order."""
        return list(dict.fromkeys(shape.category for shape in self.shapes if shape.erases is None))

    def draw(self, ids: Mapping[str, int], *, published: bool = False, scene: bool = False) -> np.ndarray:
        """Returns `(H, W)` uint16 labels.

        Args:
            ids: The label of each category. Other categories are background.
            published: Whether every shape covers those before it, as in the COCO benchmark.
            scene: Whether the size limit for scenes applies, and not that for tiles.
        """
        if not 0 < self.height * self.width <= (limit := MAX_SCENE_PIXELS if scene else MAX_PIXELS) or self.height < 0:
            raise UserError(
                f"{self.file} gives {self.name} as {self.width}×{self.height}, but images may have from 1 to "
                f"{limit:,} pixels. Correct the size, or cut the image into tiles."
            )
        labels = np.zeros((self.height, self.width), np.uint16)
        for shape in self.shapes if published else self._stacked(ids):
            label = ids.get(shape.category, 0) if shape.erases is None else shape.erases
            if shape.fault and (label or shape.erases is not None):
                way_round = ", or leave that category out of the classes" if label not in (0, IGNORE) else ""
                raise UserError(
                    f"{self.file}: {shape.id}, a '{shape.category}' in {self.name}, {shape.fault}{way_round}."
                )
            if isinstance(shape.outline, dict):
                labels[self._decode(shape.outline)] = label
            else:
                for polygon in shape.outline:
                    cv2.fillPoly(labels, [vertices(polygon)], label)
        return labels

    def _stacked(self, ids: Mapping[str, int]) -> list[Shape]:
        """Returns the shapes to draw: classes that are left out erase nothing, and small shapes lie on large ones."""
        shapes = [shape for shape in self.shapes if shape.category in ids or shape.erases is not None]
        if len(set(ids.values())) < 2:  # an episode draws one class, and then the order does not matter
            return shapes
        layers = accumulate(int(shape.erases is not None) for shape in shapes)
        keys = [(layer, shape.erases is None, -self._area(shape)) for layer, shape in zip(layers, shapes, strict=True)]
        return [shapes[number] for number in sorted(range(len(shapes)), key=keys.__getitem__)]

    def _area(self, shape: Shape) -> float:
        if isinstance(shape.outline, dict):
            return float(self._decode(shape.outline).sum())
        return sum(cv2.contourArea(vertices(polygon)) for polygon in shape.outline)

    def _decode(self, code: dict[str, Any]) -> np.ndarray:
        from pycocotools import mask

        height, width = self.height, self.width
        try:
            counts = code["counts"] if isinstance(code["counts"], list) else _run_lengths(code["counts"])
            if list(code["size"]) != [height, width] or sum(counts) != height * width or min(counts) < 0:
                raise ValueError  # pycocotools would leave the rest of the mask as it found the memory
            return mask.decode(mask.frPyObjects(code | {"counts": counts}, height, width)).astype(bool)
        except (KeyError, ValueError, TypeError, OverflowError):
            raise UserError(
                f"{self.file} has a run-length mask that does not fit {self.name}. Export it again."
            ) from None


def traced(trace: Callable[..., Outline], *arguments: Any) -> tuple[Outline, str]:
    """Returns the outline that `trace` makes, and its fault. A fault matters only once the shape's class is drawn."""
    try:
        return trace(*arguments), ""
    except NoOutline as error:
        return (), str(error)
    except (ValueError, TypeError, OverflowError, LookupError, OSError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
        return (), f"has a malformed polygon ({cause}). Correct or remove it"


def packed(polygon: Any, *, strict: bool = True) -> bytes:
    """Returns a polygon's x, y pairs as bytes. If `strict`, it needs three points, in pixels."""
    numbers = np.array(polygon, float).ravel()
    if strict and len(numbers) < 6:  # COCO itself has a few of these
        raise ValueError("it has fewer than three points")
    if not (largest := np.abs(numbers).max()) <= MAX_COORDINATE:
        raise ValueError("a coordinate is null, or far outside any image")
    if len(numbers) % 2:
        raise ValueError("it has an odd number of coordinates")
    if strict and largest < 1.5:
        raise ValueError("its coordinates run from 0 to 1, and are not pixels")
    return numbers.astype(np.int32).tobytes()


def vertices(polygon: bytes) -> np.ndarray:
    """Undoes `packed`: returns `(N, 2)` int32 x, y pairs."""
    return np.frombuffer(polygon, np.int32).reshape(-1, 2)


def rectangle(left: float, top: float, right: float, bottom: float) -> Outline:
    """Returns the rectangle with those corner pixels."""
    return (packed([left, top, right, top, right, bottom, left, bottom]),)


def ellipse(x: float, y: float, across: float, down: float, turn: float = 0) -> Outline:
    """Returns the ellipse with that centre and those radii, turned clockwise by `turn` radians."""
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    points = (across * np.cos(angles) + 1j * down * np.sin(angles)) * np.exp(1j * turn) + complex(x, y)
    return (packed(np.column_stack([points.real, points.imag]).round(6)),)


def stroke(points: Any, lines: int | str | None) -> Outline:
    """Returns a line or a point that is `lines` pixels wide, or with `fill` the polygon that the line bounds."""
    if lines == "fill":
        return (packed(points),)
    ends, radius = [complex(x, y) for x, y in points], (line_width(lines) - 1) / 2  # the outline adds a pixel
    if len(set(ends)) == 1:
        return ellipse(ends[0].real, ends[0].imag, radius + 0.5, radius + 0.5)
    sides = [(a, b, 1j * radius * (b - a) / abs(b - a)) for a, b in pairwise(ends) if a != b]
    quads = (np.array([a + side, b + side, b - side, a - side]) for a, b, side in sides)
    return tuple(packed(np.column_stack([quad.real, quad.imag]) + 0.5) for quad in quads)


def line_width(lines: int | str | None) -> int:
    """Returns the width that the user gave to lines and points, which have none of their own."""
    if not isinstance(lines, int):
        raise NoOutline(
            "is a line or a point. Give 'lines: fill' if lines are the outlines of objects, or a width in pixels, such "
            "as 'lines: 10' (for predict, --lines)"
        )
    return lines


def encoded(mask: np.ndarray) -> Outline:
    """Returns the run-length code of an `(H, W)` uint8 mask of 0 and 1."""
    from pycocotools.mask import encode

    code = encode(np.asfortranarray(mask))
    return code | {"counts": code["counts"].decode()}


def _run_lengths(text: str) -> list[int]:
    """Unpacks COCO's compressed runs: signed numbers, five bits to a letter, each less the run two before it."""
    lengths, number, bits = list[int](), 0, 0
    for letter in (ord(character) - 48 for character in text):
        number, bits = number | (letter & 31) << bits, bits + 5
        if not letter & 32:
            lengths.append(number - (bool(letter & 16) << bits) + (lengths[-2] if len(lengths) > 2 else 0))
            number = bits = 0
    return lengths
