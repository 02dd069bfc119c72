"""Cuts whole scenes into the tiles of the iSAID-5i and DeepGlobe benchmarks."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from protocols.benchmarks import deepglobe, isaid
from protocols.data.images import read_image, write_image
from protocols.data.label_map import LabelMap
from protocols.data.layout import by_stem, image_files, locate, paired, roots
from protocols.data.masks import count_values, decode
from protocols.data.preparation import Piece
from protocols.data.splits import count_classes, size_misfit
from registry import IGNORE, UserError

SKIP_FLAG = "--skip-unpaired"
ISAID_TILES = {"isaid": (256, 206, 2048), "isaid512": (512, 512, 1)}
"""Each release's tile side and stride, and the pixels that a tile needs of some class."""
REVISIONS = {"isaid": 0, "isaid512": 1}
DEEPGLOBE_TILE, DEEPGLOBE_RAREST = 408, 0.048


def origins(length: int, tile: int, stride: int) -> list[int]:
    """Where tiles start along a side: at multiples of the stride, and flush with the end rather than past it."""
    return sorted({max(0, min(start, length - tile)) for start in range(0, length, stride)})


def isaid_pieces(name: str, raw: Path, *, skip: bool) -> list[Piece]:
    """A piece for each scene, wherever it and its colour mask lie under `train` and `val`."""
    pieces, places = [], roots(raw, "isaid")
    for part in ("train", "val"):
        folder = locate(places, part, part.title())
        files = {file.name: file for file in image_files(folder, deep=True).values()} if folder else {}
        masks = {key: file for key, file in files.items() if file.stem.endswith(isaid.MASK_SUFFIX)}
        images = {key: file for key, file in files.items() if "_instance_" not in key}
        scenes = paired(by_stem(images), by_stem(masks, isaid.MASK_SUFFIX), skip=skip, option=SKIP_FLAG)
        pieces += [
            Piece(f"{part}/{scene}", pair, partial(_cut_isaid, pair, part, scene, *ISAID_TILES[name]), REVISIONS[name])
            for scene, pair in scenes.items()
        ]
    if not pieces:
        raise UserError(
            f"No iSAID scenes in {raw}: expected P0000.png and P0000{isaid.MASK_SUFFIX}.png anywhere under train/ and "
            "val/. Download them from https://captain-whu.github.io/iSAID, and unpack the archives there."
        )
    return pieces


def deepglobe_pieces(name: str, raw: Path, *, skip: bool) -> list[Piece]:
    """A piece for each scene of the land-cover training set, the only one that has masks."""
    for folder in reversed(roots(raw, "deepglobe", "land-train", "train")):
        files = image_files(folder)
        images, masks = (
            by_stem({key: file for key, file in files.items() if file.stem.endswith(tail)}, tail)
            for tail in ("_sat", "_mask")
        )
        if scenes := paired(images, masks, skip=skip, option=SKIP_FLAG):
            return [Piece(scene, pair, partial(_cut_deepglobe, pair, scene)) for scene, pair in scenes.items()]
    raise UserError(
        f"No DeepGlobe scenes in {raw}: expected <id>_sat.jpg and <id>_mask.png there or in train/. Download the "
        "land-cover training set (http://deepglobe.org), and unpack it."
    )


def _check_sizes(files: tuple[Path, Path], pixels: np.ndarray, labels: np.ndarray) -> None:
    if misfit := size_misfit(files, pixels.shape, labels.shape):
        raise UserError(f"{misfit}. Replace the one that is wrong.")


def _cut_isaid(
    files: tuple[Path, Path], part: str, scene: str, side: int, stride: int, min_area: int, to: Path
) -> Iterator[Path]:
    pixels = read_image(files[0], scene=True)
    labels = LabelMap.of(list(isaid.CLASSES), isaid.COLOURS).labels(decode(files[1], scene=True), files[1])
    _check_sizes(files, pixels, labels)
    images, masks = (to / folder.format(part) for folder in isaid.LAYOUTS[0])
    for top, left in product(*(origins(length, side, stride) for length in labels.shape)):
        window = np.s_[top : top + side, left : left + side]
        if max(count_classes(labels[window], isaid.CLASSES, files[1]).values(), default=0) >= min_area:
            tile = f"{scene}_{top}_{top + side}_{left}_{left + side}"
            short = [(0, side - length) for length in labels[window].shape]
            yield write_image(images / f"{tile}.png", np.pad(pixels[window], [*short, (0, 0)]))
            padded = np.pad(labels[window].astype(np.uint8), short, constant_values=IGNORE)
            yield write_image(masks / f"{tile}{isaid.MASK_SUFFIX}.png", padded)


def _cut_deepglobe(files: tuple[Path, Path], scene: str, to: Path) -> Iterator[Path]:
    pixels, painted = (read_image(file, scene=True) for file in files)
    bright = (painted >= 128).view(np.uint8)  # the organisers' rule, as the masks are slightly compressed
    codes = bright[..., 0] * 4 + bright[..., 1] * 2 + bright[..., 2]
    _check_sizes(files, pixels, codes)
    labels = {np.dot(colour, (4, 2, 1)) // 255: label for label, (_, colour) in enumerate(deepglobe.TABLE, 1)}
    if count_values(codes).keys() - {0, *labels}:
        raise UserError(f"{files[1]} has the colour (255, 0, 0), which is no class's. Repair the mask.")
    side = DEEPGLOBE_TILE
    for row, column in product(*(range(length // side) for length in codes.shape)):
        window = np.s_[row * side : (row + 1) * side, column * side : (column + 1) * side]
        areas = count_values(codes[window])
        if len(areas) > 1 and min(areas.values()) > DEEPGLOBE_RAREST * side**2:
            for code in areas.keys() & labels.keys():
                images, masks = (to / folder.format(labels[code]) for folder in (deepglobe.IMAGES, deepglobe.MASKS))
                yield write_image(images / f"{scene}_{row}{column}.jpg", pixels[window])
                yield write_image(masks / f"{scene}_{row}{column}.png", (codes[window] == code) * np.uint8(255))
