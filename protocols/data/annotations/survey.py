"""The base of the formats that list no classes, so that those are found by reading every shape's attributes."""

import math
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple
from unicodedata import normalize

from pydantic import Field

from protocols.data.annotations.base import Annotations
from protocols.data.annotations.shapes import Outline, Picture, Shape
from protocols.data.layout import image_files, plain_name
from protocols.data.rasters import size_of
from protocols.data.splits import Pairs
from protocols.runtime.console import log_once, progress
from registry import IGNORE, UserError
from registry.storage import DiskCache, stamp

MAX_CLASSES = 5000
ONE_CLASS = "foreground"
ERASERS = {"_background_": 0, "__ignore__": IGNORE}
"""LabelMe's names for shapes that cut holes, and for those that are left out of the scores."""
CLASS_KEY = re.compile(r"(class(ification)?|label|category)[_ ]?(name)?", re.I)
Lines = Annotated[int, Field(ge=1, le=1000)] | Literal["fill"] | None
"""The type of the `lines` option."""


class ShapeOptions(NamedTuple):
    """What a user says about the shapes.

    Attributes:
        class_key: The attribute that holds a shape's class, or `none` if all are of one class.
        lines: The width of lines and points in pixels, or `fill` if lines are outlines.
        exif: As a `Split`'s.
        names: The declared classes: a list, or the name of each value in the files.
    """

    class_key: str | None = None
    lines: Lines = None
    exif: str = "apply"
    names: tuple[str, ...] | Mapping[str, str] = ()


class Surveyed(Annotations):
    """Shapes whose classes are found by a survey, which is kept in the cache folder until a file changes."""

    SUFFIXES: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path, folder: Path, options: ShapeOptions) -> None:
        super().__init__(path, folder)
        self.options = options

    @abstractmethod
    def _attributes(self, name: str) -> list[Mapping[str, Any]]:
        """Returns the attributes of each shape on an image of `_pairing`."""

    @property
    def reading(self) -> Any:
        """Includes the options, and what the classes are called."""
        return [self.FORMAT, self._key, self._renamed, self.options.lines, self._other_stamps]

    @property
    def categories(self) -> list[str]:
        """They are in the order of their values, with numbers by size."""
        if not self._survey["images"]:
            self.files(skip=False)  # it raises the reason
        if self._key is None:
            return [self._renamed.get(ONE_CLASS, ONE_CLASS)]
        if len(values := self._survey["values"].get(self._key, [])) > MAX_CLASSES:
            raise UserError(f"'{self._key}' has over {MAX_CLASSES:,} values in {self.path}. Give another class_key.")
        if nameless := self._survey["shapes"] - self._survey["counts"].get(self._key, 0):
            log_once(f"{nameless:,} shapes in {self.path} have no '{self._key}', so their pixels are ignored.")
        ordered = sorted(values, key=lambda value: (not value.isdecimal(), len(value) * value.isdecimal(), value))
        return [name for name in dict.fromkeys(self._renamed.get(v, v) for v in ordered) if name not in ERASERS]

    def matches(self) -> tuple[Pairs, list[str]]:
        """Images go by their path in their folder."""
        pairs, faults = self._pairing
        return {name: pairs[name] for name in self._survey["images"]}, faults

    @cached_property
    def _label_files(self) -> Mapping[str, Path]:
        if self.path.is_file():
            return {plain_name(self.path.name): self.path}
        return image_files(self.path, deep=True, suffixes=self.SUFFIXES)

    @cached_property
    def _pairing(self) -> tuple[Pairs, list[str]]:
        """Each image with its file of labels, which may hold no shape, and a line on each file without an image."""
        if self.path.is_file() and self.folder.is_file():  # the user has paired them
            return dict.fromkeys(self.images, (self.folder, self.path)), []
        pairs, faults = dict[str, tuple[Path, Path]](), []
        for name, file in self._label_files.items():
            if (image := self._image_of(name, file)) is None:
                faults += [f"{file} has no one image of its name in {self.folder}"] * self._holds_labels(file)
            elif (first := pairs.setdefault(image, (self.images[image], file))[1]) != file:
                raise UserError(f"{first} and {file} both label {image}. Move one of them away.")
        return pairs, faults

    def _image_of(self, name: str, file: Path) -> str | None:
        """Returns the image that a file of labels belongs to: `a.jpg` for `a.json` or `a.jpg.json`."""
        stem = name.rpartition(".")[0]
        return self._find(stem, stem=True) or self._find(stem)

    def _holds_labels(self, file: Path) -> bool:
        """Returns whether a file that is named like no image is in this format at all."""
        return True

    @cached_property
    def _other_stamps(self) -> Any:
        """The stamps of further files that the shapes depend on."""
        return None

    @cached_property
    def _survey(self) -> dict[str, Any]:
        pairs, stamped = self._pairing[0], cache(stamp)
        stamps = [[name, stamped(image), stamped(labels)] for name, (image, labels) in pairs.items()]
        memo = DiskCache("shapes", [self.FORMAT, str(self.path.resolve()), stamps, self._other_stamps])
        if (survey := memo.get()) is not None:
            return survey
        images, shapes, counts, values, texts = [], 0, Counter[str](), defaultdict[str, set[str]](set), set()
        with progress(f"Reading {self.path}" * (len(pairs) > 1), len(pairs), "image") as bar:
            for name in pairs:
                if rows := self._attributes(name):
                    images.append(name)
                    shapes += len(rows)
                for key, value in (item for row in rows for item in row.items()):
                    if names := class_names(value):
                        counts[key] += 1
                        values[key].update(names if len(values[key]) <= MAX_CLASSES else ())
                        texts.update([key] if isinstance(value, str | dict) else [])
                bar.update()
        found = {key: sorted(names) for key, names in values.items()}
        memo.put(survey := {"images": images, "shapes": shapes, "counts": counts, "values": found, "texts": [*texts]})
        return survey

    @cached_property
    def _key(self) -> str | None:
        """The attribute that holds the class: as declared, else the one plain choice. None means one class."""
        values, declared = self._survey["values"], self.options.class_key
        if declared == "none" or not values:
            return None
        likely = [key for key in values if CLASS_KEY.fullmatch(key)] or (self._survey["texts"] * (len(values) == 1))
        if declared in values or (not declared and len(likely) == 1):
            return declared or likely[0]
        choices = [f"class_key: {key}  # {', '.join(names[:5])[:70]}" for key, names in list(values.items())[:30]]
        problem = f"has no attribute '{declared}'" if declared else "does not show which attribute is the class"
        raise UserError(
            "\n  ".join(
                [
                    f"{self.path} {problem}. Put the right line in the YAML file, or give predict its --class-key:",
                    *choices,
                    "class_key: none  # all shapes are of one class",
                ]
            )
        )

    @cached_property
    def _renamed(self) -> dict[str, str]:
        """The name of each value that is not its own name."""
        if isinstance(names := self.options.names, Mapping):
            return dict(names)
        return {ONE_CLASS: names[-1]} if self._key is None and names else {}

    def _classes_of(self, attributes: Mapping[str, Any]) -> list[str]:
        """Returns the classes of a shape: none if it lacks the attribute, and several for ticked boxes."""
        values = [ONE_CLASS] if self._key is None else class_names(attributes.get(self._key))
        return [self._renamed.get(value, value) for value in values]

    def _picture(
        self, name: str, size: tuple[int, int], shapes: Iterable[tuple[str, list[str], tuple[Outline, str]]]
    ) -> Picture:
        """Returns the picture of shapes that are each given as an id, the classes, and the outline with its fault."""
        nameless, named = [], []
        for identity, classes, outline in shapes:
            named += [Shape(identity, category, *outline, ERASERS.get(category)) for category in classes]
            nameless += [] if classes else [Shape(identity, "shape", *outline, IGNORE)]
        return Picture(self._pairing[0][name][1], name, *size, nameless + named)  # first, so as to cover no class

    def _size(self, name: str) -> tuple[int, int]:
        return size_of(self._pairing[0][name][0], exif=self.options.exif != "ignore")


def class_names(value: Any) -> list[str]:
    """Returns the names in an attribute: a text, a number, VIA's ticked boxes, or QuPath's classification."""
    if isinstance(value, dict):
        named = isinstance(value.get("name"), str)
        return class_names(value["name"]) if named else [str(key) for key, ticked in value.items() if ticked is True]
    if isinstance(value, float):  # a table's empty cells are NaN, and turn its whole numbers into floats
        value = int(value) if value.is_integer() else None if math.isnan(value) else value
    text = "" if value is None or isinstance(value, list) else normalize("NFC", str(value)).strip()
    return [text] if text else []
