import csv
import re
import signal
import subprocess
import sys

import pytest
import torch

from protocols.jobs import runner, validation
from protocols.jobs.build import build_model, weights_hash
from protocols.runtime.device import Hardware
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer
from registry import UserError
from registry.recipes import Stage
from tests.tools import ROOT, python, without_dropout

EXAMPLE = ROOT / "examples" / "nearest.py"


def test_the_schedule_by_hand():
    stage = Stage(epochs=2, batch=4, lr=0.1, warmup=0.2)
    assert stage.length(43) == 20
    assert [stage.rate(step, 20) for step in (0, 3, 10)] == pytest.approx([0.025, 0.1 * 0.85**0.9, 0.1 * 0.5**0.9])
    assert stage.changed({"steps": "7"}).length(43) == 7


def one_step(job, **hardware):
    network = without_dropout(build_model(job.model))
    before = {key: value.clone() for key, value in network.state_dict().items()}
    dataset = train_dataset(network, job.fold, job.config.stages[0].stage, 0)
    trainer = Trainer(network, dataset, Hardware(torch.device("cpu"), **hardware))
    trainer.train_step(next(trainer.batches()))
    return {key: value - before[key] for key, value in network.state_dict().items()}


PLAIN_SGD = {"train.optimiser": "sgd", "train.lr": 1.0, "train.clip": None, "train.precision": "fp32", "train.batch": 5}


def test_accumulated_micro_batches_take_the_whole_batchs_step(bench):
    jobs = [bench.job(str(EXAMPLE), PLAIN_SGD | {"train.micro_batch": size}) for size in (5, 2)]
    whole, accumulated = (one_step(job)["channels"] for job in jobs)
    assert (whole - accumulated).norm() < 0.01 * whole.norm()


def test_caching_a_frozen_encoder_does_not_change_the_step(bench):
    job = bench.job(str(EXAMPLE), PLAIN_SGD)
    assert torch.equal(one_step(job)["channels"], one_step(job, cache_bytes=2**30)["channels"])


def test_the_encoder_has_its_own_rate(bench):
    slow, fast = (one_step(bench.job("baseline", PLAIN_SGD | {"train.encoder_lr": factor})) for factor in (0.5, 1))
    torch.testing.assert_close(2 * slow["encoder.model.norm.bias"], fast["encoder.model.norm.bias"])
    torch.testing.assert_close(slow["upsampler.layers.6.bias"], fast["upsampler.layers.6.bias"])


def test_gradients_can_be_kept_from_unlabelled_images(bench):
    jobs = [bench.job("agmtr", PLAIN_SGD | {"train.unlabelled_gradient": flag}) for flag in (True, False)]
    through, around = map(one_step, jobs)
    assert not torch.allclose(through["encoder.model.norm.bias"], around["encoder.model.norm.bias"], rtol=0.01)
    torch.testing.assert_close(through["aad.beta"], around["aad.beta"])


def test_a_layer_that_unlabelled_images_reach_first_still_trains_in_mixed_precision(bench):
    job = bench.job("agmtr", PLAIN_SGD | {"train.precision": "bf16", "train.unlabelled_gradient": False})
    assert one_step(job)["upsampler.layers.6.weight"].abs().max() > 1e-3


def test_the_log_has_each_steps_losses(bench):
    bench.run("agmtr", {"train.steps": 3})
    rows = list(csv.DictReader(bench.checkpoints()[0].with_name("loss.csv").read_text().splitlines()))
    assert [row["step"] for row in rows] == ["1", "2", "3"]
    assert float(rows[2]["loss"]) == pytest.approx(float(rows[2]["main"]) + float(rows[2]["agents"]), rel=1e-4)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_process_resumes_to_the_same_weights(stop, bench):
    argv = bench.argv("baseline", "train.steps=60", "--device", "cpu")
    every = 0 if stop == signal.SIGKILL else 1e9
    script = f"""
import sys, time, protocols.run, protocols.training.loop as train
train.SNAPSHOT_SECONDS, run = {every}, train.TrainingLoop.fit
def slowly(loop, label):
    trainer, train_step = loop.trainer, loop.trainer.train_step
    trainer.train_step = lambda *batch: (print(trainer.step, flush=True), time.sleep(0.1), train_step(*batch))[2]
    run(loop, label)
train.TrainingLoop.fit = slowly
sys.exit(protocols.run.main(sys.argv[1:]))"""
    with subprocess.Popen(
        [sys.executable, "-c", script, *argv], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert [int(process.stdout.readline()) for _ in range(3)] == [0, 1, 2]
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, bench.checkpoints()) == (130 if stop == signal.SIGINT else -9, [])
    (next(bench.out.glob("checkpoints/*/*/*")) / ".left.partial").touch()
    assert re.search(r"Training .* [1-9]\d*/60 \[00:00<\?", python("-m", "protocols.run", *argv).stderr)
    assert python("-m", "protocols.run", *argv, "--out", bench.out / "whole").returncode == 0
    (resumed,), (whole,) = bench.checkpoints(), bench.out.glob("whole/**/weights.safetensors")
    assert resumed.read_bytes() == whole.read_bytes()
    assert not list(resumed.parent.glob("*.partial"))
    assert len(resumed.with_name("loss.csv").read_text().splitlines()) == 61


def test_the_best_checkpoint_is_an_option_that_tables_mark(bench, monkeypatch):
    scores, hashes = iter([10, 30, 20]), []
    monkeypatch.setattr(runner, "preflight", lambda *_: None)  # it times a validation
    monkeypatch.setattr(validation, "_miou", lambda method, *_: hashes.append(weights_hash(method)) or next(scores))
    (result,) = bench.run("baseline", {"protocol.checkpoint": "best", "train.steps": 5, "train.epoch_size": 4})
    assert hashes.index(result.model.weights_hash) == 1
    assert "Checkpoint chosen on the test episodes" in (bench.out / "tables/isaid.csv").read_text()


@pytest.mark.parametrize("name", ["bam", "protoformer"])
def test_a_batch_too_small_for_batch_norm_is_explained(name, bench, capsys):
    assert "Raise train.batch" in bench.refusal(capsys, name, "train.batch=1")


def test_divergence_stops_the_run(bench, capsys):
    message = bench.refusal(capsys, "baseline", "train.lr=1e30", "train.steps=5", "train.clip=none")
    assert re.match(r"Training diverged .* Lower train\.lr", message)
    assert not bench.checkpoints()


def test_the_paper_recipe_gives_its_time_before_it_fetches_weights_and_names_quick(bench, capsys, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "load_stages", stop)
    with pytest.raises(KeyboardInterrupt):
        bench.run("baseline", {"train.steps": ..., "train.epochs": 10**6}, recipe="paper")
    assert re.search(r"34,000,000 steps to go, about \d+ (hours|days).*--recipe quick", capsys.readouterr().err)


def test_after_an_edit_reuse_takes_finished_weights_before_a_snapshot(bench):
    (stage_dir,) = bench.job("baseline").stage_checkpoints()
    (older := stage_dir.folder.with_name("older")).mkdir(parents=True)
    (older / "resume.safetensors").touch()
    with pytest.raises(UserError, match="reuse to go on from them"):
        next(bench.job("baseline").stage_checkpoints())
    assert next(bench.job("baseline", changed_code="reuse").stage_checkpoints()).folder == older
    (older / "weights.safetensors").touch()
    stage_dir.folder.mkdir()
    stage_dir.snapshot.touch()
    assert [
        next(bench.job("baseline", changed_code=choice).stage_checkpoints()).folder for choice in ("reuse", "stop")
    ] == [
        older,
        stage_dir.folder,
    ]
