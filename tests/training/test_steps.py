"""What makes a step fast on a GPU, and what must stay the same while it is: all of it shown without one."""

import os
import signal
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from skimage import segmentation

from protocols.evaluation.evaluator import evaluate
from protocols.evaluation.predictions import predictions
from protocols.jobs.build import build_model
from protocols.options import Options
from protocols.pipeline.superpixels import cached_superpixel_map
from protocols.pipeline.transforms import Augmentation
from protocols.runtime.device import Hardware
from protocols.training.batches import load_batch
from protocols.training.datasets import train_dataset
from protocols.training.loop import TrainingLoop
from protocols.training.trainer import Trainer
from registry import UserError
from registry.frame import Frame
from tests.methods.test_contract import TRAINED
from tests.tools import build, python, without_dropout

CPU, META = torch.device("cpu"), torch.device("meta")


def trainer_of(bench, name, settings=None, hardware=None, stage=-1, protocol="isaid-1shot"):
    hardware = hardware or Hardware(CPU)
    plain = {"train.precision": "fp32", "train.batch": 4, "train.steps": 6, "train.crop": 64}
    job = bench.job(name, plain | (settings or {}), protocol, recipe="paper")
    config = job.config.stages[stage]
    network = build_model(job.model, config).to(hardware.device)
    return Trainer(network, train_dataset(network, job.fold, config.stage, 0), hardware)


def first_batch(trainer):
    return load_batch(trainer.dataset, list(trainer.dataset.items(range(trainer.stage.batch))))


@pytest.fixture
def meta(monkeypatch):
    """A device whose tensors have no values, so that anything that would wait for a GPU fails."""
    autocast, enabled = torch.autocast, torch.is_autocast_enabled
    monkeypatch.setattr(torch, "autocast", lambda _, *others, **options: autocast("cpu", *others, **options))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: enabled("cpu"))
    monkeypatch.setattr(Hardware, "seed", lambda *_: None)
    with pytest.raises(RuntimeError, match="meta"):
        torch.ones(1, device=META).item()
    return Hardware(META)


@pytest.mark.parametrize(("name", "stage"), [*((name, -1) for name in TRAINED), ("bam", 0)])
def test_a_step_reads_nothing_back_from_the_device(name, stage, bench, meta):
    trainer = trainer_of(bench, name, {"train.optimiser": "sgd", "train.clip": None}, meta, stage)
    assert {loss.device for loss in trainer.train_step(first_batch(trainer)).values()} == {META}


@pytest.mark.parametrize(
    ("name", "shots", "calls"),
    [("agmtr", 1, [16]), ("agmtr", 2, [20]), ("fptrans", 2, [12]), ("bam", 2, [12]), ("pfenet", 2, [4, 4, 4])],
)
def test_a_step_encodes_its_images_in_one_call_unless_batch_norm_learns(name, shots, calls, bench, meta):
    trainer, seen = trainer_of(bench, name, {"train.unlabelled": 2}, meta, protocol=f"isaid-{shots}shot"), []
    encode = trainer.network.encode
    trainer.network.encode = lambda images: seen.append(len(images)) or encode(images)
    trainer.accumulate(first_batch(trainer))
    assert seen == calls


def test_losses_are_read_once_in_many_steps_and_the_log_is_the_same(bench, monkeypatch, tmp_path):
    (stage_dir,) = bench.job("baseline").stage_checkpoints()
    logs, reads, read = [], [], TrainingLoop._read_losses
    monkeypatch.setattr(TrainingLoop, "_read_losses", lambda loop: reads.append(loop.trainer.step) or read(loop))
    for every in (4, 1):
        monkeypatch.setattr(Hardware, "steps_between_reads", every)
        loop = TrainingLoop(trainer_of(bench, "baseline"), replace(stage_dir, folder=tmp_path / str(every)))
        loop.fit("")
        logs.append([row | {"seconds": 0} for row in loop.log])
    assert reads == [4, 6, 1, 2, 3, 4, 5, 6]
    assert logs[0] == logs[1]


def gradients(trainer):
    without_dropout(trainer.network)
    losses = trainer.accumulate(first_batch(trainer))
    return losses, torch.cat([each.grad.flatten() for each in trainer.network.parameters() if each.grad is not None])


@pytest.mark.parametrize("name", ["agmtr", "fptrans"])
def test_gradients_do_not_depend_on_the_micro_batch(name, bench):
    (losses, whole), (summed, split) = (
        gradients(trainer_of(bench, name, {"train.micro_batch": size, "target_weight": 9})) for size in (4, 3)
    )
    torch.testing.assert_close(summed, losses)
    assert (whole - split).norm() < 1e-4 * whole.norm()


def short_of_memory(network, step, most):
    """Makes a step fail as a GPU does, on more than `most` episodes."""
    run = getattr(network, step)

    def limited(episodes):
        if len(episodes.seeds) > most:
            raise torch.OutOfMemoryError
        return run(episodes)

    setattr(network, step, limited)


def test_training_backs_off_when_memory_runs_out_unless_that_would_change_it(bench):
    whole, short = gradients(trainer_of(bench, "agmtr"))[1], trainer_of(bench, "agmtr")
    short_of_memory(short.network, "segment", 1)
    assert (gradients(short)[1] - whole).norm() < 1e-4 * whole.norm()
    assert short.micro_batch == 1
    for trainer in (trainer_of(bench, "pfenet"), trainer_of(bench, "agmtr", {"train.micro_batch": 2})):
        short_of_memory(trainer.network, "segment", 1)
        with pytest.raises(torch.OutOfMemoryError):
            gradients(trainer)


@pytest.mark.parametrize("name", ["agmtr", "fptrans"])
def test_a_cpu_takes_two_episodes_of_a_papers_batch_at_a_time(name, bench):
    trainer = trainer_of(bench, name, {"size": 256, "train.batch": 8})
    trainer._choose_micro_batch(load_batch(trainer.dataset, list(trainer.dataset.items(range(1)))))
    assert trainer.micro_batch == 2


def counts_of(method, job, hardware):
    batches = evaluate(method, job.fold, job.lists[0].episodes, hardware)
    return {episode: outcome.counts for batch in batches for episode, outcome in batch.items()}


def test_evaluation_backs_off_when_memory_runs_out_unless_the_user_chose_the_batch(bench):
    job, method = bench.job("proto", episodes=20), build("proto")
    expected = counts_of(method, job, Hardware(CPU, 2))
    short_of_memory(method, "segment", 3)
    images = []
    method.encoder.register_forward_hook(lambda _, inputs, __: images.append(len(inputs[0])))
    assert counts_of(method, job, Hardware(CPU, cache_bytes=2**30)) == expected
    names = {name for episode in expected for name in (episode.query, *episode.supports)}
    assert len(names) <= sum(images) <= len(names) + 16 + 8  # the cache goes on working after the two failed batches
    with pytest.raises(torch.OutOfMemoryError):
        counts_of(method, job, Hardware(CPU, 4, cache_bytes=2**30))


@pytest.mark.parametrize("name", TRAINED)
def test_evaluation_on_a_gpus_path_reads_nothing_back_and_uses_few_batch_sizes(name, bench, meta, monkeypatch):
    job, sizes = bench.job(name, episodes=24), set()
    method = build_model(job.model).to(META)
    encode = method.encode
    method.encode = lambda images: sizes.add(len(images)) or encode(images)
    monkeypatch.setattr(Hardware, "batch_multiple", 4)
    batches = predictions(method, job.fold, job.lists[0].episodes, replace(meta, cache_bytes=2**30), "fp32")
    assert sum(len(batch.prediction.scores) for batch in batches) == 24
    assert sizes <= {4, 8}


@pytest.mark.parametrize("name", ["agmtr", "bam"])
def test_a_gpus_path_gives_a_cpus_scores(name, bench, monkeypatch):
    job, method = bench.job(name, protocol="isaid-2shot", episodes=8), build(name, 2)

    def scores():
        batches = predictions(method, job.fold, job.lists[0].episodes, Hardware(CPU, 5, 0, 2**30), "fp32")
        return torch.cat([batch.prediction.scores for batch in batches])

    expected = scores()
    monkeypatch.setattr(Hardware, "batch_multiple", 4)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(scores(), expected, atol=2e-4 * float(expected.abs().max()), rtol=0)


def test_a_gpus_batch_follows_its_free_memory():
    sizes = [Hardware(META, free_bytes=gib * 2**30).batch_for(side) for gib in (1, 11, 78) for side in (256, 473)]
    assert sizes == [8, 2, 40, 11, 64, 18]


def test_mps_is_refused_by_name():
    with pytest.raises(UserError, match=r"Apple's MPS.*--device cpu"):
        Hardware.of(Options(device="mps"))


@pytest.mark.parametrize(("precision", "mode"), [("fp32", "ieee"), ("tf32", "tf32"), ("bf16", "ieee")])
def test_only_tf32_lets_a_gpu_round(precision, mode):
    with Hardware(CPU).autocast(precision):
        assert {torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision} == {mode}


def test_gradients_are_rounded_as_the_forward_pass_is(bench):
    for precision, mode in (("tf32", "tf32"), ("fp32", "ieee")):
        trainer, seen = trainer_of(bench, "baseline", {"train.precision": precision}), set()
        backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        bias = trainer.network.upsampler.layers[6].bias
        bias.register_hook(lambda _, seen=seen, backends=backends: seen.update(b.fp32_precision for b in backends))
        trainer.accumulate(first_batch(trainer))
        assert seen == {mode}


def test_a_failing_process_leaves_without_waiting_for_nccl():
    script = """
import atexit
from protocols.runtime import distributed
distributed.WORLD_SIZE = 2
atexit.register(print, "waited")
with distributed.leaving_on_error(on_gpu=True):
    raise SystemExit("the message")"""
    process = python("-c", script)
    assert (process.returncode, process.stdout, process.stderr) == (1, "", "the message\n")


def test_slic_runs_once_for_a_tile_whatever_its_views_and_runs(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("FSSBENCH_CACHE", str(tmp_path / "cache"))
    calls, slic = Counter(), segmentation.slic
    monkeypatch.setattr(
        segmentation, "slic", lambda image, **how: calls.update([image.tobytes()]) or slic(image, **how)
    )
    keys = []
    for _ in range(2):
        trainer = trainer_of(bench, "agmtr")
        keys += [key for batch in trainer.batches() for key in batch.samples if key.role == "unlabelled"]
    assert set(calls.values()) == {1}
    assert len(calls) == len({key.name for key in keys}) < len(set(keys))


def test_a_damaged_superpixel_map_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setenv("FSSBENCH_CACHE", str(tmp_path))
    pixels = np.random.RandomState(0).randint(0, 256, (4, 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    expected = cached_superpixel_map(pixels, 16)
    (file,) = tmp_path.glob("superpixels/*/*")
    file.write_bytes(file.read_bytes()[:-3])
    assert np.array_equal(cached_superpixel_map(pixels, 16), expected)
    assert not np.array_equal(cached_superpixel_map(pixels, 4), expected)


@pytest.mark.parametrize("name", ["none", "flips", "fptrans", "pfenet"])
@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_superpixels_move_with_their_pixels(name, fit):
    blocks = np.arange(12, dtype=np.uint8).reshape(3, 4).repeat(32, 0).repeat(32, 1)
    pixels, frame = np.dstack([20 * blocks + 20] * 3), Frame(96, fit)
    augmentation = Augmentation(frame, name, (0.8, 1.2))
    for draw in range(augmentation.views or 8):
        view = augmentation.carrying(pixels, frame.labels(blocks.astype(np.int16) + 256), draw)
        inside = view.labels >= 256
        assert np.array_equal(view.pixels, augmentation(pixels, 0 * blocks, draw, keep_target=False).pixels)
        assert (view.pixels[..., 0] == 20 * (view.labels - 255))[inside].mean() > 0.7


@pytest.mark.parametrize(("name", "stage"), [("agmtr", 0), ("bam", 0)])
def test_worker_processes_load_the_batches_that_threads_do(name, stage, bench):
    in_threads, in_processes = (
        trainer_of(bench, name, {"train.steps": 3}, Hardware(CPU, workers=2, worker_processes=forked), stage)
        for forked in (False, True)
    )
    for ours, theirs in zip(in_threads.batches(), in_processes.batches(), strict=True):
        assert ours.items == theirs.items
        torch.testing.assert_close(in_threads.train_step(ours), in_processes.train_step(theirs), rtol=0, atol=0)


def test_worker_processes_outlive_a_signal_and_pass_on_a_users_error(bench):
    trainer = trainer_of(bench, "baseline", hardware=Hardware(CPU, workers=1, worker_processes=True))
    load, parent, loaded = trainer.dataset.load, os.getpid(), []

    def failing(key):
        assert os.getpid() != parent
        os.kill(os.getpid(), signal.SIGTERM)
        loaded.append(key)
        if len(loaded) > 16:
            raise UserError("P1.png is damaged.")
        return load(key)

    trainer.dataset.load = failing
    batches = trainer.batches()
    assert len(list(islice(batches, 2))) == 2
    with pytest.raises(UserError, match=r"^P1\.png is damaged\.$"):
        next(batches)
