"""PASCAL to SUIM, on all of its images, as ABCDFSS tests it."""

from pathlib import Path

import numpy as np

from protocols.benchmark import ExpectedCounts, Part
from protocols.benchmarks.deepglobe import read_colour_bits
from protocols.benchmarks.pascal import FromPascal
from protocols.data.downloads import release_tasks
from protocols.data.images import opened
from protocols.data.layout import by_stem, image_files, paired, roots
from protocols.data.preparation import PrepareTask
from protocols.data.splits import Split
from registry import BENCHMARKS, UserError
from registry.labels import resize_labels

# In ABCDFSS's order: the name, and which of red, green and blue are bright in its masks. Open water is black.
TABLE = (
    ("fish and vertebrates", 0b110),
    ("human divers", 0b001),
    ("plants and sea-grass", 0b010),
    ("reefs and invertebrates", 0b101),
    ("robots", 0b100),
    ("sea-floor and rocks", 0b111),
    ("wrecks and ruins", 0b011),
)
CLASSES = {label: name for label, (name, _) in enumerate(TABLE, 1)}
CODES = (0, *(code for _, code in TABLE))
FOLDERS, PARTS = ("suim", "suim-merged", "suim_merged"), ("train_val", "TEST")


class SuimSplit(Split):
    """A split whose masks are stretched to their images, as some ship at another size and ABCDFSS resizes both."""

    def describe(self, label: int) -> str:
        return f"RGB bits {CODES[label]:03b}" if label < len(CODES) else "none"

    def labels(self, name: str) -> np.ndarray:
        with opened(self.files[name][0], exif=False) as image:
            width, height = image.size
        return resize_labels(np.argsort(CODES).astype(np.uint8)[read_colour_bits(self.files[name][1])], height, width)


@BENCHMARKS.register("pascal2suim")
class Suim(FromPascal):
    """Cross-domain: trained on all of PASCAL, tested on seven classes in SUIM's underwater photographs."""

    title = "PASCAL to SUIM"
    classes = CLASSES
    known = ExpectedCounts(test=1635)
    episodes = 1650
    prepared_as = "suim"

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        return release_tasks(raw, FOLDERS, PARTS)

    def split(self, data: Path, part: Part) -> Split:
        files = dict[str, tuple[Path, Path]]()
        for folder in roots(data, *FOLDERS, *map(str.lower, PARTS)):
            images, masks = folder / "images", folder / "masks"
            # A folder that holds data sets by name may also hold another's `images` and `masks`, but not as BMP files.
            if images.is_dir() and masks.is_dir() and (colours := by_stem(image_files(masks, suffixes=[".bmp"]))):
                files |= paired(by_stem(image_files(images)), colours, skip=self.rules.unpaired == "skip")
        if not files:
            raise UserError(
                f"No SUIM in {data}: expected suim/train_val and suim/TEST, each with images/ and the colour masks in "
                "masks/. The data set is at https://irvlab.cs.umn.edu/resources/suim-dataset."
            )
        return SuimSplit("suim", data, files, CLASSES, {}, exif="ignore")
