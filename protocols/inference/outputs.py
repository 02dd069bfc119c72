"""The files that `predict` writes. Each holds the digest of its pixels, and is replaced only while that fits."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from protocols.data.images import MAX_SCENE_PIXELS, write_image
from protocols.data.layout import image_files
from protocols.data.rasters import Raster
from protocols.data.tiffs import open_tiff
from registry import IGNORE, UserError
from registry.labels import RED, overlay
from registry.storage import atomic

SIGNATURE = "fssbench predict"
OVERLAY_SIDE = 2048


class Outputs(NamedTuple):
    """Where a query's mask, its GeoTIFF mask if it has a place, and its overlay go."""

    mask: Path
    geo: Path
    overlay: Path


def image_paths(paths: Iterable[str | Path]) -> list[Path]:
    """The files, and the images that lie directly in the folders, once each."""
    files: dict[Path, Path] = {}
    for path in (Path(each).expanduser() for each in paths):
        if not path.exists():
            raise UserError(f"There is no file or folder {path}. Check the path.")
        if not (found := list(image_files(path).values()) if path.is_dir() else [path]):
            raise UserError(f"{path} holds no images. Give image files, or the folder that they are in.")
        files |= {file.resolve(): file for file in found}
    return list(files.values())


def planned(queries: Sequence[Path], inputs: Sequence[Path], out: Path) -> dict[Path, Outputs]:
    """Each query's outputs, once it is certain that writing them loses nothing."""
    plans, owners, read = {}, dict[str, Path](), {file.resolve() for file in (*queries, *inputs)}
    for query in queries:
        if (first := owners.setdefault(query.stem.casefold(), query)) is not query:
            raise UserError(f"{first} and {query} would both give {query.stem}.png. Rename one, or run them apart.")
        plans[query] = Outputs(
            out / f"{query.stem}.png", out / f"{query.stem}.tif", out / "overlays" / f"{query.stem}.png"
        )
        for file in plans[query]:
            if file.resolve() in read or (file.exists() and not _untouched(file)):
                what = "is an input" if file.resolve() in read else "was not written by predict, or has been edited"
                raise UserError(f"{file} {what}, and would be overwritten. Give another folder as --out.")
    return plans


def write(outputs: Outputs, raster: Raster, strips: Iterable[np.ndarray]) -> Path:
    """Writes a mask as its strips come, and returns its file: the GeoTIFF if there is one, else the PNG."""
    (height, width), (shown, _) = raster.shape, raster.read(raster.whole, OVERLAY_SIDE)
    rows, columns = (np.arange(few) * many // few for few, many in zip(shown.shape, raster.shape, strict=False))
    small, top = np.zeros(shown.shape[:2], np.uint8), 0
    whole = np.zeros(raster.shape, np.uint8) if height * width <= MAX_SCENE_PIXELS else None
    as_tiff = bool(raster.geo) or whole is None
    for strip in _through_tiff(outputs.geo, raster, strips) if as_tiff else strips:
        within = (top <= rows) & (rows < top + len(strip))
        small[within] = strip[rows[within] - top][:, columns]
        if whole is not None:
            whole[top : top + len(strip)] = (strip == 1) * np.uint8(255)
        top += len(strip)
    if whole is not None:
        _write_png(outputs.mask, whole)
    _write_png(outputs.overlay, overlay(shown, small, RED))
    return outputs.geo if as_tiff else outputs.mask


def _through_tiff(path: Path, raster: Raster, strips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    (height, width), top = raster.shape, 0
    layout = {
        "count": 1,
        "dtype": "uint8",
        "nodata": IGNORE,
        "tiled": True,
        "compress": "deflate",
        "bigtiff": "if_safer",
    }
    pixels = hashlib.sha256()
    with atomic(path) as scratch:
        # GDAL keeps a CRS that GeoTIFF cannot express in a sidecar, and an old one would override the new file's.
        new_sidecar, sidecar = (file.with_name(f"{file.name}.aux.xml") for file in (scratch, path))
        try:
            with open_tiff(scratch, "w", height=height, width=width, **layout, **raster.geo) as dataset:
                for strip in strips:
                    dataset.write(strip, 1, window=((top, top := top + len(strip)), (0, width)))
                    pixels.update(strip.tobytes())
                    yield strip
                dataset.update_tags(TIFFTAG_SOFTWARE=_signature(pixels))
            if new_sidecar.exists():
                new_sidecar.replace(sidecar)
            elif path.exists():
                sidecar.unlink(missing_ok=True)
        finally:
            new_sidecar.unlink(missing_ok=True)


def _write_png(path: Path, pixels: np.ndarray) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", _signature(hashlib.sha256(pixels.tobytes())))
    write_image(path, pixels, notes)


def _signature(pixels: Any) -> str:
    return f"{SIGNATURE} {pixels.hexdigest()[:16]}"


def _untouched(file: Path) -> bool:
    """Returns whether `predict` wrote the file, and its pixels are still the same."""
    with suppress(OSError, UserError, Image.DecompressionBombError):
        if file.suffix != ".tif":
            with Image.open(file) as image:
                signed = image.info.get("Software", "")
                return signed.startswith(SIGNATURE) and signed == _signature(hashlib.sha256(image.tobytes()))
        with open_tiff(file) as dataset:
            signed, pixels = dataset.tags().get("TIFFTAG_SOFTWARE", ""), hashlib.sha256()
            if not signed.startswith(SIGNATURE):
                return False
            for top in range(0, dataset.height, 512):
                rows = top, min(top + 512, dataset.height)
                pixels.update(dataset.read(window=(rows, (0, dataset.width))).tobytes())
            return signed == _signature(pixels)
    return False
