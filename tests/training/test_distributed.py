"""Several processes: those that torchrun starts, and commands that share an output folder."""

import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from protocols import checkpoints
from protocols.jobs import runner
from registry.results import Result
from tests.tools import ROOT, python

LAUNCHER = ["-m", "torch.distributed.run"]
TORCHRUN = [*LAUNCHER, "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
EXAMPLE = str(ROOT / "examples" / "nearest.py")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def torchrun(*arguments):
    process = python(*TORCHRUN, *arguments, "--device", "cpu")
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def two_nodes(caches, *arguments):
    """Runs two launchers to their end, each with a cache folder of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]

    def node(rank):
        own = {"FSSBENCH_CACHE": str(caches / f"cache{rank}"), "OMP_NUM_THREADS": "1"}
        return python(*LAUNCHER, *meeting, "--node-rank", rank, *arguments, "--device", "cpu", **own)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(node, range(2)))


def test_two_processes_take_the_global_batchs_step_and_count_each_episode_once(bench):
    training = {
        "train.optimiser": "sgd",
        "train.lr": 1.0,
        "train.precision": "fp32",
        "train.batch": 4,
        "train.micro_batch": 2,
    }
    flags = [f"{key}={value}" for key, value in training.items()]
    printed = torchrun("-m", "protocols.run", *bench.argv(EXAMPLE, *flags, "--episodes", 37, "--batch-size", 2))
    together, (file,) = Result.load(*bench.results()), bench.checkpoints()
    assert printed.stdout.count("Every score") == printed.stderr.count("Saved") == 1
    assert together.provenance.device.endswith("2 processes")

    alone = {"episodes": 37, "out": bench.out / "alone", "device": "cpu"}
    assert (
        bench.run(EXAMPLE, {"train.steps": ..., "train.batch": ...}, checkpoint=str(file), **alone)[0].counts
        == together.counts
    )
    bench.run(EXAMPLE, training, **alone)
    ours, theirs = (checkpoints.read_tensors(each)["channels"] for each in (file, *alone["out"].rglob("*.safetensors")))
    torch.testing.assert_close(ours, theirs)
    assert ours.std() > 1e-3


def test_stopped_processes_resume_to_the_same_weights(bench, tmp_path):
    """Only the second process gets the signal. The network has dropout and batch statistics."""
    (script := tmp_path / "stopping.py").write_text(f"""
import os, sys, protocols.run, protocols.training.loop as train
train_step = train.Trainer.train_step
def stopping(trainer, *batch):
    if trainer.data_parallel and trainer.step == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), {signal.SIGTERM})
    return train_step(trainer, *batch)
train.Trainer.train_step = stopping
assert protocols.run.main([*sys.argv[1:], "--out", {str(bench.out)!r}]) == 130
print(len(list(__import__("pathlib").Path({str(bench.out)!r}).rglob("resume.*"))) if os.environ["RANK"] == "0" else "")
train.Trainer.train_step = train_step
assert protocols.run.main([*sys.argv[1:], "--out", {str(bench.out)!r}]) == 0
assert protocols.run.main([*sys.argv[1:], "--out", {str(bench.out / "whole")!r}]) == 0
""")
    printed = torchrun(str(script), *bench.argv("protoformer", "train.steps=6", "train.batch=4"))
    (resumed,), (whole,) = bench.checkpoints(), bench.out.glob("whole/**/weights.safetensors")
    assert "3/6 [00:00<?" in printed.stderr
    assert resumed.read_bytes() == whole.read_bytes()


def test_training_on_two_nodes_resumes_after_one_dies(bench, tmp_path):
    (script := tmp_path / "dying.py").write_text(f"""
import os, sys, protocols.run, protocols.training.loop as train
train_step, train.SNAPSHOT_SECONDS = train.Trainer.train_step, 0
def dying(trainer, *batch):
    if trainer.data_parallel and trainer.step == 3 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), {signal.SIGKILL})
    return train_step(trainer, *batch)
train.Trainer.train_step = dying
sys.exit(protocols.run.main(sys.argv[1:]))
""")
    argv = bench.argv(EXAMPLE, "train.steps=6", "--episodes", 13)
    main, _ = two_nodes(tmp_path, str(script), *argv)
    assert main.returncode == 1
    assert re.search(r"error: Another of the 2 processes has stopped \([A-Z].*\)\. See", main.stderr)

    main, other = two_nodes(tmp_path, "-m", "protocols.run", *argv)
    assert [(each.returncode, each.stdout.count("Every score")) for each in (main, other)] == [(0, 1), (0, 0)]
    assert "3/6 [00:00<?" in main.stderr
    together, (file,) = Result.load(*bench.results()), bench.checkpoints()
    alone = {"checkpoint": str(file), "episodes": 13, "out": tmp_path / "alone", "device": "cpu"}
    assert bench.run(EXAMPLE, {"train.steps": ..., "train.batch": ...}, **alone)[0].counts == together.counts


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_threads_that_carried_messages_between_processes_end_before_python(tmp_path):
    """One that is left may drop its last tensor while Python shuts down, which aborts the process."""
    (script := tmp_path / "leaving.py").write_text("""
import atexit, pathlib
from protocols.runtime import distributed
def threads():
    return sum("gloo_runloop" in file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm"))
atexit.register(lambda: distributed.IS_MAIN and print(working, threads()))
distributed.gather(0)
import timm
working = threads()
""")
    working, left = map(int, torchrun(str(script)).stdout.split()[-2:])
    assert left < working


def test_a_job_that_is_taken_is_postponed_and_then_taken_over(bench, monkeypatch):
    (stage_dir,) = bench.job("baseline").stage_checkpoints()
    stage_dir.folder.mkdir(parents=True)
    holding = "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); print(flush=True); input()"
    other = subprocess.Popen([sys.executable, "-c", holding, stage_dir.folder / ".lock"], stdin=-1, stdout=-1)
    other.stdout.readline()
    order, score = [], runner.score_job

    def scoring(job, *arguments, **options):
        order.append(job.fold.number)
        if order == [1]:
            threading.Timer(0.2, other.kill).start()
        score(job, *arguments, **options)

    monkeypatch.setattr(runner, "score_job", scoring)
    assert [result.protocol.fold for result in bench.run("baseline", folds=[0, 1])] == [0, 1]
    other.communicate()
    assert order == [1, 0]


def test_a_full_disk_leaves_no_result_and_no_scrap(bench, monkeypatch, capsys):
    def full(_):
        raise OSError(28, "No space left on device")

    bench.run("proto")
    monkeypatch.setattr("os.fsync", full)
    assert "No space left" in bench.refusal(capsys, "proto", "--seeds", 1)
    assert not list(bench.out.rglob("*.partial"))
