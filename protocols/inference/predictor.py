"""Segments a user's images with a method, its weights and a few labelled supports."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from protocols.data.annotations.survey import ShapeOptions
from protocols.data.rasters import Raster, Window
from protocols.episodes.protocol import MAX_SHOTS
from protocols.episodes.protocol_data import RecipeContext
from protocols.experiment import check_known, method_names
from protocols.inference.rasters import TilingOptions
from protocols.inference.supports import Source, Support, support_masks
from protocols.inference.tiles import best_crops, blend_tiles, natural_tile, pad_to_square, tile_windows
from protocols.jobs.config import resolve_config
from protocols.jobs.job import ModelSpec
from protocols.jobs.supplied_checkpoint import check_checkpoint, find_checkpoint
from protocols.options import Options
from protocols.runtime.console import log, progress
from registry import IGNORE, UserError
from registry.labels import resize_labels

OPTIONS = ("checkpoint", "backbone", "settings", "changed_code", "precision", "device", "batch_size")
WHOLE_SIDE = 4096
"""An image that is not tiled is shrunk to at most this side on reading, and its mask is enlarged again."""


class Predictor:
    """A method with fixed supports. Call it with an image to get that image's mask.

    Args:
        supports: Each a `Support`, or an image and its mask.
        method: A registered name, or a Python file.
        unlabelled: More images with the target, for a method that takes some.
        **options: The fields of `TilingOptions`, and those of `run` that `OPTIONS` names.
    """

    def __init__(
        self,
        supports: Sequence[Support | tuple[Source, Source]],
        method: str = "dino",
        *,
        unlabelled: Sequence[Source] = (),
        **options: Any,
    ) -> None:
        tiling = {key: options.pop(key) for key in TilingOptions.model_fields if key in options}
        if tiling.get("label") is not None:
            tiling["label"] = str(tiling["label"])
        self.tiling = TilingOptions.parse(tiling, spell=lambda key: f"--{key.replace('_', '-')}")
        self.options = Options.among(OPTIONS, options)
        if 0 < (self.tiling.tile or 0) < 32:
            raise UserError(f"Cannot use --tile={self.tiling.tile}. Give at least 32, or 0 to see each image whole.")
        shots = self._read_supports([item if isinstance(item, Support) else Support(*item) for item in supports])
        model = _model_spec(method, len(shots), self.options)

        from protocols.evaluation.fixed_support import FixedSupportModel
        from protocols.jobs.build import load_for_eval
        from protocols.runtime.device import Hardware

        self.hardware = Hardware.of(self.options)
        self.method = load_for_eval(model).to(self.hardware.device)
        if unlabelled and not self.method.unlabelled.count:
            raise UserError(f"{model.config.title} takes no unlabelled images. Drop --unlabelled, or use agmtr.")
        if self.method.wants_class_names and not self.tiling.class_name:
            raise UserError(f"{model.config.title} needs to be told what the target is. Give --class-name.")
        images, name = self._read_unlabelled(unlabelled), self.tiling.class_name or ""
        self._model = FixedSupportModel(self.method, shots, images, self.hardware, self.options.precision, name)

    def __call__(self, image: Source) -> np.ndarray:
        """Returns the `(H, W)` bool mask of a file or of an `(H, W, 3)` RGB array."""
        with self.tiling.open(image) as raster:
            return np.concatenate([strip == 1 for strip in self.strips(raster)])

    def strips(self, raster: Raster) -> Iterator[np.ndarray]:
        """Yields the mask from the top down, in uint8 strips: 0 background, 1 target, 255 no data."""
        with self.hardware.oom_hint():
            if (tile := self._tile_for(raster)) is None:
                yield from self._untiled_strips(raster)
                return
            rows = tile_windows(raster.shape, tile, self.tiling.overlap)
            label = f"Segmenting {Path(raster.name).name} in tiles of {tile} pixels"
            with progress(label, sum(map(len, rows)), "tile") as bar:
                batch_size = self.hardware.batch_for(self.method.frame.size)
                yield from blend_tiles(raster, rows, tile, self._margins, batch_size, bar.update)

    def _untiled_strips(self, raster: Raster) -> Iterator[np.ndarray]:
        pixels, _ = raster.read(raster.whole, WHOLE_SIDE)
        prediction, (height, width) = self._margins([pixels])[0] > 0, raster.shape
        columns = np.arange(width) * prediction.shape[1] // width
        for top in range(0, height, 512):
            rows = np.arange(top, min(height, top + 512)) * prediction.shape[0] // height
            valid = raster.read(Window(top, 0, len(rows), width))[1]
            yield np.where(valid, prediction[rows][:, columns], np.uint8(IGNORE))

    def _margins(self, images: list[np.ndarray]) -> np.ndarray:
        from protocols.evaluation.predictions import margins, not_finite_error

        scores = self._model.scores(self._model.encode(images))
        if not scores.isfinite().all():
            raise not_finite_error(self.method)
        return margins(scores, self.method.frame, images[0].shape).cpu().numpy()

    def _tile_for(self, raster: Raster) -> int | None:
        """Returns the supports' tile side, or else their own side if the image is far larger; None for no tiling."""
        if self.tiling.tile == 0:
            return None
        return self.tile or (self._support_side if max(raster.shape) > 2.5 * self._support_side else None)

    def _read_supports(self, supports: Sequence[Support]) -> list[tuple[np.ndarray, np.ndarray]]:
        if not 1 <= len(supports) <= MAX_SHOTS:
            raise UserError(f"Give from 1 to {MAX_SHOTS} labelled images, with --support, --box or --scribble.")
        with ExitStack() as stack:
            rasters = [stack.enter_context(self.tiling.open(support.image)) for support in supports]
            options = ShapeOptions(self.tiling.class_key, self.tiling.lines)
            masks = list(support_masks(supports, [raster.shape for raster in rasters], self.tiling.label, options))
            self._support_side = min(WHOLE_SIDE, max(256, int(np.median([max(mask.shape) for mask in masks]))))
            self.tile = self.tiling.tile
            if self.tile is None and (tiles := list(filter(None, map(natural_tile, masks)))):
                self.tile = min(WHOLE_SIDE, int(np.median(tiles)))
                log(f"The supports' objects are small, so tiles of {self.tile} pixels are used. See --tile.")
            if not self.tile:
                views = [raster.read(raster.whole, WHOLE_SIDE) for raster in rasters]
                return [
                    _make_shot(view, mask, raster) for view, mask, raster in zip(views, masks, rasters, strict=True)
                ]
            crops = min(self.tiling.crops or (1 if self.options.checkpoint else 5), MAX_SHOTS // len(supports))
            shots = [
                _make_shot(raster.read(window), mask[window.slices], raster)
                for raster, mask in zip(rasters, masks, strict=True)
                for window in best_crops(mask, self.tile, crops)
            ]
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


def _make_shot(view: tuple[np.ndarray, np.ndarray], mask: np.ndarray, raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    pixels, valid = view
    mask = np.where(valid, resize_labels(mask, *valid.shape), np.uint8(IGNORE))
    if not (mask == 1).any():
        raise UserError(
            f"The target in {raster.name} lies on no data, or is too small to see. Check it, or give --tile."
        )
    return pixels, mask


def _model_spec(method: str, shots: int, options: Options) -> ModelSpec:
    name, *others = method_names([method])
    if others:
        raise UserError(f"{method} registers several methods. Give a file with one.")
    if "{fold}" in (options.checkpoint or ""):
        raise UserError("predict has no folds. Put a fold's number in --checkpoint, in place of {fold}.")
    path, meta = find_checkpoint(options.checkpoint, name, 0) if options.checkpoint else (None, None)
    config = resolve_config(name, RecipeContext("own", shots), "paper", options.overrides, meta or path)
    check_known(options.overrides, [config])
    if path:
        check_checkpoint(path, meta, config, options)
    elif config.stages:
        raise UserError(
            f"{config.title} must be trained first. Give --checkpoint, from `fssbench run`, or use --method dino."
        )
    return ModelSpec(config, shots, 1, meta.seed if meta else 0, path, meta)
