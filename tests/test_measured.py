"""The committed measurements: their tables follow from their result files, and the docs show those tables."""

import shutil

import pytest

from registry.metrics import score
from reports.tables import write_tables
from tests.tools import ROOT

FOLDERS = sorted(folder.name for folder in (ROOT / "measured").glob("*/") if folder.is_dir())
WITH_INTERVALS = ("benchmark", "components", "audit")


@pytest.mark.parametrize("name", FOLDERS)
def test_the_tables_follow_from_the_results(name, tmp_path):
    committed = ROOT / "measured" / name
    again = shutil.copytree(committed, tmp_path / name, ignore=shutil.ignore_patterns("tables", "*.csv"))
    report = write_tables(again, intervals=name in WITH_INTERVALS)
    assert not report.faults
    for result in report.folder.results[::7]:
        assert score(result.counts).miou == pytest.approx(result.scores.miou)
    tables = [
        {file.name: file.read_text("utf-8") for file in (each / "tables").iterdir()} for each in (committed, again)
    ]
    assert tables[0] == tables[1] != {}


@pytest.mark.parametrize("page", ["README.md", "docs/measurements.md"])
def test_the_docs_show_the_committed_tables(page):
    """A table stands between two comments, the first of which names its file."""
    shown = [
        part.partition("<!-- end -->")[0].partition(" -->\n")
        for part in (ROOT / page).read_text("utf-8").split("<!-- from ")[1:]
    ]
    assert shown
    for file, _, text in shown:
        assert text == (ROOT / file).read_text("utf-8")
