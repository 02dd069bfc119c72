"""Takes a batch of episodes through a method's steps. Training and evaluation both come this way."""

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


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The arrays as one tensor, sent without waiting for the device."""
    return sent(_stack([torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in arrays]), device)


def to_images(pixels: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """`(H, W, 3)` uint8 arrays as `(N, 3, H, W)` float32 in [0, 1], channels last in memory."""
    return to_device(pixels, device).permute(0, 3, 1, 2) / 255


@dataclass
class EpisodeEncoder:
    """Runs each step once for each image that needs it.

    Attributes:
        method: In evaluation mode, every step's output is cached. In training mode only a frozen `encode`'s is.
        device: The method's.
        cache: Where they are kept.
        chunk: The most images that a step takes at once.
        unlabelled_gradient: Whether gradients pass through unlabelled images.
    """

    method: Method
    device: torch.device
    cache: FeatureCache
    chunk: int
    unlabelled_gradient: bool = True

    def episodes(
        self,
        casts: Sequence[EpisodeKeys],
        load: Callable[[list[ImageKey]], Mapping[ImageKey, Sample]],
        classes: Tensor | None = None,
    ) -> Episodes:
        """Encodes the episodes. `load` gives the arrays of the uses that are not cached."""
        roles: list[list[tuple[ImageKey, ...]]] = [
            [(cast.query,) for cast in casts],
            [cast.supports for cast in casts],
            [cast.unlabelled for cast in casts],
        ]
        if self.method.training:  # batch norm sees the queries, then each shot, as a batch of its own, as published
            groups = [[use for use in slot if use] for role in roles for slot in zip_longest(*role)]
            loaded = load([use for group in groups for use in group])
            rows = {}
            for group in groups:
                with torch.set_grad_enabled(self.unlabelled_gradient or group[0].role != "unlabelled"):
                    rows.update(self._in_role(group, self._encode(group, loaded), loaded))
            torch.clear_autocast_cache()  # a weight that was first cast without gradients would get none later
        else:
            rows = self._cached(dict.fromkeys(use for cast in casts for use in cast.uses), load)
        query, supports, unlabelled = (_by_episode(role, rows) for role in roles)
        seeds = tuple(cast.episode.seed for cast in casts)
        return Episodes({name: tensor[:, 0] for name, tensor in query.items()}, supports, unlabelled, seeds, classes)

    def _cached(
        self, uses: Iterable[ImageKey], load: Callable[[list[ImageKey]], Mapping[ImageKey, Sample]]
    ) -> dict[ImageKey, Features]:
        rows = {use: row for use in uses if (row := self.cache.get(use)) is not None}
        missing = [use for use in uses if use not in rows]
        loaded = load(missing)
        encoded = self._encode(missing, loaded)
        for role in ("query", "support", "unlabelled"):
            for group in chunks([use for use in missing if use.role == role], self.chunk):
                for use, row in self._in_role(group, encoded, loaded).items():
                    rows[use] = row
                    self.cache.put(use, row)
        return rows

    def _encode(self, uses: Sequence[ImageKey], loaded: Mapping[ImageKey, Sample]) -> dict[Hashable, Features]:
        pixels = {use.view: loaded[use].pixels for use in uses}
        rows: dict[Hashable, Features] = {view: row for view in pixels if (row := self.cache.get(view)) is not None}
        for views in chunks([view for view in pixels if view not in rows], self.chunk):
            features = self.method.encode(to_images([pixels[view] for view in views], self.device))
            for view, row in zip(views, _rows(features, len(views)), strict=True):
                rows[view] = row
                self.cache.put(view, row)
        return rows

    def _in_role(
        self, uses: Sequence[ImageKey], encoded: Mapping[Hashable, Features], loaded: Mapping[ImageKey, Sample]
    ) -> dict[ImageKey, Features]:
        features = _collate([encoded[use.view] for use in uses])
        arrays = [loaded[use] for use in uses]
        if uses[0].role == "query":
            features = self.method.as_query(features)
        elif uses[0].role == "support":
            features = self.method.as_support(features, to_device([each.mask for each in arrays], self.device))
        else:
            inspected = {
                name: to_device([each.inspected[name] for each in arrays], self.device) for name in arrays[0].inspected
            }
            features = self.method.as_unlabelled(features, inspected)
        return dict(zip(uses, _rows(features, len(uses)), strict=True))


def _stack(tensors: list[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # it would refuse float16 features
        if all(tensor.shape == tensors[0].shape for tensor in tensors):
            return torch.stack(tensors)
        return pad_sequence(tensors, batch_first=True)


def _collate(rows: Sequence[Features]) -> Features:
    return {name: _stack([row[name] for row in rows]) for name in rows[0]}


def _rows(features: Features, count: int) -> list[Features]:
    columns = {name: tensor.unbind() for name, tensor in features.items()}
    return [{name: column[place] for name, column in columns.items()} for place in range(count)]


def _by_episode(role: Sequence[Sequence[ImageKey]], rows: Mapping[ImageKey, Features]) -> Features:
    """`(B, slots, …)` tensors, with zeros where an episode has fewer images than another."""
    slots = max(map(len, role))
    if not slots:
        return {}
    first = rows[next(uses[0] for uses in role if uses)]
    blank = {name: tensor.new_zeros(()).expand_as(tensor) for name, tensor in first.items()}
    padded = [row for uses in role for row in [*(rows[use] for use in uses), *[blank] * (slots - len(uses))]]
    return {name: tensor.unflatten(0, (len(role), slots)) for name, tensor in _collate(padded).items()}
