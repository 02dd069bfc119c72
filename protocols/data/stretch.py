"""Turns a data set's deep and many-band images into 8-bit RGB, all with the same limits."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from protocols.data.images import NotPlain, check_pixels, read_image
from protocols.data.rasters import Raster, Reading, opened, percentile_limits
from protocols.runtime.console import log_once
from protocols.runtime.parallel import parallel_map
from registry.storage import DiskCache, digest, stamp

SAMPLES = 2**22
"""About how many pixels the limits are taken from, in equal shares from each image."""


class Stretch:
    """Reads the images of a data set. Those that are plain 8-bit RGB stay as they are, unless `reading` says otherwise.

    Args:
        reading: The bands and the range that the user has declared.
        images: Returns the images of all splits. It is called only once an image turns out to be deep.
        exif: Whether EXIF rotation is applied.
    """

    def __init__(self, reading: Reading, images: Callable[[], Collection[Path]], *, exif: bool) -> None:
        self.reading, self._images, self._exif = reading, images, exif

    def image(self, file: Path) -> np.ndarray:
        """Returns `(H, W, 3)` uint8 RGB. No data is black."""
        if not self.reading.non_defaults():
            with suppress(NotPlain):
                return read_image(file, exif=self._exif)
        with self._opened(file) as raster:
            if raster.deep and not self.reading.range:
                raster.limits = self.limits
            return raster.read(raster.whole)[0]

    def inspect(self, file: Path) -> tuple[tuple[int, ...], str, bool]:
        """Returns an image's shape, the digest of its stored samples, and whether `image` converts them.

        The digest holds neither the bands nor the limits, so that a copy is known in any data set.
        """
        try:
            plain = read_image(file, exif=self._exif)
        except NotPlain:
            with self._opened(file) as raster:
                return raster.shape, digest([digest(band.tobytes()) for band in raster.stored_bands()]), True
        if converted := bool(self.reading.non_defaults()):
            self.image(file)  # the declared bands must be there
        return plain.shape, digest(plain.tobytes()), converted

    @cached_property
    def identity(self) -> str:
        """Identifies the conversion."""
        return digest([self.reading.to_dict(), None if self.reading.range else np.array(self.limits).tolist()])

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples that become black and white in each band: percentiles over all the deep images."""
        files = sorted(self._images())
        memo = DiskCache("limits", [[[str(file.absolute()), stamp(file)] for file in files], self.reading.bands])
        if (limits := memo.get()) is None:
            share = max(1, SAMPLES // len(files))
            drawn = parallel_map("Measuring the images' range", files, lambda file: self._sample(file, share))
            bands = zip(*(sample for _, sample in drawn if sample), strict=True)
            pooled = [np.concatenate(band) for band in bands]
            memo.put(limits := np.array(percentile_limits(pooled)).tolist() if pooled else [])
        low, high = np.array(limits or [[0], [255]], np.float32)
        if limits:
            spans = ", ".join(dict.fromkeys(f"{black:g} to {white:g}" for black, white in zip(low, high, strict=True)))
            log_once(f"All deep images are stretched alike: {spans} become black to white. See 'range'.")
        return low, high

    def _sample(self, file: Path, count: int) -> list[np.ndarray]:
        """Returns up to `count` samples with data from each of the three bands; nothing for an image of 8 bits."""
        with self._opened(file) as raster:
            bands = raster.band_samples() if raster.deep else []
        random = np.random.RandomState(0)  # its stream is the same in every NumPy
        drawn = [band if len(band) <= count else band[random.randint(len(band), size=count)] for band in bands]
        return drawn * 3 if len(drawn) == 1 else drawn

    @contextmanager
    def _opened(self, file: Path) -> Iterator[Raster]:
        with opened(file, self.reading, exif=self._exif) as raster:
            check_pixels(file, raster.shape[0] * raster.shape[1], scene=False)
            yield raster
