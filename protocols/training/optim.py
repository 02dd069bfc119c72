"""Builds a stage's optimiser, and saves and restores its state."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from registry import UserError
from registry.network import Network
from registry.recipes import Stage


def build_optimiser(network: Network, stage: Stage) -> Optimizer:
    """Returns the network's own optimiser, or else the stage's. Each group's `factor` multiplies the scheduled rate."""
    if (own := network.optimiser(stage)) is not None:
        if not isinstance(own, Optimizer):
            raise UserError(
                f"{type(network).__name__}.optimiser returned a {type(own).__name__}. Return a torch optimiser or None."
            )
        for group in own.param_groups:
            group["factor"] = group["lr"] / stage.lr
        return own
    pretrained = {parameter for encoder in network.encoders() for parameter in encoder.parameters()}
    by_factor = defaultdict(list)
    for parameter in network.parameters():
        if parameter.requires_grad:
            by_factor[stage.encoder_lr if parameter in pretrained else 1.0].append(parameter)
    if not by_factor:
        raise UserError(f"{type(network).__name__} has nothing to train. Use --set train.steps=0.")
    groups = [{"params": parameters, "factor": factor} for factor, parameters in by_factor.items()]
    if stage.optimiser == "sgd":  # not fused: that fails on a parameter whose first gradient comes late
        return torch.optim.SGD(groups, stage.lr, momentum=0.9, weight_decay=stage.weight_decay)
    adam = torch.optim.Adam if stage.optimiser == "adam" else torch.optim.AdamW
    return adam(groups, stage.lr, weight_decay=stage.weight_decay, fused=True)


def optimiser_state(optimiser: Optimizer) -> dict[str, Any]:
    """Returns each parameter's moments and counters, as `<parameter's index>/<name>`."""
    states = optimiser.state_dict()["state"]
    return {f"{index}/{name}": value for index, state in states.items() for name, value in state.items()}


def load_optimiser_state(optimiser: Optimizer, flat: Mapping[str, Any]) -> None:
    """Restores what `optimiser_state` returned."""
    states: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        index, _, name = key.partition("/")
        states[int(index)][name] = value
    optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(states)})
    for parameter, moments in optimiser.state.items():  # fused kernels need the parameter's own memory layout
        for name, moment in moments.items():
            if isinstance(moment, Tensor) and moment.shape == parameter.shape and name != "step":
                moments[name] = torch.empty_like(parameter).copy_(moment)
