"""Nothing in a figure is clipped, and the user chooses its episodes."""

import io

import numpy as np
import pytest
from PIL import Image

from protocols.commands.pictures import main
from registry import UserError
from registry.examples import Examples, Selection, unpack
from registry.metrics import Counts
from reports.figures import charts, pictures, selection
from reports.figures.drawing import Drawing, all_figures, rendered
from reports.folder import read_folder
from reports.tabular.rows import rows_of
from tests.results import ODD, STORED, counted, result

LONG = "CorrNet with hierarchical agent mining and boundary refinement"


def test_long_names_are_whole_and_inside_the_picture():
    classes = {"classes": dict.fromkeys(range(1, 6), "a_very_long_name_of_a_class")}
    rows = rows_of([result(40 + n, method=str(n), name=f"{LONG} {n}", protocol=classes) for n in range(4)])
    one = counted([Counts(1, "q", 1, 0, 0, 0)], 0).model_copy(update={"protocol": rows[0].protocol})
    saved = Examples(episodes={0: Examples.load(STORED / "examples-2.json").episodes[3]}, map_names=(LONG,))
    drawn = [charts.class_chart(rows, 1), pictures.activation_grid(one, saved)]
    assert " ".join(drawn[0].legends[0].get_texts()[0].get_text().split()) == f"{LONG} 3"
    assert drawn[1].axes[0].get_yticklabels()[2].get_text().replace("\n", " ") == LONG
    assert drawn[1].axes[0].get_xticklabels()[0].get_text() == "a_very_long_\nname_of_a_\nclass"
    for figure in drawn:
        png = rendered(Drawing("", "", lambda figure=figure: figure), ["png"])["png"]
        pixels = np.asarray(Image.open(io.BytesIO(png)).convert("L"))
        assert pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 255
        assert pixels.shape[1] < 200 * 7.5


def test_picks_by_hand():
    episodes = [(1, "a"), (1, "a"), (1, "b"), (2, "c"), (2, "d")]
    first, second = (
        counted(
            [Counts(*episode, iou, 100 - iou, 0, 0) for episode, iou in zip(episodes, ious, strict=True)], 0, **model
        )
        for ious, model in (((90, 80, 50, 30, 10), {}), ((10, 20, 10, 25, 70), ODD))
    )
    shared = selection.shared_episodes([*rows_of([first]), *rows_of([second])], 1)

    def numbers(pick, count=9, **options):
        return [episode.number for episode in selection.picked(shared, pick, count, **options)]

    assert (numbers("gap"), numbers("gap", per_class=True), numbers("worst", 2)) == ([0, 2, 3], [0, 3], [4, 3])
    assert [episode.number for episode in selection.of_classes(shared, [first.protocol.classes[2]])] == [3, 4]
    with pytest.raises(UserError, match="numbered from 0 to 4"):
        selection.numbered(shared, [5])
    with pytest.raises(UserError, match="share no episodes"):
        selection.shared_episodes([*rows_of([first]), *rows_of([result(5)])], 1)


def test_the_chosen_episodes_are_predicted_by_the_models_that_were_scored(bench, capsys):
    rules = {"test.protocol.sampler": "class"}
    scored = [*bench.run("baseline", rules), *bench.run("proto", rules | {"size": 48})]
    argv = [str(bench.out), "baseline", "proto"]
    assert main([*argv, "--numbers", "11", "7"]) == 0
    for each in scored:
        saved = Examples.load(bench.out / f"examples/{each.identity}.json").episodes
        for number in (11, 7):
            found, truth = unpack(saved[number].found) == 1, unpack(saved[number].truth) == 1
            assert 100 * (found & truth).sum() / (found | truth).sum() == pytest.approx(each.counts[number].iou, abs=2)
    (file,) = bench.out.glob("selections/*")
    assert Selection.load(file).rows == {"Baseline": (scored[0].identity,) * 2, "Prototype": (scored[1].identity,) * 2}
    name = "isaid-sampler_class-1shot-chosen-numbers"
    assert (bench.out / f"figures/{name}.pdf").exists()
    assert name in [drawing.name for drawing in all_figures(read_folder(bench.out), [])]

    for file in (*bench.checkpoints(), *bench.out.glob("examples/*.json")):
        file.unlink()
    assert main([*argv, "--pick", "best"]) == 1
    assert "its checkpoint is gone" in capsys.readouterr().err
    assert not bench.checkpoints()
