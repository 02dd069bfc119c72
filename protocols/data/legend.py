"""Which mask value or colour is which class, in a user's data set."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from protocols.benchmark import number_classes
from protocols.console import in_threads
from protocols.masks import Colours, Value, codes_of, decode, is_soft, value_of
from registry import IGNORE, UserError
from registry.storage import Memo, stamp

BACKGROUND = ("background", "_background_", "__background__", "bg", "unlabeled", "unlabelled")
VOID = ("ignore", "void")
MAX_COLOURS = 254


class Legend(NamedTuple):
    """The arguments of a `MappedSplit`: each id's name, what each colour stands for, and each value's id.

    If `binary`, there is one class, which lies wherever a mask is bright.
    """

    classes: Mapping[int, str]
    colours: Colours
    ids: Mapping[int, int]
    binary: bool = False

    @classmethod
    def of(cls, entries: Sequence[tuple[str, Value]]) -> "Legend":
        """From each name's values. Unless they are given another meaning, 0 is background and 255 is ignored."""
        values = [value for _, value in entries]
        if twice := [value for value in values if values.count(value) > 1]:
            raise UserError(f"The classes give {twice[0]} two meanings. Give each value to one class.")
        names = list(dict.fromkeys(name for name, _ in entries if name.lower() not in BACKGROUND + VOID))
        classes = number_classes(names)
        by_name = {name: label for label, name in classes.items()}
        ids = {value: by_name.get(name, IGNORE if name.lower() in VOID else 0) for name, value in entries}
        plain = {0: 0, IGNORE: IGNORE} | {value: label for value, label in ids.items() if isinstance(value, int)}
        greys = {value: (value, value, value) for value in plain if value <= IGNORE}
        painted = {value: label for value, label in ids.items() if not isinstance(value, int)}
        if not painted:
            return cls(classes, {grey: value for value, grey in greys.items()}, plain)
        if len(classes) > MAX_COLOURS:
            raise UserError(f"Colour masks can have at most {MAX_COLOURS} classes. Use masks of ids.")
        return cls(classes, {grey: plain[value] for value, grey in greys.items()} | painted, {})


def stated(classes: Sequence[str] | Mapping[str, str | Sequence[str]]) -> Legend:
    """From names in id order, from `name: value` or `name: colour` lines, or from `value: name` lines."""
    if not isinstance(classes, Mapping):
        if twice := [name for name in classes if classes.count(name) > 1]:
            raise UserError(f"The classes name '{twice[0]}' twice. Give each a name of its own.")
        first = 0 if classes and classes[0].lower() in BACKGROUND + VOID else 1
        return Legend.of([(name, value) for value, name in enumerate(classes, first)])
    by_value = all(key.isdecimal() and isinstance(name, str) for key, name in classes.items())
    pairs = [(str(name), key) for key, name in classes.items()] if by_value else list(classes.items())
    return Legend.of([(name, _value(name, value)) for name, value in pairs])


class Survey(NamedTuple):
    """What some masks hold besides 0, whether all are black and white, and one with soft edges if there is any."""

    values: list[Value]
    binary: bool
    soft: str

    @classmethod
    def of(cls, masks: Iterable[Path]) -> "Survey":
        """Reads the masks, unless none has changed. Palettes that agree count by index, and others by colour."""
        files = sorted(masks)
        memo = Memo("surveys", [[str(file.resolve()), stamp(file)] for file in files])
        if (kept := memo.get()) is None:
            found = dict(in_threads("Looking for classes", files, _contents))
            pairs = {pair for values in found.values() for pair in values or ()}
            agree = len(dict(pairs)) == len(pairs) and dict(pairs).get(0, 0) == 0
            values = {pair[0 if agree else 1] for pair in pairs} - {0}
            binary = all({shown for _, shown in each or ()} - {0} in (set(), {1}, {IGNORE}) for each in found.values())
            soft = next((str(file) for file, each in found.items() if each is None), "")
            memo.put(kept := [sorted(values, key=lambda value: (isinstance(value, tuple), value)), binary, soft])
        return cls([tuple(value) if isinstance(value, list) else value for value in kept[0]], *kept[1:])


def derived(survey: Survey) -> Legend:
    """From what the masks hold."""
    if survey.binary:
        return Legend({1: "foreground"}, {}, {}, binary=True)
    painted = not all(isinstance(value, int) for value in survey.values)
    if survey.soft or (painted and len(survey.values) > MAX_COLOURS):
        raise UserError(
            f"{survey.soft or 'A mask'} has so many shades that it must be smoothed or lossy. Save the masks as "
            "plain PNG, and resize them by nearest neighbour."
        )
    return Legend.of([(f"class {value}", value) for value in survey.values if value != IGNORE or painted])


def _contents(file: Path) -> list[tuple[Value, Value]] | None:
    """Each value that is stored, with what it is shown as; None for a black-and-white mask with soft edges."""
    mask = decode(file)
    if is_soft(mask.shown):
        return None
    stored = codes_of(mask.pixels)[1]
    return [
        (value, value if mask.palette is None else value_of(tuple(mask.palette[value].tolist()))) for value in stored
    ]


def _value(name: str, text: str | Sequence[str]) -> Value:
    written = text if isinstance(text, str) else ",".join(text)
    if re.fullmatch(r"#[0-9a-fA-F]{6}", written):
        numbers = list(bytes.fromhex(written[1:]))
    else:
        numbers = [int(part) if part.strip().isdecimal() else -1 for part in written.strip("()").split(",")]
    if len(numbers) == 1 and 0 <= numbers[0] < 2**16:
        return numbers[0]
    if len(numbers) == 3 and all(0 <= number < 256 for number in numbers):
        return value_of((numbers[0], numbers[1], numbers[2]))
    raise UserError(
        f"The class '{name}' has the value '{written}'. Give an id, [red, green, blue] or '#rrggbb' in quotes."
    )
