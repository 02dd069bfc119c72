"""Our networks against the authors' outputs, through the importer and the steps that evaluation runs."""

import importlib
import importlib.util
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
from registry.method import Target
from tests.parity import standins
from tests.tools import DEVICE, without_dropout

FOLDER = Path(__file__).parent
CASES = Path(os.environ.get("FSSBENCH_PARITY_CASES", FOLDER))
UNSET = dict.fromkeys(["weights", "size", "backbone", "depth", "train.steps", "train.batch"], ...)


def standin(case):
    description = json.loads((CASES / f"{case}.json").read_text())
    return description, {
        key: torch.from_numpy(value) for key, value in standins.checkpoint(description["layout"]).items()
    }


def hook(method, name, default):
    """A function of this folder's <method>.py, which holds what is special about that method's cases."""
    module = f"tests.parity.{method}"
    return getattr(importlib.import_module(module), name, default) if importlib.util.find_spec(module) else default


def released(state):
    """The file that PFENet's training script writes, as most of its successors' do."""
    prefixed = {f"module.{key}": value for key, value in state.items()}
    return {"epoch": 3, "state_dict": prefixed, "optimizer": {"state": {}}}


def segment(method, size, seeds, classes=None):
    """Returns the prediction for the stand-in episodes with these seeds, and their queries' masks."""
    shots, samples, batch = method.task.shots, {}, []
    for seed in seeds:
        keys = [ImageKey("support" if index < shots else "query", f"{seed}/{index}") for index in range(shots + 1)]
        for key, image, mask in zip(keys, *standins.episode(size, shots, seed), strict=True):
            samples[key] = Sample(image, mask, {}, (size, size))
        batch.append(EpisodeKeys(Episode(1, "", (), 0), keys[-1], tuple(keys[:-1]), ()))
    with torch.no_grad(), Hardware(DEVICE).autocast("fp32"):
        episodes = EpisodeEncoder(method, DEVICE, FeatureCache(0), 16).episodes(batch, lambda _: samples, classes)
        masks = np.stack([samples[keys.query].mask for keys in batch])
        return method.segment(episodes), torch.from_numpy(masks).long().to(DEVICE)


def outputs(method, prediction):
    return {"logits": prediction.scores, **prediction.extras}


@pytest.mark.parametrize("case", sorted(file.stem for file in CASES.glob("*.json")))
def test_parity(case, bench, tmp_path):
    description, state = standin(case)
    name, shots, size, seed = (description[key] for key in ("method", "shots", "size", "seed"))
    torch.save(hook(name, "released", released)(state), file := tmp_path / "released.pth")
    settings = hook(name, "settings", lambda _: {"size": size})(description)
    method = load_for_eval(bench.job(name, UNSET | settings, f"isaid-{shots}shot", checkpoint=str(file)).model)
    file.unlink()
    hook(name, "pin", lambda _: None)(method.eval().to(DEVICE))

    assert method.frame.size == size
    expected = np.load(CASES / f"{case}.npz")
    found = hook(name, "outputs", outputs)(method, segment(method, size, [seed])[0])
    for key in [key for key in expected if not key.startswith(("means/", "loss"))]:
        error = np.abs(resize(found[key], expected[key].shape[-1])[0].cpu().numpy() - expected[key]).max()
        assert error <= (1e-3 if key == "prior" else 2e-5 * np.abs(expected[key]).max()), key

    if "loss" in expected:
        classes = torch.tensor([1, 2], device=DEVICE)
        prediction, masks = segment(without_dropout(method.train()), size, [seed, seed + 1], classes)
        total = sum(method.losses(prediction, Target(masks)).values())
        assert total.item() == pytest.approx(float(expected["loss"]), rel=1e-4)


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
