"""Segments a user's images with a method, its weights and a few labelled supports."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from protocols.data.annotations.survey import ShapeOptions
from protocols.data.rasters import Raster, Window
from protocols.episodes.protocol import MAX_SHOTS
from protocols.episodes.protocol_data import RecipeContext
from protocols.experiment import check_known, method_names
from protocols.inference.classes import class_map, map_classes
from protocols.inference.rasters import TilingOptions
from protocols.inference.supports import Source, Support, binary_mask, support_masks
from protocols.inference.tiles import best_crops, blend_tiles, natural_tile, pad_to_square, tile_windows
from protocols.jobs.config import resolve_config
from protocols.jobs.job import ModelSpec
from protocols.jobs.supplied_checkpoint import check_checkpoint, find_checkpoint
from protocols.options import Options
from protocols.outputs.named_checkpoints import named_trainings
from protocols.runtime.console import log, progress
from registry import IGNORE, UserError
from registry.labels import resize_labels

OPTIONS = ("checkpoint", "backbone", "settings", "changed_code", "precision", "device", "batch_size")
WHOLE_SIDE = 4096
"""An image that is not tiled is shrunk to at most this side on reading, and its mask is enlarged again."""
Shot = tuple[np.ndarray, np.ndarray]


class Predictor:
    """A method with fixed supports. Call it with an image to get that image's mask, or its class map.

    Args:
        supports: Each a `Support`, or an image and its mask.
        method: A registered name, or a Python file.
        labels: A `label` for each of several classes. By default, every class that the supports mark.
        class_names: A `class_name` for each of several classes.
        unlabelled: More images with the target, for a method that takes some.
        runs: The output folder in which `checkpoint` may be a run's name.
        fold: Which fold's checkpoint to take, of that run or of a path with `{fold}`.
        **options: The fields of `TilingOptions`, and those of `run` that `OPTIONS` names.

    Attributes:
        classes: The value, label, name and colour of each class, in the order of the scores.
    """

    def __init__(
        self,
        supports: Sequence[Support | tuple[Source, Source]],
        method: str = "dino",
        *,
        labels: Sequence[object] = (),
        class_names: Sequence[str] = (),
        unlabelled: Sequence[Source] = (),
        runs: str | Path = "runs",
        fold: int | None = None,
        **options: Any,
    ) -> None:
        tiling = {key: options.pop(key) for key in TilingOptions.model_fields if key in options}
        if tiling.get("label") is not None:
            tiling["label"] = str(tiling["label"])
        self.tiling = TilingOptions.parse(tiling, spell=lambda key: f"--{key.replace('_', '-')}")
        self.options = Options.among(OPTIONS, options)
        if 0 < (self.tiling.tile or 0) < 32:
            raise UserError(f"Cannot use --tile={self.tiling.tile}. Give at least 32, or 0 to see each image whole.")
        labels = _one_or_several("label", self.tiling.label, labels)
        class_names = _one_or_several("class_name", self.tiling.class_name, class_names)
        labelled = [item if isinstance(item, Support) else Support(*item) for item in supports]
        shots = self._read_supports(labelled, labels, class_names)
        # One method, built for one K, serves every class. A checkpoint may be tied to as many as the user has given.
        count = max(*map(len, shots), len(labelled) if self.options.checkpoint else 1)
        model = _model_spec(method, count, self.options, Path(runs), fold)

        from protocols.evaluation.fixed_support import FixedSupportModel
        from protocols.jobs.build import load_for_eval
        from protocols.runtime.device import Hardware

        self.hardware = Hardware.of(self.options)
        self.method = load_for_eval(model).to(self.hardware.device)
        if unlabelled and not self.method.unlabelled.count:
            raise UserError(f"{model.config.title} takes no unlabelled images. Drop --unlabelled, or use agmtr.")
        if self.method.wants_class_names and not class_names:
            raise UserError(f"{model.config.title} needs to be told what the target is. Give --class-name.")
        images, precision = self._read_unlabelled(unlabelled), self.options.precision
        self._models = [
            FixedSupportModel(self.method, list(islice(cycle(own), count)), images, self.hardware, precision, each.name)
            for own, each in zip(shots, self.classes, strict=True)
        ]

    def __call__(self, image: Source) -> np.ndarray:
        """Returns the `(H, W)` bool mask of a file or of an `(H, W, 3)` RGB array.

        For several classes it is a uint8 map: 0 background, each class's value, and 255 no data.
        """
        with self.tiling.open(image) as raster:
            return np.concatenate([strip if self.classes[1:] else strip == 1 for strip in self.strips(raster)])

    def scores(self, image: Source) -> np.ndarray:
        """Returns `(C, H, W)` float32: by how much each class's score beats its background's. No data is NaN."""
        with self.tiling.open(image) as raster:
            return np.concatenate(list(self.score_strips(raster)), axis=1)

    def strips(self, raster: Raster) -> Iterator[np.ndarray]:
        """Yields the map from the top down, in uint8 strips: 0 background, each class's value, 255 no data."""
        return (class_map(scores, self.classes) for scores in self.score_strips(raster))

    def score_strips(self, raster: Raster) -> Iterator[np.ndarray]:
        """Yields what `scores` returns, in strips from the top down."""
        with self.hardware.oom_hint():
            if (tile := self._tile_for(raster)) is None:
                yield from self._untiled_strips(raster)
                return
            rows = tile_windows(raster.shape, tile, self.tiling.overlap)
            label = f"Segmenting {Path(raster.name).name} in tiles of {tile} pixels"
            with progress(label, sum(map(len, rows)), "tile") as bar:
                batch_size = self.hardware.batch_for(self.method.frame.size)
                yield from blend_tiles(raster, rows, tile, self._margins, batch_size, bar.update, len(self.classes))

    def _untiled_strips(self, raster: Raster) -> Iterator[np.ndarray]:
        pixels, _ = raster.read(raster.whole, WHOLE_SIDE)
        prediction, (height, width) = self._margins([pixels])[0], raster.shape
        columns = np.arange(width) * prediction.shape[2] // width
        for top in range(0, height, 512):
            rows = np.arange(top, min(height, top + 512)) * prediction.shape[1] // height
            valid = raster.read(Window(top, 0, len(rows), width))[1]
            yield np.where(valid, prediction[:, rows][..., columns], np.float32(np.nan))

    def _margins(self, images: list[np.ndarray]) -> np.ndarray:
        from protocols.evaluation.predictions import margins, not_finite_error

        episodes = self._models[0].encode(images)
        found = np.empty((len(images), len(self._models), *images[0].shape[:2]), np.float32)
        for index, model in enumerate(self._models):
            scores = model.scores(model.with_queries_of(episodes) if index else episodes)
            if not scores.isfinite().all():
                raise not_finite_error(self.method)
            found[:, index] = margins(scores, self.method.frame, images[0].shape).cpu().numpy()
        return found

    def _tile_for(self, raster: Raster) -> int | None:
        """Returns the supports' tile side, or else their own side if the image is far larger; None for no tiling."""
        if self.tiling.tile == 0:
            return None
        return self.tile or (self._support_side if max(raster.shape) > 2.5 * self._support_side else None)

    def _read_supports(self, supports: Sequence[Support], labels: list[str], names: list[str]) -> list[list[Shot]]:
        """Sets the classes and the tile side, and returns each class's shots, from the supports that show it."""
        if not 1 <= len(supports) <= MAX_SHOTS:
            raise UserError(f"Give from 1 to {MAX_SHOTS} labelled images, with --support, --box or --scribble.")
        with ExitStack() as stack:
            rasters = [stack.enter_context(self.tiling.open(support.image)) for support in supports]
            options = ShapeOptions(self.tiling.class_key, self.tiling.lines)
            masks, labels = support_masks(supports, [raster.shape for raster in rasters], labels, options)
            if names and len(names) != len(labels):
                raise UserError(f"Give --class-name once for each class, in this order: {'; '.join(labels)}.")
            self.classes, numbers = map_classes(labels, names), range(1, len(labels) + 1)
            if labels[1:]:
                values = "; ".join(f"{each.value} for --label {each.label}" for each in self.classes)
                log(f"The map's values are {values}.")

            def showing(number: int) -> Iterator[tuple[Raster, np.ndarray]]:
                pairs = zip(rasters, masks, strict=True)
                return ((raster, binary_mask(mask, number)) for raster, mask in pairs if (mask == number).any())

            self._support_side = min(WHOLE_SIDE, max(256, int(np.median([max(mask.shape) for mask in masks]))))
            self.tile = self.tiling.tile
            sides = (natural_tile(mask) for number in numbers for _, mask in showing(number))
            if self.tile is None and (tiles := list(filter(None, sides))):
                self.tile = min(WHOLE_SIDE, int(np.median(tiles)))
                log(f"The supports' objects are small, so tiles of {self.tile} pixels are used. See --tile.")
            crops = min(self.tiling.crops or (1 if self.options.checkpoint else 5), MAX_SHOTS // len(supports))
            return [[shot for pair in showing(number) for shot in self._shots(*pair, crops)] for number in numbers]

    def _shots(self, raster: Raster, mask: np.ndarray, crops: int) -> list[Shot]:
        if not self.tile:
            return [_make_shot(raster.read(raster.whole, WHOLE_SIDE), mask, raster)]
        windows = best_crops(mask, self.tile, crops)
        shots = [_make_shot(raster.read(window), mask[window.slices], raster) for window in windows]
        return [(pad_to_square(pixels, self.tile), pad_to_square(mask, self.tile)) for pixels, mask in shots]

    def _read_unlabelled(self, images: Sequence[Source]) -> list[np.ndarray]:
        """Returns as many images as the method takes. Tiled scenes take turns to give a tile, from the centre out."""
        views, count = [], self.method.unlabelled.count
        for image in images[:count]:
            with self.tiling.open(image) as raster:
                if (tile := self._tile_for(raster)) is None:
                    views.append([raster.read(raster.whole, WHOLE_SIDE)[0]])
                    continue
                windows = [window for row in tile_windows(raster.shape, tile, 0) for window in row]
                centre = (np.array(raster.shape) - tile) / 2
                windows.sort(key=lambda window: np.hypot(*(window[:2] - centre)))
                views.append([pad_to_square(raster.read(window)[0], tile) for window in windows[:count]])
        if len(images) > count:
            log(f"The method takes {count} unlabelled images, so the others are left out. See --set unlabelled=N.")
        return list(islice((view for turn in zip_longest(*views) for view in turn if view is not None), count))


def _one_or_several(key: str, one: str | None, several: Sequence[object]) -> list[str]:
    if isinstance(several, str) or (one and len(several)):
        raise UserError(f"Give either one {key}, or a list as {key}s.")
    return [one] if one else [str(each) for each in several]


def _make_shot(view: tuple[np.ndarray, np.ndarray], mask: np.ndarray, raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    pixels, valid = view
    mask = np.where(valid, resize_labels(mask, *valid.shape), np.uint8(IGNORE))
    if not (mask == 1).any():
        raise UserError(
            f"The target in {raster.name} lies on no data, or is too small to see. Check it, or give --tile."
        )
    return pixels, mask


def _checkpoint_path(checkpoint: str, runs: Path, fold: int | None) -> str:
    """Returns the file of the run with that name, or else the path as it was given."""
    if not (trainings := named_trainings(runs, checkpoint)):
        if fold is None and "{fold}" in checkpoint:
            raise UserError("--checkpoint holds {fold}. Give its number as --fold.")
        return checkpoint
    if len(fitting := [each for each in trainings if fold in (None, each.fold)]) != 1:
        choices = "".join(f"\n  fold {each.fold}: {each.path}" for each in fitting or trainings)
        raise UserError(f"Choose one checkpoint of '{checkpoint}' with --fold, or give its path:{choices}")
    return str(fitting[0].path)


def _model_spec(method: str, shots: int, options: Options, runs: Path, fold: int | None) -> ModelSpec:
    name, *others = method_names([method])
    if others:
        raise UserError(f"{method} registers several methods. Give a file with one.")
    template = options.checkpoint and _checkpoint_path(options.checkpoint, runs, fold)
    path, meta = find_checkpoint(template, name, fold or 0) if template else (None, None)
    config = resolve_config(name, RecipeContext("own", shots), "paper", options.overrides, meta or path)
    check_known(options.overrides, [config])
    if path:
        check_checkpoint(path, meta, config, options)
    elif config.stages:
        raise UserError(
            f"{config.title} must be trained first. Give --checkpoint, from `fssbench run`, or use --method dino."
        )
    return ModelSpec(config, shots, 1, meta.seed if meta else 0, path, meta)
