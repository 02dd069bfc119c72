"""Notices when a plug-in has a library load pretrained weights, so that `weights=random` is never claimed falsely."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from registry.errors import UserError

LOADERS = {
    ("timm.models._builder", "load_pretrained"): "timm",
    ("transformers.modeling_utils", "from_pretrained"): "from_pretrained",
    ("transformers.models.auto.auto_factory", "from_pretrained"): "from_pretrained",
    ("huggingface_hub.hub_mixin", "from_pretrained"): "from_pretrained",
    ("open_clip.factory", "load_checkpoint"): "open_clip",
    ("torch.hub", "load_state_dict_from_url"): "torch.hub",
}
"""The name that users know each loader by, by its module and function. torchvision goes through torch.hub."""

LOADED_ON_IMPORT: dict[str, list[str]] = {}
"""The loaders that each plug-in's module called while the registry imported it."""


@contextmanager
def noting_loads(*, stop: bool = False) -> Iterator[list[str]]:
    """Yields a list of the loaders that this thread calls. With `stop`, such a call raises before it downloads.

    Calls are traced, not patched, as a plug-in may import a library at any time and a function under any name.
    """
    loads, outer = list[str](), sys.gettrace()

    def note(frame: FrameType, *_: object) -> None:
        if loader := LOADERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            loads.append(loader)
            if stop:
                raise UserError("weights=random loads no pretrained weights.")

    sys.settrace(note)
    try:
        yield loads
    finally:
        sys.settrace(outer)


@contextmanager
def staying_random(cls: type) -> Iterator[None]:
    """Raises a `UserError` if pretrained weights are loaded in the block, or were when the class was imported."""
    with noting_loads(stop=True) as loads:
        try:
            yield
        finally:  # also where the plug-in or a library caught the first error
            if found := [*LOADED_ON_IMPORT.get(cls.__module__, ()), *loads]:
                raise UserError(
                    f"{cls.__name__} loads pretrained weights through {found[0]}, so weights=random would not hold. "
                    "Build each network with methods.layers.backbones.layers_of(settings.other(name)), or load its "
                    'weights in an Encoder\'s load_pretrained unless settings.weights is "random".'
                ) from None
