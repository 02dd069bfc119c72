"""Encodes the images of a batch of episodes with a method, for training and evaluation alike."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.checks import checked_features
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Sample
from protocols.runtime.parallel import chunks
from registry.method import Episodes, Features, Method, sent

Item = TypeVar("Item")
LoadSamples = Callable[[list[ImageKey]], Mapping[ImageKey, Sample]]


def stack_arrays(arrays: Sequence[np.ndarray], *, pinned: bool = False) -> Tensor:
    """Returns the arrays as one CPU tensor, with zeros after any that are shorter than the longest."""
    first, longest = arrays[0], max(array.shape for array in arrays)
    dtype = torch.from_numpy(np.empty(0, first.dtype)).dtype
    stacked = torch.empty((len(arrays), *longest), dtype=dtype, pin_memory=pinned)
    rows = stacked.numpy()
    for index, array in enumerate(arrays):
        if array.shape == longest:
            rows[index] = array
        else:
            rows[index, : len(array)], rows[index, len(array) :] = array, 0
    return stacked


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stacks the arrays into one tensor, and copies it to the device without blocking."""
    return sent(stack_arrays(arrays, pinned=device.type == "cuda"), device)


def has_batch_statistics(network: nn.Module) -> bool:
    """Returns whether any batch norm of the network is in training mode, where a batch's images affect each other."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training for module in network.modules())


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
        multiple: Where rows are cached, a step's images are repeated up to a multiple of this, or to `max_images`.
    """

    method: Method
    device: torch.device
    cache: FeatureCache
    max_images: int
    unlabelled_gradient: bool = True
    multiple: int = 1

    def episodes(self, batch: Sequence[EpisodeKeys], load: LoadSamples, classes: Tensor | None = None) -> Episodes:
        """Returns the input of the method's `segment`. `load` is called for the images that are not cached."""
        roles: list[list[tuple[ImageKey, ...]]] = [
            [(keys.query,) for keys in batch],
            [keys.supports for keys in batch],
            [keys.unlabelled for keys in batch],
        ]
        if self.method.training:
            rows = self._training_features(roles, load)
        else:
            rows = self._cached_features(dict.fromkeys(key for keys in batch for key in keys.images), load)
        queries, supports, unlabelled = (_by_episode(role, rows) for role in roles)
        query = {name: tensor[:, 0] for name, tensor in queries.items()}
        names = tuple(keys.class_name for keys in batch) if self.method.wants_class_names else ()
        return Episodes(query, supports, unlabelled, tuple(keys.episode.seed for keys in batch), classes, names)

    @cached_property
    def _batch_statistics(self) -> bool:
        return has_batch_statistics(self.method)

    def _training_features(
        self, roles: list[list[tuple[ImageKey, ...]]], load: LoadSamples
    ) -> dict[ImageKey, Features]:
        """Runs each step once, except that batch norm sees the queries, then each shot, apart, as published."""
        shots = [[[key for key in shot if key] for shot in zip_longest(*role)] for role in roles if any(role)]
        by_role = [[key for shot in role for key in shot] for role in shots]
        groups = [shot for role in shots for shot in role] if self._batch_statistics else by_role
        samples = load([key for group in groups for key in group])
        apart, rows = self._batch_statistics and not self.method.frozen_encode, {}
        for gradient in (True, False):
            chosen = [
                group for group in groups if (self.unlabelled_gradient or group[0].role != "unlabelled") == gradient
            ]
            with torch.set_grad_enabled(gradient):
                together = {} if apart else self._encode([key for group in chosen for key in group], samples)
                for group in chosen:
                    rows.update(self._apply_role(group, together or self._encode(group, samples), samples))
        torch.clear_autocast_cache()  # a weight that was first cast without gradients would get none later
        return rows

    def _cached_features(self, keys: Iterable[ImageKey], load: LoadSamples) -> dict[ImageKey, Features]:
        rows = {key: row for key in keys if (row := self.cache.get(key)) is not None}
        missing = [key for key in keys if key not in rows]
        samples = load(missing)
        encoded = self._encode(missing, samples)
        for role in ("query", "support", "unlabelled"):
            for group in chunks([key for key in missing if key.role == role], self.max_images):
                for key, row in self._apply_role(self._filled(group), encoded, samples).items():
                    rows[key] = row
                    self.cache.put(key, row)
        return rows

    def _encode(self, keys: Sequence[ImageKey], samples: Mapping[ImageKey, Sample]) -> dict[Hashable, Features]:
        pixels = {key.view: samples[key].pixels for key in keys}
        rows: dict[Hashable, Features] = {view: row for view in pixels if (row := self.cache.get(view)) is not None}
        for views in chunks([view for view in pixels if view not in rows], self.max_images):
            images = to_images([pixels[view] for view in self._filled(views)], self.device)
            features = checked_features(self.method, "encode", self.method.encode(images), len(images))
            for view, row in zip(views, _unbatch(features, len(views)), strict=True):
                rows[view] = row
                self.cache.put(view, row)
        return rows

    def _filled(self, items: Sequence[Item]) -> list[Item]:
        return [*items, *[items[-1]] * min(-len(items) % self.multiple, self.max_images - len(items))]

    def _apply_role(
        self, keys: Sequence[ImageKey], encoded: Mapping[Hashable, Features], samples: Mapping[ImageKey, Sample]
    ) -> dict[ImageKey, Features]:
        batch = [samples[key] for key in keys]
        sizes = (
            {"size": sent(torch.tensor([sample.size for sample in batch]), self.device)}
            if self.method.wants_sizes
            else {}
        )
        features = _collate([encoded[key.view] for key in keys]) | sizes
        if keys[0].role == "query":
            features = self.method.as_query(features)
        elif keys[0].role == "support":
            features = self.method.as_support(features, to_device([sample.mask for sample in batch], self.device))
        else:
            names = batch[0].inspected
            inspected = {name: to_device([sample.inspected[name] for sample in batch], self.device) for name in names}
            features = self.method.as_unlabelled(features, inspected)
        features = checked_features(self.method, f"as_{keys[0].role}", features, len(keys))
        return dict(zip(keys, _unbatch(features | sizes, len(keys)), strict=True))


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
