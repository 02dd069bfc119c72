"""PASCAL to DeepGlobe, in PATNet's layout."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from protocols.benchmark import Part
from protocols.benchmarks.pascal import FromPascal
from protocols.data.images import read_image, write_image
from protocols.data.layout import by_stem, image_files, paired, roots
from protocols.data.masks import count_values
from protocols.data.preparation import SKIP_FLAG, PrepareTask, check_sizes
from protocols.data.splits import BinarySplit, Split
from registry import BENCHMARKS, UserError

# Names and mask colours by folder number. PATNet's script swaps the first two classes, and this follows its folders.
TABLE = (
    ("agriculture", (255, 255, 0)),
    ("urban", (0, 255, 255)),
    ("rangeland", (255, 0, 255)),
    ("forest", (0, 255, 0)),
    ("water", (0, 0, 255)),
    ("barren", (255, 255, 255)),
)
CLASSES = {label: name for label, (name, _) in enumerate(TABLE, 1)}
IMAGES, MASKS = "{}/test/origin", "{}/test/groundtruth"
TILE, RAREST_SHARE = 408, 0.048


@BENCHMARKS.register("pascal2deepglobe")
class DeepGlobe(FromPascal):
    """Cross-domain: trained on all of PASCAL, tested on six land covers in DeepGlobe's satellite tiles."""

    title = "PASCAL to DeepGlobe"
    classes = CLASSES
    prepared_as = "deepglobe"

    def split(self, data: Path, part: Part) -> Split:
        for root in roots(data, "deepglobe"):
            files, class_of = {}, {}
            for label in CLASSES:
                folders = [root / folder.format(label) for folder in (IMAGES, MASKS)]
                images, masks = (by_stem(image_files(folder)) if folder.is_dir() else {} for folder in folders)
                for tile, pair in paired(images, masks, skip=self.rules.unpaired == "skip").items():
                    files[f"{label}/{tile}"], class_of[f"{label}/{tile}"] = pair, label
            if files:
                return BinarySplit("deepglobe", root, files, CLASSES, {}, class_of)
        raise UserError(
            f"No DeepGlobe tiles in {data}: expected deepglobe/{IMAGES.format(1)}. Download the land-cover training "
            "scenes (http://deepglobe.org), and cut them with `fssbench prepare deepglobe --from FOLDER`."
        )

    def scenes(self, names: Collection[str]) -> dict[str, str]:
        return {name: name.partition("/")[2].partition("_")[0] for name in names}

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        for folder in reversed(roots(raw, "deepglobe", "land-train", "train")):  # only the training set has masks
            images, masks = (
                by_stem({name: file for name, file in image_files(folder).items() if file.stem.endswith(end)}, end)
                for end in ("_sat", "_mask")
            )
            if scenes := paired(images, masks, skip=skip, option=SKIP_FLAG):
                return [PrepareTask(scene, pair, partial(_cut_scene, pair, scene)) for scene, pair in scenes.items()]
        raise UserError(
            f"No DeepGlobe scenes in {raw}: expected <id>_sat.jpg and <id>_mask.png there or in train/. Download the "
            "land-cover training set (http://deepglobe.org), and unpack it."
        )


def read_colour_bits(file: Path) -> np.ndarray:
    """Returns `(H, W)` uint8 with a bit each for a bright red, green and blue, which compression does not change."""
    bright = (read_image(file, scene=True) >= 128).view(np.uint8)
    return bright[..., 0] * 4 + bright[..., 1] * 2 + bright[..., 2]


def _cut_scene(files: tuple[Path, Path], scene: str, out: Path) -> Iterator[Path]:
    pixels, codes = read_image(files[0], scene=True), read_colour_bits(files[1])
    check_sizes(files, pixels.shape, codes.shape)
    labels = {np.dot(colour, (4, 2, 1)) // 255: label for label, (_, colour) in enumerate(TABLE, 1)}
    if count_values(codes).keys() - {0, *labels}:
        raise UserError(f"{files[1]} has the colour (255, 0, 0), which is no class's. Repair the mask.")
    for row, column in product(*(range(length // TILE) for length in codes.shape)):
        window = np.s_[row * TILE : (row + 1) * TILE, column * TILE : (column + 1) * TILE]
        areas = count_values(codes[window])
        if len(areas) > 1 and min(areas.values()) > RAREST_SHARE * TILE**2:
            for code in areas.keys() & labels.keys():
                images, masks = (out / folder.format(labels[code]) for folder in (IMAGES, MASKS))
                yield write_image(images / f"{scene}_{row}{column}.jpg", pixels[window])
                yield write_image(masks / f"{scene}_{row}{column}.png", (codes[window] == code) * np.uint8(255))
