"""Different sets of checkpoints or masks never share a row, and one set never falls into several."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from protocols.export import export
from protocols.score import score
from reports.tabular.comparison import tables_of
from tests.layouts import save
from tests.results import result
from tests.tools import read_csv


def rows(*scored, origin="imported"):
    """Returns each row's scores, for (path, fold, K) in the order of scoring. The nth result scores n."""
    results = [
        result(number, fold, shots, age=-number, origin=origin, checkpoint=path, weights_hash=str(number))
        for number, (path, fold, shots) in enumerate((*each, 1)[:3] for each in scored)
    ]
    (table,) = tables_of(results)
    assert len({line.labels for line in table.lines}) == len(table.lines)
    folds = [index for index, column in enumerate(table.columns) if column.title.startswith("Fold")]
    return sorted(sorted(round(line.values[n].value) for n in folds if line.values[n]) for line in table.lines)


@pytest.mark.parametrize(
    "scored",
    [
        [("run1/fold{fold}.pth", 0), ("run1/fold{fold}.pth", 1), ("run2/fold{fold}.pth", 2)],
        [("run1/fold0.pth", 0), ("run1/fold1.pth", 1), ("run2/fold2.pth", 2)],
        [("run1/0.pth", 0), ("run1/1.pth", 1), ("run2/2.pth", 2)],
        [("bam1/fold1.pth", 1), ("bam1/fold0.pth", 0), ("bam0/fold0.pth", 0)],
        [("fold0_epoch10.pth", 0), ("fold1_epoch10.pth", 1), ("fold2_epoch20.pth", 2)],
        [("lr0.1/f0.pth", 0), ("lr0.1/f1.pth", 1), ("lr0.2/f2.pth", 2)],
        [("run1/fold0.pth", 0), ("run1/fold1.pth", 1), ("run5/fold0.pth", 0, 5)],
        [("5shot/fold0.pth", 0, 5), ("5shot/fold1.pth", 1, 5), ("1shot/fold2.pth", 2, 5)],
        [("a/fold{fold}.pth", 0), ("a/fold{fold}.pth", 1), ("a/fold{fold}.pth", 0)],
    ],
    ids=str,
)
@pytest.mark.parametrize("origin", ["imported", "checkpoint"])
def test_the_last_is_of_another_set(scored, origin):
    assert rows(*scored, origin=origin) == [[0, 1], [2]]


@pytest.mark.parametrize(
    "scored",
    [
        [("run1/fold0.pth", 0), ("./run1/fold{fold}.pth", 1), ("run1//fold2.pth", 2)],
        [("v1/0/best.pth", 0), ("v1/1/best.pth", 1), ("v1/2/best.pth", 2)],
        [("fold01.pth", 0), ("fold02.pth", 1), ("fold03.pth", 2)],
        [("{method}_0.pth", 0), ("agmtr_1.pth", 1), ("agmtr_2.pth", 2)],
        [("1shot/fold{fold}.pth", 0), ("1shot/fold1.pth", 1), ("5shot/fold{fold}.pth", 0, 5)],
        [("1shot_0.pth", 0), ("1shot_1.pth", 1), ("5shot_1.pth", 1, 5)],
        [("fold0_shot1.pth", 0), ("fold1_shot1.pth", 1), ("fold1_shot5.pth", 1, 5)],
        [("1shot/fold0.pth", 0), ("1shot/fold1.pth", 1), ("1shot/fold0.pth", 0, 5)],
        [("m_0_1.pth", 0), ("m_1_1.pth", 1), ("m_1_5.pth", 1, 5)],
        [(f"split{fold}/resnet50/train_epoch_{80 + fold}_0.6{fold}.pth", fold) for fold in range(3)],
        [(f"a/checkpoints/x/d-1shot-fold{n}-{name}/c0de/weights.safetensors", n) for n, name in enumerate("a1*")],
    ],
    ids=str,
)
def test_one_set_makes_one_row(scored):
    assert rows(*scored) == [[0, 1, 2]]


def test_folders_of_masks_follow_the_fold_only_if_they_say_so():
    assert rows(("masks0", 0), ("masks1", 1), origin="outside") == [[0], [1]]
    assert rows(("masks-fold0", 0), ("masks-fold1", 1), origin="outside") == [[0, 1]]
    assert rows(("", 0), ("", 1), ("", 2), origin="outside") == [[0, 1, 2]]


class Outside:
    """Writes and scores masks. A model is the number of rows of pixels that it calls the target."""

    def __init__(self, bench, folder):
        self.out, self.options = bench.out, {"data": bench.data, "episodes": 5}
        export("isaid-1shot", folder / "export", seeds=[0, 1], **self.options)
        self.episodes = json.loads((folder / "export/episodes.json").read_text())["episodes"]
        self.models = {}

    def write(self, masks, model, folds=(0, 1, 2)):
        mask = np.zeros((72, 80), np.uint8)
        mask[:model] = 1
        for episode in self.episodes:
            if episode["fold"] in folds:
                save(Path(masks, episode["prediction"]), mask)

    def score(self, masks, *folds, seed=0):
        for scored in score("isaid-1shot", masks, "net", folds=folds, seeds=[seed], out=self.out, **self.options):
            self.models[f"{scored.scores.miou:.2f}"] = sum(scored.counts[-1][2:4]) // 80 + 1

    def rows(self):
        """Returns the model behind each fold of each row, with 0 for an empty cell."""
        table = read_csv(self.out / "tables/isaid.csv")
        return sorted(
            [(row[f"1-shot Fold-{n}"] and self.models[row[f"1-shot Fold-{n}"]]) or 0 for n in range(3)] for row in table
        )


@pytest.fixture
def outside(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Outside(bench, tmp_path)
    made.write("masks", 30)
    return made


def test_two_folders_under_one_name(outside):
    outside.write("other", 50)
    outside.score("masks", 0)
    outside.score(Path("masks").absolute(), 1)
    outside.score("other", 2)
    assert outside.rows() == [[0, 0, 50], [30, 30, 0]]
    assert len({row["variant"] for row in read_csv(outside.out / "results.csv")}) == 2


def test_one_relative_path_from_two_working_directories(outside, monkeypatch):
    outside.write("other/masks", 50)
    outside.score("masks", 0, 1)
    monkeypatch.chdir("other")
    outside.score("masks", 2)
    assert outside.rows() == [[0, 0, 50], [30, 30, 0]]


@pytest.mark.parametrize(("before", "after"), [((0, 1, 2), (0,)), ((1, 2), (0, 1)), ((0, 1), (2,))], ids=str)
def test_replaced_masks_borrow_no_fold(before, after, outside):
    outside.score("masks", *before)
    outside.write("masks", 50)
    outside.score("masks", *after)
    expected = [[model if fold in folds else 0 for fold in range(3)] for model, folds in ((30, before), (50, after))]
    assert outside.rows() == sorted(expected)
    assert (outside.out / "tables/isaid.csv").read_text().count("in its place") == 1


def test_replaced_masks_are_not_averaged_over_seeds(outside):
    outside.score("masks", 0)
    outside.write("masks", 50)
    outside.score("masks", 0, seed=1)
    assert outside.rows() == [[30, 0, 0], [50, 0, 0]]


def test_one_repaired_fold_gets_a_mean_with_the_unchanged_ones(outside):
    outside.score("masks", 0, 1, 2)
    outside.write("masks", 50, folds=[0])
    outside.score("masks", 0, 1, 2)
    assert outside.rows() == [[30, 30, 30], [50, 30, 30]]


def test_going_back_to_earlier_masks_and_renaming_them_add_no_row(outside):
    for model, fold in ((30, 0), (30, 1), (50, 0), (30, 2)):
        outside.write("masks", model)
        outside.score("masks", fold)
    outside.score(shutil.move("masks", "final"), 0, 1, 2)
    assert outside.rows() == [[30, 30, 30], [50, 0, 0]]


def test_our_checkpoints_from_two_trainings(bench, tmp_path):
    for seed, name in enumerate("ab"):
        bench.run("baseline", folds=[0, 1], train_seeds=[seed], out=tmp_path / name)

    def supply(name, fold, path=None):
        (file,) = tmp_path.glob(f"{name}/checkpoints/*/*fold{fold}*/*/weights.safetensors")
        unset = dict.fromkeys(bench.options("baseline")["settings"], ...)
        checkpoint = str(path or file)
        return f"{bench.run('baseline', unset, checkpoint=checkpoint, folds=[fold])[0].scores.miou:.2f}"

    def table():
        return {(row["1-shot Fold-0"], row["1-shot Fold-1"]) for row in read_csv(bench.out / "tables/isaid.csv")}

    first, second, other = supply("a", 0), supply("a", 1), supply("b", 1)
    assert table() == {(first, second), ("", other)}

    shutil.rmtree(bench.out)
    for name, fold in (("a", 0), ("b", 1)):  # every file is replaced, and only the other fold is scored
        for number, file in enumerate(sorted(tmp_path.glob(f"{name}/checkpoints/*/*/*/weights.safetensors"))):
            shutil.copy(file, tmp_path / f"fold{number}.safetensors")
        supply(name, fold, tmp_path / "fold{fold}.safetensors")
    assert table() == {(first, ""), ("", other)}
