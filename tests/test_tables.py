"""Tables, from result files alone."""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from registry.metrics import Counts, score
from registry.results import Result
from reports.comparison import tables_of
from reports.latex import comparison_latex
from reports.spreadsheets import comparison_csv, results_csv
from reports.tables import main
from reports.terminal import comparison_text

REVIEWED = Path(__file__).parent / "reviewed"
STORED = Path(__file__).parent / "stored"
TEMPLATE = Result.load(STORED / "result-1.json")


def result(miou, fold=0, shots=1, seed=0, *, age=0, protocol=None, **model):
    """A result with that mIoU, and an FB-IoU of half of it plus 25."""
    counts = tuple(Counts(label, "q", miou, 100 - miou, 0, 100 - miou) for label in range(1, 6))
    facts = {"name": f"isaid-{shots}shot", "fold": fold, "shots": shots, "seed": seed, "data": "official"}
    plain = {"changes": {}, "settings": {"backbone": "vit_small_patch16_224.augreg_in21k_ft_in1k"}}
    return TEMPLATE.model_copy(
        update={
            "identity": f"{miou}{fold}{shots}{seed}{age}",
            "model": TEMPLATE.model.model_copy(update=plain | model),
            "protocol": TEMPLATE.protocol.model_copy(update=facts | (protocol or {})),
            "provenance": TEMPLATE.provenance.model_copy(update={"created": f"{2030 - age}"}),
            "counts": counts,
            "scores": score(counts),
        }
    )


def showcase():
    other = {"method": "odd", "title": "50%_a&b #1", "unlabelled": 0, "recipe": "paper"}
    return [
        *(result(40 + 10 * (shots > 1) + 2 * fold, fold, shots) for fold in range(3) for shots in (1, 5)),
        *(result(30 + fold, fold, changes={"agents": 3}) for fold in range(2)),
        *(result(20, fold, settings={"backbone": "resnet50.tv_in1k"}, **other) for fold in range(3)),
    ]


@pytest.mark.parametrize(
    ("suffix", "render"), [("csv", comparison_csv), ("tex", comparison_latex), ("txt", comparison_text)]
)
def test_tables_match_the_reviewed_files(suffix, render):
    (table,) = tables_of(showcase())
    assert render(table).splitlines() == (REVIEWED / f"isaid.{suffix}").read_text("utf-8").splitlines()


def lines(*results):
    (table,) = tables_of(results)
    return {line.label: line.scores for line in table.lines}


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
    first, second = tables_of([result(50, protocol=difference), result(40, age=1)])
    assert (first.name, first.lines[0].scores[0], second.lines[0].scores[0]) == ("isaid", "40.00", "50.00")
    assert second.name != first.name


def test_one_row_spans_shots_whose_recipes_differ():
    assert lines(result(40), result(50, shots=5, stages={"episodic": {"batch": 15}})).keys() == {"AgMTR"}


def test_a_class_without_episodes_is_marked():
    (table,) = tables_of([result(40, protocol={"classes": dict.fromkeys(range(1, 7), "")})])
    assert "Partial: a class drew no episode" in comparison_text(table)


def test_a_formula_stays_text():
    hostile = result(40, method="=1+1", title="@SUM(A1)")
    assert next(csv.DictReader(io.StringIO(results_csv([hostile]))))["method"] == "'=1+1"
    assert next(csv.DictReader(io.StringIO(comparison_csv(*tables_of([hostile])))))["Method"] == "'@SUM(A1)"


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX Live and poppler")
def test_the_latex_compiles_and_names_stay_text(tmp_path):
    (table,) = tables_of([*showcase(), result(9, title=r"[x] \input{secret} $a^b$", method="x")])
    packages = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{packages}\n{comparison_latex(table)}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, text=True)
    assert all(piece in text for piece in ("50%", "a&b #1", r"[x] \input{secret} $a", "52.00"))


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
