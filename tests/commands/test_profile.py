import time

import pytest
import torch
from torch import nn
from torch.nn import functional

from methods.layers.vit import DEIT_B, ViT, ViTSettings
from protocols import cli
from protocols.pipeline import loader
from protocols.profile import profile
from protocols.profiling.counters import PeakMemory, macs_by_component
from registry import UserError
from tests.tools import DEVICE, OURS, build, read_csv, small


def test_fused_attention_is_counted():
    tokens = torch.rand(1, 12, 64, 64, device=DEVICE)
    macs = macs_by_component(nn.Identity(), lambda: functional.scaled_dot_product_attention(tokens, tokens, tokens))
    assert 2 * macs["other"] == 12_582_912


def test_components_by_hand():
    network = nn.ModuleDict(
        {"conv": nn.Conv2d(4, 6, 3, groups=2), "attend": nn.MultiheadAttention(8, 2, batch_first=True)}
    ).eval()

    @torch.inference_mode()
    def work():
        network["conv"](torch.rand(1, 4, 7, 7))
        tokens = torch.rand(1, 5, 3) @ torch.rand(3, 8)
        network["attend"](tokens, tokens, tokens, need_weights=False)

    assert macs_by_component(network, work) == {
        "conv": 25 * 6 * 2 * 9,
        "other": 5 * 3 * 8,
        "attend": 4 * 5 * 64 + 2 * 25 * 8,
    }


def test_deit_b_cut_to_11_blocks():
    encoder = ViT(ViTSettings(backbone=DEIT_B, size=256)).eval()
    macs = macs_by_component(encoder, torch.inference_mode()(lambda: encoder(torch.rand(1, 3, 256, 256))))
    assert sum(macs.values()) == 256 * 768 * 768 + 11 * (258 * 12 * 768**2 + 2 * 258**2 * 768)
    assert round(sum(macs.values()) / 1e9, 1) == 21.4


def test_peak_memory_by_hand():
    given = torch.zeros(1000)
    with PeakMemory() as memory:
        first = given.view(10, 100) + 1
        second = first.t() * 2
        del first, second
        given.add_(torch.ones(1500)[:1000])
    assert memory.peak == 8000


@pytest.mark.parametrize("name", OURS)
def test_any_method_is_profiled_without_data_or_weights(name, tmp_path):
    settings = small(name) | {"weights": "pretrained"}
    one, two = profile(
        name, ["isaid-1shot", "isaid-2shot"], repeats=2, settings=settings, out=tmp_path, batch_size=2, recipe="quick"
    )
    built = build(name, **{key: value for key, value in one.settings.items() if key != "weights"})
    assert one.total.parameters == sum(each.numel() for each in built.parameters())
    assert one.total.learnable == sum(each.numel() for each in built.parameters() if each.requires_grad)
    assert 0 < one.total.macs < two.total.macs < 3 * one.total.macs
    assert one.peak_bytes > 4 * one.total.parameters + 4 * 3 * 64 * 64
    assert [float(row["GFLOPs"]) for row in read_csv(tmp_path / "tables/costs.csv")] == [
        pytest.approx(2 * each.total.macs / 1e9, abs=0.006) for each in (one, two)
    ]


def test_agmtr_encodes_seven_images_and_its_latency_includes_slic(tmp_path, monkeypatch, capsys):
    slic, clock = loader.superpixel_map, [0.0]

    def a_second_each(*arguments):
        clock[0] += 1
        return slic(*arguments)

    monkeypatch.setattr(loader, "superpixel_map", a_second_each)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.__setitem__(0, clock[0] + 1e-9) or clock[0])
    agmtr, baseline = profile(["agmtr", "baseline"], repeats=1, settings=small("agmtr"), out=tmp_path, precision="bf16")
    assert 2 * agmtr.components["encoder"].macs == 7 * baseline.components["encoder"].macs
    assert (agmtr.latency_ms, agmtr.inspect_ms, agmtr.fps) == pytest.approx((5000, 5000, 0.2))
    assert cli.main(["tables", str(tmp_path)]) == 0
    assert f"on {agmtr.device}, in bf16" in capsys.readouterr().out


def test_bad_requests(tmp_path):
    for options, message in [
        ({"repeats": 0}, "--repeats=0"),
        ({"settings": {"agent": 3}}, "'agents'"),
        ({"folds": [0]}, "Unknown option"),
    ]:
        with pytest.raises(UserError, match=message):
            profile("agmtr", out=tmp_path, **options)
