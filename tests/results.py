"""Made-up results."""

from pathlib import Path

from registry.metrics import Counts, score
from registry.results import Result

REVIEWED = Path(__file__).parent / "reviewed"
STORED = Path(__file__).parent / "stored"
TEMPLATE = Result.load(STORED / "result-1.json")
ODD = {
    "method": "odd",
    "title": "50%_a&b #1",
    "unlabelled": 0,
    "recipe": "paper",
    "settings": {"backbone": "resnet50.tv_in1k"},
}


def result(miou, fold=0, shots=1, seed=0, *, age=0, protocol=None, **model):
    """A result with that mIoU, and an FB-IoU of half of it plus 25."""
    counts = tuple(Counts(label, "q", miou, 100 - miou, 0, 100 - miou) for label in range(1, 6))
    facts = {"name": f"isaid-{shots}shot", "fold": fold, "shots": shots, "seed": seed, "data": "official"}
    plain = {"changes": {}, "settings": {"backbone": "vit_small_patch16_224.augreg_in21k_ft_in1k"}}
    return TEMPLATE.model_copy(
        update={
            "identity": f"{miou}{fold}{shots}{seed}{age}{model}",
            "model": TEMPLATE.model.model_copy(update=plain | model),
            "protocol": TEMPLATE.protocol.model_copy(update=facts | (protocol or {})),
            "provenance": TEMPLATE.provenance.model_copy(update={"created": f"{2030 - age}"}),
            "counts": counts,
            "scores": score(counts),
        }
    )


def counted(counts, fold, **model):
    """A result with those counts, on the episodes that all results of its fold share."""
    made = result(0, fold, protocol={"episodes_hash": str(fold)}, **model)
    identity = f"{made.model.method}-fold{fold}-{made.model.train_seed}"
    return made.model_copy(
        update={"identity": identity, "counts": tuple(counts), "scores": score(counts, made.protocol.data_hash)}
    )


def showcase():
    return [
        *(result(40 + 10 * (shots > 1) + 2 * fold, fold, shots) for fold in range(3) for shots in (1, 5)),
        *(result(30 + fold, fold, changes={"agents": 3}) for fold in range(2)),
        *(result(20, fold, **ODD) for fold in range(3)),
    ]
