"""PASCAL-5i: VOC 2012, with SBD's labels for training."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from protocols.benchmark import Benchmark, ExpectedCounts, Part, Rules, divide
from protocols.data.downloads import release_tasks
from protocols.data.images import SUFFIXES
from protocols.data.layout import by_stem, image_files, listed_pairs, locate, read_names, released_list, roots
from protocols.data.masks import Colour
from protocols.data.preparation import PrepareTask
from protocols.data.splits import Pairs, Split, unpaired
from registry import BENCHMARKS, IGNORE, UserError
from registry.errors import NoData

NAMES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "dining table", "dog", "horse", "motorbike", "person", "potted plant", "sheep", "sofa", "train", "TV monitor",
)  # fmt: skip
CLASSES = dict(enumerate(NAMES, 1))
FOLDERS = ("pascal", "voc", "vocdevkit", "vocdevkit2012", "voc2012", "sbd", "benchmark", "benchmark_release", "dataset")
CONTENTS = ("JPEGImages", "ImageSets", "SegmentationClass", "SegmentationClassAug", "cls", "train_noval.txt", "lists")
TARS = {"VOC": "JPEGImages", "benchmark": "cls", "SegmentationClassAug": "SegmentationClassAug"}
DOWNLOADS = {
    "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar": "6cd6e144f989b92b3379bac3b3de84fd",
    "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz": (
        "82b4d87ceb2ed10f6038a1cba92111cb"
    ),
    "https://www.cs.cornell.edu/~bharathh/train_noval.txt": "79bff800c5f0b1ec6b21080a3c066722",
}
HOW_TO_GET = "`fssbench prepare pascal --download` fetches VOC 2012 and SBD."


def voc_colour(label: int) -> Colour:
    """Returns a label's colour. VOC gives its bits to red, green and blue in turn, from their highest bit down."""
    red, green, blue = (sum((label >> 3 * bit + band & 1) << 7 - bit for bit in range(3)) for band in range(3))
    return red, green, blue


COLOURS = {voc_colour(label): label for label in (0, *CLASSES, IGNORE)}


class PascalRules(Rules):
    """PASCAL's rules.

    Attributes:
        train_list: `noval` is VOC's training list with SBD's `train_noval`, as in PFENet, BAM and FPTrans. `all` is
            every labelled image outside VOC's validation list, and `voc` is VOC's training list alone.
    """

    train_list: Literal["noval", "all", "voc"] = "noval"

    TRAINING_ONLY: ClassVar[tuple[str, ...]] = (*Rules.TRAINING_ONLY, "train_list")


@dataclass(frozen=True)
class PascalSplit(Split):
    """A split that reads SBD's MATLAB files as well as image masks."""

    def labels(self, name: str) -> np.ndarray:
        if (file := self.files[name][1]).suffix.lower() != ".mat":
            return super().labels(name)
        from scipy.io import loadmat

        try:
            return loadmat(file)["GTcls"]["Segmentation"][0, 0]
        except Exception as error:  # a damaged file can make scipy raise anything
            raise UserError(
                f"{file} is not one of SBD's class files ({error}). Replace it with a whole copy."
            ) from None


@BENCHMARKS.register("pascal")
class Pascal(Benchmark):
    """PASCAL-5i: VOC 2012 and SBD, 20 classes in four folds."""

    title = "PASCAL-5i"
    classes = CLASSES
    colours = COLOURS
    folds = divide(list(CLASSES), 4)
    rules: PascalRules = PascalRules()
    known = ExpectedCounts(5953, 1449)
    episodes = 5000
    size = 480
    prepared_as = "pascal"
    downloads = DOWNLOADS

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        return release_tasks(raw, FOLDERS, CONTENTS, TARS)

    def split(self, data: Path, part: Part) -> Split:
        folders, skip = roots(data, *FOLDERS), self.rules.unpaired == "skip"
        listed = released_list(folders, "pascal", part)
        if listed and (part == "test" or self.rules.train_list == "noval"):
            return PascalSplit("pascal", listed.parent, listed_pairs(listed, folders, skip=skip), CLASSES, COLOURS)
        if (images := locate(folders, "JPEGImages")) is None:
            raise NoData(f"No PASCAL VOC in {data}: expected VOC2012/JPEGImages, or its like. {HOW_TO_GET}")
        voc = images.parent
        sbd_masks = _find_masks(folders, "cls") | _find_masks(folders, "SegmentationClassAug")
        masks = sbd_masks | _find_masks([voc], "SegmentationClass")  # VOC's masks win, as only they mark void
        names = _read_image_set(voc, "val") if part == "test" else self._training_names(voc, folders, sbd_masks)
        files = _pair_files(names, voc, by_stem(image_files(images)), masks, skip)
        return PascalSplit("pascal", voc, files, CLASSES, COLOURS)

    def _training_names(self, voc: Path, folders: list[Path], sbd_masks: dict[str, Path]) -> list[str]:
        names, val_names = _read_image_set(voc, "train"), set(_read_image_set(voc, "val"))
        if shared := sorted(val_names.intersection(names)):
            raise UserError(
                f"Training would see a test image: train.txt and val.txt in {voc / 'ImageSets/Segmentation'} share "
                f"{len(shared)} names, such as {shared[0]}. Restore VOC's lists, or use a method that does not train."
            )
        if self.rules.train_list == "voc":
            return names
        if not sbd_masks:
            raise NoData(
                f"Training on PASCAL needs SBD's labels, but neither benchmark_RELEASE/dataset/cls nor "
                f"SegmentationClassAug is beside {voc}. {HOW_TO_GET} Or use --set protocol.train_list=voc."
            )
        if self.rules.train_list == "all":
            sbd_names = list(sbd_masks)
        elif noval := locate(folders, "train_noval.txt", "ImageSets/Segmentation/train_noval.txt"):
            sbd_names = read_names(noval)
        elif (main := voc / "ImageSets/Main/train.txt").is_file():  # SBD's half of the images that it labels
            sbd_names = [name for name in read_names(main) if name in sbd_masks]
        else:
            raise NoData(
                f"PASCAL's training list needs SBD's train_noval.txt or {main}. Put one of them there, or use "
                "--set protocol.train_list=all."
            )
        return list(dict.fromkeys([*names, *(name for name in sbd_names if name not in val_names)]))


class WholePascal(Pascal):
    """The source of the cross-domain benchmarks: one model, trained on all 20 classes."""

    name = "pascal-all"
    recipes_of = "pascal"
    folds = ((),)
    size = 400


class FromPascal(Benchmark):
    """A data set that is tested as PATNet tests it, with a model trained on all of PASCAL."""

    source = WholePascal()
    folds = ((),)
    rules = Rules(min_area=1, sampler="class", score_size=400)
    episodes = 600


def _find_masks(folders: list[Path], name: str) -> dict[str, Path]:
    folder = locate(folders, f"{name}/{name}", name)  # an archive tool may have nested it in a folder of its own name
    return by_stem(image_files(folder, suffixes=[*SUFFIXES, ".mat"])) if folder else {}


def _read_image_set(voc: Path, name: str) -> list[str]:
    file = voc / f"ImageSets/Segmentation/{name}.txt"
    if not file.is_file() or not (names := read_names(file)):
        raise UserError(f"{file} is missing or empty. Restore it from VOC's archive. {HOW_TO_GET}")
    return names


def _pair_files(names: list[str], voc: Path, images: dict[str, Path], masks: dict[str, Path], skip: bool) -> Pairs:
    kinds = {"image": images, "mask": masks}
    missing = [(name, kind) for name in names for kind, files in kinds.items() if name not in files]
    unpaired([f"{name} is listed, but has no {kind} in {voc}" for name, kind in missing], skip=skip)
    return {name: (images[name], masks[name]) for name in names if name in images and name in masks}
