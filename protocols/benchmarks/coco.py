"""COCO-20i, and its transfer to PASCAL."""

from pathlib import Path

from protocols.benchmark import Benchmark, ExpectedCounts, Part, divide
from protocols.benchmarks import pascal
from protocols.data.annotations.base import InstanceSplit
from protocols.data.coco_json import Instances
from protocols.data.downloads import release_tasks
from protocols.data.layout import listed_pairs, locate, released_list, roots
from protocols.data.preparation import PrepareTask
from protocols.data.splits import Split
from registry import BENCHMARKS, UserError
from registry.errors import NoData

NAMES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange", "broccoli",
    "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet",
    "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink",
    "refrigerator", "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
CLASSES = dict(enumerate(NAMES, 1))
PASCAL_NAMES = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "TV monitor"}
"""The classes that PASCAL has under another name."""

FOLDERS = ("coco", "coco2014", "mscoco", "mscoco2014")
CONTENTS = ("annotations", "train2014", "val2014", "train2017", "val2017", "images", "lists")
DOWNLOADS = {
    "http://images.cocodataset.org/annotations/annotations_trainval2014.zip": "0a379cfc70b0e71301e0f377548639bd",
    "http://images.cocodataset.org/zips/val2014.zip": "a3d79f5ed8d289b7a7554ce06a5782b3",
    "http://images.cocodataset.org/zips/train2014.zip": "0da8c0bd3d6becc4dcb32757491aca88",
}
HOW_TO_GET = "`fssbench prepare coco --download` fetches COCO 2014."


@BENCHMARKS.register("coco")
class Coco(Benchmark):
    """COCO-20i: COCO 2014, 80 classes in four interleaved folds."""

    name = "coco"
    title = "COCO-20i"
    classes = CLASSES
    folds = divide(list(CLASSES), 4, interleaved=True)
    known = ExpectedCounts(82_081, 40_137)
    episodes = 5000
    size = 480
    prepared_as = "coco"
    downloads = DOWNLOADS

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        return release_tasks(raw, FOLDERS, CONTENTS)

    def split(self, data: Path, part: Part) -> Split:
        folders, skip = roots(data, *FOLDERS), self.rules.unpaired == "skip"
        if listed := released_list(folders, "coco", part):
            return Split("coco", listed.parent, listed_pairs(listed, folders, skip=skip), CLASSES, {(0, 0, 0): 0})
        # 2017 divides the same images differently. It is read where there is no 2014, and is never the benchmark.
        only_2017 = _instances_file(folders, "val2017") and not _instances_file(folders, "val2014", "train2014")
        name = ("val" if part == "test" else "train") + ("2017" if only_2017 else "2014")
        file, images = _instances_file(folders, name), locate(folders, name, f"images/{name}")
        if file is None or images is None:
            raise NoData(f"No COCO in {data}: expected annotations/instances_{name}.json and {name}/. {HOW_TO_GET}")
        instances = Instances(file, images)
        if unknown := [category for category in instances.categories if category not in NAMES]:
            raise UserError(f"{file} has the category '{unknown[0]}', which COCO lacks. Describe such data in YAML.")
        return InstanceSplit("coco", images, instances.files(skip=skip), CLASSES, {}, instances)


@BENCHMARKS.register("coco2pascal")
class CocoToPascal(pascal.Pascal):
    """Cross-domain: a COCO-20i model, on the PASCAL classes that were novel in its fold."""

    title = "COCO-20i to PASCAL"
    source = Coco()

    def tested(self, novel: tuple[int, ...]) -> tuple[int, ...]:
        names = {PASCAL_NAMES.get(CLASSES[label], CLASSES[label]) for label in novel}
        return tuple(label for label, name in self.classes.items() if name in names)


def _instances_file(folders: list[Path], *names: str) -> Path | None:
    return locate(folders, *(f"annotations/instances_{name}.json" for name in names))
