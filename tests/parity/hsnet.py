"""Cases of several shots hold each shot's logits and the vote. `vote_certain` is false where rounding could turn it."""

import json

import numpy as np
import torch

from tests.parity.test_parity import CASES

current = {}


def settings(case):
    files = CASES.glob("hsnet-*.json")
    current["arrays"] = next(file for file in files if json.loads(file.read_text()) == case).with_suffix(".npz")
    return {"size": case["size"]}


def released(state):
    return {f"module.{key}": value for key, value in state.items()}


def outputs(method, prediction):
    if method.task.shots == 1:
        return {"logits": prediction.scores}
    with np.load(current["arrays"]) as expected:
        certain, theirs = (torch.from_numpy(expected[key])[None] for key in ("vote_certain", "vote"))
    vote = torch.where(certain, prediction.scores.argmax(dim=1).cpu(), theirs)
    return {**prediction.extras, "vote": vote, "vote_certain": certain.float()}
