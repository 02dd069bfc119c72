"""Checkpoints that a method's authors released."""

from pathlib import Path

import torch

from protocols import checkpoints
from registry import UserError
from registry.method import Imported, Method


def import_checkpoint(method: type[Method], path: Path) -> Imported:
    """Reads the file without running any code in it, and lets the method translate its keys."""
    if checkpoints.is_safetensors(path):
        state = checkpoints.read_tensors(path)
    else:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # the unpickler raises whatever the damage leads it to
            raise UserError(f"{path} is not a checkpoint, is damaged, or holds objects that could run code. "
                            "Give a whole file that holds only tensors and plain values.") from None  # fmt: skip
    for wrapper in ("model_state", "state_dict"):
        if isinstance(state, dict):
            state = state.get(wrapper, state)
    if not isinstance(state, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in state.values()):
        raise UserError(f"{path} holds no state dict. Give a checkpoint of this method.")
    return method.import_state({str(key).removeprefix("module."): tensor for key, tensor in state.items()}, path)
