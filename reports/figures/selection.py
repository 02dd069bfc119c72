"""Chooses the episodes of a figure from the results' counts, such as those where one run beats another by most."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from registry import UserError
from registry.errors import unknown
from registry.results import Result
from reports.tabular.rows import Row

Pick = Literal["gap", "best", "worst"]


class Candidate(NamedTuple):
    """An episode: each row's result on its list, and its number there."""

    results: tuple[Result, ...]
    number: int

    @property
    def class_name(self) -> str:
        """The name of its class."""
        return self.results[0].protocol.classes[self.results[0].counts[self.number].class_id]

    def merit(self, pick: Pick) -> float:
        """Returns how well it suits the pick. The gap is the first row's lead in IoU over the best of the others."""
        first, *others = (result.counts[self.number].iou for result in self.results)
        return first - max(others) if pick == "gap" else first if pick == "best" else -first


def shared_episodes(rows: Sequence[Row], shots: int, folds: Collection[int] = ()) -> list[Candidate]:
    """Returns the episodes on which all the rows were scored: those of each fold's first seed and training seed."""
    lists = []
    for row in rows:
        ordered = sorted(row.with_shots(shots), key=lambda result: -result.model.train_seed)
        lists.append({(each.protocol.fold, each.protocol.seed, each.protocol.episodes_hash): each for each in ordered})
    shared = {key[0]: key for key in sorted(set.intersection(*map(set, lists)), reverse=True)}
    results = [tuple(each[key] for each in lists) for fold, key in sorted(shared.items()) if fold in folds or not folds]
    if not results:
        raise UserError("Those runs share no episodes. Run them with one protocol, --folds, --seeds and --episodes.")
    return [Candidate(each, number) for each in results for number in range(len(each[0].counts))]


def of_classes(episodes: Sequence[Candidate], classes: Collection[str]) -> list[Candidate]:
    """Returns the episodes of those classes, or all if none is named."""
    known = {episode.class_name for episode in episodes}
    for name in classes:
        if name not in known:
            raise unknown("class", name, known)
    return [episode for episode in episodes if episode.class_name in classes or not classes]


def picked(episodes: Sequence[Candidate], pick: Pick, count: int, *, per_class: bool = False) -> list[Candidate]:
    """Returns up to `count` episodes that suit the pick best. No two have the same class and query, or class."""
    best: dict[tuple[str, str], Candidate] = {}
    for episode in sorted(episodes, key=lambda episode: -episode.merit(pick)):
        query = "" if per_class else episode.results[0].counts[episode.number].query
        if (first := episode.results[0]).protocol.absent and first.counts[episode.number].target_free:
            continue  # its IoU is 0 whatever was marked
        if pick != "gap" or episode.merit(pick) > 0:
            best.setdefault((episode.class_name, query), episode)
    if not best:
        raise UserError("The first run beats the others in no episode. Name another first, or use --pick best.")
    return list(best.values())[:count]


def numbered(episodes: Sequence[Candidate], numbers: Sequence[int]) -> list[Candidate]:
    """Returns the episodes with those numbers, which are of one fold."""
    by_number = {episode.number: episode for episode in episodes}
    if len({episode.results[0].protocol.fold for episode in episodes}) > 1:
        raise UserError("Each fold numbers its episodes from 0. Say which one with --folds.")
    if missing := [number for number in numbers if number not in by_number]:
        raise UserError(f"There is no episode {missing[0]} among those. They are numbered from 0 to {max(by_number)}.")
    return [by_number[number] for number in numbers]
