"""Our networks against the authors' outputs, through the importer and the steps that evaluation runs."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from methods.layers.matching import resize
from protocols.jobs.build import load_for_eval
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.encoder import EpisodeEncoder
from protocols.pipeline.loader import EpisodeKeys, ImageKey, Sample
from protocols.runtime.device import Hardware
from registry import UserError
from registry.episodes import Episode
from tests.parity import standins
from tests.tools import DEVICE

FOLDER = Path(__file__).parent
UNSET = dict.fromkeys(["weights", "size", "backbone", "depth", "train.steps", "train.batch"], ...)


def standin(case):
    description = json.loads((FOLDER / f"{case}.json").read_text())
    return description, {
        key: torch.from_numpy(value) for key, value in standins.checkpoint(description["layout"]).items()
    }


def as_released(method, state):
    if method == "fptrans":
        return {"epoch": 3, "miou": np.float64(0.7), "best_miou": np.array(0.7), "model_state": state}
    return {
        "epoch": 3,
        "state_dict": {f"module.{key}": value for key, value in state.items()},
        "optimizer": {"state": {}},
    }


def predict(method, images, masks):
    shots = len(images) - 1
    uses = [ImageKey("support" if place < shots else "query", str(place)) for place in range(shots + 1)]
    loaded = {use: Sample(image, mask, {}) for use, image, mask in zip(uses, images, masks, strict=True)}
    cast = EpisodeKeys(Episode(1, "", (), 0), uses[-1], tuple(uses[:-1]), ())
    with torch.inference_mode(), Hardware(DEVICE).autocast("fp32"):
        return method.segment(
            EpisodeEncoder(method.eval().to(DEVICE), DEVICE, FeatureCache(0), 8).episodes([cast], lambda _: loaded)
        )


@pytest.mark.parametrize("case", sorted(file.stem for file in FOLDER.glob("*.json")))
def test_parity(case, bench, tmp_path):
    description, state = standin(case)
    name, shots, size = description["method"], description["shots"], description["size"]
    torch.save(as_released(name, state), file := tmp_path / "released.pth")
    settings = {} if name == "fptrans" else {"size": size}
    if "vgg" in case:
        settings["scales"] = "60,30,15,8"  # PASCAL's, which enlarge this backbone's grid
    method = load_for_eval(bench.job(name, UNSET | settings, f"isaid-{shots}shot", checkpoint=str(file)).model)
    if name == "fptrans":
        method.draw = lambda _: (torch.arange(1 + 5 * shots)[None].to(DEVICE), torch.zeros(1, 2, shots).to(DEVICE))

    assert method.frame.size == size
    prediction = predict(method, *standins.episode(size, shots, description["seed"]))
    found, expected = {"logits": prediction.scores, **prediction.extras}, np.load(FOLDER / f"{case}.npz")
    for key in [key for key in expected if not key.startswith("means/")]:
        error = np.abs(resize(found[key], expected[key].shape[-1])[0].cpu().numpy() - expected[key]).max()
        assert error <= (1e-3 if key == "prior" else 2e-5 * np.abs(expected[key]).max()), key


@pytest.fixture(scope="module")
def fptrans():
    return standin("fptrans-deit-tiny-1shot")[1]


def test_fptrans_rebuilds_its_frozen_encoder_from_the_pretrained_weights(fptrans, bench, tmp_path):
    pretrained = timm.create_model("deit_tiny_distilled_patch16_224").state_dict()
    save_file(pretrained, weights := tmp_path / "deit.safetensors")
    torch.save(
        {key: value for key, value in fptrans.items() if not key.startswith("original_")}, file := tmp_path / "f.pth"
    )
    method = load_for_eval(bench.job("fptrans", UNSET | {"weights": str(weights)}, checkpoint=str(file)).model)
    key = "blocks.10.mlp.fc2.weight"
    assert torch.equal(method.frozen.model.get_parameter(key), pretrained[key])
    assert torch.equal(method.encoder.model.get_parameter(key), fptrans[f"encoder.backbone.{key}"])


def test_an_imported_checkpoint_is_scored_and_marked(fptrans, bench, tmp_path):
    torch.save(fptrans, file := tmp_path / "fptrans-1.pth")
    (result,) = bench.run("fptrans", UNSET, checkpoint=str(tmp_path / "{method}-{fold}.pth"), folds=[1], episodes=2)
    assert (result.model.origin, result.model.settings["size"], result.model.settings["depth"]) == ("imported", 240, 11)
    assert "Imported checkpoint" in (bench.out / "tables/isaid.tex").read_text()
    assert file.exists()


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda state, _: state, {"folds": [0, 1]}, "does not record the fold"),
        (lambda state, _: state, {"protocol": "isaid-5shot"}, "not trained at 5 shots"),
        (lambda state, _: state | {"extra.weight": torch.ones(1)}, {}, r"unknown entry extra\.weight"),
        (lambda state, _: {k: v for k, v in state.items() if k != "purifier.layers.0.bias"}, {}, "lacks upsampler"),
        (lambda state, _: {"layer0.0.weight": torch.ones(1)}, {}, "not a checkpoint of FPTrans"),
        (lambda state, _: [1, 2], {}, "holds no state dict"),
        (lambda state, marker: {"state_dict": state, "hook": Payload(marker)}, {}, "could run code"),
        (
            lambda state, _: {
                "encoder.backbone.prompt_tokens": torch.zeros(90, 12, 768),
                "encoder.backbone.pos_embed": torch.zeros(1, 901, 768),
                "encoder.backbone.blocks.0.norm1.weight": torch.zeros(768),
            },
            {},
            r"--set weights=FILE .*res_384\.npz",
        ),
    ],
)
def test_a_wrong_file_is_refused(change, options, message, fptrans, bench, tmp_path):
    torch.save(change(fptrans, tmp_path / "marker"), file := tmp_path / "released.pth")
    with pytest.raises(UserError, match=message):
        bench.run("fptrans", UNSET, checkpoint=str(file), **options)
    assert not (tmp_path / "marker").exists()
    assert not bench.results()
