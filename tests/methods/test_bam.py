from dataclasses import replace

import numpy as np
import torch

from protocols.checkpoints import read_tensors
from protocols.jobs.build import build_model
from protocols.training.datasets import train_dataset
from tests.tools import build, episodes_of, random_batch


def test_the_base_learner_sees_novel_pixels_as_background(bench):
    job = bench.job("bam", {"train.base.augment": "none"}, folds=[1])
    config = job.config.stages[0]
    dataset = train_dataset(build_model(job.model, config), job.fold, config.stage, 0)
    assert dataset.images == 105
    found = [np.unique(dataset.load((name, 0))[1]).tolist() for name in ("P0004", "P0005", "P0010")]
    assert found == [[0, 5, 255], [0, 255], [0, 6, 255]]  # classes 5, 6 (novel) and 11


def test_in_training_the_episodes_own_class_does_not_count_against_it():
    method = build("bam")
    method.cls_merge.weight.data = torch.tensor([0.0, 1.0]).view(1, 2, 1, 1)
    episodes = episodes_of(method, *random_batch(2)[0])
    base = episodes.query["base_logits"].softmax(dim=1)
    torch.testing.assert_close(method.segment(episodes).scores[:, 0], 1 - base[:, 0])
    found = method.segment(replace(episodes, classes=torch.tensor([3, 10]))).scores[:, 0]
    torch.testing.assert_close(found, 1 - base[:, 0] - base[[0, 1], [3, 10]])


def test_apm_and_bam_train_one_pspnet_and_leave_it_unchanged(bench):
    bench.run("bam")
    (base,) = bench.out.glob("checkpoints/PSPNet/*/*/weights.safetensors")
    written = base.stat().st_mtime_ns
    bench.run("apm")
    bench.run("bam", protocol="isaid-2shot")
    assert [file.relative_to(bench.out).parts[1] for file in bench.checkpoints()] == ["PSPNet", "apm", "bam", "bam"]
    assert base.stat().st_mtime_ns == written
    pspnet, apm, bam, _ = map(read_tensors, bench.checkpoints())
    for key, tensor in pspnet.items():
        assert torch.equal(bam[key.replace("head.", "base_head.")], tensor)
        assert key.startswith("head.") or torch.equal(apm[key], tensor)


def test_one_stage_can_be_changed_alone(bench):
    stages = bench.job("bam", {"train.lr": 0.5, "train.base.steps": 7}).config.stages
    assert [(config.stage.steps, config.stage.lr) for config in stages] == [(7, 0.5), (2, 0.5)]
