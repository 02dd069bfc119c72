"""Tables, from result files alone."""

import csv
import io
import json

import pytest

from reports.formats.latex import as_latex
from reports.formats.markdown import as_markdown
from reports.formats.spreadsheets import as_csv, results_csv
from reports.formats.terminal import as_text
from reports.tables import main
from reports.tabular.comparison import tables_of
from tests.results import REVIEWED, result, showcase


@pytest.mark.parametrize(
    ("suffix", "render"), [("csv", as_csv), ("tex", as_latex), ("txt", as_text), ("md", as_markdown)]
)
def test_tables_match_the_reviewed_files(suffix, render):
    table, _ = tables_of(showcase())
    assert render(table).splitlines() == (REVIEWED / f"isaid.{suffix}").read_text("utf-8").splitlines()


def lines(*results):
    (table,) = tables_of(results)
    return {line.labels[1]: [cell.text for cell in table.cells(line)] for line in table.lines}


def test_seeds_are_averaged_and_a_missing_fold_gives_no_mean():
    assert lines(result(40), result(50, seed=1), result(30, 1)) == {"AgMTR": ["45.00", "30.00", "", "", ""]}
    assert lines(result(0), result(30, 1), result(60, 2)) == {"AgMTR": ["0.00", "30.00", "60.00", "30.00", "40.00"]}


@pytest.mark.parametrize(
    "difference",
    [
        {"code": "ffffff"},
        {"stages": {}},
        {"recipe": "paper"},
        {"train_data_hash": "ffffff"},
        {"weights_hash": "f"},
        {"origin": "checkpoint"},
    ],
    ids=str,
)
def test_different_models_are_never_averaged(difference):
    assert sorted(scores[0] for scores in lines(result(40), result(50, seed=1, age=1, **difference)).values()) == [
        "40.00",
        "50.00",
    ]


@pytest.mark.parametrize(
    "difference", [{"data_hash": "f"}, {"validation": True}, {"changes": {"min_area": 1}}], ids=str
)
def test_other_data_or_rules_get_a_table_of_their_own(difference):
    second, first = tables_of([result(50, age=1, protocol=difference), result(40)])
    assert (first.name, first.lines[0].values[0].value, second.lines[0].values[0].value) == ("isaid", 40, 50)
    assert second.name != first.name


def test_one_row_spans_shots_whose_recipes_differ():
    assert lines(result(40), result(50, shots=5, stages={"episodic": {"batch": 15}})).keys() == {"AgMTR"}


def test_a_class_without_episodes_is_marked():
    (table,) = tables_of([result(40, protocol={"classes": dict.fromkeys(range(1, 7), "")})])
    assert "Partial: a class drew no episode" in as_text(table)


def test_a_formula_stays_text():
    hostile = result(40, method="=1+1", title="@SUM(A1)")
    assert next(csv.DictReader(io.StringIO(results_csv([hostile]))))["method"] == "'=1+1"
    assert next(csv.DictReader(io.StringIO(as_csv(*tables_of([hostile])))))["Method"] == "'@SUM(A1)"


def test_a_damaged_result_is_named_and_the_others_are_kept(tmp_path, capsys):
    result(40).save(tmp_path / "results/a/good.json")
    result(40).save(tmp_path / "results/copied/good.json")
    (tmp_path / "results/a/cut.json").write_text(result(50).to_json()[:99])
    (tmp_path / "results/a/new.json").write_text(json.dumps({"format": 99}))
    assert main([str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert "cut.json is damaged" in printed.err
    assert "new.json has format 99, from a newer fssbench" in printed.err
    assert "40.00" in printed.out
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 2


def test_an_empty_folder_is_explained(tmp_path, capsys):
    assert main([str(tmp_path)]) == 1
    assert "holds no readable result" in capsys.readouterr().err
