"""The plain name belongs to the newest table, and no file of the user's is replaced."""

import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure

from protocols import cli
from protocols.run import run
from registry import UserError
from registry.profiles import Profile
from reports.compare import compare
from reports.output import MANIFEST
from reports.report import write_report
from reports.tables import write_tables
from tests.layouts import lines, save
from tests.results import ODD, STORED, result
from tests.tools import ROOT, read_csv

OLD, NEW = ({"data_hash": name} for name in ("old", "new"))


def add(folder, miou, data, age):
    for number, model in enumerate(({}, ODD)):
        result(miou + number, age=age, protocol=data, **model).save(folder / f"results/{miou + number}.json")


def contents(folder, *patterns):
    files = [file for pattern in patterns or ("tables/*", "figures/*") for file in folder.glob(pattern)]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize("manifest", [True, False])
def test_comparisons_and_figures_follow_their_table(manifest, tmp_path):
    add(tmp_path, 40, OLD, age=2)
    (paired,) = compare(tmp_path, "agmtr", "odd").tables
    write_report(tmp_path)
    before = contents(tmp_path)
    if not manifest:
        (tmp_path / MANIFEST).unlink()
    mine = lines(tmp_path / "tables/isaid-a-vs-b-2024.tex", ["mine"])
    add(tmp_path, 60, NEW, age=1)
    old, new = write_tables(tmp_path).tables
    assert (new.name, read_csv(tmp_path / "tables/isaid.csv")[0]["1-shot Fold-0"]) == ("isaid", "61.00")
    mine.unlink()
    renamed = {path.replace("isaid", old.name) for path in before}
    assert contents(tmp_path).keys() == renamed | {
        f"tables/{name}.{kind}" for name in ("isaid", "isaid-1shot-classes") for kind in ("csv", "tex", "md")
    }
    name = paired.name.replace("isaid", old.name)
    assert rf"\label{{tab:{name}}}" in (tmp_path / f"tables/{name}.tex").read_text()
    assert not (tmp_path / "report.html").exists()

    for file in tmp_path.glob("results/6*.json"):
        file.unlink()
    write_tables(tmp_path)
    assert {path: content for path, content in contents(tmp_path).items() if new.key[:8] not in path} == before


def test_a_folder_whose_first_table_kept_the_name_is_put_right_by_compare(tmp_path):
    add(tmp_path, 40, OLD, age=2)
    add(tmp_path, 60, NEW, age=1)
    old, new = write_tables(tmp_path).tables
    expected = contents(tmp_path, "tables/*.csv")
    for source, target in (("isaid", f"isaid-{new.key[:8]}"), (old.name, "isaid")):
        for ending in (".csv", "-1shot-classes.csv"):
            (tmp_path / f"tables/{source}{ending}").rename(tmp_path / f"tables/{target}{ending}")
    (tmp_path / MANIFEST).unlink()
    compare(tmp_path, "agmtr", "odd")
    assert {path: text for path, text in contents(tmp_path, "tables/*.csv").items() if "-vs-" not in path} == expected


def test_the_newest_device_has_the_plain_cost_table(tmp_path):
    profile = Profile.load(STORED / "profile-1.json")
    for year, device in enumerate(("first", "second", "first"), 2030):
        update = {"identity": device, "device": device, "created": str(year)}
        profile.model_copy(update=update).save(tmp_path / f"profiles/{device}.json")
        write_tables(tmp_path)
        assert f"on {device}," in (tmp_path / "tables/costs.tex").read_text()
    (other,) = tmp_path.glob("tables/costs-*.tex")
    assert "on second," in other.read_text()


def test_going_back_to_earlier_data_takes_the_names_back(bench, tmp_path):
    edited = shutil.copytree(bench.data, tmp_path / "edited")
    save(edited / "val/images/P0000.png", np.zeros((72, 80, 3), np.uint8))
    study = lines(tmp_path / "mine.yaml", ["method: proto", "curve: true", "sweep: {size: [32, 48]}"])
    plain, states = ("tables/isaid.*", "tables/study-mine.*", "figures/study-mine.*"), []
    for data in (bench.data, edited, bench.data):
        run(study=study, **bench.options("proto", {"train.steps": ..., "train.batch": ...}, data=data))
        states.append(contents(bench.out, *plain))
    assert states[0] == states[2]
    assert all(states[0][path] != states[1][path] for path in states[0])
    assert (len(states[0]), len(contents(bench.out))) == (8, 23)


@pytest.mark.parametrize(
    "path",
    [
        "results.csv",
        "classes.csv",
        "tables/isaid.md",
        "tables/isaid.tex",
        "tables/isaid-1shot-classes.csv",
        "tables/references.bib",
        "report.html",
        "figures/isaid-1shot-classes.png",
    ],
)
def test_a_run_refuses_a_users_file_before_training(path, bench, capsys):
    file = bench.out / path
    file.parent.mkdir(parents=True)
    if file.suffix == ".png":
        Figure().savefig(file)
    else:
        file.write_text("method,protocol,fold,seed,miou\n")
    before = file.read_bytes()
    message = bench.refusal(capsys, "baseline", "--report")
    assert f"{file} is not fssbench's" in message
    assert "Move or rename it" in message
    assert (file.read_bytes(), bench.checkpoints()) == (before, [])


def test_other_files_of_the_users_are_left_alone(bench):
    mine = [lines(bench.out / path, ["mine"]) for path in ("tables/notes.tex", "figures/isaid.png", "components.csv")]
    bench.run("proto", {"train.steps": ..., "train.batch": ...}, report=True)
    assert {file.read_text().strip() for file in mine} == {"mine"}


@pytest.mark.parametrize("path", ["tables/study-mine.csv", "figures/study-mine.pdf", "components.csv"])
def test_a_study_refuses_a_users_file_before_training(path, bench, tmp_path):
    study = lines(tmp_path / "mine.yaml", ["method: baseline", "curve: true", "columns: [mean, macs]"])
    lines(bench.out / path, ["mine"])
    with pytest.raises(UserError, match=path):
        run(study=study, **bench.options("baseline"))
    assert not bench.checkpoints()


def test_profile_and_score_refuse_before_they_start(bench, capsys):
    for name in ("components.csv", "classes.csv"):
        lines(bench.out / name, ["mine"])
    assert cli.main(["profile", "--method", "proto", "--out", str(bench.out)]) == 1
    assert "components.csv is not fssbench's" in capsys.readouterr().err
    flags = ["--protocol", "isaid-1shot", "--data", str(bench.data), "--out", str(bench.out)]
    assert cli.main(["score", *flags, "--masks", "none", "--name", "x"]) == 1
    assert "classes.csv is not fssbench's" in capsys.readouterr().err


def test_an_edited_file_is_the_users_and_nothing_else_is_written(tmp_path):
    add(tmp_path, 40, OLD, age=2)
    write_tables(tmp_path)
    (paired,) = compare(tmp_path, "agmtr", "odd").tables
    for name, command in (
        (paired.name, lambda: compare(tmp_path, "agmtr", "odd")),
        ("isaid", lambda: write_tables(tmp_path)),
    ):
        with (tmp_path / f"tables/{name}.tex").open("a") as file:
            file.write("% my note\n")
        result(50, fold=1, protocol=OLD).save(tmp_path / "results/later.json")
        before = contents(tmp_path, "tables/*", "*.csv")
        with pytest.raises(UserError, match=f"{name}.tex has changed since fssbench wrote it"):
            command()
        assert contents(tmp_path, "tables/*", "*.csv") == before


@pytest.mark.parametrize("name", ["benchmark", "components"])
def test_files_from_before_the_manifest_are_rewritten(name, tmp_path):
    folder = shutil.copytree(ROOT / "measured" / name, tmp_path / name, ignore=shutil.ignore_patterns(MANIFEST))
    for file in (*folder.glob("results/agmtr/*fold0*"), *folder.glob("profiles/agmtr*")):
        file.unlink()
    before = contents(folder, "tables/*", "*.csv")
    write_tables(folder)
    same = [path for path, content in contents(folder, "tables/*", "*.csv").items() if content == before[path]]
    assert all("5shot-classes" in path or path.endswith(".bib") for path in same)  # which hold no score of AgMTR
