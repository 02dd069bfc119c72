"""A user's data set as the target of another benchmark's models."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from protocols.benchmark import Benchmark, Part
from protocols.benchmarks.class_names import same_classes
from protocols.benchmarks.custom.benchmark import CustomBenchmark
from protocols.benchmarks.pascal import WholePascal
from protocols.data.layout import plain_name
from protocols.data.splits import Split
from protocols.runtime.console import log_once
from registry import BENCHMARKS, UserError
from registry.errors import unknown
from registry.storage import digest

OTHERS, NONE = "*", "none"


class Transfer(Benchmark):
    """The benchmark of a YAML file with a `source`. Each of the source's folds tests what it did not train on.

    Args:
        target: The file's own data set.
        data: The folder in which a source that is a YAML file looks for its images.
    """

    source: Benchmark
    folds = ((),)

    def __init__(self, target: CustomBenchmark, data: Path) -> None:
        self.target, description = target, target.description
        try:
            self.source = source = _source(target, data)
            self.counterparts = _counterparts(target.classes, source, description.same_as)
        except UserError as error:
            raise UserError(f"{target.file}: {error}") from None
        if "test_share" not in description.model_fields_set:  # nothing trains on its images
            target.description = description.model_copy(update={"test_share": 1.0})
        self.file, self.name, self.title = target.file, target.name, f"{source.title} to {target.title}"
        self.classes, self.rules, self.episodes = target.classes, target.rules, target.episodes
        self.definition = digest([target.definition, source.name, source.definition, [*self.counterparts.items()]])
        pairs = [
            f"{self.classes[label]} is {' and '.join(source.classes[other] for other in others) or 'new'}"
            for label, others in self.counterparts.items()
        ]
        more = f"; and {len(pairs) - 30} more" if pairs[30:] else ""
        log_once(f"The classes of {self.name} in {source.name}: {'; '.join(pairs[:30])}{more}.")

    def split(self, data: Path, part: Part) -> Split:
        return self.target.with_rules(self.rules).split(data, part)

    def scenes(self, names: Collection[str]) -> Mapping[str, str]:
        return self.target.scenes(names)

    def tested(self, novel: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(label for label, others in self.counterparts.items() if {*others} <= {*novel})


def _source(target: CustomBenchmark, data: Path) -> Benchmark:
    description = target.description
    if not (name := description.source):
        raise UserError("'same_as' names the classes of a source. Add 'source', or remove 'same_as'.")
    if description.folds or description.size:
        raise UserError("The source decides 'folds' and 'size'. Remove them; --set size=N trains at another size.")
    if fixed := sorted(description.rules.keys() & {"folds", *target.rules.TRAINING_ONLY}):
        raise UserError(f"'rules' are those of the test. Give the source's as --set protocol.{fixed[0]}=….")
    source: Benchmark
    if name.lower().endswith((".yaml", ".yml")):
        source = custom = CustomBenchmark(target.file.parent / Path(plain_name(name)).expanduser(), data)
        has_source = bool(custom.description.source)
    elif name in (names := [*BENCHMARKS.entries, WholePascal.name]):
        source = WholePascal() if name == WholePascal.name else BENCHMARKS.get(name)()
        source.name, has_source = name, bool(source.source)
    else:
        raise unknown("source", name, names)
    if has_source:
        raise UserError(f"'{name}' trains no model of its own. Give its source, such as isaid, coco or pascal-all.")
    return source


def _counterparts(
    classes: Mapping[int, str], source: Benchmark, declared: Mapping[str, str | tuple[str, ...]]
) -> dict[int, tuple[int, ...]]:
    """Returns the source's ids for each class. One that is neither declared nor matched by name is an error."""
    ids = {name: label for label, name in source.classes.items()}

    def declared_ids(name: str) -> tuple[int, ...]:
        others = [value] if isinstance(value := declared[name], str) else value
        for other in others:
            if other not in (*ids, NONE):
                raise unknown(f"{source.name} class", other, [*ids, NONE])
        return tuple(sorted({ids[other] for other in others if other in ids}))

    if strays := [name for name in declared if name not in (*classes.values(), OTHERS)]:
        raise unknown("class in 'same_as':", strays[0], classes.values())
    found = {
        label: declared_ids(name) if name in declared else same_classes(name, source.classes)
        for label, name in classes.items()
    }
    unclear = [label for label, name in classes.items() if not found[label] and name not in declared]
    if unclear and OTHERS not in declared:
        lines = "".join(f"\n  {json.dumps(classes[label], ensure_ascii=False)}: {NONE}" for label in unclear[:30])
        raise UserError(
            f"{source.name} may have trained on {len(unclear)} of these classes under other names. It has: "
            f"{', '.join(ids)}. Add these lines, and replace '{NONE}' wherever a class is the same as some of those, "
            f"or overlaps them, as in car: [small vehicle, large vehicle].\nsame_as:{lines}"
        )
    return found | {label: declared_ids(OTHERS) for label in unclear}
