"""Tables that are described in YAML, the references, and the document that holds them."""

import re
import shutil
import subprocess

import pytest

from registry import BENCHMARKS, METHODS
from reports import references
from reports.tables import main
from tests.results import ODD, result
from tests.tools import ROOT, read_csv

DEIT = {"settings": {"backbone": "deit_base_distilled_patch16_384.fb_in1k", "sad": True}}
HAS_LATEX = all(map(shutil.which, ("pdflatex", "bibtex", "pdftotext")))
SPEC = r"""
bibliography: mine.bib
tables:
  sota:
    caption: 100% of $x$.
    label: tab:sota
    columns: [mean, fb_iou]
    rows:
      - group: CNNs & more
      - {name: r2net, backbone: ResNet-101, quoted: 'agmtr:1'}
      - {name: Theirs, cite: lee, quoted: Table 2 of Lee, scores: {mIoU: 99.5}}
      - run: odd
      - {group: Transformers, run: agmtr}
      - {run: agmtr, set: {train.lr: 1e-4}, name: {latex: '$\mathcal{L}_{dice}$', text: Dice}}
  parts:
    headers: [SAD]
    columns: mean, gain
    details: false
    caption: Parts.
    rows: [{run: agmtr, set: {sad: no}, cells: [no]}, {run: agmtr, set: {sad: yes}, cells: [yes]}]
  each: {from: isaid-1shot-classes}
figures:
  bars: {from: '*-classes', caption: Bars.}
"""


@pytest.fixture
def write(tmp_path, capsys, monkeypatch):
    """Returns a function that runs the command on a spec, and returns its status and what it printed."""
    models = [(40, DEIT), (30, DEIT | {"changes": {"sad": False}}), (50, DEIT | {"changes": {"train.lr": 0.0001}})]
    for miou, model in [*models, (20, ODD)]:
        for fold in range(3):
            result(miou + fold, fold, **model).save(tmp_path / f"results/{miou + fold}.json")
    (tmp_path / "mine.bib").write_text("@misc{lee, author={A. Lee}, title={Theirs}, year={2025}}", "utf-8-sig")

    def command(spec, *, compiled=False):
        (tmp_path / "paper.yaml").write_text(spec or "", "utf-8-sig", newline="\r\n")
        with monkeypatch.context() as patch:
            if not compiled:
                patch.setenv("PATH", "")
            status = main([str(tmp_path), *(["--spec", str(tmp_path / "paper.yaml")] if spec else ["--paper"])])
        return status, "".join(capsys.readouterr())

    return command


def test_rows_come_as_described_and_quoted_numbers_are_marked(write, tmp_path):
    assert write(SPEC.partition("figures")[0])[0] == 0
    rows = read_csv(tmp_path / "paper/sota.csv")
    assert [[row[key] for key in ("Group", "Backbone", "Method", "mIoU", "FB-IoU")] for row in rows] == [
        ["CNNs & more", "ResNet-101", "r2net", "48.65", "63.38"],
        ["CNNs & more", "–", "Theirs", "99.5", ""],
        ["CNNs & more", "ResNet-50 (plain stem)", ODD["title"], "21.00", "35.50"],
        ["Transformers", "DeiT-B/16", "AgMTR", "41.00", "45.50"],
        ["Transformers", "DeiT-B/16", "Dice", "51.00", "50.50"],
    ]
    assert [row["Measured"].startswith("Quoted from Table") for row in rows] == [True, True, False, False, False]
    latex = (tmp_path / "paper/sota.tex").read_text("utf-8")
    for piece in (
        r"\caption{100\% of \$x\$. Scores (\%) on iSAID-5i.", r"\label{tab:sota}", r"\textit{CNNs \& more}",
        r"r2net~\cite{lang2023r2net}", r"Theirs~\cite{lee}", r"\textit{99.5}", r"\textbf{51.00}",
        r"& $\mathcal{L}_{dice}$\textsuperscript", "Quoted from Table 2 of Lee, not measured here",
    ):  # fmt: skip
        assert piece in latex
    parts = (tmp_path / "paper/parts.md").read_text("utf-8").splitlines()
    assert parts[:1] + parts[4:] == ["Parts.", "| ✗ | <ins>31.00</ins> | – |", "| ✓ | **41.00** | +10.00 |"]
    used = {"bi2025agmtr", "zamir2019isaid", "yao2021sdm"}
    assert references.keys_in((tmp_path / "tables/references.bib").read_text()) == used
    assert references.keys_in((tmp_path / "paper/references.bib").read_text()) == used | {"lee", "lang2023r2net"}


def test_rows_of_different_shots_do_not_share_a_column(write, tmp_path):
    for fold in range(3):
        result(60, fold, 5, method="bam", title="BAM").save(tmp_path / f"results/bam{fold}.json")
    assert write("tables: {a: {columns: mean, rows: [{run: agmtr}, {run: bam}]}}")[0] == 0
    rows = read_csv(tmp_path / "paper/a.csv")
    assert [(row["1-shot mIoU"], row["5-shot mIoU"]) for row in rows] == [("41.00", ""), ("", "60.00")]


@pytest.mark.skipif(not HAS_LATEX, reason="needs TeX Live and poppler")
def test_the_document_compiles_with_its_references_and_latexs_error_is_shown(write, tmp_path):
    status, printed = write(SPEC, compiled=True)
    text = subprocess.check_output(["pdftotext", tmp_path / "paper/preview.pdf", "-"], text=True)
    assert (status, "No reference" in printed, "[?]" in text) == (0, False, False)
    assert all(piece in text for piece in ("100% of $x$.", "Table 3:", "Figure 1: Bars.", "A. Lee", "H. Bi"))
    status, printed = write(r"tables: {a: {caption: {latex: '\ours'}}}", compiled=True)
    assert (status, bool(re.search(r"a.tex:\d+: Undefined control sequence", printed))) == (1, True)


def test_without_a_spec_everything_is_in_the_document_and_an_edit_is_kept(write, tmp_path):
    assert "No PDF was made" in write(None)[1]
    document = tmp_path / "paper/main.tex"
    floats = re.findall(r"\\input\{(.*)\}", document.read_text())
    assert floats == ["isaid", "isaid-ablation", "isaid-1shot-classes", "figure-isaid-1shot-classes"]
    assert [r"\cite" in (tmp_path / name / "isaid.tex").read_text() for name in ("paper", "tables")] == [True, False]
    document.write_text("mine")
    assert "main.tex has changed" in write("tables: {a: {}}")[1]
    assert (document.read_text(), (tmp_path / "paper/a.tex").exists()) == ("mine", False)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("rows: [{run: agmt}]", "table 'a': row 1: Unknown run 'agmt'. Did you mean 'agmtr'"),
        ("rows: [{run: agmtr, set: {sad: maybe}}]", "There are: AgMTR on DeiT-B/16; AgMTR (sad=false)"),
        ("rows: [{run: odd}, {name: X, scores: {Mean: 1}}]", "Row 2 needs either run, or quoted"),
        ("rows: [{run: odd}, {name: X, quoted: Y, scores: {mean: 1}}]", "row 2: Unknown column 'mean'"),
        ("rows: [{run: odd}, {name: X, quoted: Y, scores: {Mean: '49,5'}}]", "a number such as 49.58"),
        ("rows: [{run: odd}, {name: BAM, quoted: 'agmtr:1'}]", "ResNet-50, BAM; ResNet-101, BAM."),
        ("rows: [{run: odd, cells: [a]}], headers: [A, B]", "do not fit the headers"),
        ("rows: [{run: odd, cite: 'a}b'}]", "a key of letters"),
        ("rows: [{run: odd}], shots: 5", "no result with those shots"),
        ("rows: [{run: odd, nmae: x}]", "Unknown setting 'nmae'"),
        (r'caption: {latex: "$\beta$"}', "single quotes"),
        ("from: isiad", "Did you mean 'isaid'"),
        ("}, ../x: {", "a name of up to 80"),
        ("}, Main: {", "Another of the paper's files is called 'Main'"),
    ],
)
def test_a_faulty_spec_is_explained_and_writes_nothing(table, message, write, tmp_path):
    status, printed = write(f"tables: {{a: {{{table}}}}}")
    assert (status, (tmp_path / "paper").exists()) == (1, False)
    assert "paper.yaml" in printed
    assert message in printed


def test_a_run_that_may_be_either_of_two_is_never_guessed(write, tmp_path):
    result(60).save(tmp_path / "results/other.json")
    assert "'AgMTR' on DeiT-B/16; 'AgMTR' on ViT-S/16" in write("tables: {a: {rows: [{run: agmtr}]}}")[1]
    assert write("tables: {a: {rows: [{run: agmtr, backbone: ViT-S/16}]}}")[0] == 0
    assert read_csv(tmp_path / "paper/a.csv")[0]["Fold-0"] == "60.00"


def test_a_table_may_span_benchmarks_or_show_classes(write, tmp_path):
    other = {"benchmark": "pascal2xray", "title": "PASCAL to X-ray", "folds": 1}
    result(61, protocol=other, **DEIT).save(tmp_path / "results/xray.json")
    assert "Say with 'from' which table" in write("tables: {a: {}}")[1]
    rows = "rows: [{run: agmtr}, {run: odd}]"
    tables = (
        f"a: {{from: [isaid, pascal2xray], columns: benchmarks, {rows}}}, b: {{from: isaid, columns: classes, {rows}}}"
    )
    assert write(f"tables: {{{tables}}}")[0] == 0
    both = [list(row.values())[2:5] for row in read_csv(tmp_path / "paper/a.csv")]
    assert both == [["41.00", "61.00", "51.00"], ["21.00", "", ""]]
    assert list(read_csv(tmp_path / "paper/b.csv")[1].values())[2:-2] == [
        *["20.00"] * 5,
        *["21.00"] * 5,
        *["22.00"] * 5,
        "21.00",
    ]


def test_every_paper_has_its_entry_and_every_published_method_and_benchmark_its_paper():
    lists = (*references.METHOD_PAPERS.values(), *references.BENCHMARK_PAPERS.values())
    entries = references.keys_in((ROOT / "reports/published/references.bib").read_text("ascii"))
    assert {key for keys in lists for key in keys.split()} == entries
    methods = {name for name, entry in METHODS.entries.items() if entry.module.startswith("methods.")}
    assert methods - references.METHOD_PAPERS.keys() == {"baseline", "dino", "proto"}
    benchmarks = {name for name, entry in BENCHMARKS.entries.items() if entry.module.startswith("protocols.")}
    assert benchmarks - references.BENCHMARK_PAPERS.keys() == {"demo"}
