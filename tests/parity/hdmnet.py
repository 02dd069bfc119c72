import torch
from torch.nn import functional

from methods.layers.matching import resize


def settings(case):
    return {"size": case["size"], "width": ...}


def pin(method):
    """The stored loss includes the frozen PSPNet's, which reaches no trained weight and which HDMNet leaves out."""
    own = method.losses

    def losses(prediction, target):
        labels = torch.stack([masks.where(masks != 1, label) for label, masks in enumerate(target.masks, 1)])
        logits = resize(prediction.extras["base_logits"], labels.shape[-2:])
        return own(prediction, target) | {"base": functional.cross_entropy(logits, labels, ignore_index=255)}

    method.losses = losses
