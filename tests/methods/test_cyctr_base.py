"""What CyCTR and SCCAN share, and the figures of their releases."""

import pytest
import torch
from torch.optim import SGD, AdamW

from methods.bases.optimisers import OptimiserPair
from protocols.training.optim import build_optimiser, load_optimiser_state, optimiser_state
from registry import METHODS
from registry.network import Task
from tests.tools import build
from tests.training.test_steps import META, first_batch, meta, trainer_of  # noqa: F401


def test_a_restored_pair_steps_as_its_two_optimisers_and_schedules_only_the_first():
    ours, theirs = ([torch.ones(3, requires_grad=True) for _ in range(2)] for _ in range(2))

    def both(parameters):
        return SGD(parameters[:1], 0.1, momentum=0.9), AdamW(parameters[1:], 0.01)

    (sgd, adamw), state = both(theirs), {}
    for rate in (0.1, 0.05, 0.02):
        load_optimiser_state(pair := OptimiserPair(*both(ours)), state)
        for group in (*pair.param_groups, *sgd.param_groups):
            group["lr"] = rate
        for parameter in (*ours, *theirs):
            parameter.grad = torch.tensor([1.0, -2, 50 * rate])
        for optimiser in (pair, sgd, adamw):
            optimiser.step()
        state = optimiser_state(pair)
    assert torch.equal(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize(
    ("name", "dataset", "size", "stage", "adamw"),
    [
        ("sccan", "coco", 473, (0.05, 8, 50), [(6e-5, 0.01)]),
        ("cyctr", "pascal", 473, (0.0375, 4, 200), [(1e-4, 0.01), (1e-4, 0)]),
        ("cyctr", "coco", 473, (0.3, 32, 50), [(1e-4, 0.01), (1e-4, 0)]),
    ],
)
def test_paper_recipes_train_the_transformer_by_adamw_and_the_rest_by_sgd(name, dataset, size, stage, adamw):
    method = build(name)
    recipe = method.recipes(dataset, 1)["paper"]
    episodic = recipe.stages["episodic"]
    assert (recipe.settings["size"], (episodic.lr, episodic.batch, episodic.epochs)) == (size, stage)
    pair = build_optimiser(method, episodic)
    assert [(group["lr"], group["weight_decay"]) for group in pair.constant.param_groups] == adamw
    first, *others = ({*group["params"]} for group in pair.param_groups)
    assert set().union(*others) == {*method.transformer.parameters()}
    assert first == {each for each in method.parameters() if each.requires_grad} - set().union(*others)


@pytest.mark.parametrize(
    ("name", "released", "unused"), [("sccan", 11_373_314, 394_752), ("cyctr", 7_456_692, 131_072)]
)
def test_the_parameters_are_those_that_the_release_uses(name, released, unused):
    method = METHODS.get(name)
    with torch.device("meta"):
        parameters = method(method.Settings(), Task(1, 15)).parameters()
    assert sum(each.numel() for each in parameters if each.requires_grad) == released - unused


@pytest.mark.parametrize("name", ["sccan", "cyctr"])
def test_a_step_reads_nothing_back_from_the_device(name, bench, meta):  # noqa: F811
    trainer = trainer_of(bench, name, hardware=meta)
    assert {loss.device for loss in trainer.train_step(first_batch(trainer)).values()} == {META}
