"""Ranks, intervals, quoted figures, paired comparisons, and every kind of table and figure."""

import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from protocols import cli
from registry.examples import Examples, unpack
from registry.metrics import Counts, score
from registry.profiles import Profile
from registry.studies import Layout, StudyRow, StudyRun
from reports.compare import compare
from reports.figures import charts
from reports.formats.files import FORMATS
from reports.formats.spreadsheets import as_csv
from reports.report import write_report
from reports.tables import write_tables
from reports.tabular import comparison, published, studies
from reports.tabular.comparison import Style, tables_of
from reports.tabular.estimates import Estimate
from reports.tabular.measures import Measure
from reports.tabular.rows import rows_of
from tests.results import ODD, REVIEWED, STORED, counted, result, showcase

DEIT = {"settings": {"backbone": "deit_base_distilled_patch16_384.fb_in1k"}}


def test_the_best_and_the_second_are_ranked_as_they_are_shown():
    (table,) = tables_of([result(miou, changes={"agents": n}) for n, miou in enumerate((40, 50, 50, 45))])
    assert [table.cells(line)[0].rank for line in table.lines] == [0, 1, 1, 2]


def quoted(number):
    rows = published.published_tables()[f"agmtr:{number}"].rows
    return {labels: {measure: each.value for measure, each in row.items()} for labels, row in rows.items()}


def test_another_papers_file_is_quoted_in_comparisons_and_studies(folder, monkeypatch, capsys):
    papers = shutil.copytree(published.FOLDER, folder / "papers")
    monkeypatch.setattr(published, "FOLDER", papers)
    monkeypatch.setattr(published, "published_tables", published.published_tables.__wrapped__)
    for module in (comparison, studies):
        monkeypatch.setattr(module, "published_tables", published.published_tables)
    lines = [
        published.COLUMNS,
        "2,VGG-16|New,isaid,1,miou,20,10 20 30,yes,Lee & Ng",
        "3,(b)|yes,isaid,1,miou,7,,no,Lee",
    ]
    (papers / "new.csv").write_text("\n".join(lines))
    study = folder / "studies/gat.json"
    study.write_text(study.read_text().replace('"quotes":9', '"quotes":"new:3"'))
    main, gat, _ = write_tables(folder, published=True).tables
    (line,) = (line for line in main.lines if line.heading == "Quoted from Table 2 of Lee & Ng, not measured here.")
    assert [cell.text for cell in main.cells(line)[:4]] == ["10.00", "20.00", "30.00", "20.00"]
    assert any("Table 1 of the AgMTR paper" in line.heading for line in main.lines)
    assert (gat.lines[2].heading[:27], gat.lines[2].values[0].value) == ("Quoted from Table 3 of Lee,", 7)
    (papers / "new.csv").write_text("\n".join([*lines, "4,x,isaid,1,miou,high"]))
    assert cli.main(["tables", str(folder), "--published"]) == 1
    assert "new.csv, line 4, cannot be read" in capsys.readouterr().err


def test_published_figures_are_as_printed():
    assert quoted(1)["DeiT-B/16", "AgMTR"][Measure("isaid", 5, "miou", 2)] == 64.05
    assert quoted(5)[("Baseline+ALE+AAD+SAD",)][Measure("isaid", 1, "macs")] == 119.93
    assert quoted(13)[("AgMTR",)][Measure("pascal2xray", 5)] == 88.85
    for number in (1, 2, 3, 7, 9, 12):
        for row in quoted(number).values():
            for measure in (each for each in row if (each.metric, each.fold) == ("miou", None)):
                folds = [value for each, value in row.items() if each.fold is not None and each[:3] == measure[:3]]
                assert np.mean(folds) == pytest.approx(row[measure], abs=0.08)


@pytest.mark.parametrize("data", ["official", "other"])
def test_quoted_rows_are_marked_never_ranked_and_subtracted_only_on_the_same_data(data):
    ours = [
        result(50 + n, protocol={"data": data}, title=title, method=title, **DEIT)
        for n, title in enumerate(("AgMTR", "x"))
    ]
    (table,) = tables_of(ours, Style(published=True))
    rows = [
        row
        for row in csv.DictReader(io.StringIO(as_csv(table)))
        if (row["Backbone"], row["Method"]) == ("DeiT-B/16", "AgMTR")
    ]
    assert [row["1-shot Fold-0"] for row in rows] == ["50.00", "57.51", "-7.51"][: 2 + (data == "official")]
    assert rows[1]["Measured"].startswith("Quoted from Table 1")
    assert [table.cells(line)[0].rank for line in table.lines] == [2, 1] + [0] * (len(table.lines) - 2)


def simulated(random, queries, repeats=3):
    """The counts of two methods. A query's episodes share its size and its difficulty, and so do the methods."""
    size = random.lognormal(8, 0.6, queries).repeat(repeats).astype(int)
    ease = random.normal(0, 1, queries).repeat(repeats)
    advantage = random.normal(0.1, 0.4, queries).repeat(repeats)
    names = [f"q{number}" for number in np.arange(queries).repeat(repeats)]
    hits = [
        (size / (1 + np.exp(-each - random.normal(0, 0.3, len(size))))).astype(int) for each in (ease + advantage, ease)
    ]
    labels = np.arange(queries).repeat(repeats) % 5 + 1
    return [
        list(
            map(Counts, labels.tolist(), names, each.tolist(), (size - each).tolist(), [0] * len(size), [0] * len(size))
        )
        for each in hits
    ]


def test_the_intervals_cover_the_truth_in_simulation():
    random = np.random.RandomState(0)
    truths = [
        100 * sum(row.true_positive for row in rows) / sum(sum(row[2:]) for row in rows)
        for rows in simulated(random, 100_000, 1)
    ]
    covered, template = [], result(0)
    for trial in range(600):
        first, second = simulated(random, 300)
        facts = template.protocol.model_copy(update={"data_hash": str(trial % 20)})
        a, b = (
            Estimate.of_miou(template.model_copy(update={"counts": rows, "protocol": facts}))
            for rows in (first, second)
        )
        pairs = [(score(first, facts.data_hash).interval, truths[0]), ((a - b).interval, truths[0] - truths[1])]
        covered.append([low <= truth <= high for (low, high), truth in pairs])
    assert all(0.92 <= share <= 0.97 for share in np.mean(covered, axis=0))


@pytest.fixture
def folder(tmp_path):
    """Results on simulated episodes, with two training seeds of one method; a profile; and a study."""
    rows = {"agmtr": [], "odd": []}
    for fold in range(3):
        first, second = simulated(np.random.RandomState(fold), 200)
        worse = [row._replace(true_positive=row.true_positive * 9 // 10) for row in first]
        rows["agmtr"] += [counted(first, fold, **DEIT), counted(worse, fold, train_seed=1, **DEIT)]
        rows["odd"].append(counted(second, fold, **ODD))
    for each in (*rows["agmtr"], *rows["odd"]):
        each.save(tmp_path / f"results/{each.identity}.json")
    profile = Profile.load(STORED / "profile-1.json").model_copy(update=DEIT | {"code": rows["agmtr"][0].model.code})
    profile.save(tmp_path / "profiles/one.json")
    profile.model_copy(update={"identity": "older", "created": "2020", "code": "old"}).save(
        tmp_path / "profiles/older.json"
    )
    layout = Layout(
        title="γ ≤ 1", headers=("=1+1", "GAT"), columns=("mean", "gain", "macs", "fps"), quotes=9, curve=True
    )
    filled = [
        StudyRow(
            cells=cells,
            results=tuple(each.identity for each in rows[name]),
            profiles=(profile.identity,) * (name == "agmtr"),
        )
        for name, cells in (("odd", (ODD["title"], "no")), ("agmtr", ("(b)", "yes")))
    ]
    StudyRun(name="gat", key="k", created="2030", repeated="2030", layout=layout, rows=tuple(filled)).save(
        tmp_path / "studies/gat.json"
    )
    return tmp_path


def test_pairing_finds_a_difference_that_separate_intervals_hide(folder, capsys):
    for file in folder.glob("results/*-1.json"):
        file.unlink()
    (table,) = compare(folder, "agmtr", "odd").tables
    a, b = (row.estimate(Measure("", 1), intervals=True) for row in rows_of(write_tables(folder).folder.results))
    assert a.interval[0] < b.interval[1]
    assert table.lines[-1].labels[-2:] == ("Mean", "A is better")
    assert table.lines[-1].values[2].value == pytest.approx(a.value - b.value)
    assert cli.main(["compare", str(folder), "agmtr", "od"]) == 1
    assert "Did you mean 'odd'" in capsys.readouterr().err


def test_other_episodes_are_never_paired(tmp_path, capsys):
    result(40).save(tmp_path / "results/a.json")
    result(50, protocol={"episodes_hash": "other"}, **ODD).save(tmp_path / "results/b.json")
    assert cli.main(["compare", str(tmp_path), "agmtr", "odd"]) == 1
    assert "share no episodes" in capsys.readouterr().err


def test_the_spread_of_training_seeds_by_hand():
    (table,) = tables_of(
        [result(miou, fold, train_seed=miou) for fold in range(3) for miou in (40, 44)], Style(intervals=True)
    )
    assert {column.title: cell.text for column, cell in zip(table.columns, table.cells(table.lines[0]), strict=True)}[
        "Seed SD"
    ] == "2.83"


def test_each_training_weighs_the_same_however_many_seeds_scored_it():
    (table,) = tables_of([*(result(60, seed=seed) for seed in range(3)), result(30, train_seed=1)])
    assert (table.lines[0].values[0].value, "seeds 0 1 2 / 0." in table.caption) == (45, True)


def test_a_study_shows_the_model_of_its_latest_run(tmp_path):
    for miou, age, repeated in ((60, 2, "2031"), (20, 1, "2030")):
        (each := result(miou, age=age, code=str(miou))).save(tmp_path / f"results/{miou}.json")
        rows = (StudyRow(cells=("x",), results=(each.identity,)),)
        run = StudyRun(name="s", key="k", created=str(age), repeated=repeated, layout=Layout(headers=("a",)), rows=rows)
        run.save(tmp_path / f"studies/{miou}.json")
    assert write_tables(tmp_path).tables[1].lines[0].values[0].value == 60


def every_kind(folder):
    tables = {table.name: table for table in write_tables(folder, intervals=True, published=True).tables}
    return {
        "intervals": tables["isaid"],
        "study": tables["study-gat"],
        "costs": tables["costs"],
        "paired": compare(folder, "agmtr", "odd").tables[0],
    }


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_kind_of_table_matches_its_reviewed_file(suffix, folder):
    for kind, table in every_kind(folder).items():
        assert FORMATS[suffix](table).splitlines() == (REVIEWED / f"{kind}.{suffix}").read_text("utf-8").splitlines()


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX Live and poppler")
def test_every_kind_of_table_compiles_and_names_stay_text(folder):
    strange = [
        result(9, title=r"[x] \input{secret} $a^b$", method="x"),
        result(8, title='Ærø "é" 日本 ---`', method="y"),
    ]
    tables = [*every_kind(folder).values(), *tables_of([*showcase(), *strange])]
    body = "\\clearpage\n".join(map(FORMATS["tex"], tables))
    (folder / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}", "utf-8"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=folder, check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder, text=True)
    assert len(re.findall(r"50%.a&b #1", text)) == 7
    assert all(piece in text for piece in (r"[x] \input{secret} $a", "52.00", "(U+65E5)", "Quoted from Table 9"))


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.text = [], [], []
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_is_self_contained_and_names_stay_text(folder):
    result(9, title="<script>$x^$</script>", method="../x").save(folder / "results/x.json")
    write_report(folder)
    page = Page(folder / "report.html")
    assert {ODD["title"], "<script>$x^$</script>"} <= set(page.text)
    assert page.tags.count("script") == 1
    assert all(source.startswith(("data:", "#")) for source in page.sources)
    assert sorted(file.name for file in (folder / "figures").iterdir()) == [
        f"{name}.{kind}" for name in ("isaid-1shot-classes", "isaid-1shot-cost", "study-gat") for kind in ("pdf", "png")
    ]


def test_charts_show_the_measured_values(folder):
    report = write_tables(folder)
    rows, (_, profile) = rows_of(report.folder.results), report.folder.profiles
    bars = [bar.get_height() for bar in charts.class_chart(rows[1:], 1).axes[0].patches]
    assert bars == pytest.approx(np.mean([list(each.scores.class_iou.values()) for each in rows[1].results], axis=0))
    (point,) = charts.cost_chart(charts.profiled_rows(rows, 1, report.folder.profiles), 1).axes[0].collections
    assert point.get_offsets().tolist() == [
        pytest.approx([profile.total.macs / 1e9, rows[0].estimate(Measure("", 1)).value])
    ]
    curve = charts.curve_chart(report.tables[1]).axes[0]
    assert [line.get_ydata()[0] for line in curve.lines] == [
        row.estimate(Measure("", 1)).value for row in reversed(rows)
    ]


def test_a_finished_run_adds_its_pictures_on_request(bench):
    (scored,) = bench.run("agmtr")
    assert cli.main(["run", *bench.argv("agmtr", "--method", "proto", "--report")]) == 0
    examples = Examples.load(bench.out / f"examples/{scored.identity}.json").episodes
    names = Examples.load(bench.out / f"examples/{scored.identity}.json").map_names
    assert names == ("Agent 1", "Agent 2", "Agent 3", "Agent 4", "Agent 5", "Background")
    ious = [row.iou for row in scored.counts]
    assert {ious[place] for place in examples} >= {min(ious), max(ious)}
    for place, example in examples.items():
        found, truth = unpack(example.found) == 1, unpack(example.truth) == 1
        assert 100 * (found & truth).sum() / (found | truth).sum() == pytest.approx(ious[place], abs=2)
        assert len(example.activations) == 6
    kinds = sorted(file.stem.rpartition("-")[2] for file in bench.out.glob("figures/*.pdf"))
    assert kinds == ["agents", "classes", "extremes", "extremes", "grid", "training"]
    assert Page(bench.out / "report.html").tags.count("img") == 6
