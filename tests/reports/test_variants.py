"""The main table holds no variant and loses none, and prints what its rows share only once."""

import pytest

from registry.metrics import Counts
from registry.studies import Layout, StudyRow, StudyRun
from reports.compare import compare
from reports.formats.latex import as_latex
from reports.tables import write_tables
from reports.tabular.comparison import tables_of
from tests.results import ODD, counted, result
from tests.tools import read_csv

SMALL = {"size": 128, "train.steps": 20}


def labels(*results, studies=()):
    tables = tables_of(results, studies=studies)
    return {table.name: [line.labels[-1] for line in table.printed.lines] for table in tables}


def test_variants_go_to_the_ablation_and_shared_settings_to_the_caption():
    made = [
        result(40, changes=SMALL),
        result(41, changes=SMALL | {"dice": False}),
        result(42, changes=SMALL | {"dice": False, "depth": 5}),
        result(43, changes={"size": 128}, method="bam", title="BAM", unlabelled=0, class_names=True),
    ]
    assert labels(*made) == {
        "isaid": ["AgMTR", "BAM"],
        "isaid-ablation": ["AgMTR", "AgMTR (dice=false)", "AgMTR (depth=5, dice=false)"],
    }
    main, ablation = (table.printed for table in tables_of(made))
    assert main.caption.endswith("Short recipe (quick), not the paper's. Changed settings: size=128.")
    assert ("Backbone: ViT-S/16." in main.caption, main.headers) == (True, ("Method",))
    assert main.lines[0].notes[1:] == ["With train.steps=20."]
    assert main.lines[1].notes == ["Also uses the name of the episode's class."]
    assert (ablation.caption.endswith("size=128, train.steps=20."), ablation.footnotes) == (True, {})


def test_a_sweep_belongs_to_its_study_unless_nothing_else_is_left():
    swept = [result(40 + agents, changes={"agents": agents}) for agents in (1, 3)]
    rows = tuple(StudyRow(cells=("x",), results=(each.identity,)) for each in swept)
    study = StudyRun(name="s", key="k", created="1", repeated="1", layout=Layout(), rows=rows)
    both, other = ["AgMTR (agents=1)", "AgMTR (agents=3)"], result(9, **ODD)
    assert labels(*swept, other) == {"isaid": [ODD["title"], *both]}
    assert labels(*swept, other, studies=[study]) == {"isaid": [ODD["title"]], "isaid-ablation": both}
    assert labels(*swept, studies=[study]) == {"isaid": both}


def test_a_name_is_shown_keeps_a_variant_in_the_main_table_and_splits_no_row(tmp_path):
    for each in (result(40), result(50, changes={"agents": 3})):
        each.save(tmp_path / f"results/{each.scores.miou}.json")
    write_tables(tmp_path)
    assert [row["Method"] for row in read_csv(tmp_path / "tables/isaid-ablation.csv")] == ["AgMTR", "AgMTR (agents=3)"]
    result(52, 1, changes={"agents": 3}, name="Ours").save(tmp_path / "results/named.json")
    (table,) = write_tables(tmp_path).tables
    assert [(line.labels, table.cells(line)[1].text) for line in table.printed.lines] == [
        (("AgMTR",), ""),
        (("Ours",), "52.00"),
    ]
    assert not list(tmp_path.glob("tables/*ablation*"))
    assert compare(tmp_path, "Ours", "AgMTR").tables[0].lines[0].values[2].value == 10


def test_the_table_of_classes_by_hand(tmp_path):
    for fold in range(3):
        made = counted(
            [Counts(2 * fold + n, "q", 10 * fold + 20 * n, 100 - 10 * fold - 20 * n, 0, 0) for n in (1, 2)], fold
        )
        classes = {2 * fold + n: f"c{2 * fold + n}" for n in (1, 2)}
        made.model_copy(update={"protocol": made.protocol.model_copy(update={"classes": classes})}).save(
            tmp_path / f"results/{fold}.json"
        )
    write_tables(tmp_path)
    (row,) = read_csv(tmp_path / "tables/isaid-1shot-classes.csv")
    assert list(row.items())[2:-2] == [
        ("Fold-0 c1", "20.00"), ("Fold-0 c2", "40.00"), ("Fold-1 c3", "30.00"), ("Fold-1 c4", "50.00"),
        ("Fold-2 c5", "40.00"), ("Fold-2 c6", "60.00"), ("Mean", "40.00"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("other", "environment"),
    [(result(1, 1), "table"), (result(1, shots=5), "table*"), (result(1, 1, name="A long name " * 9), "table*")],
)
def test_a_table_takes_one_column_if_it_fits(other, environment):
    latex = as_latex(*tables_of([result(40), other]))
    assert rf"\begin{{{environment}}}" in latex
    assert (r"\parbox" in latex) == bool(other.model.name)
