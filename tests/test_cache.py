from collections import Counter

import torch

from protocols.cache import FeatureCache
from protocols.evaluate import evaluate
from protocols.hardware import Hardware
from tests.tools import build

ROW = {"x": torch.zeros(100, dtype=torch.uint8)}


def misses(requests, budget, *, planned=True):
    schedule = {key: [n for n, each in enumerate(requests) if each == key] for key in requests}
    cache, missed = FeatureCache(budget, schedule if planned else None), ""
    for cache.batch, key in enumerate(requests):
        if cache.get(key) is None:
            missed += key
            cache.put(key, ROW)
        assert cache.size <= budget
    return missed, cache.size


def test_it_evicts_what_is_needed_last_and_ends_empty():
    assert misses("abcacbabc", 200) == ("abcbc", 0)
    assert misses("abcacbabc", 300) == ("abc", 0)
    assert misses("aaa", 99) == ("aaa", 0)


def test_without_a_schedule_it_keeps_the_first_to_come():
    assert misses("abcabcabc", 200, planned=False) == ("abccc", 200)


def test_a_row_does_not_pin_its_batch():
    cache = FeatureCache(1000)
    cache.put("a", {"x": torch.zeros(50, 10)[3]})
    assert cache.get("a")["x"].untyped_storage().nbytes() == 40


def test_each_image_is_encoded_once_whatever_its_roles_and_the_seeds(bench):
    job, method, calls = bench.job("agmtr", seeds=[0, 1], episodes=60), build("agmtr"), Counter()
    method.encoder.register_forward_hook(lambda _, inputs, __: calls.update(images=len(inputs[0])))
    inspect = method.inspect_unlabelled
    method.inspect_unlabelled = lambda pixels: calls.update(slic=1) or inspect(pixels)
    episodes = [episode for each in job.lists for episode in each.episodes]
    assert sum(map(len, evaluate(method, job.fold, episodes, Hardware(torch.device("cpu"), 4, 0, 2**30)))) == 120
    assert calls == {"images": 35, "slic": 35}
