"""The mmsegmentation extra. `tox -e mmseg` runs these; elsewhere only the message for its absence is tested."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from protocols.benchmarks.isaid import CLASSES
from protocols.data.masks import read_binary
from protocols.episodes.protocol import Protocol
from protocols.evaluation.external import mask_names
from protocols.jobs.build import load_for_eval
from tests.layouts import lines

with_mmseg = pytest.mark.skipif(not find_spec("mmseg"), reason="needs the mmseg extra")
BACKBONE = {"type": "ResNetV1c", "depth": 18, "strides": (1, 2, 1, 1), "norm_cfg": {"type": "SyncBN"}}


def data_config(folder, tiles, **changes):
    def loader(part):
        prefix = {"img_path": f"{part}/images", "seg_map_path": f"{part}/semantic_png"}
        return {"dataset": {"type": "iSAIDDataset", "data_root": str(tiles), "data_prefix": prefix, **changes}}

    repeated = {"dataset": {"type": "RepeatDataset", "times": 2, **loader("train")}}
    lines(folder / "base.py", [f"train_dataloader = {repeated}", f"val_dataloader = {loader('val')}"])
    return lines(folder / "aerial.py", ["_base_ = ['base.py']"])


@pytest.mark.skipif(find_spec("mmseg"), reason="the extra is installed")
def test_without_the_extra_the_message_says_how_to_get_it(bench, tmp_path, capsys):
    assert 'pip install ".[mmseg]"' in bench.refusal(capsys, "proto", "--protocol", data_config(tmp_path, bench.data))


@with_mmseg
def test_a_data_set_config_is_a_benchmark(bench, tmp_path):
    file = data_config(tmp_path, bench.data)
    (own,), (ours,) = (bench.run("baseline", {"protocol.novel_images": "keep"}, name) for name in (file, "isaid-1shot"))
    assert (own.counts, own.protocol.classes[2]) == (ours.counts, "store_tank")


@with_mmseg
def test_a_reduced_zero_label_is_ignored(tiles, tmp_path):
    names = {"classes": tuple(CLASSES.values())}
    config = data_config(
        tmp_path,
        tiles,
        type="BaseSegDataset",
        reduce_zero_label=True,
        metainfo=names,
        img_suffix=".png",
        seg_map_suffix="_instance_color_RGB.png",
    )
    own = Protocol(str(lines(tmp_path / "own.yaml", [f"mmseg: {config.name}", "folds: 5"])), tmp_path, {})
    assert (np.unique(own.test.split.labels("P0002")).tolist(), own.fold(0).tested) == ([3, 255], (1, 2, 3))


@with_mmseg
def test_a_backbone_is_an_encoder(bench, tmp_path, capsys):
    from mmseg.registry import MODELS

    source = MODELS.build(BACKBONE | {"norm_cfg": {"type": "BN"}})
    torch.save({"state_dict": source.state_dict(prefix="backbone.")}, weights := tmp_path / "weights.pth")
    config = lines(tmp_path / "model.py", [f"model = {{'backbone': {BACKBONE}}}"])
    settings = {"backbone": f"mmseg:{config}", "weights": str(weights), "depth": ...}
    encoder, images = load_for_eval(bench.job("proto", settings).model).encoder.eval(), torch.rand(1, 3, 64, 64)
    source.eval()
    torch.testing.assert_close(encoder(images), source((images - encoder.mean) / encoder.std)[-1].permute(0, 2, 3, 1))
    (trained,) = bench.run("agmtr", settings)
    config.unlink()
    (again,) = bench.run("agmtr", dict.fromkeys(settings, ...), checkpoint=str(bench.checkpoints()[0]))
    assert again.counts == trained.counts
    assert "mmseg:ResNetV1c," in (bench.out / "tables/isaid.csv").read_text()


@with_mmseg
def test_iou_metric_agrees_with_our_counts(bench, tmp_path):
    from mmseg.evaluation import IoUMetric

    (result,), job = bench.run("proto", save_masks=tmp_path / "masks", episodes=40), bench.job("proto", episodes=40)
    metrics = {label: IoUMetric() for label in (None, *result.scores.class_iou)}
    for episode, name in zip(job.lists[0].episodes, mask_names(job.fold, job.lists[0]), strict=True):
        found, truth = (
            read_binary(tmp_path / "masks/proto" / name),
            job.fold.protocol.test.split.mask(episode.query, episode.class_id),
        )
        sample = {
            key: {"data": torch.tensor(each).long()} for key, each in (("pred_sem_seg", found), ("gt_sem_seg", truth))
        }
        for label in (None, episode.class_id):
            metrics[label].dataset_meta = {"classes": ["background", "target"]}
            metrics[label].process({}, [sample])
    everything = metrics.pop(None)
    assert everything.compute_metrics(everything.results)["mIoU"] == pytest.approx(result.scores.fb_iou, abs=0.006)
    for label, metric in metrics.items():
        intersection, union = (sum(row[place][1] for row in metric.results) for place in (0, 1))
        assert float(100 * intersection / union) == pytest.approx(result.scores.class_iou[label])
