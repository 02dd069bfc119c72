"""The files that `predict` writes. Each holds the digest of its content, and is replaced only while that fits."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from protocols.data.images import MAX_SCENE_PIXELS, write_image
from protocols.data.layout import image_files
from protocols.data.rasters import Raster
from protocols.data.tiffs import open_tiff
from protocols.inference import polygons
from protocols.inference.classes import MapClass, class_map
from registry import IGNORE, UserError
from registry.labels import overlay
from registry.storage import atomic

SIGNATURE = "fssbench predict"
OVERLAY_SIDE = 2048
EXTRAS = {"legends": ".json", "scores": ".tif", "polygons": ".geojson"}
"""The folder and the ending of each file that only some runs write."""


class Outputs(NamedTuple):
    """Where a query's files go.

    Attributes:
        geo: The GeoTIFF mask, if the query has a place.
        extras: Those of `EXTRAS` that are wanted.
        outdated: The other extras that an earlier run left, and that would no longer describe the mask.
    """

    mask: Path
    geo: Path
    overlay: Path
    extras: dict[str, Path]
    outdated: list[Path]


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


def planned(
    queries: Sequence[Path], inputs: Sequence[Path], out: Path, extras: Sequence[str] = ()
) -> dict[Path, Outputs]:
    """Each query's outputs, once it is certain that writing them loses nothing."""
    plans, owners, read = {}, dict[str, Path](), {file.resolve() for file in (*queries, *inputs)}
    for query in queries:
        if (first := owners.setdefault(query.stem.casefold(), query)) is not query:
            raise UserError(f"{first} and {query} would both give {query.stem}.png. Rename one, or run them apart.")
        files = {name: out / name / f"{query.stem}{ending}" for name, ending in EXTRAS.items()}
        wanted = {name: files.pop(name) for name in extras}
        outdated = [
            file for file in files.values() if file.exists() and file.resolve() not in read and _untouched(file)
        ]
        always = out / f"{query.stem}.png", out / f"{query.stem}.tif", out / "overlays" / f"{query.stem}.png"
        plans[query] = Outputs(*always, wanted, outdated)
        for file in (*always, *wanted.values()):
            if file.resolve() in read or (file.exists() and not _untouched(file)):
                what = "is an input" if file.resolve() in read else "was not written by predict, or has been edited"
                raise UserError(f"{file} {what}, and would be overwritten. Give another folder as --out.")
    return plans


def write(outputs: Outputs, raster: Raster, strips: Iterable[np.ndarray], classes: Sequence[MapClass]) -> Path:
    """Writes a mask as its `(C, H, W)` strips of scores come, and returns its file: the GeoTIFF, or else the PNG."""
    if "polygons" in outputs.extras:
        polygons.check_place(raster)
    (height, width), (shown, _) = raster.shape, raster.read(raster.whole, OVERLAY_SIDE)
    rows, columns = (np.arange(few) * many // few for few, many in zip(shown.shape, raster.shape, strict=False))
    small, top = np.zeros(shown.shape[:2], np.uint8), 0
    whole = np.zeros(raster.shape, np.uint8) if height * width <= MAX_SCENE_PIXELS else None
    as_tiff = bool(raster.geo) or whole is None
    with ExitStack() as stack:
        if as_tiff:
            add_map = stack.enter_context(_tiff(outputs.geo, raster, count=1, dtype="uint8", nodata=IGNORE, tiled=True))
        if file := outputs.extras.get("scores"):
            layout = {"count": len(classes), "dtype": "float32", "nodata": np.nan}
            add_scores = stack.enter_context(_tiff(file, raster, [each.name for each in classes], **layout))
        for scores in strips:
            strip = class_map(scores, classes)
            if as_tiff:
                add_map(strip[None], top)
            if file:
                add_scores(scores, top)
            within = (top <= rows) & (rows < top + len(strip))
            small[within] = strip[rows[within] - top][:, columns]
            if whole is not None:
                whole[top : top + len(strip)] = strip if classes[1:] else (strip == 1) * np.uint8(255)
            top += len(strip)
    for file in outputs.outdated:
        file.unlink(missing_ok=True)
    palette = np.zeros((256, 3), np.uint8)
    palette[IGNORE] = 255
    for each in classes:
        palette[each.value], shown = each.colour, overlay(shown, (small == each.value).view(np.uint8), each.colour)
    if whole is not None:
        _write_png(outputs.mask, whole, palette.tobytes() if classes[1:] else b"")
    _write_png(outputs.overlay, shown)
    if file := outputs.extras.get("legends"):
        _write_json(file, {"background": 0, "no_data": IGNORE}, "classes", (each._asdict() for each in classes))
    if file := outputs.extras.get("polygons"):
        file.unlink(missing_ok=True)  # they are the last map's, and tracing may fail
        _write_json(file, {"type": "FeatureCollection"}, "features", polygons.features(outputs.geo, classes))
    return outputs.geo if as_tiff else outputs.mask


@contextmanager
def _tiff(
    path: Path, raster: Raster, names: Sequence[str] = (), **layout: Any
) -> Iterator[Callable[[np.ndarray, int], None]]:
    """Yields a function that takes each `(bands, H, W)` strip in turn, with its top row. `names` are the bands'."""
    (height, width), pixels = raster.shape, hashlib.sha256()
    layout |= {"compress": "deflate", "bigtiff": "if_safer"}

    def add(strip: np.ndarray, top: int) -> None:
        dataset.write(strip, window=((top, top + strip.shape[1]), (0, width)))
        pixels.update(_by_rows(strip))

    with atomic(path) as scratch:
        # GDAL keeps a CRS that GeoTIFF cannot express in a sidecar, and an old one would override the new file's.
        new_sidecar, sidecar = (file.with_name(f"{file.name}.aux.xml") for file in (scratch, path))
        try:
            with open_tiff(scratch, "w", height=height, width=width, **layout, **raster.geo) as dataset:
                for band, name in enumerate(names, 1):
                    dataset.set_band_description(band, name)
                yield add
                dataset.update_tags(TIFFTAG_SOFTWARE=_signature(pixels))
            if new_sidecar.exists():
                new_sidecar.replace(sidecar)
            elif path.exists():
                sidecar.unlink(missing_ok=True)
        finally:
            new_sidecar.unlink(missing_ok=True)


def _by_rows(strip: np.ndarray) -> bytes:
    """Returns the bytes of `(bands, H, W)` samples in an order that does not depend on where strips end."""
    return strip.swapaxes(0, 1).tobytes()


def _write_png(path: Path, pixels: np.ndarray, palette: bytes = b"") -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", _signature(hashlib.sha256(pixels.tobytes())))
    write_image(path, pixels, notes, palette)


def _write_json(path: Path, members: dict[str, Any], key: str, items: Iterable[object]) -> None:
    """Writes an object with those members, and under `key` the items, one to a line as they come."""
    with atomic(path) as scratch, scratch.open("w+b") as file:
        start = file.write(_first_line(hashlib.sha256()))
        file.write(f'{json.dumps(members)[1:-1]}, "{key}": ['.encode())
        for index, item in enumerate(items):
            file.write(f"{',' if index else ''}\n{json.dumps(item, ensure_ascii=False)}".encode())
        file.write(b"\n]}\n")
        file.seek(start)
        signed = _first_line(hashlib.file_digest(file, "sha256"))
        file.seek(0)
        file.write(signed)


def _first_line(rest: Any) -> bytes:
    return f'{{"software": "{_signature(rest)}",\n'.encode()


def _signature(pixels: Any) -> str:
    return f"{SIGNATURE} {pixels.hexdigest()[:16]}"


def _untouched(file: Path) -> bool:
    """Returns whether `predict` wrote the file, and its content is still the same."""
    with suppress(OSError, UserError, Image.DecompressionBombError):
        if file.suffix.endswith("json"):
            with file.open("rb") as text:
                return text.readline(100) == _first_line(hashlib.file_digest(text, "sha256"))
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
                pixels.update(_by_rows(dataset.read(window=(rows, (0, dataset.width)))))
            return signed == _signature(pixels)
    return False
