"""Weight files: safetensors, with a record of their training in the header. Reading that record needs no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from safetensors import SafetensorError, safe_open

from registry import UserError
from registry.curves import Curves
from registry.storage import Stored, atomic

if TYPE_CHECKING:
    from torch import Tensor, nn

HEADER_KEY = "fssbench"
WEIGHTS = "weights.safetensors"
SNAPSHOT = "resume.safetensors"


class Header(Stored):
    """Metadata that is stored in the header of a safetensors file."""

    @classmethod
    def of(cls, path: Path) -> Self:
        """Reads the metadata that `save` stored in the file."""
        return cls.from_json(read_header(path) or "", origin=path)


class CheckpointMeta(Header):
    """How a checkpoint was trained. It holds no date, so the same training gives the same file.

    Attributes:
        network: The method's registered name, or the class name of a part.
        code: The digest of its code.
        settings: All of its settings.
        recipe: The recipe's name.
        stages: Every setting of each stage up to this one.
        changes: The settings and rules that differ from the recipe's and the benchmark's.
        purpose: The protocol that it was trained for, and whether under `--validate`.
        classes: The (data set, class) pairs that it has seen labelled.
        data_hash: The digest of the training split.
        images: The number of images in that split.
        seen_images: The pixel digest of each image that it may have seen; None in format 1.
        seed: The training seed.
        hardware: The device and the precision that finished it.
        curves: Its loss and validation scores; None before format 3.
    """

    FORMAT: ClassVar[int] = 3

    network: str
    code: str
    settings: dict[str, Any]
    recipe: str
    stages: dict[str, dict[str, Any]]
    changes: dict[str, Any]
    purpose: str
    classes: tuple[tuple[str, str], ...]
    data_hash: str
    images: int
    seen_images: tuple[str, ...] | None = None
    seed: int
    hardware: str = ""
    curves: Curves | None = None


@dataclass(frozen=True)
class CheckpointDir:
    """The folder that a training writes into, and the header that its checkpoint gets."""

    folder: Path
    header: CheckpointMeta

    @property
    def weights(self) -> Path:
        """The finished checkpoint."""
        return self.folder / WEIGHTS

    @property
    def snapshot(self) -> Path:
        """The state that an unfinished training resumes from."""
        return self.folder / SNAPSHOT

    @property
    def log(self) -> Path:
        """The losses of each step, and the validation scores."""
        return self.folder / "loss.csv"


def save(path: Path, tensors: Mapping[str, "Tensor"], header: Header) -> None:
    """Writes the tensors atomically."""
    from safetensors.torch import save as serialise

    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        scratch.write_bytes(serialise(plain, {HEADER_KEY: header.to_json()}))


def read_header(path: Path) -> str | None:
    """Returns the JSON that `save` stored, or None for a safetensors file from elsewhere."""
    with _opened(path, "numpy") as file:
        return (file.metadata() or {}).get(HEADER_KEY)


def tensor_names(path: Path) -> list[str]:
    """Returns the names of the file's tensors, without reading them."""
    with _opened(path, "numpy") as file:
        return list(file.keys())


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    """Returns the file's tensors, on the CPU."""
    with _opened(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def load_strictly(network: "nn.Module", state: Mapping[str, "Tensor"], origin: Path) -> None:
    """Loads a state dict whose keys and shapes are exactly the network's."""
    expected = network.state_dict()
    errors = [f"it lacks {key}" for key in expected if key not in state]
    errors += [f"it has the unknown entry {key}" for key in state if key not in expected]
    errors += [
        f"its {key} is {tuple(state[key].shape)}, not {tuple(expected[key].shape)}"
        for key in expected
        if key in state and state[key].shape != expected[key].shape
    ]
    if errors:
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        raise UserError(
            f"{origin} does not fit {type(network).__name__}: {errors[0]}{more}. Use the shots, backbone "
            "and settings that it was trained with."
        )
    network.load_state_dict(state)


def is_safetensors(path: Path) -> bool:
    """Returns whether the file starts as a safetensors file does: with a length, then a JSON object."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or move it away to train again.") from None
