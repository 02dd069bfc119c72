"""How AgMTR and its baseline are trained."""

from methods.layers.vit import DEIT_B, VIT_S
from registry.recipes import Recipe, Stage

# Chosen with --validate. Higher rates memorise the few base classes and lose to the untrained model on new ones.
QUICK_SETTINGS = {"backbone": VIT_S, "depth": 8, "target_weight": 3.0}
QUICK = Stage(
    steps=300,
    batch=4,
    lr=1e-5,
    encoder_lr=2.0,
    warmup=0.05,
    clip=1.0,
    augment="flips",
    unlabelled=1,
    unlabelled_gradient=False,
)


def agmtr_recipes(benchmark: str) -> dict[str, Recipe]:
    """`paper` follows §5.1.2, with iSAID's values on any benchmark that the paper lacks."""
    natural = benchmark in ("pascal", "coco")
    paper = Stage(
        epochs=30 if benchmark == "pascal" else 40,
        epoch_size=20_000 if benchmark == "coco" else None,
        batch=8,
        micro_batch=2,
        optimiser="sgd",
        lr=2e-3,
        weight_decay=5e-5,
        augment="fptrans",
        scale=(0.8, 1.25) if benchmark == "coco" else (0.9, 1.1),
    )
    return {
        "paper": Recipe(
            {"backbone": DEIT_B, "normalisation": "imagenet", **({"size": 480} if natural else {})}, {"episodic": paper}
        ),
        "quick": Recipe(QUICK_SETTINGS, {"episodic": QUICK}),
    }
