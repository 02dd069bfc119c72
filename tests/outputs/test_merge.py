"""Folders from several machines join, or are refused untouched."""

import shutil

import pytest

from protocols.commands.merge import merge
from protocols.outputs.inputs import Inputs
from registry import UserError
from registry.examples import Example, Examples, examples_path
from registry.invocations import Invocation
from registry.results import Result
from tests.results import STORED, result
from tests.tools import Bench, read_csv


def folder(path, *results):
    for each in results:
        each.save(path / f"results/agmtr/{each.identity}.json")
    return path


def made(identity, miou=40, fold=0, **facts):
    return result(miou, fold, **facts).model_copy(update={"identity": identity})


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_merged_folders_are_one_finished_run(bench, tmp_path, capsys):
    other, joined = (Bench(bench.data, tmp_path / name) for name in ("other", "joined"))
    expected = [*bench.run("baseline", name="Ours"), *other.run("baseline", folds=[1])]
    before = contents(other.out)
    merge([bench.out, other.out], joined.out)
    assert [row["fold"] for row in read_csv(joined.out / "results.csv")] == ["0", "1"]
    once = contents(joined.out)
    merge([bench.out, other.out, joined.out], joined.out)
    assert (contents(joined.out), contents(other.out)) == (once, before)
    capsys.readouterr()
    again = joined.run("baseline", folds=[0, 1])
    assert "Nothing to train or score" in capsys.readouterr().err
    assert [(each.identity, each.model.name) for each in again] == [(each.identity, "Ours") for each in expected]


def test_another_date_or_device_is_no_conflict(tmp_path):
    first, later = made("a"), made("a", age=1, name="Ours")
    later = later.model_copy(update={"provenance": later.provenance.model_copy(update={"device": "H100"})})
    out, other = folder(tmp_path / "out", first), folder(tmp_path / "other", later)
    for path, time in ((out, "2030"), (other, "2029")):
        Invocation(started=(time,), results=("a",)).save(path / "invocations/a.json")
    merge(other, out)
    kept = Result.load(out / "results/agmtr/a.json")
    assert (kept.provenance, kept.model.name) == (first.provenance, "Ours")
    assert Invocation.load(out / "invocations/a.json").started == ("2029", "2030")


def test_the_pictures_of_episodes_that_were_chosen_in_any_folder_are_kept(tmp_path):
    folders = [folder(tmp_path / name, made("a")) for name in "xyz"]
    for number, path in enumerate(folders, 1):
        example = Example(**dict.fromkeys(("support", "support_mask", "query", "truth", "found"), path.name))
        Examples(episodes={0: example, number: example}).save(examples_path(path, "a"))
    for out in (tmp_path / "new", folders[0]):
        merge(folders, out)
        joined = Examples.load(examples_path(out, "a")).episodes
        assert {number: each.query for number, each in joined.items()} == {0: "x", 1: "x", 2: "y", 3: "z"}


def test_a_supplied_checkpoint_is_still_found_from_the_merged_folder(tmp_path):
    other = folder(tmp_path / "lab/runs", made("a"))
    (tmp_path / "lab/theirs.safetensors").touch()
    Inputs(weights="../theirs.safetensors").save(other / "inputs/a.json")
    merge(other, tmp_path / "runs")
    assert (tmp_path / "runs" / Inputs.find(tmp_path / "runs", "a").weights).is_file()


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (made("a", 41), r"one identity but other counts \(mIoU 40.0000 .* 41.0000"),
        (made("a", name="Theirs"), "named both 'Ours' and 'Theirs'"),
        (made("b", fold=1, name="Theirs"), "named both"),
        (made("b", name="Ours", changes={"agents": 3}), "'Ours' would stand for two models, with agents default and 3"),
        (made("b", name="Ours", weights_hash="other"), "other weights for the same fold"),
    ],
)
def test_a_conflict_changes_nothing(theirs, message, tmp_path):
    out, other = folder(tmp_path / "out", made("a", name="Ours")), folder(tmp_path / "other", made("0", fold=2), theirs)
    before = contents(tmp_path)
    for folders, target in (([other], out), ([out, other], tmp_path / "new")):
        with pytest.raises(UserError, match=message):
            merge(folders, target)
    assert (contents(tmp_path), (tmp_path / "new").exists()) == (before, False)


def test_other_weights_damage_and_the_users_files_stop_a_merge(tmp_path):
    out, other = folder(tmp_path / "out", made("a")), folder(tmp_path / "other", made("b", fold=1))
    for path in (out, other):
        (file := path / "checkpoints/agmtr/training/code/weights.safetensors").parent.mkdir(parents=True)
        shutil.copy(STORED / "weights-1.safetensors", file)
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UserError, match=r"one training, done twice.*--no-checkpoints"):
        merge(other, out)
    for file, message in (
        (other / "results/cut.json", r"cut\.json is damaged"),
        (out / "results.csv", "would be lost"),
    ):
        file.write_text("mine")
        with pytest.raises(UserError, match=message):
            merge(other, out, checkpoints=False)
        file.unlink()
    assert not (out / "results/agmtr/b.json").exists()
    merge(other, out, checkpoints=False)
    assert len(read_csv(out / "results.csv")) == 2
