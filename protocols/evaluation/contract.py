"""The rules of the contract, which `fssbench check --method` and the tests of the built-in methods share.

Each takes a method on the CPU, with random weights, and raises a `UserError` that says how to mend it.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from protocols.benchmarks import synthetic_scenes
from protocols.episodes.fold import Fold
from protocols.evaluation.fixed_support import FixedSupportModel
from protocols.evaluation.plugin_checks import Independence
from protocols.runtime.device import Hardware
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer
from registry import UserError
from registry.method import Method
from registry.network import Network
from registry.recipes import Stage

CPU = Hardware(torch.device("cpu"))
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


def wake(method: Method) -> Method:
    """Changes random weights so that every branch has an effect, as with trained ones, and returns the method.

    Layers that start at zero get noise. The encoders' batch norms get true statistics, without which a random CNN's
    features all but vanish.
    """
    seen = set[nn.Module]()

    def calibrate(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        if norm not in seen and isinstance(norm, BATCH_NORMS) and norm.running_mean is not None:
            seen.add(norm)
            variance, mean = torch.var_mean(inputs[0].detach().transpose(0, 1).flatten(1), dim=1, correction=0)
            norm.running_mean.copy_(mean)
            norm.get_buffer("running_var").copy_(variance + 0.1 * variance.mean() + 1e-3)

    for parameter in method.parameters():
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.5 if parameter.ndim == 1 else 0.05)
    with ExitStack() as stack:
        for module in (module for encoder in method.encoders() for module in encoder.modules()):
            if isinstance(module, BATCH_NORMS):
                stack.enter_context(module.register_forward_pre_hook(calibrate))
        scores_of(method)
    return method


def scores_of(method: Method, masks: Sequence[np.ndarray] = (), precision: str = "fp32") -> Tensor:
    """Returns the `(1, 2, h, w)` scores of a generated episode. Any `masks` replace those of its last supports."""
    shots, count = method.task.shots, min(2, method.unlabelled.count)
    (query, _), *others = (synthetic_scenes.scene(number, stream=0) for number in range(1 + shots + count))
    own = [(labels > 0).astype(np.uint8) for _, labels in others[: shots - len(masks)]]
    supports = [(pixels, mask) for (pixels, _), mask in zip(others, [*own, *masks], strict=False)]
    model = FixedSupportModel(method, supports, [pixels for pixels, _ in others[shots:]], CPU, precision)
    return model.scores(model.encode([query])).float()


def gives_finite_scores(method: Method, precision: str = "fp32") -> None:
    """Its steps return what the contract asks for, and its scores are finite."""
    if not scores_of(method, precision=precision).isfinite().all():
        raise UserError(f"Its scores are not finite in {precision}. Guard each division, root and logarithm.")


def uses_every_support(method: Method) -> None:
    """The scores change with the mask of the last support."""
    mask = _mask(np.s_[:64, :48])
    if torch.equal(scores_of(method, [mask]), scores_of(method, [1 - mask])):
        raise UserError(
            f"Its scores stay the same when the mask of support {method.task.shots} is inverted. Use all K supports, "
            "which lie along the second axis of episodes.supports."
        )


def takes_any_mask(method: Method) -> None:
    """A support's target may be a speck or the whole image."""
    places = (np.s_[42:44, 86:88], np.s_[100:102, 10:12], np.s_[:, :])
    first, second, whole = (scores_of(method, [_mask(place)] * method.task.shots) for place in places)
    if not torch.stack([first, second, whole]).isfinite().all():
        raise UserError(
            "Its scores are not finite when a support's target is a speck or the whole image. Guard the mean over an "
            "empty region, as methods.layers.matching.masked_mean does."
        )
    if torch.equal(first, second):
        raise UserError(
            "A target that is smaller than a feature cell is lost. Shrink masks by area, or with "
            "methods.layers.matching.support_cells."
        )


def scores_episodes_independently(method: Method, fold: Fold) -> None:
    """An episode's scores depend neither on earlier episodes nor on its batch."""
    independence = Independence(method, fold, (), CPU)
    independence.check_order()
    independence.check_batch()


def trains(network: Network, fold: Fold, stage: Stage) -> None:
    """Two steps of the stage move its parameters, and leave `encode` as it was if that is declared frozen."""
    images = torch.rand(2, 3, network.frame.size, network.frame.size, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def frozen_features() -> list[Tensor]:
        frozen = isinstance(network, Method) and network.frozen_encode
        return list(network.train().encode(images).values()) if frozen else []  # type: ignore[operator]

    features = frozen_features()
    before = {parameter: parameter.detach().clone() for parameter in network.parameters() if parameter.requires_grad}
    take_steps(network, fold, stage, 2)
    if all(torch.equal(parameter, start) for parameter, start in before.items()):
        raise UserError("Training moves no parameter. Check that its losses and its optimiser reach them.")
    if not all(map(torch.equal, features, frozen_features())):
        raise UserError(
            "It has frozen_encode = True, but the output of encode changes in training, so cached features would be "
            "stale. Move trained and random layers to a later step, or drop frozen_encode."
        )


def is_held_by_its_state_dict(trained: Method, fresh: Method) -> None:
    """A newly built method that loads the trained one's state dict gives the same scores."""
    remedy = "Make each trained module in __init__, as an attribute or in an nn.ModuleList, and register each buffer."
    try:
        fresh.load_state_dict(trained.state_dict())
    except RuntimeError:
        raise UserError(f"Its state dict gains, loses or reshapes an entry as it runs. {remedy}") from None
    if not torch.allclose(scores_of(trained), scores_of(fresh), rtol=1e-4, atol=1e-4):
        raise UserError(f"It scores differently once it is loaded from a checkpoint. {remedy}")


def take_steps(network: Network, fold: Fold, stage: Stage, count: int) -> None:
    """Trains the network for that many steps of the stage, with two items in each."""
    stage = stage.changed({"steps": count, "batch": 2, "micro_batch": None, "precision": "fp32"})
    dataset = train_dataset(network, fold, stage, 0)
    trainer = Trainer(network, dataset, CPU, alone=True)
    for batch in trainer.batches():
        trainer.train_step(batch)


def _mask(place: tuple[slice, slice]) -> np.ndarray:
    mask = np.zeros((synthetic_scenes.SIDE,) * 2, np.uint8)
    mask[place] = 1
    return mask
