"""Finds a protocol by its name, and divides its classes into folds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from protocols.benchmark import Benchmark
from protocols.episodes.fold import Fold
from protocols.episodes.protocol_data import ProtocolData
from registry import BENCHMARKS, UserError
from registry.errors import nearest

MAX_SHOTS = 100
NAME = re.compile(r"(.+?)(?:-([1-9][0-9]{0,8})shot)?(-absent)?(?:-(bbox|scribble))?(-absent)?", re.DOTALL)
FILE_SUFFIXES = (".yaml", ".yml", ".py")


class Protocol(ProtocolData):
    """A protocol, looked up by its name, that builds its folds.

    Args:
        name: `<benchmark>-<K>shot[-bbox|-scribble][-absent]`. The benchmark may be a user's file, which needs no K.
        data: The data set's folder, or a folder that holds data sets by name.
        overrides: Rules that differ from the benchmark's.
        validate: Whether to test on held-out base classes, on training images, and never open the test split.
        test_overrides: Rules that differ for the test alone.
    """

    def __init__(
        self,
        name: str,
        data: Path,
        overrides: Mapping[str, Any],
        *,
        validate: bool = False,
        test_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        benchmark, shots, supports, absent = _parse_name(name, data)
        super().__init__(benchmark, shots, supports, data, overrides, test_overrides or {}, validate, absent=absent)

    def fold(self, number: int) -> Fold:
        """Returns the fold with this index, counting from 0."""
        if number not in range(count := len(self.source.folds)):
            raise UserError(f"{self.name} has no fold {number}. Give --folds from 0 to {count - 1}.")
        novel = self.source.folds[number]
        base = tuple(label for label in sorted(self.source.classes) if label not in novel)
        if not self.validate:
            tested = self.benchmark.tested(novel) if self.benchmark.source else novel
            if not tested:
                usable = [str(index) for index, fold in enumerate(self.source.folds) if self.benchmark.tested(fold)]
                remedy = f"Give --folds {' '.join(usable)}" if usable else "Choose another source"
                raise UserError(f"Fold {number} of {self.source.name} trains on every class of {self.name}. {remedy}.")
            return Fold(self, number, novel=novel, base=base, held_out=(), tested=tested)
        held_out = base[self.rules.holdout :: 3]
        return Fold(self, number, novel, tuple(sorted({*base} - {*held_out})), held_out, tested=held_out)


def split_name(name: str) -> tuple[str, str, str, bool]:
    """Returns a protocol's benchmark, K and weak supports, each empty if not given, and whether it has `-absent`."""
    base, shots, before, supports, after = match.groups("") if (match := NAME.fullmatch(name)) else [""] * 5
    return base, shots, supports, bool(before or after)


def _parse_name(name: str, data: Path) -> tuple[Benchmark, int, str, bool]:
    base, shots, supports, absent = split_name(name)
    if shots and int(shots) > MAX_SHOTS:
        raise UserError(f"'{name}' has more than {MAX_SHOTS} shots, which is the limit. Use fewer.")
    if base.lower().endswith(FILE_SUFFIXES):
        from protocols.benchmarks.custom.benchmark import CustomBenchmark
        from protocols.benchmarks.transfer import Transfer

        custom = CustomBenchmark(Path(base).expanduser(), data)
        tested = Transfer(custom, data) if custom.description.source or custom.description.same_as else custom
        return tested, int(shots or custom.description.shots), supports or custom.description.supports, absent
    if not shots or base not in BENCHMARKS.entries:
        count = (re.findall(r"[1-9][0-9]*(?=.?shot|$)", name) or ["1"])[-1]
        suffixes = [weak + ending for weak in ("", "-bbox", "-scribble") for ending in ("", "-absent")]
        names = (f"{known}-{count}shot{suffix}" for known in BENCHMARKS.entries for suffix in suffixes)
        raise UserError(
            f"Unknown protocol '{name}'.{nearest(name, names)} Give a YAML file, or write <benchmark>-<K>shot with K "
            f"from 1, then -bbox or -scribble, and -absent, if you like. "
            f"The benchmarks are: {', '.join(BENCHMARKS.entries)}."
        )
    benchmark = BENCHMARKS.get(base)()
    benchmark.name = base
    return benchmark, int(shots), supports or "dense", absent
