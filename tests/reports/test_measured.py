"""The committed measurements: their tables follow from their result files, and the docs show those tables."""

import re
import shutil

import pytest

from protocols.episodes.protocol import Protocol
from protocols.prepare import prepare
from registry.metrics import score
from registry.results import Result
from reports.tables import write_tables
from tests.layouts import lines
from tests.tools import REAL, ROOT, needs_real_data, read_csv

FOLDERS = sorted(folder.name for folder in (ROOT / "measured").glob("*/") if folder.is_dir())
WITH_INTERVALS = ("benchmark", "components", "audit", "more-methods")


@pytest.mark.parametrize("name", FOLDERS)
def test_the_tables_follow_from_the_results(name, tmp_path):
    committed = ROOT / "measured" / name
    again = shutil.copytree(committed, tmp_path / name, ignore=shutil.ignore_patterns("tables", "*.csv"))
    report = write_tables(again, intervals=name in WITH_INTERVALS)
    assert not report.folder.errors
    for result in report.folder.results[::7]:
        assert score(result.counts).miou == pytest.approx(result.scores.miou)
    tables = [
        {file.name: file.read_text("utf-8") for file in (each / "tables").iterdir()} for each in (committed, again)
    ]
    assert tables[0] == tables[1] != {}


def test_the_docs_show_the_committed_tables():
    """A table stands between two comments, the first of which names its file."""
    shown = re.findall(
        r"<!-- from (\S+) -->\n(.*?)<!-- end -->", (ROOT / "docs/measurements.md").read_text("utf-8"), re.S
    )
    assert shown
    assert [text for _, text in shown] == [(ROOT / file).read_text("utf-8") for file, _ in shown]


def test_the_readme_repeats_the_benchmarks_means():
    readme = (ROOT / "README.md").read_text("utf-8")
    for row in read_csv(ROOT / "measured/benchmark/tables/isaid.csv"):
        assert f"| {row['Method']} | {row['Backbone']} | {row['1-shot Mean']} | {row['5-shot Mean']}" in readme


@needs_real_data
@pytest.mark.parametrize("name", FOLDERS)
def test_the_committed_results_still_have_their_episodes(name, tmp_path):
    nwpu = lines(
        tmp_path / "nwpu.yaml", [f"root: {REAL}/nwpu", "images: positive image set", "annotations: annotations.json"]
    )
    results = [Result.load(file) for file in (ROOT / "measured" / name).glob("results/*/*.json")]
    for result in {each.protocol.episodes_hash: each for each in results}.values():
        facts = result.protocol
        data = REAL / "isaid-mini" if facts.benchmark == "isaid" else REAL
        if facts.benchmark == "pascal2deepglobe":
            data = prepare("deepglobe", REAL / "deepglobe", tmp_path / "deepglobe")
        protocol = Protocol(str(nwpu) if facts.benchmark == "nwpu" else facts.name, data, facts.changes)
        assert protocol.fold(facts.fold).episodes(facts.seed, len(result.counts)).hash == facts.episodes_hash, (
            facts.name
        )
