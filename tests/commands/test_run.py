import shutil
import subprocess
import sys

import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

from protocols import cli
from protocols.jobs import runner, scoring
from protocols.run import main, run
from registry import UserError
from registry.episodes import EpisodeList
from registry.metrics import score
from tests.tools import python, read_csv


def test_methods_share_episodes_and_a_table(bench, capsys):
    argv = bench.argv("agmtr", "agents=3", "--method", "proto", "--folds", 0, 1, 2, "--seeds", 0, 1)
    assert cli.main(["run", *argv]) == 0
    printed, rows = capsys.readouterr(), read_csv(bench.out / "results.csv")
    assert "agents does not apply to proto" in printed.err
    assert len(rows) == 12
    assert len({(row["fold"], row["seed"], row["episodes_hash"]) for row in rows}) == 6
    for method, line in zip(("agmtr", "proto"), read_csv(bench.out / "tables/isaid.csv"), strict=True):
        mean = sum(float(row["miou"]) for row in rows if row["method"] == method) / 6
        assert float(line["1-shot Mean"]) == pytest.approx(mean, abs=0.006)
        assert line["1-shot Mean"] in printed.out
        assert line["1-shot Mean"] in (bench.out / "tables/isaid.tex").read_text()


def test_a_result_holds_its_evidence(bench):
    (result,) = bench.run("agmtr", protocol="isaid-2shot")
    saved = EpisodeList.load(*bench.out.glob("episodes/*.json"))
    assert result.protocol.episodes_hash == saved.hash
    assert [row[:2] for row in result.counts] == [episode[:2] for episode in saved.episodes]
    assert {sum(row[2:]) for row in result.counts} == {72 * 80 - 5}
    assert result.scores == score(result.counts, result.protocol.data_hash)
    assert result.provenance.short_of_unlabelled == 12 - sum(
        row.true_positive + row.false_negative == 4 for row in result.counts
    )
    assert {"python", "torch", "timm"} <= result.provenance.versions.keys()
    assert result.model.stages["episodic"]["steps"] == 2


def test_the_episode_hash_is_the_same_in_any_process(bench):
    (here,) = bench.run("proto", workers=0)
    argv = bench.argv("baseline", "--workers", 3, "--batch-size", 5)
    assert python("-m", "protocols.run", *argv, PYTHONHASHSEED="123").returncode == 0
    assert [row["episodes_hash"] for row in read_csv(bench.out / "results.csv")] == [here.protocol.episodes_hash] * 2


def test_the_demo_needs_no_data_and_says_that_it_is_generated(bench, capsys):
    assert main(bench.argv("proto", "--protocol", "demo-1shot", "--data", "nowhere")) == 0
    shown = [
        capsys.readouterr().out,
        *((bench.out / name).read_text() for name in ("results.csv", "tables/demo.csv", "tables/demo.tex")),
    ]
    assert all("generated" in text for text in shown)


def test_the_same_identity_is_not_computed_twice(bench, monkeypatch):
    first = bench.run("agmtr")
    monkeypatch.setattr(runner, "execute", None)
    assert bench.run("agmtr", {"agents": "5"}, batch_size=3, cache_mb=0, workers=1) == first


def test_whatever_moves_a_score_moves_the_identity(bench, tmp_path):
    edited = shutil.copytree(bench.data, tmp_path / "edited")
    Image.new("RGB", (80, 72)).save(edited / "val/images/P0000.png")
    results = [
        *bench.run("baseline"),
        *bench.run("baseline", episodes=13),
        *bench.run("baseline", seeds=[1]),
        *bench.run("baseline", precision="bf16"),
        *bench.run("baseline", data=edited),
        *bench.run("baseline", {"protocol.score_size": 32}),
    ]
    assert len(bench.checkpoints()) == 1
    results += [
        *bench.run("baseline", train_seeds=[1]),
        *bench.run("baseline", {"train.lr": 0.01}),
        *bench.run("baseline", {"depth": 1}),
        *bench.run("baseline", {"protocol.novel_images": "keep"}),
        *bench.run("baseline", validation=True),
    ]
    assert len(bench.checkpoints()) == 6
    assert len({result.identity for result in results}) == len(read_csv(bench.out / "results.csv")) == 11


def test_a_method_that_does_not_train_needs_no_training_data(bench, tmp_path):
    (tmp_path / "val").symlink_to(bench.data / "val")
    assert bench.run("proto", data=tmp_path)[0].model.origin == "training-free"
    assert bench.run("agmtr", {"train.steps": 0}, data=tmp_path)[0].model.origin == "untrained"
    notes = [row["Notes"] for row in read_csv(bench.out / "tables/isaid.csv")]
    assert ["Not trained" in each for each in notes] == [True, False]
    assert all("Random encoder weights" in each for each in notes)


def test_an_interrupted_evaluation_goes_on_where_it_stopped(bench, monkeypatch):
    (whole,) = bench.run("proto", out=bench.out / "whole")
    evaluate, asked = scoring.evaluate, []

    def interrupted(method, fold, episodes, *rest):
        asked.append(len(episodes))
        yield next(evaluate(method, fold, episodes, *rest))
        if len(episodes) > 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(scoring, "evaluate", interrupted)
    assert main(bench.argv("proto", "--batch-size", 8)) == 130
    assert not bench.results()
    assert bench.run("proto", batch_size=8)[0].counts == whole.counts
    assert asked == [12, 4]
    assert not list(bench.out.glob("progress/*.json"))


def test_two_processes_share_a_folder_and_do_the_work_once(bench):
    command = [sys.executable, "-m", "protocols.run", *bench.argv("baseline", "train.steps=20")]
    processes = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) for _ in range(2)
    ]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert (logs.count("Saved "), len(bench.results())) == (1, 1)


def test_python_callers_get_errors_for_unknown_options():
    with pytest.raises(UserError, match="Did you mean 'episodes'"):
        run("proto", "demo-1shot", episode=3)


def test_one_pattern_finds_each_folds_checkpoint_and_they_share_a_row(bench, capsys):
    bench.run("baseline", folds=[0, 1, 2])
    pattern = bench.out / "checkpoints/{method}/*-fold{fold}-*/*/weights.safetensors"
    assert main(bench.argv("baseline", "--checkpoint", pattern, "--folds", 0, 1, 2)) == 0
    assert f"{bench.out}/tables/isaid.csv" in capsys.readouterr().out
    supplied, trained = read_csv(bench.out / "tables/isaid.csv")
    assert supplied["1-shot Mean"] == trained["1-shot Mean"] != ""


def test_a_replaced_encoder_file_starts_a_new_row(bench, tmp_path):
    for fold in (0, 1):
        save_file(timm.create_model("test_vit").state_dict(), file := tmp_path / "encoder.safetensors")
        bench.run("proto", {"weights": str(file)}, folds=[fold])
    assert len(read_csv(bench.out / "tables/isaid.csv")) == 2
