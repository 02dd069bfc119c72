"""Layers of any timm or transformers model, and methods with several pretrained networks."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from methods.layers.backbones import BackboneSettings, TimmLayers, layers_of
from registry import UserError
from tests.registry.plugins import plugin, run
from tests.tools import ROOT

EXAMPLE = ROOT / "examples" / "two_networks.py"
SMALL_SWIN = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}


def saved(name, file):
    save_file({key: value.contiguous() for key, value in timm.create_model(name).state_dict().items()}, file)
    return str(file)


@pytest.mark.parametrize(
    ("name", "options", "shapes"),
    [
        ("test_resnet", {}, [(2, 96), (4, 192)]),
        ("test_convnext", {}, [(2, 64), (4, 48)]),
        ("swin_tiny_patch4_window7_224", SMALL_SWIN, [(2, 64), (4, 32)]),
        ("vit_small_patch14_reg4_dinov2", {"embed_dim": 12, "depth": 2}, [(5, 12), (5, 12)]),
        ("vit_small_patch16_dinov3", {"embed_dim": 48, "depth": 2}, [(4, 48), (4, 48)]),
    ],
)
def test_each_family_gives_its_layers_in_the_order_asked(name, options, shapes):
    encoder = TimmLayers(BackboneSettings(backbone=name, size=64), (-1, -2), **options).eval()
    assert [maps.shape for maps in encoder(torch.rand(1, 3, 64, 64))] == [(1, side, side, C) for side, C in shapes]
    assert encoder.widths == tuple(width for _, width in shapes)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_the_last_layer_is_timms_own_with_the_files_weights(name, tmp_path):
    file, images = saved(name, tmp_path / "weights.safetensors"), torch.rand(1, 3, 160, 160)
    encoder = layers_of(BackboneSettings(backbone=name, size=160, weights=file)).eval()
    encoder.load_pretrained()
    whole = timm.create_model(name, checkpoint_path=file).eval().forward_features(encoder.normalise(images))
    torch.testing.assert_close(
        encoder(images)[0].flatten(1, 2), whole[:, 1:] if whole.ndim == 3 else whole.flatten(2).mT
    )


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_layer_that_is_not_there_is_explained(name):
    with pytest.raises(UserError, match=r"cannot give layers \[40\]"):
        layers_of(BackboneSettings(backbone=name, size=64), [40])


def test_the_example_is_short_and_its_second_weights_are_loaded_and_identify_it(bench, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    settings = {"second": "test_vit", "weights": saved("test_resnet", tmp_path / "first.safetensors")}
    first, second = (
        bench.run(EXAMPLE, settings | {"second_weights": saved("test_vit", tmp_path / "second.safetensors")})[0]
        for _ in range(2)
    )
    assert first.identity != second.identity
    assert first.model.weights_hash != second.model.weights_hash
    (random,) = bench.run(EXAMPLE, {"second": "test_vit"})  # which would fail if it tried to download
    assert random.scores.miou > 50


def constructor(line):
    return f"def __init__(self, settings, task):\n    super().__init__(settings, task)\n    {line}"


@pytest.mark.parametrize(
    ("member", "top"),
    [
        (constructor("timm.create_model('test_vit', pretrained=True, pretrained_cfg_overlay=FILE)"), ""),
        (constructor("with suppress(Exception): torch.hub.load_state_dict_from_url(Path(FILE['file']).as_uri())"), ""),
        (constructor("self.second = ViT(ViTSettings(backbone='test_vit', depth=1, weights=FILE['file']))"), ""),
        ("pass", "timm.create_model('test_vit', pretrained=True, pretrained_cfg_overlay=FILE)"),
    ],
)
def test_random_weights_are_refused_where_they_would_not_hold(member, top, bench, tmp_path):
    imports = "import timm\nfrom contextlib import suppress\nfrom pathlib import Path\nfrom methods.layers.vit import *"
    file = {"file": saved("test_vit", tmp_path / "weights.safetensors")}
    with pytest.raises(UserError, match="weights=random would not hold"):
        run(bench, plugin(tmp_path, member, top=f"{imports}\nFILE = {file}\n{top}"))


def test_a_transformers_model_in_a_folder(bench, tmp_path):
    """One test, and the only one to import transformers, which takes seconds."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path / "model"
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=28)
    (theirs := transformers.Dinov2Model(config).eval()).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.25, 0.25, 0.25]}')
    name, images = f"transformers:{folder}", torch.rand(2, 3, 42, 42)
    expected = theirs(4 * images - 2, output_hidden_states=True)
    for weights in ("pretrained", str(folder / "model.safetensors"), "random"):
        encoder = layers_of(BackboneSettings(backbone=name, size=40, weights=weights), (0, -1)).eval()
        encoder.load_pretrained()
        first, last = (maps.flatten(1, 2) for maps in encoder(images))
        assert torch.allclose(first, expected.hidden_states[1][:, 1:], atol=1e-5) == (weights != "random")
        assert torch.allclose(last, expected.last_hidden_state[:, 1:], atol=1e-5) == (weights != "random")
    with pytest.raises(UserError, match="it lacks embeddings"):
        layers_of(BackboneSettings(backbone=name, weights=saved("test_resnet", tmp_path / "other"))).load_pretrained()

    settings = {"second": name, "weights": saved("test_resnet", tmp_path / "first.safetensors")}
    before = bench.job(EXAMPLE, settings).identity()
    transformers.Dinov2Model(config).save_pretrained(folder)
    assert bench.job(EXAMPLE, settings).identity() != before

    own = constructor(f"import transformers; self.second = transformers.AutoModel.from_pretrained({str(folder)!r})")
    with pytest.raises(UserError, match="through from_pretrained, so weights=random would not hold"):
        run(bench, plugin(tmp_path, own))
