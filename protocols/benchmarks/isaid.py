"""iSAID-5i, in the layout of the SDM and DMNet releases or of R2Net's."""

from collections.abc import Collection
from pathlib import Path

from protocols.benchmark import Benchmark, Known, Part, Rules, divide
from protocols.data.layout import by_stem, image_files, paired, roots
from protocols.data.splits import Split
from registry import BENCHMARKS, UserError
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
    known = Known(18_076, 6363, {label: row[2] for label, row in enumerate(TABLE, 1)})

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


@BENCHMARKS.register("isaid512")
class ISaid512(ISaid):
    """iSAID-5i as R2Net tiles it, at 512 pixels. Its scores do not compare with those on 256-pixel tiles."""

    title = "iSAID-5i (512-pixel tiles)"
    known = Known(22_972, 7581, {label: row[3] for label, row in enumerate(TABLE, 1)})
    size = 512
