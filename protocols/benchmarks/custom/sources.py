"""Finds the files that a user's description names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from protocols.benchmarks.custom.description import Files
from protocols.data.annotations.base import Annotations
from protocols.data.annotations.formats import SUFFIXES, open_annotations
from protocols.data.annotations.survey import ShapeOptions
from protocols.data.layout import (
    by_stem,
    image_files,
    listed_pairs,
    locate,
    paired,
    plain_name,
    read_names,
    without_extension,
)
from protocols.data.splits import Pairs, unpaired
from registry import UserError

Item = TypeVar("Item")


class Sources:
    """Finds the images and labels of each section of a description.

    Args:
        roots: The folders in which its relative paths are looked up.
        published: Whether the masks of an instances file are rasterised as the COCO benchmark does it.

    Attributes:
        options: What the description says about shapes.
    """

    def __init__(self, roots: list[Path], *, published: bool) -> None:
        self.roots, self.published, self._instances = roots, published, dict[object, Annotations]()
        self.options = ShapeOptions()

    def path(self, key: str, text: str | None) -> Path:
        """Returns the file or folder at `text`, which is the value of the description's `key`."""
        if text is None:
            raise UserError(f"'{key}' is missing. Give 'images' with 'masks' or 'annotations', or else 'list'.")
        if (path := self._locate(text)) is None:
            expected = self.roots[0] / Path(plain_name(text)).expanduser()
            raise UserError(f"'{key}' names {expected}, which is not there. Correct the path.")
        if key != "annotations" and path.is_dir() != (key in ("images", "masks")):
            remedy = "Give shapes as 'annotations'." if key == "masks" else "Correct it."
            raise UserError(f"'{key}' names {path}, which is not a {'file' if path.is_dir() else 'folder'}. {remedy}")
        return path

    def instances(self, files: Files) -> Annotations:
        """Returns the section's shapes, which are parsed at most once."""
        path = self.path("annotations", files.annotations)
        # A folder that is not there matters only once its section is used.
        folder = files.images and (self._locate(files.images) or self.roots[0] / files.images)
        if (key := (path, folder, files.split)) not in self._instances:
            self._instances[key] = open_annotations(
                path, folder or None, self.options, published=self.published, split=files.split
            )
        return self._instances[key]

    def _locate(self, text: str) -> Path | None:
        return locate(self.roots, str(Path(plain_name(text)).expanduser()), text)

    def pairs(self, files: Files, *, skip: bool) -> tuple[Path, Pairs]:
        """Returns a section's folder and its image–label pairs. With `skip`, an unpaired file is left out."""
        if files.annotations:
            shapes = self.instances(files)
            folder = self.path("images", files.images) if files.images else shapes.folder
            return folder, self._keep_listed(files, shapes.files(skip=skip), skip)
        if files.list:
            list_file = self.path("list", files.list)
            pairs = listed_pairs(list_file, [*self.roots, list_file.parent], skip=skip)
            return list_file.parent, self._keep_listed(files, pairs, skip)
        folder, masks = self.path("images", files.images), self._mask_files(files)
        mask_files = set(masks.values())
        candidates = {name: file for name, file in image_files(folder, deep=True).items() if file not in mask_files}
        images = by_stem(candidates, files.image_suffix)
        if not images:
            raise UserError(f"{folder} holds no images apart from masks. Correct 'images', or give 'mask_suffix'.")
        if images.keys().isdisjoint(masks):
            raise UserError(
                f"No mask is named like an image: there are {next(iter(images.values()))} and "
                f"{next(iter(masks.values()))}. Give what their names add as 'mask_suffix' or 'image_suffix'."
            )
        if files.names:
            images = self._keep_listed(files, images, skip)
            masks = {name: file for name, file in masks.items() if name in images}
        return folder, paired(images, masks, skip=skip)

    def _mask_files(self, files: Files) -> dict[str, Path]:
        folder, suffix = self.path("masks", files.masks), files.mask_suffix
        masks = {name: file for name, file in image_files(folder, deep=True).items() if file.stem.endswith(suffix)}
        if not suffix and files.images and self.path("images", files.images).samefile(folder):
            masks = {name: file for name, file in masks.items() if file.suffix.lower() == ".png"}
        if not masks:
            polygons = image_files(folder, deep=True, suffixes=SUFFIXES)
            remedy = "If its files hold shapes, give it as 'annotations'." if polygons else "Correct 'masks'."
            raise UserError(f"{folder} holds no masks{f' named …{suffix}' if suffix else ''}. {remedy}")
        return by_stem(masks, suffix)

    def _keep_listed(self, files: Files, items: Mapping[str, Item], skip: bool) -> dict[str, Item]:
        """Returns the items that the `names` file lists, with or without extension; all if there is no such file."""
        if not files.names:
            return dict(items)
        file = self.path("names", files.names)
        by_alias = {without_extension(name): name for name in items} | {name: name for name in items}
        names = {name: by_alias.get(name) or by_alias.get(without_extension(name)) for name in read_names(file)}
        if not names:
            raise UserError(f"{file} lists no images. Write one name on each line, or remove 'names' to use all.")
        errors = [f"{file} names {name}, which has no labelled image" for name, match in names.items() if not match]
        unpaired(errors, skip=skip)
        return {match: items[match] for match in names.values() if match}

    def masks(self, files: Files) -> list[Path]:
        """Returns a section's mask files, paired or not."""
        if files.list:
            return [mask for _, mask in self.pairs(files, skip=True)[1].values()]
        return list(self._mask_files(files).values())
