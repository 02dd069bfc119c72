"""Calls a method's `segment` in evaluation, and undoes what an adapting method learns from each episode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from protocols.pipeline.checks import checked_prediction
from registry import UserError
from registry.method import Episodes, Features, Method, Prediction

AUTOGRAD_ERRORS = ("does not require grad", "nference tensor")
"""Parts of what torch says when a gradient is asked for under inference mode."""


def run_segment(method: Method, episodes: Episodes) -> Prediction:
    """Returns the method's checked prediction. A method that `adapts` gets one episode at a time."""
    count = len(episodes.seeds)
    if method.adapts:
        return _joined([_adapted(method, episodes, index) for index in range(count)])
    try:
        with torch.inference_mode():
            return checked_prediction(method, method.segment(episodes), count)
    except RuntimeError as error:
        if not any(text in str(error) for text in AUTOGRAD_ERRORS):
            raise
        raise UserError(
            f"{type(method).__name__}.segment takes gradients in evaluation. Put `adapts = True` in its class."
        ) from error


@contextmanager
def _restored(network: nn.Module) -> Iterator[None]:
    """Gives the network copies of its parameters and buffers, without gradients, and in the end its own again.

    Each module also gets back its children and its mode. Copying is the only sure way, as torch counts no change that
    is made through `.data` or by a fused optimiser.
    """
    modes = {module: module.training for module in network.modules()}
    members = [(held, dict(held)) for each in modes for held in (each._parameters, each._buffers, each._modules)]
    tensors = [tensor for tensor in (*network.parameters(), *network.buffers()) if not tensor.is_inference()]
    originals = [tensor.data for tensor in tensors]
    gradients = [(parameter, parameter.requires_grad, parameter.grad) for parameter in network.parameters()]
    try:
        for tensor in tensors:
            tensor.data, tensor.grad = tensor.data.clone(), None
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for held, before in members:
            held.clear()
            held.update(before)  # type: ignore[arg-type]
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original
        for parameter, requires_grad, gradient in gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
        torch.autograd.graph.increment_version(tensors)  # so that nothing derived from the copies is taken as current


def _adapted(method: Method, episodes: Episodes, index: int) -> Prediction:
    """Segments one episode with gradients on and torch's generators seeded by it, and leaves the method as it was."""

    def own(features: Features) -> Features:
        """Autograd refuses tensors that were made under inference mode, and the cache must not see a change."""
        return {name: tensor[index : index + 1].clone() for name, tensor in features.items()}

    gpus = {tensor.device for tensor in episodes.query.values() if tensor.is_cuda}
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(gpus), _casting_afresh():
        query, supports, unlabelled = map(own, (episodes.query, episodes.supports, episodes.unlabelled))
        seed, names = episodes.seeds[index], episodes.class_names[index : index + 1]
        with _restored(method):
            torch.manual_seed(seed)
            one = Episodes(query, supports, unlabelled, (seed,), class_names=names)
            prediction = checked_prediction(method, method.segment(one), 1)
            extras = {name: value for name, value in prediction.extras.items() if isinstance(value, Tensor)}
            return Prediction(
                prediction.scores.detach().clone(), {name: value.detach().clone() for name, value in extras.items()}
            )


@contextmanager
def _casting_afresh() -> Iterator[None]:
    """Stops autocast from keeping its low-precision copy of a weight, which would hide every step after the first."""
    before = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _joined(predictions: list[Prediction]) -> Prediction:
    """Returns the episodes' predictions as a batch, with the extras that have one shape in all of them."""
    extras = {
        name: torch.cat([each.extras[name] for each in predictions])
        for name, first in predictions[0].extras.items()
        if first.ndim and all(name in each.extras and each.extras[name].shape == first.shape for each in predictions)
    }
    return Prediction(torch.cat([each.scores for each in predictions]), extras)
