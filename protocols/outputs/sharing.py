"""Writes small copies of checkpoints for other people."""

import filecmp
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from protocols import checkpoints
from protocols.checkpoints import SNAPSHOT, CheckpointMeta
from protocols.episodes.protocol_data import RecipeContext
from protocols.jobs.config import resolve_config
from protocols.jobs.job import ModelSpec
from protocols.jobs.supplied_checkpoint import is_shared
from protocols.outputs.inputs import Inputs
from protocols.outputs.model import read_purpose
from protocols.outputs.named_checkpoints import named_trainings
from protocols.outputs.runs import Training, find_runs, no_such_run, read_runs, training_at
from registry import UserError
from registry.storage import atomic, slug


def trainings_to_share(out: Path, run: str) -> tuple[list[Training], str]:
    """Returns the trainings of a run's name or of a checkpoint's path, and its method's file if that was recorded."""
    if trainings := named_trainings(out, run):
        results = [result for each in find_runs(out, run) for result in each.results.values()]
        return trainings, max((Inputs.find(out, result.identity).method_file for result in results), default="")
    if not (path := Path(run)).is_file():
        raise no_such_run(out, run, read_runs(out, []))
    if path.name == SNAPSHOT or not checkpoints.is_safetensors(path) or not checkpoints.read_header(path):
        raise UserError(f"{path} is not a finished checkpoint of fssbench's. Give one that `fssbench ls` lists.")
    if is_shared(path):
        raise UserError(f"{path} is already a file for sharing. Pass it on as it is.")
    return [training_at(path, CheckpointMeta.of(path))], ""


def shared_name(training: Training) -> str:
    """Returns a file name that says what the checkpoint was trained for."""
    header = training.header
    seed, fold = f"-seed{header.seed}" * bool(header.seed), "" if training.fold is None else f"-fold{training.fold}"
    return f"{slug(header.network)}-{slug(header.purpose)}{seed}{fold}.safetensors"


def write_shared(training: Training, target: Path, overrides: Mapping[str, Any]) -> None:
    """Writes the checkpoint without its unchanged pretrained weights. A file with other content is not replaced."""
    from protocols.jobs.shared_checkpoint import without_pretrained

    state, header = checkpoints.read_tensors(training.path), training.header
    if header.settings["weights"] != "random":
        # What a machine computes as it loads, such as resampled position embeddings, may round otherwise on the next.
        # Such tensors differ between two seeds or two sizes, and so stay in the file.
        size = header.settings["size"]
        variants = [{}, {"size": size + 64 if size < 1024 else size - 64}]
        networks = [_untrained(header, {**overrides, **variant}, seed) for seed, variant in enumerate(variants)]
        state = without_pretrained(state, networks)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save(made := Path(folder) / target.name, state, header)
        if target.exists() and not filecmp.cmp(made, target, shallow=False):
            raise UserError(f"{target} is another file, and would be lost. Move it away, or give another --to.")
        with atomic(target) as scratch:
            scratch.write_bytes(made.read_bytes())


def _untrained(header: CheckpointMeta, overrides: Mapping[str, Any], seed: int) -> Any:
    from protocols.jobs.build import build_model, load_pretrained

    shots = read_purpose(header)[1]
    config = resolve_config(header.network, RecipeContext("own", shots), "paper", overrides, header)
    return load_pretrained(build_model(ModelSpec(config, shots, len(header.classes), seed)))
