"""iSAID-5i, in the layout of the SDM and DMNet releases."""

from collections import Counter
from pathlib import Path
from typing import Literal

from protocols.benchmark import Benchmark, Rules
from protocols.images import image_files
from protocols.splits import Index, Split
from registry import BENCHMARKS, UserError

MASK_SUFFIX = "_instance_color_RGB"

# In id order from 1: the name, the colour in iSAID's masks, and DMNet's validation tiles with at least 2,048 pixels.
TABLE = (
    ("ship", (0, 0, 63), 1392),
    ("storage tank", (0, 63, 63), 269),
    ("baseball diamond", (0, 63, 0), 221),
    ("tennis court", (0, 63, 127), 767),
    ("basketball court", (0, 63, 191), 160),
    ("ground track field", (0, 63, 255), 517),
    ("bridge", (0, 127, 63), 91),
    ("large vehicle", (0, 127, 127), 789),
    ("small vehicle", (0, 0, 127), 781),
    ("helicopter", (0, 0, 191), 6),
    ("swimming pool", (0, 0, 255), 45),
    ("roundabout", (0, 191, 127), 45),
    ("soccer ball field", (0, 127, 191), 682),
    ("plane", (0, 127, 255), 990),
    ("harbor", (0, 100, 155), 1361),
)
COLOURS = {(0, 0, 0): 0} | {colour: label for label, (_, colour, _) in enumerate(TABLE, 1)}

HOW_TO_GET = (
    "iSAID is at https://captain-whu.github.io/iSAID, and its 256-pixel few-shot tiles are linked from "
    "https://github.com/caoql98/SDM. Pass the folder that holds train/ and val/ as --data, or set FSSBENCH_DATA. "
    "To try fssbench without any data, use --protocol demo-1shot."
)


@BENCHMARKS.register("isaid")
class ISaid(Benchmark):
    """iSAID-5i: aerial tiles, 15 classes in three folds."""

    title = "iSAID-5i"
    classes = {label: name for label, (name, _, _) in enumerate(TABLE, 1)}  # noqa: RUF012
    folds = ((1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 12, 13, 14, 15))
    rules = Rules(novel_images="remove")

    def split(self, data: Path, part: Literal["train", "test"]) -> Split:
        name = "val" if part == "test" else "train"
        roots = [data, *sorted(data.glob("[iI][sS][aA][iI][dD]"))]
        folder = next((root / name for root in roots if (root / name / "semantic_png").is_dir()), None)
        if folder is None or not (folder / "images").is_dir():
            raise UserError(
                f"No iSAID tiles in {data} or {data / 'isaid'}: expected {name}/images and "
                f"{name}/semantic_png. {HOW_TO_GET}"
            )
        return Split("isaid", folder, pair_tiles(folder), self.classes, COLOURS)

    def standing(self, test: Index) -> Literal["official", "other"]:
        tiles = Counter(label for areas in test.areas.values() for label, area in areas.items() if area >= 2048)
        return "official" if all(tiles[label] == row[2] for label, row in enumerate(TABLE, 1)) else "other"


def pair_tiles(folder: Path) -> dict[str, tuple[Path, Path]]:
    """Matches `images/<tile>` with `semantic_png/<tile>_instance_color_RGB`, whatever their extensions."""
    images, masks = _by_tile(folder / "images"), _by_tile(folder / "semantic_png")
    for present, partners, what in ((images, masks, "mask in semantic_png"), (masks, images, "image in images")):
        if alone := sorted(present.keys() - partners.keys()):
            more = f", like {len(alone) - 1} more" if len(alone) > 1 else ""
            raise UserError(f"{present[alone[0]]} has no {what}{more}. Add the missing file, or move this one away.")
    if not images:
        raise UserError(f"{folder / 'images'} holds no images. {HOW_TO_GET}")
    return {name: (images[name], masks[name]) for name in images}


def _by_tile(folder: Path) -> dict[str, Path]:
    tiles: dict[str, Path] = {}
    for file in image_files(folder):
        if (first := tiles.setdefault(file.stem.removesuffix(MASK_SUFFIX), file)) is not file:
            raise UserError(f"{first} and {file} are both the same tile. Move one of them away.")
    return tiles
