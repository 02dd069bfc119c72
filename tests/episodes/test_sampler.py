from collections import Counter

import pytest

from protocols.benchmark import Rules
from protocols.episodes.protocol import Protocol
from protocols.episodes.sampler import Sampler
from protocols.runtime.seeding import shuffled
from registry.episodes import Episode

AREAS = {f"a{n}": {1: 3000} for n in range(8)} | {f"b{n}": {2: 2048, 1: 5} for n in range(7)} | {"tiny": {1: 2047}}


def episodes(shots=1, count=300, stream="s", areas=AREAS, **rules):
    return list(Sampler(areas, [1, 2], shots, Rules(**rules)).episodes(stream, range(count)))


def test_the_draws_are_pinned():
    """Stored results are comparable only while this holds."""
    assert episodes(2, 2) == [(1, "a6", ("a4", "a0"), 157649389323335), (1, "b6", ("a0", "a6"), 133354280710488)]


def test_shuffles_are_uniform():
    seen = Counter("".join(shuffled("abc", str(seed))) for seed in range(3000))
    assert len(seen) == 6
    assert all(430 < count < 570 for count in seen.values())


def test_every_eligible_image_is_the_query_once_in_each_pass():
    queries = [episode.query for episode in episodes(count=30)]
    assert sorted(queries[:15]) == sorted(queries[15:]) == sorted(AREAS.keys() - {"tiny"})
    assert queries[:15] != queries[15:]


def test_the_querys_class_may_be_tiny_but_a_supports_never():
    drawn = episodes(5)
    assert (
        0.35 < sum(e.class_id == 1 for e in drawn if e.query[0] == "b") / sum(e.query[0] == "b" for e in drawn) < 0.65
    )
    for episode in drawn:
        assert len({episode.query, *episode.supports}) == 6
        assert all(AREAS[name][episode.class_id] >= 2048 for name in episode.supports)


def test_class_first_sampling_balances_the_classes():
    drawn = episodes(sampler="class")
    assert Counter(episode.class_id for episode in drawn) == {1: 150, 2: 150}
    assert all(AREAS[episode.query][episode.class_id] >= 2048 for episode in drawn)


def test_longer_lists_and_more_shots_extend_shorter_ones():
    assert episodes(count=100)[:40] == episodes(count=40)
    assert [episode._replace(supports=episode.supports[:1]) for episode in episodes(5)] == episodes(1)
    assert list(Sampler(AREAS, [1, 2], 1, Rules()).episodes("s", range(33, 50))) == episodes()[33:50]


def test_the_stream_matters_and_the_order_of_files_does_not():
    assert episodes(areas=dict(reversed(AREAS.items()))) == episodes() != episodes(stream="t")


def test_unlabelled_images_are_other_images_of_the_class_as_far_as_they_go():
    sampler = Sampler(AREAS, [1, 2], 5, Rules())
    episode = Episode(2, "b0", ("b1", "b2", "b3", "b4"), seed=9)
    assert sorted(sampler.unlabelled(episode, 5, "class")) == ["b5", "b6"]
    assert sorted(sampler.unlabelled(episode, 99, "split")) == sorted(AREAS.keys() - {"b0", *episode.supports})
    assert sampler.unlabelled(episode, 6, "split")[:3] == sampler.unlabelled(episode, 3, "split")


def test_a_class_with_too_few_images_draws_nothing():
    sampler = Sampler(AREAS, [1, 2], 7, Rules())
    assert sampler.scarce == [2]
    assert {episode.class_id for episode in sampler.episodes("s", range(50))} == {1}


@pytest.mark.parametrize(("rule", "sees_novel"), [("remove", False), ("keep", True)])
def test_training_episodes_and_novel_classes(tiles, rule, sees_novel):
    fold = Protocol("isaid-1shot", tiles, {"novel_images": rule}).fold(0)
    drawn = list(fold.train_sampler_for(None).episodes("s", range(400)))
    assert {episode.class_id for episode in drawn} == set(range(6, 16))
    present = {label for e in drawn for name in (e.query, *e.supports) for label in fold.protocol.train.areas[name]}
    assert bool(present & {1, 2, 3, 4, 5}) == sees_novel


def test_validation_holds_base_classes_out_and_needs_no_test_split(tiles, tmp_path):
    (tmp_path / "train").symlink_to(tiles / "train")
    folds = [Protocol("isaid-1shot", tmp_path, {"holdout": third}, validate=True).fold(0) for third in range(3)]
    assert [fold.tested for fold in folds] == [(6, 9, 12, 15), (7, 10, 13), (8, 11, 14)]
    assert folds[0].base == (7, 8, 10, 11, 13, 14)
    drawn = folds[0].episodes(0, 100).episodes
    assert {episode.class_id for episode in drawn} == {6, 9, 12, 15}
    assert {name for e in drawn for name in (e.query, *e.supports)}.isdisjoint(folds[0].training_images)


def test_the_scene_rule_keeps_a_querys_scene_out_of_its_episode():
    areas = {f"{scene}_{tile}": {1: 4096} for scene in "abc" for tile in range(3 if scene == "a" else 1)}
    sampler = Sampler(areas, [1], 1, Rules(), lambda name: name[0])
    for episode in sampler.episodes("test", range(20)):
        assert episode.query[0] not in {
            name[0] for name in (*episode.supports, *sampler.unlabelled(episode, 5, "class"))
        }
    assert sampler.most_shots(1) == 2
