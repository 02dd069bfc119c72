"""Segments any number of query images with one fixed set of supports."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from protocols.evaluation.segment import run_segment
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.encoder import EpisodeEncoder
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Sample, inspect
from protocols.runtime.device import Hardware
from registry.episodes import Episode
from registry.method import Episodes, Method


class FixedSupportModel:
    """A method with fixed supports and unlabelled images, which it encodes only once.

    Args:
        method: On the hardware's device, and built for that many supports.
        supports: `(H, W, 3)` uint8 pixels with their `(H, W)` uint8 mask: 0 background, 1 target, 255 ignored.
        unlabelled: `(H, W, 3)` uint8 pixels.
        hardware: Where it runs.
        precision: `fp32`, `tf32` or `bf16`.
        class_name: For a method that wants the name of the class.
    """

    def __init__(
        self,
        method: Method,
        supports: Sequence[tuple[np.ndarray, np.ndarray]],
        unlabelled: Sequence[np.ndarray],
        hardware: Hardware,
        precision: str,
        class_name: str = "object",
    ) -> None:
        self.method, self.hardware, self.precision, frame = method.eval(), hardware, precision, method.frame
        self.class_name = class_name
        self._supports = {
            ImageKey("support", f"support {index}"): self._sample(pixels)._replace(mask=frame.mask(mask))
            for index, (pixels, mask) in enumerate(supports)
        }
        self._unlabelled = {
            ImageKey("unlabelled", f"unlabelled {index}"): sample._replace(inspected=inspect(method, sample.pixels))
            for index, sample in enumerate(map(self._sample, unlabelled))
        }
        # The cache stays at batch 0, so what is scheduled for batch 1 is kept for good, and no query is kept.
        cache = FeatureCache(sys.maxsize, {key: [1] for key in (*self._supports, *self._unlabelled)})
        self._encoder = EpisodeEncoder(method, hardware.device, cache, hardware.batch_for(frame.size))

    def encode(self, queries: Sequence[np.ndarray]) -> Episodes:
        """Returns an encoded episode for each of the `(H, W, 3)` uint8 query images."""
        samples = {ImageKey("query", str(index)): self._sample(pixels) for index, pixels in enumerate(queries)}
        return self._episodes(list(samples), samples)

    def with_queries_of(self, episodes: Episodes) -> Episodes:
        """Returns episodes of these supports, with the queries that another model of the same method has encoded."""
        stand_in = next(iter(self._supports))  # it is encoded anyway
        return replace(self._episodes([stand_in] * len(episodes.seeds), {}), query=episodes.query)

    def scores(self, episodes: Episodes) -> Tensor:
        """Returns the `(B, 2, h, w)` scores of background and target, in the method's frame."""
        with self.hardware.autocast(self.precision):
            return run_segment(self.method, episodes).scores

    def _episodes(self, queries: Sequence[ImageKey], samples: dict[ImageKey, Sample]) -> Episodes:
        episode, others = Episode(1, "", (), 0), (tuple(self._supports), tuple(self._unlabelled), self.class_name)
        batch = [EpisodeKeys(episode, query, *others) for query in queries]
        with torch.inference_mode(), self.hardware.autocast(self.precision):
            return self._encoder.episodes(batch, lambda _: samples | self._supports | self._unlabelled)

    def _sample(self, pixels: np.ndarray) -> Sample:
        return Sample(self.method.frame.image(pixels), np.empty(0), {}, self.method.frame.inner(pixels.shape))
