"""Draws the demo's scenes: objects seen from above, on water, fields, soil or paving, among unlabelled clutter.

Classes share colours and grounds, and each comes in several paints, sizes and angles, so that neither colour nor
context alone finds one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIDE = 128
FINE = 2 * SIDE  # scenes are drawn at this size and reduced, which smooths their edges

Colour = tuple[int, int, int]
Shape = np.ndarray  # (points, 2), for an object that spans about −1 to 1

WHITE, GREY, DARK = (225, 225, 220), (150, 150, 148), (55, 57, 62)
RED, BLUE, GREEN = (165, 80, 62), (62, 105, 160), (72, 122, 70)
SAND, CYAN, YELLOW = (196, 172, 128), (80, 180, 200), (210, 185, 70)
WATER, FIELD, SOIL, PAVING = (42, 72, 92), (88, 112, 68), (140, 120, 92), (118, 118, 116)


def box(half_length: float, half_width: float, x: float = 0, y: float = 0) -> Shape:
    """A rectangle about (x, y)."""
    return np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (half_length, half_width) + (x, y)


def disc(radius: float, x: float = 0, y: float = 0, *, stretch: float = 0, arc: float = 1) -> Shape:
    """A circle about (x, y), pulled into a stadium by `stretch`, or the first `arc` of one."""
    angles = np.linspace(0, 2 * np.pi * arc, 32)
    return np.stack([radius * np.cos(angles) + stretch * np.sign(np.cos(angles)) + x, radius * np.sin(angles) + y], 1)


def mirrored(*half: tuple[float, float]) -> Shape:
    """An outline that is symmetric about the x axis."""
    return np.array([*half, *((x, -y) for x, y in reversed(half))])


class Kind(NamedTuple):
    """A class: its usual grounds, its paints, its half-length in tenths of a scene, and its shapes for a paint."""

    name: str
    grounds: tuple[Colour, ...]
    paints: tuple[Colour, ...]
    reach: tuple[float, float]
    shapes: Callable[[Colour], list[tuple[Shape, Colour]]]


def _row(count: int, span: float) -> np.ndarray:
    return np.linspace(-span, span, count)


# fmt: off
KINDS = (
    Kind("ship", (WATER,), (WHITE, GREY, RED), (2.4, 3.6), lambda paint: [
        (mirrored((1, 0), (0.55, 0.3), (-0.9, 0.3), (-1, 0.2)), paint), (box(0.16, 0.2, -0.6), WHITE),
        *((box(0.1, 0.18, x), DARK) for x in (-0.15, 0.12, 0.39))]),
    Kind("tank", (SOIL, PAVING), (WHITE, GREY, SAND), (1.2, 2.2), lambda paint: [
        (disc(1), DARK), (disc(0.9), paint), (disc(0.14), GREY), (box(0.45, 0.03, 0.45), DARK)]),
    Kind("ball field", (FIELD, SOIL), (GREEN, FIELD), (2.0, 3.0), lambda paint: [
        (np.vstack([[(-0.8, -0.8)], disc(1.7, -0.8, -0.8, arc=0.25)]), paint),
        (np.vstack([[(-0.8, -0.8)], disc(0.9, -0.8, -0.8, arc=0.25)]), SAND), (box(0.2, 0.2, -0.45, -0.45), paint)]),
    Kind("court", (FIELD, PAVING), (BLUE, GREEN, RED), (1.8, 2.8), lambda paint: [
        (box(1, 0.52), WHITE), *((box(0.22, 0.21, x, y), paint) for x in _row(4, 0.72) for y in (-0.24, 0.24))]),
    Kind("solar farm", (SOIL, FIELD), (BLUE, DARK), (1.8, 2.8), lambda paint: [
        (box(1, 0.7), GREY), *((box(0.94, 0.09, 0, y), paint) for y in _row(5, 0.54))]),
    Kind("track", (FIELD, SOIL), (RED, BLUE, GREY), (2.2, 3.2), lambda paint: [
        (disc(0.55, stretch=0.45), paint), (disc(0.44, stretch=0.45), WHITE), (disc(0.41, stretch=0.45), paint),
        (disc(0.3, stretch=0.45), GREEN)]),
    Kind("bridge", (WATER,), (GREY, DARK, SAND), (3.5, 5.0), lambda paint: [
        (box(1, 0.17), WHITE), (box(1, 0.14), paint), *((box(0.05, 0.012, x), WHITE) for x in _row(8, 0.9))]),
    Kind("truck", (PAVING, SOIL), (WHITE, YELLOW, BLUE), (1.8, 2.6), lambda paint: [
        shape for y in _row(3, 0.52)
        for shape in ((box(0.75, 0.19, -0.2, y), paint), (box(0.17, 0.17, 0.76, y), RED))]),
    Kind("greenhouse", (FIELD, SOIL), (WHITE, CYAN), (1.8, 2.8), lambda paint: [
        (box(1, 0.6), paint), *((box(0.025, 0.6, x), GREY) for x in _row(9, 0.9)), (box(1, 0.03), GREY)]),
    Kind("helipad", (PAVING, FIELD), (DARK, GREEN, RED), (1.3, 2.2), lambda paint: [
        (box(0.9, 0.9), paint), (disc(0.78), YELLOW), (disc(0.68), paint), (box(0.3, 0.07), WHITE),
        *((box(0.07, 0.4, x), WHITE) for x in (-0.3, 0.3))]),
    Kind("pool", (PAVING, FIELD, SOIL), (CYAN, BLUE), (1.5, 2.5), lambda paint: [
        (box(1, 0.6), WHITE), (box(0.88, 0.48), paint), *((box(0.75, 0.012, 0, y), DARK) for y in _row(3, 0.26))]),
    Kind("roundabout", (FIELD, SOIL), (GREEN, SAND), (1.6, 2.6), lambda paint: [
        (disc(1), DARK), (disc(0.76), GREY), (disc(0.72), DARK), (disc(0.48), WHITE), (disc(0.42), paint)]),
    Kind("orchard", (FIELD, SOIL), (SOIL, SAND), (2.0, 3.0), lambda paint: [
        (box(1, 0.8), paint), *((disc(0.14, x, y), (40, 84, 44)) for x in _row(5, 0.78) for y in _row(4, 0.58))]),
    Kind("plane", (PAVING, SOIL), (WHITE, DARK, SAND), (2.2, 3.4), lambda paint: [
        (mirrored((1, 0), (0.8, 0.13), (0.35, 0.14), (-0.15, 1), (-0.36, 1), (-0.15, 0.14), (-0.65, 0.11),
                  (-0.85, 0.42), (-1, 0.42), (-0.95, 0)), paint), (box(0.75, 0.04), GREY)]),
    Kind("pier", (WATER,), (SAND, GREY, WHITE), (2.6, 3.8), lambda paint: [
        (box(1, 0.1), paint), *((box(0.07, 0.5, x), paint) for x in _row(4, 0.75))]),
)
# fmt: on


def scene(number: int, *, stream: int) -> tuple[np.ndarray, np.ndarray]:
    """A `(128, 128, 3)` uint8 image and its `(128, 128)` class ids. Scenes lead with each class in turn."""
    random = np.random.RandomState([stream, number])
    leading = number % len(KINDS)
    ground = _pick(random, KINDS[leading].grounds)
    image, labels = _terrain(random, ground), Image.new("L", (FINE, FINE))
    neighbours = [index for index, kind in enumerate(KINDS) if ground in kind.grounds]
    others = [neighbours[random.randint(len(neighbours))] for _ in range(random.choice([0, 0, 1, 1, 2]))]
    for index in [*others, *[leading] * random.randint(1, 3)]:
        kind = KINDS[index]
        shapes = kind.shapes(_pick(random, kind.paints))
        _place(random, image, shapes, random.uniform(*kind.reach), ImageDraw.Draw(labels), index + 1)

    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1.4))).reduce(2)).astype(float)
    light = random.uniform(0.7, 1.15) * random.uniform(0.93, 1.07, 3)
    pixels = pixels * light + random.uniform(0, 25) + random.normal(0, random.uniform(2, 6), pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8), np.asarray(labels)[::2, ::2].copy()


def _pick(random: np.random.RandomState, colours: tuple[Colour, ...]) -> Colour:
    return colours[random.randint(len(colours))]


def _terrain(random: np.random.RandomState, ground: Colour) -> Image.Image:
    shade = np.zeros((FINE, FINE))
    for cells, strength in ((3, 14), (12, 7), (64, 5)):
        noise = Image.fromarray(random.normal(0, strength, (cells, cells)).astype(np.float32))
        shade += np.asarray(noise.resize((FINE, FINE), Image.Resampling.BICUBIC))
    image = Image.fromarray((shade[..., None] + ground).clip(0, 255).astype(np.uint8))
    if ground == WATER:
        shores = [[(box(3, 0.5, 0, 1.1), _pick(random, (SOIL, PAVING, FIELD)))]] * random.randint(2)
        clutter = [(shore, 6.0) for shore in shores]
    else:
        road = [(box(3, 0.07), _pick(random, (DARK, GREY)))]
        tree = [(disc(1), (44, 78, 46)), (disc(0.6, -0.2, -0.2), (62, 100, 56))]
        roofs = [[(box(1, 0.7), _pick(random, (WHITE, GREY, RED, BLUE))), (box(1, 0.04), DARK)] for _ in range(4)]
        clutter = [(road, 6.0)] * random.randint(3) + [(tree, 0.4)] * random.randint(12)
        clutter += [(roof, random.uniform(0.5, 1.4)) for roof in roofs[: random.randint(5)]]
    for shapes, reach in clutter:
        _place(random, image, shapes, reach)
    return image


def _place(
    random: np.random.RandomState,
    image: Image.Image,
    shapes: list[tuple[Shape, Colour]],
    reach: float,
    labels: ImageDraw.ImageDraw | None = None,
    label: int = 0,
) -> None:
    """Draws an object, with its shadow, at a random place and angle."""
    angle, margin = random.uniform(0, 2 * np.pi), 0.18 if label else 0
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * reach * FINE / 10
    centre, tint = random.uniform(margin, 1 - margin, 2) * FINE, random.normal(0, 9, 3)
    outlines = [shape @ turn + centre for shape, _ in shapes]
    draw = ImageDraw.Draw(image, "RGBA")
    draw.polygon((outlines[0] + 3).ravel().tolist(), (0, 0, 0, 90))
    for outline, (_, colour) in zip(outlines, shapes, strict=True):
        draw.polygon(outline.ravel().tolist(), tuple((tint + colour).clip(0, 255).astype(int).tolist()))
        if labels is not None:
            labels.polygon(outline.ravel().tolist(), label)
