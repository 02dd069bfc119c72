"""What every annotation format offers, and the split whose labels are drawn from one."""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np

from protocols.data.annotations.shapes import Picture
from protocols.data.layout import image_files, plain_name, without_extension
from protocols.data.splits import Pairs, Split, unpaired
from registry import IGNORE, UserError
from registry.storage import digest

MAX_BYTES = 2 * 2**30


class Annotations(ABC):
    """The shapes on a set of images.

    Attributes:
        path: The file, or the folder of files, that holds the shapes.
        folder: The folder of the images, or one image.
        published: Whether shapes are drawn by the COCO benchmark's rule.
    """

    FORMAT: ClassVar[str]
    """The format's name in messages."""

    def __init__(self, path: Path, folder: Path, *, published: bool = False) -> None:
        if tuple(map(int, cv2.__version__.split(".")[:2])) < (4, 11):
            raise UserError(
                f"OpenCV {cv2.__version__} fills polygons differently from later releases, so the masks and the "
                "episodes would differ. Upgrade every opencv-python package in the environment to 4.11 or later."
            )
        self.path, self.folder, self.published = path, folder, published

    @property
    @abstractmethod
    def categories(self) -> list[str]:
        """The names of the categories that have a shape."""

    @abstractmethod
    def matches(self) -> tuple[Pairs, list[str]]:
        """Returns the images that have a shape, and a line on each set of labels whose image is missing."""

    @abstractmethod
    def picture(self, name: str) -> Picture:
        """Returns the shapes on one of those images."""

    @property
    def reading(self) -> Any:
        """All that decides the shapes, apart from the files that `matches` returns."""
        return self.published

    @cached_property
    def images(self) -> Mapping[str, Path]:
        """All the images, by their path in the folder."""
        if self.folder.is_file():
            return {plain_name(self.folder.name): self.folder}
        if not self.folder.is_dir():
            raise UserError(f"There is no folder of images {self.folder}. Correct the path.")
        return image_files(self.folder, deep=True)

    def files(self, *, skip: bool) -> Pairs:
        """Returns the images that have a shape. Labels without an image are an error, unless they are to be skipped."""
        found, faults = self.matches()
        unpaired(faults, skip=skip)
        if not found:
            raise UserError(f"{self.path} has a segmentation for no image in {self.folder}. Check both paths.")
        if twice := [file for file, count in Counter(image for image, _ in found.values()).items() if count > 1]:
            raise UserError(f"{self.path} has two images that could be {twice[0]}. Give the folder above it.")
        return found

    def draw(self, name: str, ids: Mapping[str, int]) -> np.ndarray:
        """An image's `(H, W)` uint16 labels, given the id of each category's name. Other categories are background."""
        return self.recent_picture(name).draw(ids, published=self.published)

    @cached_property
    def recent_picture(self) -> Callable[[str], Picture]:
        """`picture`, remembered for the images in hand, as each is drawn once for each of its classes."""
        return lru_cache(64)(self.picture)

    def _find(self, name: str, *, stem: bool = False) -> str | None:
        """Returns the one image that a tool's name for it means. A `stem` has no extension."""
        exact, loose = self._stems if stem else self._names
        found = exact.get(name) or loose.get(name.rpartition("/")[2].lower(), [])
        return found[0] if len(found) == 1 else None

    def _match_listed(self, names: Iterable[str]) -> tuple[Pairs, list[str]]:
        """Returns the `matches` of one file that lists its images by those names."""
        found = {name: self._find(name) for name in names}
        return {name: (self.images[image], self.path) for name, image in found.items() if image}, [
            f"{self.path} has labels for {name}, but {self.folder} has no one image of that name"
            for name, image in found.items()
            if not image
        ]

    @cached_property
    def _names(self) -> tuple[dict[str, list[str]], ...]:
        return _lookups(self.images, str)

    @cached_property
    def _stems(self) -> tuple[dict[str, list[str]], ...]:
        return _lookups(self.images, without_extension)

    @contextmanager
    def _parsing(self, file: Path) -> Iterator[None]:
        """Refuses a file that is too large, and turns a failure to parse it into an error that names it."""
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"{file} is larger than {MAX_BYTES // 2**30} GiB, which is the limit. Divide it.")
        try:
            yield
        except UnicodeDecodeError:
            raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{file} is not a whole {self.FORMAT} file ({cause}). Export it again.") from None


def read_json(file: Path, **options: Any) -> Any:
    """Returns the file's content, in whichever Unicode encoding it is."""
    return json.loads(file.read_bytes(), **options)


def _lookups(names: Iterable[str], key: Callable[[str], str]) -> tuple[dict[str, list[str]], ...]:
    """Returns the names by key, and by its last part in lower case: tools write absolute paths, and cases change."""
    exact, loose = defaultdict(list), defaultdict(list)
    for name in names:
        exact[key(name)].append(name)
        loose[key(name).rpartition("/")[2].lower()].append(name)
    return exact, loose


@dataclass(frozen=True)
class InstanceSplit(Split):
    """Images whose labels are drawn from shapes, in which the classes go by name."""

    instances: Annotations

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: label for label, name in self.classes.items()}

    @property
    def reading(self) -> list[Any]:
        """Includes the rule for drawing."""
        return [*super().reading, self.instances.reading]

    def describe(self, label: int) -> str:
        """Classes are drawn from shapes."""
        return {0: "no shape", IGNORE: "shapes of no class"}.get(label, f"{self.instances.FORMAT} shapes")

    def labels(self, name: str) -> np.ndarray:
        """Returns `(H, W)` class ids."""
        return self.instances.draw(name, self._ids)

    def labels_of(self, name: str, classes: Collection[int]) -> np.ndarray:
        """Draws only those classes. Under the published rule, the others still cover them."""
        return self.instances.draw(name, {self.classes[label]: label for label in classes})

    def summary(self, name: str, labels: np.ndarray) -> tuple[dict[int, int], str]:
        """Counts each class's own pixels, those under another class included."""
        visible = super().summary(name, labels)
        categories = self.instances.recent_picture(name).categories
        present = sorted(self._ids[category] for category in categories if category in self._ids)
        if self.instances.published or len(present) < 2:
            return visible
        areas, digests = {}, [visible[1]]
        for label in present:
            if area := int(np.count_nonzero((layer := self.labels_of(name, [label])) == label)):
                areas[label] = area
                digests.append(digest(layer.astype("<u2").tobytes()))
        return visible if areas == visible[0] else (areas, digest(digests))
