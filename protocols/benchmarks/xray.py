"""PASCAL to Chest X-ray."""

from pathlib import Path

from protocols.benchmark import ExpectedCounts, Part, Rules
from protocols.benchmarks.pascal import FromPascal
from protocols.data.downloads import release_tasks
from protocols.data.layout import by_stem, image_files, locate, paired, roots
from protocols.data.preparation import PrepareTask
from protocols.data.splits import BinarySplit, Split
from registry import BENCHMARKS, UserError

FOLDERS = ("xray", "data", "lungsegmentation", "lung segmentation")


class XrayRules(Rules):
    """The X-ray set's rules.

    Attributes:
        montgomery: Whether the Montgomery images join the Shenzhen ones. The papers' loader cannot read them.
    """

    montgomery: bool = False


@BENCHMARKS.register("pascal2xray")
class Xray(FromPascal):
    """Cross-domain: trained on all of PASCAL, tested on the lungs in chest X-rays."""

    title = "PASCAL to Chest X-ray"
    classes = {1: "lungs"}  # noqa: RUF012
    rules: XrayRules = XrayRules.parse(dict(FromPascal.rules))
    known = ExpectedCounts(test=566)
    prepared_as = "xray"

    def prepare_tasks(self, raw: Path, *, skip: bool) -> list[PrepareTask]:
        return release_tasks(raw, FOLDERS, ("CXR_png", "masks"))

    def split(self, data: Path, part: Part) -> Split:
        folder = locate(roots(data, *FOLDERS), "CXR_png")
        files = {}
        if folder and (folder.parent / "masks").is_dir():
            masks = by_stem(image_files(folder.parent / "masks"), "_mask")
            masks = {name: file for name, file in masks.items() if self.rules.montgomery or name[:6] != "MCUCXR"}
            images = {name: file for name, file in by_stem(image_files(folder)).items() if name in masks}  # as shipped
            files = dict(paired(images, masks, skip=self.rules.unpaired == "skip"))
        if folder is None or not files:
            raise UserError(
                f"No chest X-rays in {data}: expected LungSegmentation/CXR_png and LungSegmentation/masks. The data "
                "set is at https://www.kaggle.com/datasets/nikhilpandey360/chest-xray-masks-and-labels."
            )
        return BinarySplit("xray", folder.parent, files, self.classes, {}, dict.fromkeys(files, 1))
