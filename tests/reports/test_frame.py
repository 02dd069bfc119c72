"""Results as a DataFrame, and the CSVs that are written from it."""

import shutil

import pytest

from registry import UserError
from reports import results_frame
from reports.tables import write_tables
from tests.results import STORED, result
from tests.tools import ROOT, python, read_csv


def test_the_frame_has_every_result_with_its_table_and_row(tmp_path):
    made = [result(50, 1, changes={"agents": 3}), result(40, shots=5, protocol={"changes": {"min_area": 1}})]
    for number, each in enumerate(made):
        each.save(tmp_path / f"results/{number}.json")
    (tmp_path / "results/cut.json").write_text("{")
    with pytest.warns(UserWarning, match="cut.json is damaged"):
        frame = results_frame(tmp_path)
    assert frame[["fold", "shots", "miou", "partial", "changes", "table", "label"]].to_numpy().tolist() == [
        [1, 1, 50, False, "agents=3", "isaid", "AgMTR (agents=3)"],
        [0, 5, 40, False, "protocol.min_area=1", "isaid-min_area_1", "AgMTR"],
    ]
    assert frame["miou"].mean() == 45
    assert [file.name for file in tmp_path.iterdir()] == ["results"]
    manual = (ROOT / "docs/results.md").read_text("utf-8")
    assert [column for column in frame if f"`{column}`" not in manual] == []


def test_a_folder_without_results(tmp_path):
    with pytest.raises(UserError, match="holds no readable result"):
        results_frame(tmp_path)
    (tmp_path / "profiles").mkdir()
    shutil.copy(STORED / "profile-1.json", tmp_path / "profiles")
    assert results_frame(tmp_path)["miou"].tolist() == []


def test_names_stay_text(tmp_path):
    names = ["NA", "007", "1e3", "=1+1", 'a,"b"', "nan"]
    result(40, method="None", protocol={"classes": dict(enumerate(names, 1))}).save(tmp_path / "results/a.json")
    write_tables(tmp_path)
    rows = read_csv(tmp_path / "classes.csv")
    assert [row["class"] for row in rows] == ["NA", "007", "1e3", "'=1+1", 'a,"b"', "nan"]
    assert [(row["method"], row["episodes"], row["iou"]) for row in rows[-2:]] == [
        ("None", "1", "40.0000"),
        ("None", "0", ""),
    ]


@pytest.mark.parametrize("name", ["benchmark", "audit"])
def test_the_csvs_are_the_committed_ones(name, tmp_path):
    committed = ROOT / "measured" / name
    write_tables(shutil.copytree(committed, tmp_path / name, ignore=shutil.ignore_patterns("*.csv")))
    for file in committed.glob("*.csv"):
        assert (tmp_path / name / file.name).read_text("utf-8") == file.read_text("utf-8")


def test_importing_the_commands_does_not_import_pandas():
    modules = "reports, reports.compare, reports.report, protocols.score, protocols.profile"
    code = f"import sys, {modules}; protocols.run.main(['--list']); sys.exit('pandas' in sys.modules)"
    assert python("-c", code).returncode == 0
