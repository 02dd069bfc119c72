"""Each of these exits with 1, names its cause and a remedy, and writes no score."""

import os
import re
import shutil
import signal

import pytest

from registry.command import exit_status
from registry.storage import write_text
from tests.tools import python


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--data", "nowhere"], r"No iSAID tiles in nowhere.*https://.*--protocol demo-1shot"),
        (["--checkpoint", "gone-{fold}.pth"], r"no checkpoint file gone-0\.pth.*drop it to train"),
        (["--protocol", "isaid-7shot"], r"needs 8 .*ship has 7.*at most 6 shots"),
        (["--protocol", "isaid-101shot"], "more than 100 shots"),
        (["--protocol", "isiad-5shot"], "Did you mean 'isaid-5shot'"),
        (["--protocol", "isaid-0shot"], "K from 1"),
        (["--method", "agmrt"], "Did you mean 'agmtr'"),
        (["--method", "gone.py"], r"no method file gone\.py"),
        (["--recipe", "quik"], "Did you mean 'quick'"),
        (["--folds", "3"], "no fold 3.*from 0 to 2"),
        (["--episodes", "0"], "--episodes=0.*greater than or equal to 1"),
        (["--seeds", "one"], "--seeds=one.*integer"),
        (["--device", "cuda:99"], "--device cuda:99.*--device cpu"),
        (["--device", "abacus"], "--device abacus.*--device cpu"),
        (["--backbone", "vit_tiny_patch16_224"], "disagree"),
        (["agent=3"], "Did you mean 'agents'"),
        (["train.step=3"], r"Did you mean 'train\.steps'"),
        (["min_area=3"], r"Did you mean 'protocol\.min_area'"),
        (["protocol.min_aera=3"], r"Did you mean 'protocol\.min_area'"),
        (["protocol.holdout=1"], "Add --validate"),
        (["agents=0"], "agents=0.*greater than 0"),
        (["train.lr=nan"], r"train\.lr=nan.*finite"),
        (["train.epochs=1"], r"either train\.steps or train\.epochs"),
        (["agents"], "--set agents=VALUE"),
        (["agents=2", "agents=3"], "agents twice"),
        (["weights=randm"], "no such file. Give pretrained, random"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_requests(extra, message, bench, capsys):
    assert re.search(message, bench.refusal(capsys, "agmtr", *extra))
    assert not bench.checkpoints()


def test_a_checkpoint_is_refused_where_its_classes_are_tested(bench, capsys):
    bench.run("baseline")
    file = str(bench.checkpoints()[0])
    message = bench.refusal(capsys, "baseline", "--checkpoint", file, "--folds", 0, 1)
    assert re.search("trained on classes that isaid-1shot, fold 1 tests: ground track field.*its own fold", message)
    assert "trained on classes" in bench.refusal(capsys, "baseline", "--checkpoint", file, "--validate")
    assert "weights of 'baseline', not of 'agmtr'" in bench.refusal(capsys, "agmtr", "--checkpoint", file)
    assert "Drop weights" in bench.refusal(capsys, "baseline", "weights=pretrained", "--checkpoint", file)
    assert "unfinished training" in bench.refusal(
        capsys, "baseline", "--checkpoint", shutil.copy(file, bench.out / "resume.safetensors")
    )
    assert "does not fit" in bench.refusal(capsys, "baseline", "depth=1", "--checkpoint", file)
    bench.run("baseline", protocol="demo-1shot", checkpoint=file, folds=[1])
    assert "Trained for isaid-1shot." in (bench.out / "tables/demo.csv").read_text()


def test_a_damaged_checkpoint_is_named_and_kept(bench, capsys):
    bench.run("baseline")
    (file,) = bench.checkpoints()
    file.write_bytes(damaged := file.read_bytes()[:-100])
    assert f"{file} is damaged" in bench.refusal(capsys, "baseline")
    assert file.read_bytes() == damaged


def test_weights_that_cannot_be_downloaded(bench, tmp_path):
    argv = bench.argv("agmtr", "weights=pretrained")
    process = python("-m", "protocols.run", *argv, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert process.returncode == 1
    assert re.search("weights of 'test_vit.r160_in1k' could not be downloaded.*--set weights=FILE", process.stderr)
    assert "Traceback" not in process.stderr
    assert not bench.results() + bench.checkpoints()


def test_a_later_folds_fault_is_found_before_any_training(bench, capsys, tmp_path):
    data = shutil.copytree(bench.data, tmp_path / "data")
    for number in range(14, 90, 15):
        for file in data.glob(f"val/*/P{number:04}*"):
            file.unlink()
    assert "harbor has 1" in bench.refusal(capsys, "baseline", "--data", data, "--folds", 0, 2)
    assert not bench.checkpoints()


def test_a_scarce_base_class_is_left_out_and_reported(bench, capsys):
    bench.run("baseline", protocol="isaid-5shot")
    assert "Left out of training on isaid-5shot, fold 0, for too few images: harbor has 5." in capsys.readouterr().err


def test_an_output_folder_that_is_a_file(bench, capsys, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "file: File exists" in bench.refusal(capsys, "proto", "--out", tmp_path / "file")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_text(tmp_path / "file", "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_text(tmp_path / "file", "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("module", ["protocols.run", "reports.tables"])
def test_ctrl_c_while_libraries_are_imported(module, tmp_path):
    (tmp_path / "platformdirs.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    process = python("-m", module, PYTHONPATH=f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert (process.returncode, process.stderr) == (130, "")


def test_an_error_that_ctrl_c_causes_in_a_library_is_an_interruption():
    def command():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("partly imported") from None

    assert exit_status(command) == 130
