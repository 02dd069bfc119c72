import numpy as np
import torch

from tests.tools import DEVICE


def settings(case):
    return {}


def released(state):
    return {"epoch": 3, "miou": np.float64(0.7), "best_miou": np.array(0.7), "model_state": state}


def pin(method):
    shots = method.task.shots
    method.draw = lambda _: (torch.arange(1 + 5 * shots)[None].to(DEVICE), torch.zeros(1, 2, shots).to(DEVICE))
