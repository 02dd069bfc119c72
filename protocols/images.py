"""Image files to arrays, the way up that a viewer shows them, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from registry import UserError
from registry.storage import atomic

MAX_PIXELS = 8192 * 8192
MAX_SCENE_PIXELS = 20_000 * 20_000
"""The limit for scenes that are about to be cut into tiles."""
SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"})

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit lies below that of a scene
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_SCENE_PIXELS)


def read_image(path: Path, *, scene: bool = False, deep: bool = False) -> np.ndarray:
    """`(H, W, 3)` uint8 RGB. If `deep`, an image of more than 8 bits keeps its samples, and if grey its one band."""
    with opened(path, scene=scene) as image:
        if (samples := deep_samples(image, path)) is None:
            image = image.convert("RGBA") if image.mode == "P" else image  # in one step, Pillow warns of transparency
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if not deep:
        raise UserError(
            f"{path} has more than 8 bits a sample, and no one scaling suits all such images. Convert it to 8 bits."
        )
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


def write_image(path: Path, pixels: np.ndarray, notes: PngImagePlugin.PngInfo | None = None) -> Path:
    """Writes a uint8 array atomically, and returns the path: as JPEG if that ends in .jpg, else as PNG with `notes`."""
    with atomic(path) as scratch:
        if path.suffix == ".jpg":
            Image.fromarray(pixels).save(scratch, "JPEG", quality=95)
        else:
            Image.fromarray(pixels).save(scratch, "PNG", pnginfo=notes, compress_level=1)
    return path


@contextmanager
def opened(path: Path, *, scene: bool = False) -> Iterator[Image.Image]:
    """The image, within the limit for a `scene` or for a tile. Any failure to read it names the file."""
    limit = MAX_SCENE_PIXELS if scene else MAX_PIXELS
    too_large = UserError(f"{path} has more than {limit:,} pixels. Cut it into tiles.")
    try:
        with Image.open(path) as image:
            if image.width * image.height > limit:
                raise too_large
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Check the path.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} cannot be read as an image ({error}). Replace it with a whole copy.") from None
