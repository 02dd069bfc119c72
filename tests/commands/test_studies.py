import re
import shutil

import pytest
import torch
import yaml

from protocols.evaluation.evaluator import evaluate
from protocols.jobs.build import build_model
from protocols.profiling import profiler
from protocols.run import main, run
from protocols.runtime.device import Hardware
from protocols.studies import FILES
from protocols.studies.definition import read_study
from registry import METHODS, UserError
from registry.method import Prediction
from reports.tables import write_tables
from reports.tabular.published import published_tables
from tests.layouts import lines
from tests.tools import SMALL, read_csv

TINY = {"weights": "random", "size": 48, "train.steps": 1, "train.batch": 2, "train.precision": "fp32"}
FEW = {"folds": [0], "episodes": 10, "batch_size": 10}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder for all, as a user would have, so that studies share their trainings."""
    return tmp_path_factory.mktemp("studies")


@pytest.mark.parametrize("name", FILES)
def test_every_study_runs_on_the_demo(name, out, tmp_path, monkeypatch):
    """Each row gets the smallest backbone of its kind."""
    monkeypatch.setattr(profiler, "REPEATS", 1)
    study, text = read_study(name)[1], FILES[name].read_text("utf-8")
    variants = study.variants(None)
    for backbone in {variant.set.get("backbone") for variant in variants} - {None}:
        METHODS.get("proto").Settings.parse({"backbone": backbone})
        text = text.replace(backbone, "test_vit" if re.match("vit|deit", backbone) else "test_resnet")
    on_vit = {variant.method: "depth" in METHODS.get(variant.method).Settings.model_fields for variant in variants}
    document = yaml.safe_load(text)
    for row in document.get("rows", ()):
        if not on_vit.get(method := row.get("method"), True):
            row["set"] = {"backbone": "test_resnet", **SMALL.get(method, {}), **row.get("set", {})}
            text = yaml.safe_dump(document, sort_keys=False)
    settings = TINY | ({"backbone": "test_vit", "depth": 1} if any(on_vit.values()) else {"backbone": "test_resnet"})
    run(protocols="demo-1shot", study=lines(tmp_path / f"{name}.yaml", [text]), settings=settings, out=out, **FEW)
    rows = read_csv(out / f"tables/study-{name}-demo.csv")
    assert [tuple(row[header] for header in study.layout.headers) for row in rows] == [each.cells for each in variants]
    assert all(
        any(re.fullmatch(r"-?\d+\.\d{2,4}", cell) for cell in list(row.values())[len(variants[0].cells) :])
        for row in rows
    )
    assert not name.startswith("audit") or "**" not in (out / f"tables/study-{name}-demo.md").read_text("utf-8")
    assert (out / f"figures/study-{name}-demo.pdf").exists() == study.curve


@pytest.mark.parametrize("name", [name for name in FILES if read_study(name)[1].quotes])
def test_a_studys_rows_are_rows_of_the_papers_table(name):
    study = read_study(name)[1]
    assert {variant.cells for variant in study.variants(None)} <= published_tables()[study.quoted_table].rows.keys()


def test_the_isaid_study_has_every_row_of_the_papers_table():
    study = read_study("agmtr-isaid")[1]
    assert [variant.cells for variant in study.variants(None)] == list(published_tables()[study.quoted_table].rows)


OWN = """
title: Mine
method: agmtr
columns: [mean, gain]
rows: [{}, {set: {test.sad: false}}]
sweep: {test.unlabelled: [0, 2]}
"""


def test_rows_share_a_training_and_runs_on_other_folds_fill_one_table(bench, tmp_path):
    file, table = lines(tmp_path / "mine.yaml", [OWN]), bench.out / "tables/study-mine.csv"
    results = run(study=file, **bench.options("agmtr"))
    assert (len(bench.checkpoints()), len({each.counts for each in results})) == (1, 4)
    rows = read_csv(table)
    assert [(row["Variant"], row["test.unlabelled"]) for row in rows][1:3] == [
        ("agmtr", "2"),
        ("agmtr, test.sad=false", "0"),
    ]
    assert float(rows[1]["Δ, fold 0"]) == pytest.approx(results[1].scores.miou - results[0].scores.miou, abs=0.006)

    elsewhere = tmp_path / "another machine"
    results += run(study=file, **bench.options("agmtr", folds=[1, 2], out=elsewhere))
    for folder in ("results", "studies"):
        shutil.copytree(elsewhere / folder, bench.out / folder / "copied")
    write_tables(bench.out)
    first = [
        each.scores.miou
        for each in results
        if each.model.changes.keys() & {"test.unlabelled", "test.sad"} == {"test.unlabelled"}
        and not each.model.unlabelled
    ]
    assert float(read_csv(table)[0]["mIoU"]) == pytest.approx(sum(first) / 3, abs=0.006)


def test_a_rule_for_the_test_alone_keeps_the_training_and_says_so(bench):
    (plain,), (test,), (both,) = (
        bench.run("baseline", rule) for rule in ({}, {"test.protocol.sampler": "class"}, {"protocol.sampler": "class"})
    )
    assert plain.model.weights_hash == test.model.weights_hash != both.model.weights_hash
    assert test.protocol.episodes_hash == both.protocol.episodes_hash != plain.protocol.episodes_hash
    assert [
        "test.protocol.sampler" in row["Method"]
        for row in read_csv(bench.out / "tables/isaid-sampler_class-ablation.csv")
    ] == [False, True]


def test_similarity_is_the_cosine_with_the_querys_true_prototype(bench):
    job = bench.job("baseline", {"train.steps": 0, "size": 80})
    method = build_model(job.model)
    cells = torch.tensor([1.0, 0]).repeat(100, 1)
    cells[-1] = torch.tensor([0, 1.0])  # where only specks lie
    extras = {"target_vector": torch.tensor([[3.0, 4]]), "query_cells": cells[None]}
    method.segment = lambda _: Prediction(torch.zeros(1, 2, 10, 10), extras)
    batches = evaluate(method, job.fold, job.lists[0].episodes, Hardware(torch.device("cpu"), 1))
    found = {
        (outcome.counts.false_negative == 4, round(outcome.similarity, 4))
        for batch in batches
        for outcome in batch.values()
    }
    assert found == {(False, 0.6), (True, 0.8)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep: {agents: [1]}", "no method"),
        ("method: agmtr\nsweep: {agent: [1]}", r"mine\.yaml, row \['1'\].*Did you mean 'agents'"),
        ("method: agmtr\nsweep: {agents: [1, 0]}", "agents=0"),
        ("method: agmtr\nsweep: {agents: []}", "from 1 to 1,000 rows"),
        ("method: agmtr\nheaders: [a, b]", "does not fit the headers"),
        ("method: agmtr\ncolumns: [miou]", "columns=miou"),
        ("method: agmtr\nrows: [{sets: {}}]", "Unknown setting 'sets'"),
        ("method: agmtr\nset: {test.backbone: test_vit2}", "cannot differ between training and test"),
    ],
)
def test_a_faulty_study_is_refused_before_any_training(text, message, bench, tmp_path):
    with pytest.raises(UserError, match=message):
        run(study=lines(tmp_path / "mine.yaml", [text]), **bench.options("agmtr"))
    assert not bench.checkpoints()


def test_another_method_or_weak_supports_are_named_and_never_set_against_the_paper(bench):
    options = bench.options("proto", published=True)
    run("proto", "isaid-1shot-bbox", study="agmtr-shots", **options)
    caption = read_csv(bench.out / "tables/study-agmtr-shots-proto.csv")[0]["Measured"]
    assert all(words in caption for words in ("Method: Prototype.", "With bbox supports.", "No published figure"))
    run(protocols="isaid-1shot-bbox", study="agmtr-gat", **bench.options("agmtr", published=True))
    assert len(read_csv(bench.out / "tables/study-agmtr-gat.csv")) == 2
    with pytest.raises(UserError, match="only one method with one kind"):
        run("proto", ["isaid-1shot", "isaid-1shot-bbox"], study="agmtr-shots", **options)


def test_an_unknown_study(capsys):
    assert main(["--study", "agmtr-component"]) == 1
    assert "Did you mean 'agmtr-components'" in capsys.readouterr().err
