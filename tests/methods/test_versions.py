"""A version rises when, and only when, the stored outputs move."""

import numpy as np
import pytest

from tests.methods import outputs
from tests.methods.outputs import NAMES, NETWORKS, load, moved, version_of
from tests.tools import OURS


@pytest.mark.parametrize("name", NETWORKS)
def test_each_built_in_network_declares_its_own_version(name):
    assert vars(NETWORKS[name]).get("version", 0) >= 1


@pytest.mark.parametrize("name", NAMES)
def test_outputs_are_those_stored_for_the_declared_version(name):
    remedy = "If that is meant, raise the version and run `python -m tests.methods.outputs`."
    assert outputs.path_of(name, version_of(name)).exists(), f"{name} has no stored outputs. {remedy}"
    assert moved(load(name, version_of(name)), outputs.compute(name)) == [], f"The outputs of {name} moved. {remedy}"


@pytest.mark.parametrize("name", NAMES)
def test_every_version_is_stored_and_differs_from_the_one_before(name):
    versions = range(1, version_of(name) + 1)
    assert set(outputs.FOLDER.glob(f"{name}-*.npz")) == {outputs.path_of(name, version) for version in versions}
    for version in versions:
        outputs.check_is_new(name, version, load(name, version))


@pytest.mark.parametrize("name", NETWORKS)
def test_stored_outputs_are_not_degenerate(name):
    for key, values in load(name, version_of(name)).items():
        assert np.isfinite(values).all(), key
        if key.endswith("scores"):
            margins = values[:, 1] - values[:, 0]
            assert margins.std(axis=(1, 2)).min() > 20 * outputs.TOLERANCE * np.abs(values).max(), key
        elif "loss" in key or "gradient" in key:
            assert values != 0, key


@pytest.mark.parametrize("name", OURS)
def test_every_module_moves_the_scores_or_has_a_stored_gradient(name):
    stored, method = load(name, version_of(name)), outputs.seeded_network(name, 3)
    scores = outputs.evaluation_outputs(method)
    for child_name, child in method.named_children():
        if list(child.parameters()) and f"3 shots: gradient {child_name}" not in stored:
            outputs.seed_weights(child, salt="other")
            before, scores = scores, outputs.evaluation_outputs(method)
            assert moved(before, scores), child_name


def test_a_version_is_stored_once_and_only_if_its_outputs_are_new(tmp_path):
    first = {"scores": np.array([1.0, 2.0])}
    outputs.store("net", 1, first, tmp_path)
    with pytest.raises(FileExistsError):
        outputs.store("net", 1, {"scores": np.zeros(2)}, tmp_path)
    with pytest.raises(ValueError, match="Keep that version"):
        outputs.store("net", 2, {"scores": first["scores"] + 1e-5, "added": np.ones(1)}, tmp_path)
    with pytest.raises(ValueError, match="without gaps"):
        outputs.store("net", 3, {"scores": np.zeros(2)}, tmp_path)
    outputs.store("net", 2, {"scores": np.array([1.0, 2.01])}, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["net-1.npz", "net-2.npz"]
    assert load("net", 1, tmp_path)["scores"].tolist() == [1, 2]
