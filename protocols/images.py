"""Image and mask files to arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from registry import IGNORE, UserError

MAX_PIXELS = 8192 * 8192
SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"})
Colours = Mapping[tuple[int, int, int], int]


def image_files(folder: Path) -> list[Path]:
    """The folder's images in name order, without hidden files."""
    names = sorted(file.name for file in folder.iterdir())
    return [folder / name for name in names if name[0] != "." and name[name.rfind(".") :].lower() in SUFFIXES]


def read_image(path: Path) -> np.ndarray:
    """`(H, W, 3)` uint8 RGB."""
    with _opened(path) as image:
        if image.mode.startswith(("I", "F")):
            raise UserError(
                f"{path} has more than 8 bits a sample, and no one scaling suits all such images. Convert it to 8 bits."
            )
        return np.asarray(image.convert("RGB"))


def read_labels(path: Path, colours: Colours) -> np.ndarray:
    """`(H, W)` class ids from a grey, 16-bit, palette or RGB mask.

    Args:
        path: The mask. Its pixels hold ids, or the classes' colours.
        colours: The id of each colour, background included. Grey stands for the id of that value.
    """
    with _opened(path) as image:
        if image.mode == "P":
            return _from_palette(image, colours)
        if len(image.getbands()) < 3:
            labels = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
            return labels.astype(np.uint8) if labels.dtype == bool else labels
        pixels = np.asarray(image.convert("RGB")).astype(np.uint32)
    used, places = np.unique(pixels[..., 0] << 16 | pixels[..., 1] << 8 | pixels[..., 2], return_inverse=True)
    ids = []
    for packed in used.tolist():
        colour = (packed >> 16, packed >> 8 & 255, packed & 255)
        if (label := _label(colour, colours)) is None:
            raise UserError(
                f"{path} has the colour {colour}, which is no class's. Repair the mask, and save it "
                "without smoothing or lossy compression."
            )
        ids.append(label)
    return np.array(ids, dtype=np.uint8)[places].reshape(pixels.shape[:2])


def _label(colour: tuple[int, int, int], colours: Colours) -> int | None:
    return colours.get(colour, colour[0] if len(set(colour)) == 1 else None)


def _from_palette(image: Image.Image, colours: Colours) -> np.ndarray:
    """The indices are the ids, unless every colour in the palette stands for a label, as after an editor renumbers."""
    indices, values = np.asarray(image), image.getpalette() or []
    ids = [_label(colour, colours) for colour in zip(values[::3], values[1::3], values[2::3], strict=True)]
    if not any(values) or not {*colours.values(), IGNORE}.issuperset(ids):
        return indices
    table = np.arange(256, dtype=np.uint8)
    table[: min(len(ids), IGNORE)] = np.array(ids[:IGNORE])
    used = np.flatnonzero(np.bincount(indices.ravel()))
    return table[indices] if len(set(table[used])) == len(used) else indices


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = UserError(f"{path} has more than {MAX_PIXELS:,} pixels. Cut it into tiles.")
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} cannot be read as an image ({error}). Replace it with a whole copy.") from None
