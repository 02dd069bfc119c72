"""What all timm encoders share: construction, normalisation and pretrained weights."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from pydantic import field_validator
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from registry import UserError
from registry.errors import cause_of, nearest
from registry.network import Encoder, NetworkSettings


class TimmSettings(NetworkSettings):
    """Settings whose backbone is a timm model."""

    @field_validator("backbone")
    @classmethod
    def _with_tag(cls, name: str) -> str:
        """Checks the name, and appends the tag of timm's default weights, as a later timm may change that default."""
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*") if name else []
        if not timm.is_model(name) or ("." in name and name not in tags):
            hint = nearest(name, tags or timm.list_models())
            raise UserError(f"Unknown backbone '{name}'.{hint} It must be a timm model name.")
        return f"{name}.{timm.get_pretrained_cfg(name).tag}" if tags and "." not in name else name


class TimmEncoder(Encoder):
    """Wraps the timm model that the settings name, without its classifier."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: NetworkSettings, **options: Any) -> None:
        super().__init__()
        self.settings = settings
        self.model = self._create(pretrained=False, **options)
        config = self.model.pretrained_cfg
        imagenet = settings.normalisation == "imagenet"
        for name, default in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            values = default if imagenet else config.get(name, default)
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        """Returns `(N, 3, H, W)` RGB images in [0, 1] normalised with the encoder's mean and standard deviation."""
        return (images - self.mean) / self.std

    def load_pretrained(self) -> None:
        backbone, weights = self.settings.backbone, self.settings.weights
        if weights == "random":
            return
        # The overlay replaces timm's download and keeps its key conversions. Its loader does not run pickled code.
        overlay = {} if weights == "pretrained" else {"file": weights, "custom_load": weights.endswith(".npz")}
        try:
            state = self._create(pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
            if overlay:  # timm leaves the weights that a file lacks random, so they differ between two loads
                again = self._create(pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
                if lacking := [key for key in self.model.state_dict() if not torch.equal(state[key], again[key])]:
                    raise ValueError(f"it lacks {lacking[0]}")
        except Exception as error:  # the hub's clients and the file readers share no base class
            cause = cause_of(error)
            if overlay:
                raise UserError(
                    f"{weights} does not hold weights for '{backbone}' ({cause}). Give timm's file for that model."
                ) from None
            raise UserError(
                f"The pretrained weights of '{backbone}' could not be downloaded ({cause}). Check the connection to "
                "huggingface.co, or fetch the file elsewhere and pass --set weights=FILE, or choose another --backbone."
            ) from None
        state = self.adapt(state)
        self.model.load_state_dict({key: state[key] for key in self.model.state_dict()})

    def adapt(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights of timm's unmodified model, fitted to ours. Keys that ours lacks are dropped later."""
        return state

    def _create(self, **options: Any) -> Any:
        return timm.create_model(self.settings.backbone, num_classes=0, **options)


def renamed(state: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    """Returns the state dict with its keys' prefixes replaced, old by new. The first prefix that matches is used."""

    def rename(key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)

    return {rename(key): tensor for key, tensor in state.items()}
