"""Encoders for the models of Hugging Face's `transformers`, which is an optional extra."""

import inspect
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from methods.layers.matching import resize
from registry import UserError
from registry.errors import cause_of
from registry.extras import require
from registry.network import Encoder, NetworkSettings

TRANSFORMERS_PREFIX = "transformers:"


class TransformersModel(Encoder):
    """Holds any `transformers` model, of images or of text, as `model`. Building it fetches its config alone.

    The settings' backbone is `transformers:` and a folder, a name on the hub, or `name@revision`. A name without a
    revision stands for the commit in the local cache, if there is one. A file of weights must be safetensors.

    Attributes:
        source: The folder or the name, for `AutoTokenizer.from_pretrained` and the like.
        revision: The commit on the hub, or None for a folder.
    """

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.settings, name = settings, settings.backbone.removeprefix(TRANSFORMERS_PREFIX)
        self.local = (folder := Path(name).expanduser()).is_dir()
        self.source, _, revision = (str(folder), "", "") if self.local else name.partition("@")
        self.revision, self._ref = revision or None, revision or "main"
        transformers = require("transformers", "transformers")
        try:
            self.folder = self._file("config.json").parent
            self.revision = None if self.local else self.folder.name
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.model = transformers.AutoModel.from_config(config, trust_remote_code=False).float()
        except Exception as error:  # the hub's clients and the file readers share no base class
            raise UserError(
                f"transformers cannot build '{name}' ({cause_of(error)}). Give a folder with a config.json, or a "
                "model's name and a connection to huggingface.co."
            ) from None

    def files(self) -> list[Path]:
        """Returns a folder's configs and weights, or the file in the hub's cache that names the model's commit."""
        if not self.local:
            return [self.folder.parents[1] / "refs" / self._ref]
        return [file for ending in ("json", "safetensors", "bin") for file in self.folder.glob(f"*.{ending}")]

    def load_pretrained(self) -> None:
        if (weights := self.settings.weights) == "random":
            return
        load, origin = type(self.model).from_pretrained, self.source if weights == "pretrained" else weights
        try:
            if weights == "pretrained":
                loaded, found = load(self.source, revision=self.revision, dtype="float32", output_loading_info=True)
            else:
                loaded, found = load(
                    None, config=self.model.config, state_dict=load_file(weights), output_loading_info=True
                )
            # A classifier's checkpoint has no pooler, which no feature map passes through.
            if lacking := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
                raise ValueError(f"it lacks {lacking[0]}")
        except Exception as error:
            raise UserError(
                f"The weights of '{self.source}' could not be loaded from {origin} ({cause_of(error)}). Check the "
                "connection to huggingface.co, or give a folder that save_pretrained wrote."
            ) from None
        self.model.load_state_dict(loaded.state_dict())

    def _file(self, name: str) -> Path:
        """Returns one of the model's small files. The hub is asked only for what its cache knows nothing of."""
        if self.local:
            return Path(self.source, name)
        if (cached := try_to_load_from_cache(self.source, name, revision=self.revision)) is None:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        if not isinstance(cached, str):
            raise FileNotFoundError(f"it has no {name}")
        return Path(cached)


class TransformersLayers(TransformersModel):
    """An encoder that gives the feature maps of some layers of an image model, or of the image half of one like CLIP.

    Args:
        settings: They name the model and its weights.
        layers: Indices of its blocks or stages, negative from the end. The last is the model's `last_hidden_state`.

    Attributes:
        size: The input's side: the setting, rounded to whole patches.
        widths: The channels of each layer.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, settings: NetworkSettings, layers: Sequence[int] = (-1,)) -> None:
        super().__init__(settings)
        config = getattr(self.model.config, "vision_config", self.model.config)
        self.layers, self.patch = tuple(layers), getattr(config, "patch_size", 1)
        statistics = self._preprocessing() if settings.normalisation == "weights" else {}
        for name, default in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            values = torch.tensor(statistics.get(f"image_{name}") or default)
            self.register_buffer(name, values.view(1, -1, 1, 1), persistent=False)
        try:
            self.size = max(1, round(settings.size / self.patch)) * self.patch
            with torch.no_grad():
                self.widths = tuple(maps.shape[-1] for maps in self.eval()(torch.zeros(1, 3, self.size, self.size)))
        except Exception as error:  # the config can name any model, and so raise anything
            raise UserError(
                f"transformers cannot give layers {list(layers)} of '{self.source}' at size {settings.size} "
                f"({cause_of(error)}). Choose an image model, and layers that it has."
            ) from None
        self.train()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Returns the `(N, h, w, C)` features of each layer, for `(N, 3, H, W)` RGB images in [0, 1]."""
        model, pixels = getattr(self.model, "vision_model", self.model), resize(images, self.size)
        any_size = {"interpolate_pos_encoding"} & inspect.signature(model.forward).parameters.keys()
        output = model((pixels - self.mean) / self.std, output_hidden_states=True, **dict.fromkeys(any_size, True))
        states = [*output.hidden_states[1:-1], output.last_hidden_state]  # the first holds the embeddings
        return [self._as_grid(states[layer]) for layer in self.layers]

    def _as_grid(self, state: Tensor) -> Tensor:
        if state.ndim == 4:
            return state.permute(0, 2, 3, 1)
        side = min(self.size // self.patch, math.isqrt(state.shape[1]))
        return state[:, -(side**2) :].unflatten(1, (side, side))  # the class and register tokens come first

    def _preprocessing(self) -> dict[str, Any]:
        """Returns the model's image settings, or none if it has no such file."""
        try:
            return json.loads(self._file("preprocessor_config.json").read_bytes())
        except LocalEntryNotFoundError:
            raise UserError(
                f"The pixel statistics of '{self.source}' could not be downloaded. Check the connection to "
                "huggingface.co."
            ) from None
        except (FileNotFoundError, EntryNotFoundError):
            return {}
