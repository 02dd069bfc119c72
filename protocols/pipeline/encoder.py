"""Encodes the images of a batch of episodes with a method, for training and evaluation alike."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Sample
from protocols.runtime.parallel import chunks
from registry.method import Episodes, Features, Method, sent

LoadSamples = Callable[[list[ImageKey]], Mapping[ImageKey, Sample]]


def to_device(group: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stacks the arrays into one tensor, and copies it to the device without blocking."""
    return sent(_stack([torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in group]), device)


def to_images(pixels: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Converts `(H, W, 3)` uint8 arrays to `(N, 3, H, W)` float32 in [0, 1], channels last in memory."""
    return to_device(pixels, device).permute(0, 3, 1, 2) / 255


@dataclass
class EpisodeEncoder:
    """Runs a method's `encode`, then its `as_query`, `as_support` or `as_unlabelled`, once for each image.

    Attributes:
        method: In evaluation mode, every step's output is cached. In training mode only a frozen `encode`'s is.
        device: Where the method is.
        cache: Holds those outputs between batches.
        max_images: The most images that a step takes at once.
        unlabelled_gradient: Whether gradients pass through unlabelled images.
    """

    method: Method
    device: torch.device
    cache: FeatureCache
    max_images: int
    unlabelled_gradient: bool = True

    def episodes(self, batch: Sequence[EpisodeKeys], load: LoadSamples, classes: Tensor | None = None) -> Episodes:
        """Returns the input of the method's `segment`. `load` is called for the images that are not cached."""
        roles: list[list[tuple[ImageKey, ...]]] = [
            [(keys.query,) for keys in batch],
            [keys.supports for keys in batch],
            [keys.unlabelled for keys in batch],
        ]
        if self.method.training:  # batch norm sees the queries, then each shot, as a batch of its own, as published
            groups = [[key for key in shot if key] for role in roles for shot in zip_longest(*role)]
            samples = load([key for group in groups for key in group])
            rows = {}
            for group in groups:
                with torch.set_grad_enabled(self.unlabelled_gradient or group[0].role != "unlabelled"):
                    rows.update(self._apply_role(group, self._encode(group, samples), samples))
            torch.clear_autocast_cache()  # a weight that was first cast without gradients would get none later
        else:
            rows = self._cached_features(dict.fromkeys(key for keys in batch for key in keys.images), load)
        query, supports, unlabelled = (_by_episode(role, rows) for role in roles)
        seeds = tuple(keys.episode.seed for keys in batch)
        return Episodes({name: tensor[:, 0] for name, tensor in query.items()}, supports, unlabelled, seeds, classes)

    def _cached_features(self, keys: Iterable[ImageKey], load: LoadSamples) -> dict[ImageKey, Features]:
        rows = {key: row for key in keys if (row := self.cache.get(key)) is not None}
        missing = [key for key in keys if key not in rows]
        samples = load(missing)
        encoded = self._encode(missing, samples)
        for role in ("query", "support", "unlabelled"):
            for group in chunks([key for key in missing if key.role == role], self.max_images):
                for key, row in self._apply_role(group, encoded, samples).items():
                    rows[key] = row
                    self.cache.put(key, row)
        return rows

    def _encode(self, keys: Sequence[ImageKey], samples: Mapping[ImageKey, Sample]) -> dict[Hashable, Features]:
        pixels = {key.view: samples[key].pixels for key in keys}
        rows: dict[Hashable, Features] = {view: row for view in pixels if (row := self.cache.get(view)) is not None}
        for views in chunks([view for view in pixels if view not in rows], self.max_images):
            features = self.method.encode(to_images([pixels[view] for view in views], self.device))
            for view, row in zip(views, _unbatch(features, len(views)), strict=True):
                rows[view] = row
                self.cache.put(view, row)
        return rows

    def _apply_role(
        self, keys: Sequence[ImageKey], encoded: Mapping[Hashable, Features], samples: Mapping[ImageKey, Sample]
    ) -> dict[ImageKey, Features]:
        features = _collate([encoded[key.view] for key in keys])
        batch = [samples[key] for key in keys]
        if keys[0].role == "query":
            features = self.method.as_query(features)
        elif keys[0].role == "support":
            features = self.method.as_support(features, to_device([sample.mask for sample in batch], self.device))
        else:
            names = batch[0].inspected
            inspected = {name: to_device([sample.inspected[name] for sample in batch], self.device) for name in names}
            features = self.method.as_unlabelled(features, inspected)
        return dict(zip(keys, _unbatch(features, len(keys)), strict=True))


def _stack(tensors: list[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # it would refuse float16 features
        if all(tensor.shape == tensors[0].shape for tensor in tensors):
            return torch.stack(tensors)
        return pad_sequence(tensors, batch_first=True)


def _collate(rows: Sequence[Features]) -> Features:
    return {name: _stack([row[name] for row in rows]) for name in rows[0]}


def _unbatch(features: Features, count: int) -> list[Features]:
    columns = {name: tensor.unbind() for name, tensor in features.items()}
    return [{name: column[index] for name, column in columns.items()} for index in range(count)]


def _by_episode(role: Sequence[Sequence[ImageKey]], rows: Mapping[ImageKey, Features]) -> Features:
    """Returns `(B, n, …)` tensors, where `n` is the most images that an episode has in the role, padded with zeros."""
    longest = max(map(len, role))
    if not longest:
        return {}
    first = rows[next(keys[0] for keys in role if keys)]
    zeros = {name: tensor.new_zeros(()).expand_as(tensor) for name, tensor in first.items()}
    padded = [row for keys in role for row in [*(rows[key] for key in keys), *[zeros] * (longest - len(keys))]]
    return {name: tensor.unflatten(0, (len(role), longest)) for name, tensor in _collate(padded).items()}
