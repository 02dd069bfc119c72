"""Reads the checkpoints that a method's authors released."""

from pathlib import Path
from typing import Any

import torch

from protocols import checkpoints
from registry import UserError
from registry.method import Imported, Method

NUMPY_NAMES = ["numpy.dtype", "numpy.ndarray"] + [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")
]


class _Unread:
    """Stands in for the NumPy values, such as the best score, that training scripts save beside the weights."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def import_checkpoint(method: type[Method], path: Path, shots: int) -> Imported:
    """Reads the file without running any code in it, and lets the method translate its keys."""
    state: Any
    if checkpoints.is_safetensors(path):
        state = checkpoints.read_tensors(path)
    else:
        try:
            with torch.serialization.safe_globals([(_Unread, name) for name in NUMPY_NAMES]):
                state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # the unpickler raises whatever the damage leads it to
            raise UserError(
                f"{path} is not a checkpoint, is damaged, or holds objects that could run code. "
                "Give a whole file that holds only tensors and plain values."
            ) from None
    for wrapper in ("model_state", "state_dict"):
        if isinstance(state, dict):
            state = state.get(wrapper, state)
    if not isinstance(state, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in state.values()):
        raise UserError(f"{path} holds no state dict. Give a checkpoint of this method.")
    return method.import_state({str(key).removeprefix("module."): tensor for key, tensor in state.items()}, path, shots)
