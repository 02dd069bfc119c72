"""Files as each released format wrote them. They are never regenerated: a new format adds files beside them."""

import json

import pytest

from protocols import checkpoints
from protocols.checkpoints import CheckpointMeta
from protocols.jobs.scoring import Progress
from protocols.outputs.inputs import Inputs
from protocols.training.loop import ResumeState
from registry.episodes import EpisodeList
from registry.examples import Examples, Selection
from registry.metrics import score
from registry.profiles import Profile
from registry.results import Result
from registry.studies import StudyRun
from tests.tools import ROOT

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Result, "result-1"),
        (Result, "result-2"),
        (EpisodeList, "episodes-1"),
        (Progress, "progress-1"),
        (ResumeState, "position-1"),
        (Examples, "examples-1"),
        (CheckpointMeta, "header-2"),
    ],
)
def test_earlier_formats_open_whole(kind, name):
    file = STORED / f"{name}.json"
    kept = kind.load(file).model_dump(mode="json", exclude_unset=True)
    assert {"format": int(name[-1]), **kept} == json.loads(file.read_text())


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Result, "result-3"),
        (CheckpointMeta, "header-3"),
        (ResumeState, "position-2"),
        (Inputs, "inputs-1"),
        (Progress, "progress-2"),
        (Profile, "profile-1"),
        (StudyRun, "study-1"),
        (Examples, "examples-2"),
        (Selection, "selection-1"),
    ],
)
def test_the_present_formats_open_whole(kind, name):
    file = STORED / f"{name}.json"
    assert json.loads(kind.load(file).to_json()) == json.loads(file.read_text())


def test_a_stored_result_still_follows_from_its_counts_and_episodes():
    result = Result.load(STORED / "result-1.json")
    again = score(result.counts)
    assert (again.miou, again.fb_iou) == pytest.approx((result.scores.miou, result.scores.fb_iou))
    assert EpisodeList.load(STORED / "episodes-1.json").hash == result.protocol.episodes_hash


def test_a_format_1_checkpoint_opens():
    file = STORED / "weights-1.safetensors"
    header = CheckpointMeta.of(file)
    assert (header.network, header.classes[0], header.purpose) == (
        "agmtr",
        ("isaid", "ground track field"),
        "isaid-1shot",
    )
    assert checkpoints.read_tensors(file)["aad.beta"] == pytest.approx(0.4, abs=0.01)
