"""An output folder that release 0.2.1 wrote is taken up as it is.

It holds AgMTR, BAM, APM and `stored/plugin.py`, trained and scored by `Bench.run`, and a baseline that was stopped
after two of its four steps. Each tensor was replaced by its mean as it was saved, so that the archive is small. The
tiles are BMP files, whose bytes do not depend on a compression library.
"""

import tarfile

import pytest

from protocols.checkpoints import CheckpointMeta
from tests.tools import ROOT, Bench, python, read_csv, write_tiles

STORED = ROOT / "tests" / "stored"


@pytest.fixture
def old(tmp_path):
    with tarfile.open(STORED / "folder-0.2.tar.xz") as archive:
        archive.extractall(tmp_path / "runs", filter="data")
    return Bench(write_tiles(tmp_path / "tiles", per_class=4, suffix="bmp"), tmp_path / "runs")


def contents(bench):
    return {file: file.read_bytes() for file in (*bench.results(), *bench.checkpoints())}


def test_finished_work_is_not_repeated_and_further_seeds_join_its_rows(old):
    before, table = contents(old), (old.out / "tables/isaid.csv").read_text()
    for method in ("agmtr", "bam", "apm"):
        old.run(method)
    # In a process of its own, as the example registers the same name.
    argv = [word.replace("baseline", str(STORED / "plugin.py")) for word in old.argv("baseline")]
    assert "Nothing to train or score" in python("-m", "protocols.run", *argv).stderr
    assert (contents(old), (old.out / "tables/isaid.csv").read_text()) == (before, table)

    for method in ("agmtr", "bam", "apm"):
        old.run(method, seeds=[0, 1])
    assert (len(old.results()), len(old.checkpoints())) == (7, 5)
    rows = read_csv(old.out / "tables/isaid.csv")
    assert [("seeds 0 1" in row["Notes"], "other code" in row["Notes"]) for row in rows].count((True, False)) == 3
    assert len(rows) == 4


def test_an_unfinished_training_resumes(old):
    (log,) = old.out.glob("checkpoints/baseline/*/*/loss.csv")
    before = read_csv(log)
    old.run("baseline", {"train.steps": 4})
    assert (len(before), read_csv(log)[:2], len(read_csv(log))) == (2, before, 4)
    # One of the 40 tiles of base classes has a speck of a novel one.
    assert len(CheckpointMeta.of(log.with_name("weights.safetensors")).seen_images) == 39


def test_a_paper_training_from_when_the_recipe_set_the_micro_batch_is_taken_up(bench):
    (stored,) = bench.job("agmtr", {"train.micro_batch": 2}, recipe="paper").stage_checkpoints()
    assert next(bench.job("agmtr", recipe="paper").stage_checkpoints()).folder != stored.folder
    stored.folder.mkdir(parents=True)
    assert next(bench.job("agmtr", recipe="paper").stage_checkpoints()).folder == stored.folder
