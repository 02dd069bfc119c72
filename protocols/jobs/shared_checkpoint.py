"""Checkpoints for sharing, which hold a hash in place of the pretrained weights that training left unchanged."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from protocols.jobs.supplied_checkpoint import PRETRAINED_HASH
from registry import UserError
from registry.network import Encoder, Network

State = dict[str, Tensor]


def without_pretrained(state: State, untrained: Sequence[Network]) -> State:
    """Returns the state without the tensors that the encoders of all the `untrained` networks have too."""
    fresh = [_encoder_state(network) for network in untrained]
    frozen = {
        key: tensor
        for key, tensor in state.items()
        if all(key in other and torch.equal(tensor, other[key]) for other in fresh)
    }
    kept = {key: tensor for key, tensor in state.items() if key not in frozen}
    return kept | {PRETRAINED_HASH: _hash(frozen)} if frozen else kept


def with_pretrained(state: State, network: Network, origin: Path) -> State:
    """Returns a checkpoint's whole state. What a shared one leaves out is fetched, and checked against its hash."""
    if PRETRAINED_HASH not in state:
        return state
    for encoder in network.encoders():
        encoder.load_pretrained()
    frozen = {key: tensor for key, tensor in _encoder_state(network).items() if key not in state}
    expected, found = state[PRETRAINED_HASH], _hash(frozen)
    if not torch.equal(expected, found):
        settings = network.settings
        raise UserError(
            f"{origin} was trained on other pretrained weights of '{settings.backbone}' (hash {_hex(expected)}) than "
            f"weights={settings.weights} gives with these settings ({_hex(found)}). Keep the settings that it was "
            "trained with, and pass its author's file as --set weights=FILE."
        )
    return frozen | {key: tensor for key, tensor in state.items() if key != PRETRAINED_HASH}


def tensors_hash(state: Mapping[str, Tensor]) -> bytes:
    """Returns the SHA-256 of the tensors' names and bytes."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        hasher.update(name.encode())
        hasher.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.digest()


def _encoder_state(network: Network) -> State:
    modules = network.named_modules(remove_duplicate=False)
    prefixes = tuple(f"{name}." for name, module in modules if isinstance(module, Encoder))
    return {key: tensor for key, tensor in network.state_dict().items() if key.startswith(prefixes)}


def _hash(state: State) -> Tensor:
    return torch.tensor(list(tensors_hash(state)), dtype=torch.uint8)


def _hex(hash_bytes: Tensor) -> str:
    return hash_bytes.numpy().tobytes().hex()[:16]
