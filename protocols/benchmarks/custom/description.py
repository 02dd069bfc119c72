"""The YAML file that describes a user's data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from protocols.data.annotations.survey import Lines
from protocols.data.annotations.yolo import is_data_yaml
from protocols.data.rasters import Reading
from registry.records import Record
from registry.yaml_files import read_record


class Files(Record):
    """The paths of a set of images and their labels.

    Attributes:
        images: The folder of images.
        masks: The folder of masks with the same names.
        mask_suffix: What a mask's name has before its extension that its image's lacks, such as `_mask`.
        image_suffix: What an image's name has before its extension that its mask's lacks.
        annotations: A file of shapes, or a folder with one for each image, in place of masks.
        split: The split of YOLO's `data.yaml` that gives the images.
        list: A file with the paths of an image and its mask on each line, in place of the folders.
        names: A file with an image's name on each line, to use only those.
    """

    images: str | None = None
    masks: str | None = None
    mask_suffix: str = ""
    image_suffix: str = ""
    annotations: str | None = None
    split: Literal["train", "val", "test"] | None = None
    list: str | None = None
    names: str | None = None


class DeclaredReading(Reading):
    """A description's `bands` and `range`."""

    SPELLED = "'bands: [RED, GREEN, BLUE]'", "'range'"


class Description(Files):
    """A user's benchmark. `docs/own-data.md` explains each key."""

    name: str | None = None
    title: str | None = None
    root: str = "."
    train: Files | None = None
    test: Files | None = None
    mmseg: str | None = None
    like: str | None = None
    source: str | None = None
    same_as: dict[str, str | tuple[str, ...]] = Field({})
    classes: tuple[str, ...] | dict[str, str | tuple[str, ...]] | None = None
    folds: PositiveInt | tuple[tuple[str, ...], ...] | None = None
    exif: Literal["apply", "ignore"] | None = None
    exact_ids: bool = False
    class_key: str | None = None
    lines: Lines = None
    bands: tuple[PositiveInt, ...] | None = None
    range: tuple[float, float] | None = None
    scene: str | None = None
    test_share: float = Field(0.5, gt=0, le=1)
    split_seed: NonNegativeInt = 0
    shots: int = Field(1, ge=1, le=100)
    supports: Literal["dense", "bbox", "scribble"] = "dense"
    episodes: int | None = Field(None, ge=1, le=1_000_000)
    size: int | None = Field(None, ge=32, le=2048)
    rules: dict[str, Any] = Field({})

    @classmethod
    def of(cls, file: Path) -> "Description":
        """Reads a YAML description. YOLO's `data.yaml` and an mmsegmentation config each stand for one."""
        if is_data_yaml(file):
            return cls(annotations=file.name)
        return cls(mmseg=file.name) if file.suffix.lower() == ".py" else read_record(cls, file)

    @classmethod
    def _from_text(cls, key: str, value: Any) -> Any:
        # `folds: 3` is not a list of one item, and `scene: none` does not mean None.
        return value if key in ("folds", "scene", "class_key") else super()._from_text(key, value)

    def files(self, part: Literal["train", "test"]) -> Files | None:
        """Returns the split's section, with the top-level keys as defaults; None if it has no section."""
        if (section := getattr(self, part)) is None:
            return None
        return Files(**{key: getattr(self, key) for key in Files.model_fields} | section.non_defaults())

    @property
    def sections(self) -> Sequence[Files]:
        """The sections that are given, or else the top-level keys as the only one."""
        return [files for files in (self.files("train"), self.files("test")) if files] or [self]
