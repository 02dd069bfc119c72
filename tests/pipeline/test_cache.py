from collections import Counter, defaultdict

import torch

from methods.bases.protoformer import ProtoFormerBase
from protocols.benchmark import Rules
from protocols.episodes.sampler import Sampler
from protocols.evaluation.evaluator import evaluate
from protocols.jobs.build import build_model
from protocols.pipeline.cache import FeatureCache
from protocols.pipeline.disk_spill import SpillingCache
from protocols.pipeline.ordering import order_for_cache
from protocols.runtime.device import Hardware
from protocols.training.datasets import train_dataset
from protocols.training.trainer import Trainer
from tests.tools import build

ROW = {"x": torch.zeros(100, dtype=torch.uint8)}


def misses(requests, budget, *, scheduled=True):
    schedule = {key: [n for n, each in enumerate(requests) if each == key] for key in requests}
    cache, missed = FeatureCache(budget, schedule if scheduled else None), ""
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
    assert misses("abcabcabc", 200, scheduled=False) == ("abccc", 200)


def test_a_row_does_not_pin_its_batch():
    cache = FeatureCache(1000)
    cache.put("a", {"x": torch.zeros(50, 10)[3]})
    assert cache.get("a")["x"].untyped_storage().nbytes() == 40


def test_each_image_is_encoded_once_whatever_its_roles_and_the_seeds(bench):
    job, method, calls = bench.job("agmtr", seeds=[0, 1], episodes=60), build("agmtr"), Counter()
    method.encoder.register_forward_hook(lambda _, inputs, __: calls.update(images=len(inputs[0])))
    inspect = method.inspect_unlabelled
    method.inspect_unlabelled = lambda pixels: calls.update(inspected=1) or inspect(pixels)
    episodes = [episode for each in job.lists for episode in each.episodes]
    assert sum(map(len, evaluate(method, job.fold, episodes, Hardware(torch.device("cpu"), 4, 0, 2**30)))) == 120
    assert calls == {"images": 35, "inspected": 35}


def test_the_order_of_episodes_lets_a_small_cache_reuse_what_a_large_one_does():
    sampler = Sampler({f"{number:04}": {1: 4096} for number in range(2000)}, [1], 1, Rules())
    episodes = list(sampler.episodes("test", range(2000)))

    def encodings(ordered, budget):
        schedule = defaultdict(list)
        for number, episode in enumerate(ordered):
            for name in (episode.query, *episode.supports):
                schedule[name].append(number)
        cache, misses = FeatureCache(4 * budget, schedule), 0
        for cache.batch, episode in enumerate(ordered):
            for name in (episode.query, *episode.supports):
                misses += cache.get(name) is None
                cache.put(name, {"value": torch.zeros(1)})
        return misses

    assert sorted(order_for_cache(episodes)) == sorted(episodes)
    assert encodings(order_for_cache(episodes), 32) < 2100 < 3000 < encodings(sorted(episodes), 32)


def test_features_spill_to_disk_exactly_and_within_its_budget():
    rows = [{"a": torch.randn(3, 4).t(), "b": torch.randn(8).bfloat16()} for _ in range(4)]
    cache = SpillingCache(64, 128, torch.device("cpu"))
    for key, row in enumerate(rows):
        cache.put(key, row)
    for key in (2, 0, 1):
        torch.testing.assert_close(cache.get(key), rows[key], rtol=0, atol=0)
    assert (cache.get(3), cache.spilled) == (None, 128)


def test_apm_encodes_each_training_image_once(bench, monkeypatch):
    seen, encode = [], ProtoFormerBase.encode
    job = bench.job("apm", {"train.augment": "none", "train.steps": 60})
    stage = job.config.stages[1].stage
    method = build_model(job.model).train()
    dataset = train_dataset(method, job.fold, stage, 0)
    encoder = Trainer(method, dataset, Hardware(torch.device("cpu"), disk_bytes=2**30)).encoder
    monkeypatch.setattr(
        ProtoFormerBase, "encode", lambda method, images: seen.append(len(images)) or encode(method, images)
    )
    items = list(dataset.items(range(120)))
    samples = {key: dataset.load(key) for key in dataset.image_keys(items)}
    for start in range(0, 120, 20):
        encoder.episodes(items[start : start + 20], lambda _: samples)
    assert sum(seen) == dataset.images == 68


def test_larger_inputs_come_in_smaller_batches_unless_the_user_chose():
    device = torch.device("cpu")
    assert [Hardware(device).batch_for(side) for side in (64, 256, 480, 2048)] == [8, 8, 2, 1]
    assert Hardware(device, 5).batch_for(2048) == 5
