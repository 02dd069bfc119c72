import torch

from tests.parity import standins


def pin(method):
    """The global prototypes, which released files omit. A case's `state` describes them: standard normal noise."""
    noise = standins.tensor("pro_global", list(method.global_prototypes.shape), 0, 1)
    method.global_prototypes.copy_(torch.from_numpy(noise))


def settings(case):
    return {"size": case["size"], "width": ...}
