"""A YAML target is tested only on the classes that its source's fold did not train on."""

import pytest

from protocols.episodes.protocol import Protocol
from registry import UserError
from tests.jobs.test_leaks import SCORING, write_images
from tests.layouts import lines

KEYS = "images: images\nmasks: masks\nclasses: [Airplanes, car, windmill]"
DECLARED = "same_as: {car: [small vehicle, large vehicle], windmill: none}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("target"), range(12)).parent


def classes_by_fold(root, *keys, **rules):
    protocol = Protocol(str(lines(root / "target.yaml", [KEYS, *keys])), root, rules)
    return [protocol.fold(number).tested for number in protocol.fold_numbers([])]


def test_each_fold_tests_its_novel_classes_and_the_new_ones(root):
    assert classes_by_fold(root, "source: isaid", DECLARED) == [(3,), (2, 3), (1, 3)]
    # These folds part the two vehicles, so each trains on one of them.
    assert classes_by_fold(root, "source: isaid", DECLARED, folds="interleaved") == [(3,), (1, 3), (3,)]
    assert classes_by_fold(root, "source: pascal-all", "same_as: {'*': none}") == [(3,)]
    assert classes_by_fold(root, "source: pascal-all", "same_as: {'*': none, car: none}") == [(2, 3)]
    lines(root / "source.yaml", ["images: images\nmasks: masks\nclasses: [car, mill, plane]"])
    assert classes_by_fold(root, "source: source.yaml", "same_as: {windmill: mill}") == [(2,), (3,), (1,)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("source: isaid", 'trained on 2 of these classes(?s:.*)same_as:\n  "car": none\n  "windmill": none$'),
        ("source: isaid\nsame_as: {car: small vehicles}", "Did you mean 'small vehicle'"),
        ("source: isaid\nsame_as: {cars: none}", "Did you mean 'car'"),
        ("source: isaid\nsame_as: {'*': bridge}", "Fold 0 of isaid trains on every class.*--folds 1 2"),
        ("source: isiad", "Did you mean 'isaid'"),
        ("source: pascal2xray", "trains no model of its own"),
        ("source: target.yaml", "trains no model of its own"),
        ("source: isaid\nfolds: 2", "The source decides"),
        (DECLARED, "Add 'source'"),
    ],
)
def test_what_is_unclear_stops(root, keys, message):
    with pytest.raises(UserError, match=message):
        classes_by_fold(root, keys)


def test_the_sources_training_is_shared_and_another_folds_is_refused(bench, root):
    file = lines(root / "target.yaml", [KEYS, "source: isaid", DECLARED])
    on_source, on_target = bench.run("baseline", protocol=["isaid-1shot", file], folds=[2], episodes=8)
    assert (len(bench.checkpoints()), on_target.model.weights_hash) == (1, on_source.model.weights_hash)
    facts = on_target.protocol
    assert (facts.title, facts.images, facts.classes) == ("iSAID-5i to target", 12, {1: "Airplanes", 3: "windmill"})
    assert {row.class_id for row in on_target.counts} == {1, 3}
    with pytest.raises(UserError, match=r"trained on classes that .* tests: car\."):
        bench.run("baseline", SCORING, file, folds=[1], checkpoint=bench.checkpoints()[0])
