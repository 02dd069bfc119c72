"""iSAID-5i, in the layout of the SDM and DMNet releases or of R2Net's."""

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
from protocols.data.splits import Split, count_classes
from registry import BENCHMARKS, IGNORE, UserError
from registry.errors import NoData

MASK_SUFFIX = "_instance_color_RGB"

# In id order from 1: the name, the colour in iSAID's masks, and the validation tiles with at least 2,048 pixels of it
# in DMNet's lists and in R2Net's.
TABLE = (
    ("ship", (0, 0, 63), 1392, 766),
    ("storage tank", (0, 63, 63), 269, 238),
    ("baseball diamond", (0, 63, 0), 221, 186),
    ("tennis court", (0, 63, 127), 767, 403),
    ("basketball court", (0, 63, 191), 160, 109),
    ("ground track field", (0, 63, 255), 517, 270),
    ("bridge", (0, 127, 63), 91, 156),
    ("large vehicle", (0, 127, 127), 789, 726),
    ("small vehicle", (0, 0, 127), 781, 1658),
    ("helicopter", (0, 0, 191), 6, 37),
    ("swimming pool", (0, 0, 255), 45, 105),
    ("roundabout", (0, 191, 127), 45, 72),
    ("soccer ball field", (0, 127, 191), 682, 302),
    ("plane", (0, 127, 255), 990, 844),
    ("harbor", (0, 100, 155), 1361, 1125),
)
CLASSES = {label: row[0] for label, row in enumerate(TABLE, 1)}
COLOURS = {(0, 0, 0): 0} | {row[1]: label for label, row in enumerate(TABLE, 1)}
LAYOUTS = (("{}/images", "{}/semantic_png"), ("img_dir/{}", "ann_dir/{}"))

HOW_TO_GET = (
    "Download iSAID from https://captain-whu.github.io/iSAID and cut it with `fssbench prepare isaid --from FOLDER`, "
    "or take the tiles that https://github.com/caoql98/SDM links. Pass the folder that holds train/ and val/ as "
    "--data, or set FSSBENCH_DATA. To try fssbench without any data, use --protocol demo-1shot."
)


@BENCHMARKS.register("isaid")
class ISaid(Benchmark):
    """iSAID-5i: aerial tiles, 15 classes in three folds."""

    title = "iSAID-5i"
    classes = CLASSES
    colours = COLOURS
    folds = divide(list(CLASSES), 3)
    rules = Rules(novel_images="remove")
    known = ExpectedCounts(18_076, 6363, {label: row[2] for label, row in enumerate(TABLE, 1)})
    prepared_as = "isaid"
    stride, tile_area, revision = 206, 2048, 0  # a tile is kept if some class has `tile_area` pixels in it

    def split(self, data: Path, part: Part) -> Split:
        name = "val" if part == "test" else "train"
        for root in roots(data, self.name):
            for layout in LAYOUTS:
                images, masks = (root / folder.format(name) for folder in layout)
                if images.is_dir() and masks.is_dir():
                    tiles = by_stem(image_files(images)), by_stem(image_files(masks), MASK_SUFFIX)
                    if not (files := paired(*tiles, skip=self.rules.unpaired == "skip")):
                        raise UserError(f"{images} holds no images. {HOW_TO_GET}")
                    return Split("isaid", images, files, CLASSES, COLOURS)
        raise NoData(
            f"No iSAID tiles in {data} or {data / self.name}: expected {name}/images and {name}/semantic_png, or "
            f"img_dir/{name} and ann_dir/{name}. {HOW_TO_GET}"
        )

    def scenes(self, names: Collection[str]) -> dict[str, str]:
        return {name: name.partition("_")[0] for name in names}

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        tasks = []
        for part in ("train", "val"):
            folder = locate(roots(raw, "isaid"), part, part.title())
            files = {file.name: file for file in image_files(folder, deep=True).values()} if folder else {}
            masks = {name: file for name, file in files.items() if file.stem.endswith(MASK_SUFFIX)}
            masks = by_stem(masks, MASK_SUFFIX)
            images = by_stem({name: file for name, file in files.items() if "_instance_" not in name})
            for scene, pair in paired(images, masks, skip=skip, option=SKIP_FLAG).items():
                tasks.append(PrepareTask(f"{part}/{scene}", pair, partial(self._cut, pair, part, scene), self.revision))
        if not tasks:
            raise UserError(
                f"No iSAID scenes in {raw}: expected P0000.png and P0000{MASK_SUFFIX}.png anywhere under train/ and "
                "val/. Download them from https://captain-whu.github.io/iSAID, and unpack the archives there."
            )
        return tasks

    def _cut(self, files: tuple[Path, Path], part: str, scene: str, out: Path) -> Iterator[Path]:
        pixels, side = read_image(files[0], scene=True), self.size
        labels = LabelMap.of(list(CLASSES), COLOURS).labels(decode(files[1], scene=True), files[1])
        check_sizes(files, pixels.shape, labels.shape)
        images, masks = (out / folder.format(part) for folder in LAYOUTS[0])
        for top, left in product(*(tile_origins(length, side, self.stride) for length in labels.shape)):
            window = np.s_[top : top + side, left : left + side]
            if max(count_classes(labels[window], CLASSES, files[1]).values(), default=0) >= self.tile_area:
                tile = f"{scene}_{top}_{top + side}_{left}_{left + side}"
                padding = [(0, side - length) for length in labels[window].shape]
                yield write_image(images / f"{tile}.png", np.pad(pixels[window], [*padding, (0, 0)]))
                padded = np.pad(labels[window], padding, constant_values=IGNORE)
                yield write_image(masks / f"{tile}{MASK_SUFFIX}.png", padded)


@BENCHMARKS.register("isaid512")
class ISaid512(ISaid):
    """iSAID-5i as R2Net tiles it, at 512 pixels. Its scores do not compare with those on 256-pixel tiles."""

    title = "iSAID-5i (512-pixel tiles)"
    known = ExpectedCounts(22_972, 7581, {label: row[3] for label, row in enumerate(TABLE, 1)})
    size = 512
    prepared_as = "isaid512"
    stride, tile_area, revision = 512, 1, 1
