"""Finds the files that a user's description names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from protocols.benchmarks.custom.description import Files
from protocols.data.coco_json import OTHER_FORMATS, Instances
from protocols.data.images import SUFFIXES
from protocols.data.layout import by_stem, image_files, listed_pairs, locate, paired, plain_name, read_names
from protocols.data.splits import Pairs, unpaired
from registry import UserError

Item = TypeVar("Item")


class Sources:
    """The files of a description's sections.

    Args:
        places: Where its paths may start.
        published: Whether an instances file is drawn by the COCO benchmark's rule.
    """

    def __init__(self, places: list[Path], *, published: bool) -> None:
        self.places, self.published, self._read = places, published, dict[Path, Instances]()

    def path(self, key: str, text: str | None) -> Path:
        """The file or folder that a key names."""
        if text is None:
            raise UserError(f"'{key}' is missing. Give 'images' with 'masks' or 'annotations', or else 'list'.")
        relative = str(Path(plain_name(text)).expanduser())
        if (path := locate(self.places, relative, text)) is None:
            raise UserError(f"'{key}' names {self.places[0] / relative}, which is not there. Correct the path.")
        if path.is_dir() != (key in ("images", "masks")):
            remedy = OTHER_FORMATS if key == "annotations" else "Correct it."
            raise UserError(f"'{key}' names {path}, which is not a {'file' if path.is_dir() else 'folder'}. {remedy}")
        return path

    def instances(self, files: Files) -> Instances:
        """The section's instances file, which is parsed at most once."""
        file = self.path("annotations", files.annotations)
        return self._read.setdefault(file, Instances(file, published=self.published))

    def pairs(self, files: Files, *, skip: bool) -> tuple[Path, Pairs]:
        """A section's folder, and its images with their labels. With `skip`, a file without its partner is left out."""
        if files.annotations:
            folder = self.path("images", files.images)
            return folder, self._chosen(files, self.instances(files).files(folder, skip=skip), skip)
        if files.list:
            listed = self.path("list", files.list)
            return listed.parent, self._chosen(
                files, listed_pairs(listed, [*self.places, listed.parent], skip=skip), skip
            )
        folder, masks = self.path("images", files.images), self._mask_files(files)
        taken = set(masks.values())
        present = {name: file for name, file in image_files(folder, deep=True).items() if file not in taken}
        images = by_stem(present, files.image_suffix)
        if not images:
            raise UserError(f"{folder} holds no images apart from masks. Correct 'images', or give 'mask_suffix'.")
        if images.keys().isdisjoint(masks):
            raise UserError(
                f"No mask is named like an image: there are {next(iter(images.values()))} and "
                f"{next(iter(masks.values()))}. Give what their names add as 'mask_suffix' or 'image_suffix'."
            )
        if files.names:
            images = self._chosen(files, images, skip)
            masks = {name: file for name, file in masks.items() if name in images}
        return folder, paired(images, masks, skip=skip)

    def _mask_files(self, files: Files) -> dict[str, Path]:
        folder, tail = self.path("masks", files.masks), files.mask_suffix
        found = {name: file for name, file in image_files(folder, deep=True).items() if file.stem.endswith(tail)}
        if not tail and files.images and self.path("images", files.images).samefile(folder):
            found = {name: file for name, file in found.items() if file.suffix.lower() == ".png"}
        if not found:
            polygons = image_files(folder, deep=True, suffixes=(".json", ".geojson", ".shp", ".txt", ".xml"))
            remedy = OTHER_FORMATS if polygons else "Correct 'masks'."
            raise UserError(f"{folder} holds no masks{f' named …{tail}' if tail else ''}. {remedy}")
        return by_stem(found, tail)

    def _chosen(self, files: Files, found: Mapping[str, Item], skip: bool) -> dict[str, Item]:
        """Those that the `names` file lists, with or without their extension."""
        if not files.names:
            return dict(found)
        listed = self.path("names", files.names)
        known = {_stem(name): name for name in found} | {name: name for name in found}
        names = {name: known.get(name) or known.get(_stem(name)) for name in read_names(listed)}
        if not names:
            raise UserError(f"{listed} lists no images. Write one name on each line, or remove 'names' to use all.")
        absent = [f"{listed} names {name}, which has no labelled image" for name, match in names.items() if not match]
        unpaired(absent, skip=skip)
        return {match: found[match] for match in names.values() if match}

    def masks(self, files: Files) -> list[Path]:
        """Returns a section's mask files, paired or not."""
        if files.list:
            return [mask for _, mask in self.pairs(files, skip=True)[1].values()]
        return list(self._mask_files(files).values())


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(tuple(SUFFIXES)) else name
