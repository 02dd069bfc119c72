"""Finds and checks the file that `--checkpoint` names. Nothing here imports torch."""

import glob
from pathlib import Path

from protocols import checkpoints
from protocols.checkpoints import SNAPSHOT, CheckpointMeta
from protocols.jobs.config import MethodConfig
from protocols.options import Options
from registry import UserError

PRETRAINED_HASH = "pretrained_sha256"
"""The entry of a shared checkpoint that stands for the pretrained tensors that it leaves out."""


def find_checkpoint(template: str, method: str, fold: int) -> tuple[Path, CheckpointMeta | None]:
    """Returns the checkpoint file for a method and a fold, and its header if fssbench wrote it."""
    path = Path(template.replace("{method}", method).replace("{fold}", str(fold))).expanduser()
    matches = [path] if path.is_file() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path)))))  # noqa: PTH207
    if not matches:
        raise UserError(
            f"There is no checkpoint file {path}. Correct --checkpoint, or drop it to train. `fssbench ls` lists the "
            "checkpoints of an output folder, with their names."
        )
    if len(matches) > 1:
        raise UserError(f"{path} matches both {matches[0]} and {matches[1]}. Make --checkpoint match one file.")
    (path,) = matches
    if path.name == SNAPSHOT:
        raise UserError(f"{path} belongs to an unfinished training. Repeat that run's command to finish it.")
    text = checkpoints.read_header(path) if checkpoints.is_safetensors(path) else None
    if text is None:
        return path, None
    header = CheckpointMeta.from_json(text, origin=path)
    if header.network != method:
        raise UserError(
            f"{path} holds weights of '{header.network}', not of '{method}'. Give a checkpoint of '{method}', or put "
            "{method} in the path."
        )
    return path, header


def check_checkpoint(path: Path, header: CheckpointMeta | None, config: MethodConfig, options: Options) -> None:
    """Raises a `UserError` if the settings or the present code would misdescribe a checkpoint that fssbench wrote."""
    if header is None:
        return
    for key in ("backbone",) if is_shared(path) else ("backbone", "weights"):
        if key in config.changes:
            raise UserError(f"{path} brings its own encoder, trained with {key}={header.settings[key]}. Drop {key}.")
    if header.code != config.code and options.changed_code != "reuse":
        raise UserError(
            f"The code of '{config.method}' has changed since {path} was trained. Pass --changed-code reuse to score "
            "it with the present code, or drop --checkpoint to retrain."
        )


def is_shared(path: Path) -> bool:
    """Returns whether a checkpoint of ours leaves out pretrained weights."""
    return PRETRAINED_HASH in checkpoints.tensor_names(path)
