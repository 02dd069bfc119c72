"""Image files to arrays, the way up that a viewer shows them, and back."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from registry import UserError
from registry.storage import atomic

MAX_PIXELS = 8192 * 8192
MAX_SCENE_PIXELS = 20_000 * 20_000
"""The limit for scenes that are about to be cut into tiles."""
SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif"})

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit lies below that of a scene
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_SCENE_PIXELS)
# Pillow logs this for each many-band TIFF, which is then read in another way.
logging.getLogger("PIL.TiffImagePlugin").addFilter(lambda record: "samples per pixel" not in record.getMessage())


class NotPlain(UserError):
    """An image that is not 8-bit grey or RGB, and so needs `rasters` to read it."""


def read_image(path: Path, *, scene: bool = False, deep: bool = False, exif: bool = True) -> np.ndarray:
    """`(H, W, 3)` uint8 RGB. If `deep`, an image of more than 8 bits keeps its samples, and if grey its one band."""
    with opened(path, scene=scene, exif=exif) as image:
        if (samples := deep_samples(image, path)) is None:
            image = image.convert("RGBA") if image.mode == "P" else image  # in one step, Pillow warns of transparency
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if not deep:
        raise NotPlain(f"{path} has more than 8 bits a sample, which this data set does not. Convert it to 8 bits.")
    return samples


def deep_samples(image: Image.Image, path: Path) -> np.ndarray | None:
    """The `(H, W)` or `(H, W, 3)` samples of an opened image that has more than 8 bits; else None."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    bits = max(getattr(image, "tag_v2", {}).get(258, [8]))
    if image.format == "PNG":
        with path.open("rb") as file:
            bits = file.read(25)[24]
    if bits <= 8:
        return None
    import cv2  # of colours, Pillow keeps only the high bytes

    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)[..., ::-1]


def write_image(
    path: Path, pixels: np.ndarray, notes: PngImagePlugin.PngInfo | None = None, palette: bytes = b""
) -> Path:
    """Writes a uint8 array atomically, and returns the path: as JPEG if that ends in .jpg, else as PNG with `notes`.

    With a `palette` of RGB triples, the pixels are its indices.
    """
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    with atomic(path) as scratch:
        if path.suffix == ".jpg":
            image.save(scratch, "JPEG", quality=95)
        else:
            image.save(scratch, "PNG", pnginfo=notes, compress_level=1)
    return path


def check_pixels(path: Path, count: float, *, scene: bool) -> None:
    """Refuses an image with more pixels than the limit for a `scene`, or else for a tile."""
    if count > (limit := MAX_SCENE_PIXELS if scene else MAX_PIXELS):
        raise UserError(f"{path} has more than {limit:,} pixels. Cut it into tiles.")


def check_same_orientation(image: Path, labels: Path, remedy: str) -> None:
    """Refuses a pair that EXIF tags turn differently, unless its shape shows which way up the labels are."""
    (turn, square), (other, _) = orientation(image), orientation(labels)
    if turn != other and (square or (turn > 4) == (other > 4)):
        raise UserError(
            f"An EXIF tag turns {image if turn > 1 else labels}, but not {labels if turn > 1 else image} in the same "
            f"way, so the labels may not lie on their objects. {remedy}"
        )


@contextmanager
def opened(path: Path, *, scene: bool = False, exif: bool = True, labels: bool = False) -> Iterator[Image.Image]:
    """Opens an image with Pillow. Any failure to read it names the file.

    Args:
        path: The file.
        scene: Whether the size limit for scenes applies, and not that for tiles.
        exif: Whether the image is turned as its EXIF tag says.
        labels: Whether it is a mask, of which no frame and no no-data value may be lost.
    """
    unsupported = "has many bands or deep samples, which are not supported here"
    try:
        with Image.open(path) as image:
            check_pixels(path, image.width * image.height, scene=scene)
            tags = getattr(image, "tag_v2", {})
            if tags.get(277, 1) > len(image.getbands()) and (labels or image.mode != "RGB"):
                raise NotPlain(f"{path} {unsupported}. Save it with one or three bands of 8 bits.")
            if labels and (42113 in tags or getattr(image, "n_frames", 1) > 1):
                raise UserError(
                    f"{path} has several pages or a no-data value. Save it as one page of class ids, or for a GeoTIFF "
                    'install the geo extra: pip install ".[geo]"'
                )
            if not exif and tags.get(274, 1) != 1:
                raise UserError(f"The orientation tag of {path} cannot be ignored in a TIFF. Save it without the tag.")
            if exif:
                ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Image.DecompressionBombError:
        check_pixels(path, math.inf, scene=scene)
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, Image.UnidentifiedImageError) and path.suffix.lower() in (".tif", ".tiff"):
            raise NotPlain(f"{path} {unsupported}, or is damaged. Save it with one or three 8-bit bands.") from None
        raise UserError(f"{path} cannot be read as an image ({error}). Replace it with a whole copy.") from None


def plain_size(path: Path, *, exif: bool = True) -> tuple[int, int] | None:
    """Returns the height and width in a file's header; None for a TIFF, or if Pillow cannot read it."""
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        if image.format != "TIFF":  # the size of those is turned already in some releases of Pillow
            return image.size if exif and orientation(path)[0] > 4 else (image.height, image.width)
    return None


def orientation(path: Path) -> tuple[int, bool]:
    """Returns the EXIF orientation, where 1 is upright and 5 to 8 swap the sides, and whether the image is square."""
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        turn = image.getexif().get(ExifTags.Base.Orientation, 1)
        return turn if turn in range(1, 9) else 1, image.width == image.height
    return 1, False
