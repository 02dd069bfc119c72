"""How `predict` opens its images and cuts them into tiles."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from protocols.data.annotations.survey import Lines
from protocols.data.rasters import Raster, Reading, opened
from protocols.inference.supports import Source


class TilingOptions(Reading):
    """Options for reading supports and cutting images into tiles.

    Attributes:
        label: The target in masks that hold several values: a value or `red,green,blue`, several joined by +, or `any`.
            In files of shapes, a value is a class's name.
        class_key: The attribute that holds the class in VIA, GeoJSON and shapefiles, or `none` for one class.
        class_name: What the target is called, for a method that takes its name.
        lines: The width of the lines and points among shapes, or `fill` if lines are outlines.
        tile: The side of tiles, or 0 to see each image whole. By default it follows the size of the supports' objects.
        overlap: The share of a tile that the next one covers too.
        crops: The most tiles that are taken from a large support: by default 5, but 1 with a checkpoint.
    """

    label: str | None = None
    class_key: str | None = None
    class_name: str | None = None
    lines: Lines = None
    tile: int | None = Field(None, ge=0, le=8192)
    overlap: float = Field(0.25, ge=0, le=0.75)
    crops: PositiveInt | None = None

    @classmethod
    def _from_text(cls, key: str, value: Any) -> Any:
        keeps_text = key in ("class_key", "class_name")  # there, `none` is a value
        return value if keeps_text else super()._from_text(key, value)

    def open(self, image: Source) -> AbstractContextManager[Raster]:
        """Returns a context manager that yields the raster of a file or an array."""
        return opened(image if isinstance(image, np.ndarray) else Path(image).expanduser(), self)
