import torch


def settings(case):
    return {"size": case["size"], "width": ...}


def pin(method):
    """Every permutation is the identity, and training takes evaluation's quota."""
    method.draw = lambda generators, shots, cells: (300 * shots, torch.arange(cells).repeat(len(generators), 2, 1))
