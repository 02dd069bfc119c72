"""Parameter counts and learning rates, against those of the authors' code."""

import pytest
import torch

from methods.layers.cnn import RESNET_101, VGG_16
from registry import METHODS
from registry.network import Task

VIT_B = {"backbone": "vit_base_patch16_384.augreg_in1k"}


@pytest.mark.parametrize(
    ("name", "dataset", "shots", "settings", "learnable", "total"),
    [
        ("pfenet", "pascal", 1, {}, 10_817_034, 34_448_842),
        ("pfenet", "pascal", 5, {"backbone": RESNET_101}, 10_817_034, 53_440_970),
        ("pfenet", "coco", 1, {}, 10_423_818, 25_146_954),
        ("ntrenet", "pascal", 1, {}, 20_846_868, 44_478_676),
        ("asgnet", "pascal", 1, {}, 10_423_818, 34_055_626),
        ("scl", "pascal", 1, {}, 11_865_610, 35_497_418),
        ("bam", "pascal", 1, {}, 4_917_254, 51_631_062),
        ("bam", "pascal", 5, {}, 4_917_254 + 27, 51_631_062 + 27),
        ("bam", "coco", 1, {}, 4_917_254, 51_654_147),
        ("bam", "pascal", 1, {"backbone": VGG_16}, 4_524_038, 24_238_166),
        ("hdmnet", "pascal", 1, {}, 4_161_734, 50_875_542),
        ("hdmnet", "pascal", 5, {}, 4_161_734, 50_875_542 + 27),
        ("hsnet", "pascal", 1, {}, 2_573_794, 2_573_794 + 23_508_032),
        ("hsnet", "pascal", 1, {"backbone": "resnet101.tv_in1k"}, 2_587_394, 2_587_394 + 42_500_160),
        ("hsnet", "pascal", 1, {"backbone": "vgg16.tv_in1k"}, 2_570_018, 2_570_018 + 14_714_688),
        ("fptrans", "pascal", 1, VIT_B, 73_649_664, 145_813_248),
        ("fptrans", "pascal", 1, {}, 80_739_072, 159_992_064),
        ("fptrans", "coco", 1, {}, 90_315_264, 176_656_128),
        ("fptrans", "pascal", 1, {"backbone": "deit_small_distilled_patch16_224"}, 21_036_672, 41_198_976),
        ("fptrans", "pascal", 1, {"backbone": "deit_tiny_distilled_patch16_224"}, 5_783_616, 10_998_720),
        ("r2net", "pascal", 1, {}, 5_048_087 + 10, 51_759_330 + 10 + 5 * 513),  # five more base classes than iSAID
        ("dmnet", "pascal", 1, {}, 7_277_318 - 512, 30_909_126 - 512),  # less an unused gate and the suppressor's input
        ("dcpnet", "pascal", 1, {}, 11_343_108, 34_974_916),
        ("protoformer", "pascal", 1, {}, 640_656, 640_656 + 23_631_808),
        ("apm", "pascal", 1, {}, 910_350, 910_350 + 23_631_808),  # our reading; the paper says 1.1 M
    ],
)
def test_parameter_counts(name, dataset, shots, settings, learnable, total):
    method = METHODS.get(name)
    values = method.Settings.parse({**method.recipes(dataset, shots)["paper"].settings, **settings})
    with torch.device("meta"):
        parameters = list(method(values, Task(shots, {"pascal": 15, "coco": 60}[dataset])).parameters())
    assert sum(each.numel() for each in parameters if each.requires_grad) == learnable
    assert sum(each.numel() for each in parameters) == total


@pytest.mark.parametrize(
    ("name", "dataset", "shots", "stages"),
    [
        ("agmtr", "isaid", 1, [(2e-3, 8, 40)]),
        ("agmtr", "pascal", 1, [(2e-3, 8, 30)]),
        ("pfenet", "pascal", 1, [(0.025, 4, 200)]),
        ("pfenet", "coco", 1, [(0.2, 32, 50)]),
        ("ntrenet", "pascal", 1, [(0.025, 4, 150)]),
        ("asgnet", "coco", 1, [(0.05, 8, 50)]),
        ("scl", "pascal", 5, [(0.025, 4, 200)]),
        ("bam", "pascal", 1, [(2.5e-3, 12, 100), (0.05, 8, 200)]),
        ("bam", "coco", 1, [(2.5e-3, 12, 20), (0.05, 8, 50)]),
        ("r2net", "isaid", 1, [(2.5e-3, 12, 100), (0.05, 8, 12)]),
        ("dmnet", "isaid", 1, [(0.05, 8, 200)]),
        ("dcpnet", "pascal", 1, [(0.1, 16, 200)]),
        ("dcpnet", "coco", 1, [(0.05, 8, 50)]),
        ("hdmnet", "pascal", 1, [(2.5e-3, 12, 100), (1e-4, 4, 200)]),
        ("hdmnet", "coco", 1, [(2.5e-3, 12, 20), (1e-4, 24, 50)]),
        ("hsnet", "coco", 5, [(1e-3, 40, 50)]),
        ("fptrans", "isaid", 1, [(2e-3, 8, 40)]),
        ("fptrans", "coco", 5, [(1e-3, 8, 30)]),
        ("apm", "pascal", 5, [(2.5e-3, 12, 100), (1e-3, 15, 50)]),
    ],
)
def test_paper_recipes_have_the_applied_rate_batch_and_epochs(name, dataset, shots, stages):
    recipe = METHODS.get(name).recipes(dataset, shots)["paper"]
    assert [(stage.lr, stage.batch, stage.epochs) for stage in recipe.stages.values()] == stages
