"""Image and mask files to arrays, the way up that a viewer shows them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from registry import IGNORE, UserError
from registry.storage import atomic

MAX_PIXELS = 8192 * 8192
MAX_SCENE_PIXELS = 20_000 * 20_000
"""The limit for scenes that are about to be cut into tiles."""
SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"})
Colour = tuple[int, int, int]
Value = int | Colour
"""What a mask's pixel holds: an id, or a colour that is not grey."""
Colours = Mapping[Colour, int]

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit lies below that of a scene
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_SCENE_PIXELS)


def read_image(path: Path, *, scene: bool = False, deep: bool = False) -> np.ndarray:
    """`(H, W, 3)` uint8 RGB. If `deep`, an image of more than 8 bits keeps its samples, and if grey its one band."""
    with _opened(path, scene) as image:
        if deep and image.mode.startswith(("I", "F")):
            return np.asarray(image)
        if deep and image.format == "PNG" and _header(path)[24] == 16:  # of its colours, Pillow keeps the high bytes
            import cv2

            return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)[..., ::-1]
        if image.mode.startswith(("I", "F")):
            raise UserError(
                f"{path} has more than 8 bits a sample, and no one scaling suits all such images. Convert it to 8 bits."
            )
        return _rgb(image)


def read_labels(path: Path, colours: Colours, *, scene: bool = False, painted: bool = False) -> np.ndarray:
    """`(H, W)` class ids from a grey, 16-bit, palette or RGB mask.

    Args:
        path: The mask. Its pixels hold ids, or the classes' colours.
        colours: The id of each colour, background included. Grey stands for the id of that value.
        scene: Whether the limit for scenes applies.
        painted: Whether only those colours count, and no index or grey stands for an id.
    """
    with _opened(path, scene) as image:
        if image.mode == "P" and not painted:
            return _from_palette(image, colours)
        if len(image.getbands()) < 3 and not painted:
            return _grey(image)
        pixels = _rgb(image)
    labels = np.empty(pixels.shape[:2], np.uint8)
    for top in range(0, len(labels), 512):
        labels[top : top + 512] = _from_colours(pixels[top : top + 512], colours, path, painted)
    return labels


def read_binary(path: Path, *, scene: bool = False, by_index: bool = False) -> np.ndarray:
    """`(H, W)` bool: where a mask is at least half as bright as its brightest pixel.

    That reads masks of 0 and 1 as well as those of 0 and 255 with grey edges or noise. With `by_index`, a
    palette's colours do not count.
    """
    with _opened(path, scene) as image:
        coloured = len(image.getbands()) >= 3 or (image.mode == "P" and not by_index and any(image.getpalette() or ()))
        values = np.asarray(image.convert("RGBA").convert("L")) if coloured else _grey(image)
    return values >= max(1, (int(values.max()) + 1) // 2)


def mask_values(path: Path) -> list[Value]:
    """What a mask holds: its ids, and those of its colours that are not grey."""
    with _opened(path, False) as image:
        if len(image.getbands()) < 3:
            return list(count_labels(_grey(image)))
        return list(map(unpack_colour, count_labels(pack_colours(_rgb(image)))))


def read_painting(path: Path) -> np.ndarray:
    """A mask that no class table explains: `(H, W)` values or `(H, W, 3)` colours, with 0 where it is transparent."""
    with _opened(path, True) as image:
        if (
            image.mode == "P"
            and "transparency" not in image.info
            and (image.getpalette() or [0])[:3] in ([0], [0, 0, 0])
        ):
            return np.asarray(image)
        if len(image.getbands()) == 1 and image.mode != "P":
            return _grey(image)
        pixels = np.asarray(image.convert("RGBA"))
    shown = pixels[..., 3] >= max(1, int(pixels[..., 3].max()) // 2)
    colours = pixels[..., :3] * shown[..., None]
    return colours if colours.any() or shown.all() else shown.view(np.uint8)  # black strokes on a clear layer


def pack_colours(pixels: np.ndarray) -> np.ndarray:
    """One number for each of `(…, 3)` uint8 colours, flat."""
    return (pixels[..., 0].astype(np.uint32) << 16 | pixels[..., 1].astype(np.uint32) << 8 | pixels[..., 2]).ravel()


def unpack_colour(packed: int) -> Value:
    """The inverse of `pack_colours`, but a grey is given as its one value."""
    colour = _unpack(packed)
    return colour[0] if len(set(colour)) == 1 else colour


def count_labels(labels: np.ndarray) -> dict[int, int]:
    """The pixels of each value that is present, in ascending order."""
    starts, lengths = _runs(labels.ravel())
    values, places = np.unique(labels.ravel()[starts], return_inverse=True)
    return dict(zip(values.tolist(), np.bincount(places, lengths).astype(np.int64).tolist(), strict=True))


def write_image(path: Path, pixels: np.ndarray) -> Path:
    """Writes a uint8 array atomically, and returns the path: as JPEG if the path ends in .jpg, else as PNG."""
    with atomic(path) as scratch:
        if path.suffix == ".jpg":
            Image.fromarray(pixels).save(scratch, "JPEG", quality=95)
        else:
            Image.fromarray(pixels).save(scratch, "PNG", compress_level=1)
    return path


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "P":  # Pillow warns when it drops a palette's transparency in one step
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _grey(image: Image.Image) -> np.ndarray:
    values = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
    return values.astype(np.uint8) if values.dtype == bool else values


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the runs of equal values. A mask has few, so they are far quicker to sort."""
    starts = np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
    return starts, np.diff(starts, append=len(values))


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _unpack(packed: int) -> Colour:
    return packed >> 16, packed >> 8 & 255, packed & 255


def _from_colours(pixels: np.ndarray, colours: Colours, path: Path, painted: bool) -> np.ndarray:
    packed = pack_colours(pixels)
    starts, lengths = _runs(packed)
    used, places = np.unique(packed[starts], return_inverse=True)
    ids = []
    for colour in map(_unpack, used.tolist()):
        if (label := colours.get(colour) if painted else _label(colour, colours)) is None:
            raise UserError(
                f"{path} has the colour {colour}, which is no class's. Repair the mask, and save it "
                "without smoothing or lossy compression."
            )
        ids.append(label)
    return np.array(ids, dtype=np.uint8)[places].repeat(lengths).reshape(pixels.shape[:2])


def _label(colour: Colour, colours: Colours) -> int | None:
    return colours.get(colour, colour[0] if len(set(colour)) == 1 else None)


def _from_palette(image: Image.Image, colours: Colours) -> np.ndarray:
    """The indices are the ids, unless every colour in the palette stands for a label, as after an editor renumbers."""
    indices, values = np.asarray(image), image.getpalette() or []
    ids = [_label(colour, colours) for colour in zip(values[::3], values[1::3], values[2::3], strict=True)]
    if not any(values) or not {*colours.values(), IGNORE}.issuperset(ids):
        return indices
    table = np.arange(256, dtype=np.uint8)
    table[: min(len(ids), IGNORE)] = np.array(ids[:IGNORE])
    used = list(count_labels(indices))
    return table[indices] if len(set(table[used])) == len(used) else indices


@contextmanager
def _opened(path: Path, scene: bool) -> Iterator[Image.Image]:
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
