"""PASCAL to ISIC 2018, with PATNet's three diagnoses as classes."""

import csv
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from protocols.benchmark import ExpectedCounts, Part
from protocols.benchmarks.pascal import FromPascal
from protocols.data.downloads import release_tasks
from protocols.data.layout import by_stem, image_files, locate, paired, read_lines, roots
from protocols.data.preparation import PrepareTask
from protocols.data.splits import BinarySplit, Split
from registry import BENCHMARKS, UserError

COUNTS = {"nevus": 1867, "melanoma": 519, "seborrheic keratosis": 208}
CLASSES = dict(enumerate(COUNTS, 1))
IMAGES, MASKS, DIAGNOSES = "ISIC2018_Task1-2_Training_Input", "ISIC2018_Task1_Training_GroundTruth", "class_id.csv"
FOLDERS = ("isic", "isic2018", "isic2018-classwise")
GET_DIAGNOSES = f"data/isic/{DIAGNOSES} from https://github.com/slei109/PATNet"


@BENCHMARKS.register("pascal2isic")
class Isic(FromPascal):
    """Cross-domain: trained on all of PASCAL, tested on three kinds of skin lesion in ISIC 2018's photographs."""

    title = "PASCAL to ISIC"
    classes = CLASSES
    known = ExpectedCounts(test=sum(COUNTS.values()))
    prepared_as = "isic"

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        return release_tasks(raw, FOLDERS, (IMAGES, MASKS, DIAGNOSES))

    def split(self, data: Path, part: Part) -> Split:
        folders = roots(data, *FOLDERS)
        images, masks = locate(folders, IMAGES), locate(folders, MASKS)
        if images is None or masks is None:
            raise UserError(
                f"No ISIC 2018 in {data}: expected isic/{IMAGES} and isic/{MASKS}. Download them from "
                f"https://challenge.isic-archive.com/data, and put {GET_DIAGNOSES} beside them."
            )
        files = paired(_by_id(images, ".jpg"), _by_id(masks, "_segmentation.png"), skip=self.rules.unpaired == "skip")
        if table := locate(folders, DIAGNOSES):
            class_of = _read_diagnoses(table)
            if unlisted := [name for name in files if name not in class_of]:
                raise UserError(f"{table} lacks {unlisted[0]}. Replace it with {GET_DIAGNOSES}.")
        else:
            class_of = _by_folder({name: image.parent for name, (image, _) in files.items()}, images)
        return IsicSplit("isic", images, files, CLASSES, {}, {name: class_of[name] for name in files}, exif="ignore")


class IsicSplit(BinarySplit):
    """A split whose classes come from a table, so that an edit to the table is an edit to the labels."""

    @property
    def reading(self) -> list[object]:
        return [*super().reading, sorted(self.class_of.items())]


def _by_id(folder: Path, ending: str) -> dict[str, Path]:
    """Returns the files by image id. PATNet's users sort them into a subfolder for each class, often as copies."""
    files = sorted(image_files(folder, deep=True, suffixes=[ending]).values(), key=lambda file: len(file.parts))
    return by_stem({file.name: file for file in files}, ending.rpartition(".")[0])


def _read_diagnoses(file: Path) -> dict[str, int]:
    labels, class_of = {name.replace(" ", "_"): label for label, name in CLASSES.items()}, {}
    for number, line in list(read_lines(file))[1:]:
        name, *diagnosis = (cell.strip() for cell in next(csv.reader([line])))
        if len(diagnosis) != 1 or diagnosis[0] not in labels:
            raise UserError(f"{file}, line {number}, is not an id and one of {', '.join(labels)}. Use {GET_DIAGNOSES}.")
        class_of[name] = labels[diagnosis[0]]
    return class_of


def _by_folder(folder_of: Mapping[str, Path], images: Path) -> dict[str, int]:
    """Returns each image's class by the size of its folder, as code bases number the three folders differently."""
    sizes, labels = Counter(folder_of.values()), {COUNTS[name]: label for label, name in CLASSES.items()}
    if sorted(sizes.values()) != sorted(labels):
        raise UserError(f"Nothing says which diagnosis each image in {images} has. Put {GET_DIAGNOSES} beside it.")
    return {name: labels[sizes[folder]] for name, folder in folder_of.items()}
