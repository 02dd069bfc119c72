"""A method that has been shown its supports, and segments any images from them."""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from protocols.evaluation.predictions import segmented
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.encoder import EpisodeEncoder
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Sample
from protocols.runtime.device import Hardware
from registry.episodes import Episode
from registry.method import Episodes, Method


class FixedSupportModel:
    """The work on the supports and the unlabelled images is done once, as far as the method's steps allow.

    Args:
        method: On the hardware's device, and built for that many supports.
        supports: `(H, W, 3)` uint8 pixels with their `(H, W)` uint8 mask: 0 background, 1 target, 255 ignored.
        unlabelled: More pixels.
        hardware: Where it runs.
        precision: `fp32` or `bf16`.
    """

    def __init__(
        self,
        method: Method,
        supports: Sequence[tuple[np.ndarray, np.ndarray]],
        unlabelled: Sequence[np.ndarray],
        hardware: Hardware,
        precision: str,
    ) -> None:
        self.method, self.hardware, self.precision, frame = method.eval(), hardware, precision, method.frame
        self._supports = {
            ImageKey("support", f"support {place}"): Sample(frame.image(pixels), frame.mask(mask), {})
            for place, (pixels, mask) in enumerate(supports)
        }
        self._unlabelled = {
            ImageKey("unlabelled", f"unlabelled {place}"): Sample(
                pixels, np.empty(0), method.inspect_unlabelled(pixels)
            )
            for place, pixels in enumerate(map(frame.image, unlabelled))
        }
        for_good = FeatureCache(sys.maxsize, {use: [1] for use in (*self._supports, *self._unlabelled)})
        self._steps = EpisodeEncoder(method, hardware.device, for_good, hardware.batch_for(frame.size))

    def encoded(self, queries: Sequence[np.ndarray]) -> Episodes:
        """An episode for each of the `(H, W, 3)` uint8 images."""
        frame, episode = self.method.frame, Episode(1, "", (), 0)
        loaded = {
            ImageKey("query", str(place)): Sample(frame.image(each), np.empty(0), {})
            for place, each in enumerate(queries)
        }
        casts = [EpisodeKeys(episode, use, tuple(self._supports), tuple(self._unlabelled)) for use in loaded]
        with torch.inference_mode(), self.hardware.autocast(self.precision):
            return self._steps.episodes(casts, lambda _: loaded | self._supports | self._unlabelled)

    def scores(self, episodes: Episodes) -> Tensor:
        """`(B, 2, h, w)` in the method's frame."""
        with torch.inference_mode(), self.hardware.autocast(self.precision):
            return segmented(self.method, episodes).scores
