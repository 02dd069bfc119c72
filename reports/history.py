"""When results were asked for, and which of them come from one set of checkpoints or masks."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.invocations import Invocation
from registry.results import Result
from registry.storage import digest

SUPPLIED = ("checkpoint", "imported", "outside")
"""The origins of results whose weights or masks the user supplied."""

NUMBER = re.compile(r"(\{fold\}|[0-9]+)")
WORD_BEFORE = {
    "fold": re.compile(r"(fold|split)[\W_]?$"),
    "shots": re.compile(r"(shots?|(?<![a-z])k)[\W_]?$"),
    "train_seed": re.compile(r"seed[\W_]?$"),
    "other": re.compile(r"(run|epoch|exp|experiment|iter|step|set|trial|try|version|(?<![a-z])(e|ep|r|v))[\W_]?$"),
}
"""What a number in a path counts, by the word in front of it."""
NAMED_BY_TRAINING = re.compile(r"(?<=checkpoints/)[^/]+/[^/]+/[^/]+/[^/]*(safetensors|\*)$|(?<=epoch_)\d+_\d\.\d+")
"""What a training names differently in each fold: our digests, and the epoch and score in `train_epoch_80_0.69`."""


class History:
    """A folder's invocations, by the results that they asked for."""

    def __init__(self, invocations: Iterable[Invocation] = ()) -> None:
        self._requests: dict[str, list[tuple[str, Invocation]]] = defaultdict(list)
        for invocation in invocations:
            for identity in invocation.results:
                self._requests[identity] += [(time, invocation) for time in invocation.started]

    def requests(self, result: Result) -> list[tuple[str, Invocation]]:
        """Returns each time that a result was asked for, with the command.

        If the command that computed it left no invocation file, one is made up that asked for this result alone.
        """
        requests, created = self._requests.get(result.identity, []), result.provenance.created
        if any(time <= created for time, _ in requests):
            return requests
        alone = Invocation(started=(created,), results=(result.identity,), source=result.model.checkpoint)
        return [(created, alone), *requests]

    def last_used(self, result: Result) -> str:
        """Returns when a result was computed or last asked for, whichever is later."""
        return max([result.provenance.created, *(time for time, _ in self._requests.get(result.identity, []))])


NO_HISTORY = History()


class _Use(NamedTuple):
    """A result, and a command that asked for it."""

    result: Result
    invocation: Invocation


@dataclass
class ModelSet:
    """The results of one model: at most one set of weights for each K, fold and training seed.

    Attributes:
        results: By identity, fold and seed, as two seeds may draw the same episodes.
        source: The `--checkpoint` or `--masks` that it was last scored from.
        replaced: Whether a later command scored other weights or masks from that path.
    """

    results: dict[tuple[str, int, int], Result] = field(default_factory=dict)
    source: str = ""
    replaced: bool = False
    _facts: dict[Any, Any] = field(default_factory=dict)
    _uses: dict[tuple[str, str, str], _Use] = field(default_factory=dict)

    def agrees_with(self, result: Result) -> bool:
        """Returns whether the set holds no other weights or score in that result's place."""
        return all(self._facts.get(key, value) == value for key, value in _facts(result).items())

    def add(self, result: Result) -> None:
        """Adds a result that it agrees with."""
        self.results[result.identity, result.protocol.fold, result.protocol.seed] = result
        self._facts |= _facts(result)

    def take(self, uses: Sequence[_Use]) -> None:
        """Adds the results of one command."""
        for result, invocation in uses:
            self.add(result)
            self._uses[result.identity, invocation.source, invocation.location] = _Use(result, invocation)
            self.source, self.replaced = invocation.source, False

    def shares_source(self, uses: Sequence[_Use]) -> bool:
        """Returns whether those results were read from the same place as all of its own."""
        return all(_same_source(own, other) for own in self._uses.values() for other in uses)


def model_sets(results: Sequence[Result], history: History) -> list[ModelSet]:
    """Splits results with the same settings, in one table, into the models that they come from; the oldest is first.

    A result is in two sets if both hold its file, as when only another fold's checkpoint was replaced.
    """
    if results[0].model.origin in SUPPLIED:
        supplied = _supplied_sets(results, history)
        return sorted(
            supplied, key=lambda known: sorted(result.provenance.created for result in known.results.values())
        )
    sets: list[ModelSet] = []  # We trained these alike, so the newest set takes the newest result of each fold.
    for result in sorted(results, key=lambda result: (history.last_used(result), result.identity), reverse=True):
        if (target := next((known for known in sets if known.agrees_with(result)), None)) is None:
            sets.append(target := ModelSet())
        target.add(result)
    return sets[::-1]


def _supplied_sets(results: Sequence[Result], history: History) -> list[ModelSet]:
    """Replays the commands in order. Each adds to the latest set at its path, unless that set's files have changed."""
    commands = defaultdict(list)
    for result in results:
        training = digest([result.protocol.shots, result.model.training, result.model.trained_for])
        for time, invocation in history.requests(result):
            commands[time, invocation.results, invocation.source, training].append(_Use(result, invocation))
    sets: list[ModelSet] = []
    for _, uses in sorted(commands.items()):
        target = ModelSet()
        for known in reversed([known for known in sets if known.shares_source(uses)]):
            unchanged = not any(identity in uses[0].invocation.replaced for identity, _, _ in known.results)
            if not (unchanged and all(known.agrees_with(use.result) for use in uses)):
                known.replaced = True
            elif not target.results:
                target = known
        target.take(uses)
        sets = [*(known for known in sets if known is not target), target]
    # A set that another holds whole, as after its folder was renamed, needs no row of its own.
    return [
        known
        for index, known in enumerate(sets)
        if not any(known.results.keys() <= later.results.keys() for later in sets[index + 1 :])
        and not any(known.results.keys() < earlier.results.keys() for earlier in sets[:index])
    ]


def _facts(result: Result) -> dict[Any, Any]:
    """Returns what all results of one model agree on: for each K, for each training, and for each episode list."""
    shots, fold, model = result.protocol.shots, result.protocol.fold, result.model
    return {
        (shots,): (model.training, model.trained_for),
        (shots, fold, model.train_seed): model.weights_hash,
        (shots, fold, model.train_seed, result.protocol.seed): result.identity,
    }


def _same_source(first: _Use, second: _Use) -> bool:
    """Returns whether two paths differ only in numbers that give each result's fold, K or training seed."""
    located = first.invocation.location and second.invocation.location
    (words, numbers), (other_words, other_numbers) = (
        _read_path(invocation.location if located else invocation.source, result)
        for result, invocation in (first, second)
    )
    return words == other_words and all(own & other for own, other in zip(numbers, other_numbers, strict=True))


def _read_path(path: str, result: Result) -> tuple[list[str], list[set[str]]]:
    """Returns the text around a path's numbers, and what each number may stand for: itself, `fold`, `shots` and so on.

    In `run1/fold1.pth` on fold 1, the first 1 is only itself, and the second may also be the fold.
    """
    path = posixpath.normpath(path.replace("\\", "/").replace("{method}", result.model.method))
    parts = NUMBER.split(NAMED_BY_TRAINING.sub("*", path))
    words, numbers = parts[::2], [part.replace("{fold}", str(result.protocol.fold)) for part in parts[1::2]]
    roles = [_role(*parts[index - 1 : index + 2]) for index in range(1, len(parts), 2)]
    values = {"fold": result.protocol.fold, "shots": result.protocol.shots}
    # A number with no telling word may be what no other number claims, but one folder of masks holds every fold and K.
    unclaimed = set() if result.model.origin == "outside" else values.keys() - set(roles)
    if result.model.origin == "checkpoint":
        values["train_seed"] = result.model.train_seed
    meanings = []
    for number, role in zip(numbers, roles, strict=True):
        matches = {name for name in ({role} if role else unclaimed) if values.get(name) == int(number)}
        counted_from_1 = role == "fold" and int(number) == result.protocol.fold + 1
        meanings.append({number, "fold + 1"} if counted_from_1 else {number, *matches})
    return words, meanings


def _role(before: str, number: str, after: str) -> str:
    """Returns what the words around a number say that it counts, or nothing if they do not say."""
    if number == "{fold}":
        return "fold"
    role = next((role for role, word in WORD_BEFORE.items() if word.search(before.lower())), "")
    if role != "fold" and re.match(r"[\W_]?shot", after.lower()):
        return "shots"
    # In `1shot_0`, the word belongs to the number before it.
    return "" if role == "shots" and re.fullmatch(r"[\W_]?shots?[\W_]", before.lower()) else role
