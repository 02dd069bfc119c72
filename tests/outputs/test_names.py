"""A run's name is a label for one model, by which it is listed and scored."""

import shutil
from functools import partial

import numpy as np
import pytest

from protocols.commands import ls, rename
from protocols.commands.ls import listing
from protocols.jobs.build import weights_hash
from protocols.predict import Predictor
from protocols.run import main
from protocols.training.loop import TrainingLoop
from registry import UserError
from registry.results import Result
from tests.tools import python

SCORING = {"train.steps": ..., "train.batch": ...}


def names(bench):
    return sorted(Result.load(file).model.name for file in bench.results())


def test_naming_and_renaming_change_nothing_else(bench):
    (plain,) = bench.run("proto")
    (named,) = bench.run("proto", name=" Ours  w/o é ")
    assert named == plain.model_copy(update={"model": plain.model.model_copy(update={"name": "Ours w/o é"})})
    bench.run("proto", folds=[1])
    assert names(bench) == ["Ours w/o é"] * 2
    assert main(bench.argv("proto", "--name", "B")) == 0
    assert names(bench) == ["B"] * 2

    # A fresh interpreter, to see that none of it imports torch.
    out = str(bench.out)
    calls = [f"run.main({bench.argv('proto', '--name', 'C')})", f"rename.main(['C', 'D', '--out', {out!r}])"]
    calls += [f"ls.main([{out!r}])", f"reproduce.main(['D', '--out', {out!r}])"]
    calls += [f"merge.main([{out!r}, '--out', {out + '2'!r}])", "'torch' in sys.modules"]
    imports = "import sys; from protocols import run; from protocols.commands import ls, merge, rename, reproduce"
    assert python("-c", f"{imports}; print({', '.join(calls)})").stdout.endswith("0 0 0 0 0 False\n")
    assert names(bench) == ["D"] * 2
    assert rename.main(["D", "", "--out", out]) == 0
    assert names(bench) == [""] * 2


def test_a_name_stands_for_one_model(bench, capsys):
    bench.run("proto", name="A")
    bench.run("proto", protocol="isaid-2shot-bbox", name="A")
    message = bench.refusal(capsys, "proto", "depth=1", "--name", "A")
    assert "'A' already stands for another model" in message
    assert "depth 2 and 1" in message
    assert "runs several: method proto and baseline" in bench.refusal(
        capsys, "proto", "--method", "baseline", "--name", "B"
    )
    assert "a study names its own rows" in bench.refusal(capsys, "proto", "--study", "audit", "--name", "B")
    bench.run("proto", {"depth": 1}, name="B")
    with pytest.raises(UserError, match="already stands for"):
        rename.rename("B", "A", bench.out)
    assert names(bench) == ["A", "A", "B"]


def test_a_name_finds_the_checkpoint_of_each_fold(bench, tmp_path, capsys):
    trained = bench.run("baseline", folds=[0, 1], name="long")
    (other,) = bench.run("baseline", {"train.steps": 1})
    scored = bench.run("baseline", SCORING, folds=[0, 1], checkpoint="long")
    assert [(each.model.weights_hash, each.counts) for each in scored] == [
        (each.model.weights_hash, each.counts) for each in trained
    ]
    with pytest.raises(UserError, match=r"no checkpoint for fold 2.*--folds 0 1"):
        bench.run("baseline", SCORING, folds=[2], checkpoint="long")
    assert "training data" not in (text := bench.refusal(capsys, "baseline", "protocol.min_area=9", "--name", "long"))
    assert "protocol.min_area default and 9" in text

    text = listing(bench.out)
    assert [text.count(str(file)) for file in (*bench.checkpoints(), *bench.results())] == [1] * 8
    (paragraph,) = [each for each in text.split("\n\n") if "train.steps=1" in each]
    assert f"mIoU {other.scores.miou:.2f} in 12 episodes" in paragraph
    default = paragraph.partition(":")[0]
    shutil.rmtree(bench.out / "inputs")  # as earlier releases left a folder
    assert listing(bench.out) == text
    assert bench.run("baseline", SCORING, checkpoint=default)[0].model.weights_hash == other.model.weights_hash

    # Other weights under one path are another model.
    first, second = (
        next(file for file in bench.checkpoints() if "fold0" in str(file) and (str(file) in paragraph) == short)
        for short in (True, False)
    )
    shutil.copy(first, file := tmp_path / "best.safetensors")
    bench.run("baseline", SCORING, checkpoint=file, seeds=[1], name="best")
    shutil.copy(second, file)
    assert bench.run("baseline", SCORING, checkpoint=file, seeds=[1])[0].model.name == ""


def test_a_stopped_run_names_what_it_has_and_lists_the_rest(bench, monkeypatch, capsys):
    def stop_on_fold_1(loop):
        if "fold1" in str(loop.stage_dir.folder):
            loop._snapshot()
            raise KeyboardInterrupt
        finish(loop)

    finish = TrainingLoop._finish
    monkeypatch.setattr(TrainingLoop, "_finish", stop_on_fold_1)
    with pytest.raises(KeyboardInterrupt):
        bench.run("baseline", folds=[0, 1], name="A")
    assert names(bench) == ["A"]
    (bench.out / "results/baseline/cut.json").write_text("{")
    assert ls.main([str(bench.out)]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[-1].split()[:7] == [
        "training",
        "isaid-1shot",
        "1",
        "unfinished,",
        "at",
        "step",
        "2",
    ]
    assert "cut.json is damaged" in printed.err
    assert ls.main([str(bench.out / "nowhere")]) == 1


def test_predict_takes_a_runs_name_and_a_fold(bench):
    results = bench.run("baseline", name="Ours", folds=[0, 1], episodes=1)
    supports = [(np.zeros((64, 64, 3), np.uint8), np.tri(64, dtype=bool))]
    predictor = partial(Predictor, supports, "baseline", runs=bench.out)
    pattern = str(bench.out / "checkpoints/*/*-fold{fold}-*/*/weights.safetensors")
    for checkpoint in ("Ours", pattern):
        assert weights_hash(predictor(checkpoint=checkpoint, fold=1).method) == results[1].model.weights_hash
        with pytest.raises(UserError, match="--fold"):
            predictor(checkpoint=checkpoint)
    with pytest.raises(UserError, match=r"fold 0: .*\n  fold 1: "):
        predictor(checkpoint="Ours", fold=2)
