"""Methods from outside the project, and what happens when a method's code is edited."""

import csv
import os
import shutil

import pytest

from protocols.run import main, run
from registry import UserError
from registry.catalogue import Registry
from tests.tools import ROOT, python

EXAMPLE = ROOT / "examples" / "nearest.py"


def test_the_example_is_short_and_learns(bench):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    (untrained,), (trained,) = (bench.run(EXAMPLE, {"train.steps": steps}) for steps in (0, 5))
    assert trained.model.weights_hash != untrained.model.weights_hash
    assert trained.scores.miou > 50  # calling everything the target scores about 40 on these tiles


def test_the_smallest_method_has_no_settings_and_no_encoder(bench, tmp_path):
    (plugin := tmp_path / "everything.py").write_text("""
import torch
from registry import METHODS
from registry.method import Method, Prediction

@METHODS.register("../everything")
class Everything(Method):
    def encode(self, images):
        return {"mean": images.mean(dim=(2, 3))}

    def segment(self, episodes):
        return Prediction(torch.tensor([0.0, 1.0]).view(1, 2, 1, 1).expand(len(episodes.seeds), -1, -1, -1))
""")
    (result,) = run(str(plugin), "isaid-1shot", data=bench.data, out=bench.out, folds=[0], episodes=9, device="cpu")
    assert all(row.false_negative == row.true_negative == 0 < row.true_positive for row in result.counts)
    assert [file.parent.name for file in bench.results()] == ["_everything"]


def test_an_installed_package_announces_its_method(bench, tmp_path):
    shutil.copy(EXAMPLE, tmp_path / "their_package.py")
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fssbench.methods]\nnearest = their_package\n")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    assert "Plug-in from their_package" in python("-m", "protocols.run", "--list", PYTHONPATH=path).stdout
    argv = [word.replace(str(EXAMPLE), "nearest") for word in bench.argv(str(EXAMPLE))]
    assert "nearest" in python("-m", "protocols.run", *argv, PYTHONPATH=path).stdout
    assert len(bench.results()) == 1


def test_an_edit_never_returns_the_old_score_and_never_loses_weights(bench, tmp_path):
    plugin, helper = tmp_path / "mine.py", tmp_path / "helper.py"
    source = EXAMPLE.read_text().replace("self.settings.temperature *", "helper.SIGN *")
    plugin.write_text(source.replace("import torch\n", "import torch\nimport helper\n"))
    helper.write_text("SIGN = 20\n")

    def command(*extra):
        argv = [word.replace(str(EXAMPLE), str(plugin)) for word in bench.argv(str(EXAMPLE), *extra)]
        return python("-B", "-m", "protocols.run", *argv)

    first = command()
    (weights,) = bench.checkpoints()
    kept = weights.read_bytes()
    helper.write_text('"""A docstring."""\nSIGN = (20)  # and a comment\n')
    assert command().stdout == first.stdout

    helper.write_text("SIGN = -20\n")
    plugin.write_text(plugin.read_text().replace("    temperature:", "    added: int = 1\n    temperature:"))
    for stopped in (command(), command("--checkpoint", weights)):
        assert (stopped.returncode, stopped.stdout) == (1, "")
        assert "--changed-code reuse" in stopped.stderr
    assert "earlier version" in command("--changed-code", "reuse").stdout
    assert bench.checkpoints() == [weights]
    retrained = command("--changed-code", "retrain")
    assert (len(bench.checkpoints()), weights.read_bytes()) == (2, kept)
    assert command().stdout == retrained.stdout != first.stdout
    rows = list(csv.DictReader((bench.out / "tables/isaid.csv").read_text().splitlines()))
    assert len({row["Method"] for row in rows}) == 3
    assert sum("A later run of this method used other code" in row["Notes"] for row in rows) == 1


def test_code_that_changed_after_its_import_is_not_scored(bench, tmp_path):
    (plugin := tmp_path / "late.py").write_text(EXAMPLE.read_text().replace('"nearest"', '"late"'))
    bench.run(plugin)
    plugin.write_text(plugin.read_text().replace("20.0", "30.0"))
    with pytest.raises(UserError, match="Start Python again"):
        bench.run(plugin)


def test_an_edit_is_noticed_when_the_plan_came_from_the_cache(bench, tmp_path):
    (plugin := tmp_path / "cached.py").write_text(EXAMPLE.read_text().replace('"nearest"', '"cached"'))
    argv = [word.replace(str(EXAMPLE), str(plugin)) for word in bench.argv(str(EXAMPLE))]
    assert python("-m", "protocols.run", *argv).returncode == 0
    assert main([*argv, "--seeds", "1"]) == 0
    plugin.write_text(plugin.read_text().replace("20.0", "30.0"))
    assert main([*argv, "--changed-code", "retrain"]) == 1
    assert len(bench.results()) == 2


def test_two_files_cannot_share_a_neighbour_of_the_same_name(bench, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "their_layers.py").write_text("")
        (tmp_path / name / "m.py").write_text("import their_layers\n" + EXAMPLE.read_text().replace("nearest", name))
    bench.run(tmp_path / "first/m.py")
    with pytest.raises(UserError, match=r"first/their_layers\.py in place of .*second/their_layers\.py"):
        bench.run(tmp_path / "second/m.py")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('@METHODS.register("agmtr")\nclass Mine: ...', r"'agmtr' is registered in .*model\.py and in .*mine\.py"),
        ("class Mine: ...", "registers no method"),
        ('@METHODS.register("mine")\nclass Mine(: ...', r"mine\.py, line 2"),
        ('import absent\n@METHODS.register("mine")\nclass Mine: ...', "No module named 'absent'"),
    ],
)
def test_a_faulty_file_is_explained(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    catalogue = Registry("method", "methods")
    with pytest.raises(UserError, match=message):
        catalogue.get(*catalogue.add_file(tmp_path / "mine.py"))


def test_listing_shows_what_importing_registers():
    listing = python("-m", "protocols.run", "--list").stdout.split()
    assert {"agmtr", "apm", "bam", "baseline", "fptrans", "pfenet", "proto", "protoformer", "isaid-<K>shot"} <= {
        *listing
    }
