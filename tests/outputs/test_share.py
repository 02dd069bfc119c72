"""A shared checkpoint holds what was trained, and a hash of the rest."""

import pytest
import timm
from safetensors.torch import save_file

from protocols.checkpoints import read_tensors
from protocols.commands.share import share
from registry import UserError

SCORING = {"train.steps": ..., "train.batch": ..., "weights": ...}


def pretrained(path):
    save_file(timm.create_model("test_vit").state_dict(), path)
    return path


def test_fptrans_is_shared_without_its_frozen_encoder(bench, tmp_path):
    weights = pretrained(tmp_path / "vit.safetensors")
    (trained,) = bench.run("fptrans", {"weights": str(weights)}, name="Ours", episodes=3)
    (file,) = share("Ours", tmp_path / "shared", out=bench.out)
    whole, kept = read_tensors(*bench.checkpoints()), read_tensors(file)
    assert file.name == "fptrans-isaid-1shot-fold0.safetensors"
    assert whole.keys() - kept.keys() >= {key for key in whole if key.startswith("frozen.model.blocks")} != set()
    assert "frozen.model.pos_embed" in kept  # resampled, which another machine may round otherwise

    def scored(**settings):
        return bench.run("fptrans", SCORING | settings, checkpoint=file, episodes=3)[0]

    moved = weights.rename(tmp_path / "moved.safetensors")
    pretrained(weights)
    with pytest.raises(
        UserError, match=r"other pretrained weights of 'test_vit.*hash [0-9a-f]{16}.*--set weights=FILE"
    ):
        scored()
    again = scored(weights=str(moved))
    assert (again.model.weights_hash, again.counts) == (trained.model.weights_hash, trained.counts)

    before = file.read_bytes()
    assert share(*bench.checkpoints(), file.parent, settings={"weights": str(moved)}) == [file]
    with pytest.raises(UserError, match="would be lost"):
        share("Ours", file.parent, out=bench.out)
    assert file.read_bytes() == before
    for run, message in ((file, "already a file for sharing"), (moved, "not a finished"), ("ours", "no run named")):
        with pytest.raises(UserError, match=message):
            share(run, tmp_path, out=bench.out)
