"""PASCAL to DeepGlobe, in PATNet's layout."""

from collections.abc import Collection
from pathlib import Path

from protocols.benchmark import Part
from protocols.benchmarks.pascal import FromPascal
from protocols.data.layout import by_stem, image_files, paired, roots
from protocols.data.splits import BinarySplit, Split
from registry import BENCHMARKS, UserError

# By folder number. PATNet's script swaps the first two, and its folders are kept.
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


@BENCHMARKS.register("pascal2deepglobe")
class DeepGlobe(FromPascal):
    """Cross-domain: trained on all of PASCAL, tested on six land covers in DeepGlobe's satellite tiles."""

    title = "PASCAL to DeepGlobe"
    classes = CLASSES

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
