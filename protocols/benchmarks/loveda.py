"""LoveDA, in DMNet's tiles and folds."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from protocols.benchmark import Benchmark, ExpectedCounts, Part, Rules, divide
from protocols.data.images import read_image, write_image
from protocols.data.label_map import LabelMap
from protocols.data.layout import by_stem, image_files, locate, paired, roots
from protocols.data.masks import decode
from protocols.data.preparation import SKIP_FLAG, PrepareTask, check_sizes, tile_origins
from protocols.data.splits import Split
from registry import BENCHMARKS, IGNORE, UserError
from registry.errors import NoData

# In id order from 1: the name, and the validation tiles with at least 2,048 pixels of it in DMNet's lists.
TABLE = (("building", 5454), ("road", 6640), ("water", 7794), ("barren", 3633), ("forest", 6849), ("agriculture", 8981))
CLASSES = {label: name for label, (name, _) in enumerate(TABLE, 1)}
PUBLISHED = LabelMap({0: IGNORE, 1: 0} | {label + 1: label for label in CLASSES}, indexed=True)
"""The publisher's masks hold 0 for no data and 1 for the background."""
IMAGES, MASKS = "{}/images_crop", "{}/masks_crop"
TILE, STRIDE = 512, 256
HOW_TO_GET = "Download Train.zip and Val.zip (https://github.com/Junjue-Wang/LoveDA), and unpack them"


@BENCHMARKS.register("loveda")
class LoveDa(Benchmark):
    """LoveDA as DMNet divides it: urban and rural tiles, six land covers in three folds."""

    title = "LoveDA"
    classes = CLASSES
    folds = divide(list(CLASSES), 3)
    rules = Rules(novel_images="remove")
    known = ExpectedCounts(22_698, 15_021, {label: count for label, (_, count) in enumerate(TABLE, 1)})
    size = 473
    prepared_as = "loveda"

    def split(self, data: Path, part: Part) -> Split:
        name = "val" if part == "test" else "train"
        for root in roots(data, "loveda"):
            images, masks = root / IMAGES.format(name), root / MASKS.format(name)
            if images.is_dir() and masks.is_dir():
                tiles = by_stem(image_files(images)), by_stem(image_files(masks))
                if files := paired(*tiles, skip=self.rules.unpaired == "skip"):
                    return Split("loveda", images, files, CLASSES, self.colours)
        raise NoData(
            f"No LoveDA tiles in {data}: expected loveda/{IMAGES.format(name)} and loveda/{MASKS.format(name)}. "
            f"{HOW_TO_GET}, then cut them with `fssbench prepare loveda --from FOLDER`."
        )

    def scenes(self, names: Collection[str]) -> dict[str, str]:
        return {name: name.partition("_")[0] for name in names}

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        tasks = []
        for part in ("train", "val"):
            folder = locate(roots(raw, "loveda", "2021loveda"), part.title(), part)
            files = image_files(folder, deep=True).values() if folder else ()
            images, masks = (
                by_stem({file.name: file for file in files if file.parent.name == kind})
                for kind in ("images_png", "masks_png")
            )
            for scene, pair in paired(images, masks, skip=skip, option=SKIP_FLAG).items():
                tasks.append(PrepareTask(f"{part}/{scene}", pair, partial(_cut_scene, pair, part, scene)))
        if not tasks:
            raise UserError(
                f"No LoveDA scenes in {raw}: expected Train/Urban/images_png and masks_png, and likewise for Val and "
                f"Rural. {HOW_TO_GET} there."
            )
        return tasks


def _cut_scene(files: tuple[Path, Path], part: str, scene: str, out: Path) -> Iterator[Path]:
    pixels, labels = read_image(files[0]), PUBLISHED.labels(decode(files[1]), files[1])
    check_sizes(files, pixels.shape, labels.shape)
    for top, left in product(*(tile_origins(length, TILE, STRIDE) for length in labels.shape)):
        window = np.s_[top : top + TILE, left : left + TILE]
        for folder, array in ((IMAGES, pixels), (MASKS, labels)):
            yield write_image(out / folder.format(part) / f"{scene}_{top}_{left}.png", array[window])
