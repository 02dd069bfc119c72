"""The `paper` and `quick` recipes that several methods share. Benchmarks that a paper lacks keep their own size."""

from methods.layers.cnn import PLAIN_RESNET_50
from methods.layers.vit import DEIT_B, VIT_S
from registry.recipes import Recipe, Stage

QUICK_CNN = Stage(steps=400, batch=4, lr=3e-4, warmup=0.05, clip=1.0, augment="flips")
# Chosen with --validate. Higher rates memorise the few base classes and lose to the untrained model on new ones.
QUICK_VIT = QUICK_CNN.changed(
    {"steps": 300, "lr": 1e-5, "encoder_lr": 2.0, "unlabelled": 1, "unlabelled_gradient": False}
)


def changed(recipe: Recipe, settings: dict[str, object], **stage: object) -> Recipe:
    """Returns a recipe of one episodic stage, with these settings and these fields of the stage replaced."""
    return Recipe({**recipe.settings, **settings}, {"episodic": recipe.stages["episodic"].changed(stage)})


def _paper_input(benchmark: str, **sizes: int) -> dict[str, object]:
    return {"normalisation": "imagenet"} | ({"size": sizes[benchmark]} if benchmark in sizes else {})


def agmtr_recipes(benchmark: str) -> dict[str, Recipe]:
    """Returns AgMTR's recipes. `paper` follows §5.1.2, with iSAID's values on any benchmark that the paper lacks."""
    paper = Stage(
        epochs=30 if benchmark == "pascal" else 40,
        epoch_size=20_000 if benchmark == "coco" else None,
        batch=8,
        optimiser="sgd",
        lr=2e-3,
        weight_decay=5e-5,
        augment="fptrans",
        scale=(0.8, 1.25) if benchmark == "coco" else (0.9, 1.1),
    )
    return {
        "paper": Recipe({"backbone": DEIT_B} | _paper_input(benchmark, pascal=480, coco=480), {"episodic": paper}),
        "quick": Recipe({"backbone": VIT_S, "depth": 8, "target_weight": 3.0}, {"episodic": QUICK_VIT}),
    }


def pfenet_recipes(benchmark: str) -> dict[str, Recipe]:
    """Returns the recipes of BAM's meta learner, which DMNet uses on iSAID and PFENet starts from.

    The released code applies ten times its configured learning rate, and this is the applied one.
    """
    epochs, scale = (50, (0.8, 1.25)) if benchmark == "coco" else (200, (0.9, 1.1))
    paper = Stage(epochs=epochs, batch=8, optimiser="sgd", lr=0.05, weight_decay=1e-4, augment="pfenet", scale=scale)
    quick_settings = {"backbone": PLAIN_RESNET_50, "target_weight": 6.0, "prior_gain": 30.0}
    return {
        "paper": Recipe(_paper_input(benchmark, pascal=473, coco=641), {"episodic": paper}),
        "quick": Recipe(quick_settings, {"episodic": QUICK_CNN}),
    }


def protoformer_recipes(benchmark: str, *, epochs: int, batch: int, **settings: object) -> dict[str, Recipe]:
    """Returns the recipes of ProtoFormer or APM. The arguments are the values in which their papers differ."""
    paper = Stage(epochs=epochs, batch=batch, optimiser="adam", lr=1e-3, schedule="constant")
    return {
        "paper": Recipe(_paper_input(benchmark, pascal=473, coco=473) | settings, {"episodic": paper}),
        "quick": Recipe({"backbone": PLAIN_RESNET_50, "prior_gain": 15.0}, {"episodic": QUICK_CNN}),
    }


def with_base_stage(recipes: dict[str, Recipe], benchmark: str) -> dict[str, Recipe]:
    """Returns the recipes with a first stage, `base`, that trains the PSPNet. Other benchmarks take PASCAL's values."""
    paper = Stage(
        epochs=20 if benchmark == "coco" else 100,
        batch=12,
        crop=417 if benchmark in ("pascal", "coco") else None,
        optimiser="sgd",
        lr=2.5e-3,
        encoder_lr=1.0 if benchmark == "coco" else 0.1,
        weight_decay=1e-4,
        augment="pfenet",
        scale=(0.5, 2.0),
    )
    quick = Stage(
        steps=150, batch=8, crop=128, lr=1e-3, encoder_lr=0.01, warmup=0.05, augment="pfenet", scale=(0.6, 1.2)
    )
    base = {"paper": paper, "quick": quick}
    return {name: Recipe(recipe.settings, {"base": base[name], **recipe.stages}) for name, recipe in recipes.items()}
