"""Which mask value or colour is which class, in a user's data set."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from protocols.benchmark import number_classes
from protocols.console import in_threads
from protocols.images import Colours, Value, mask_values
from registry import IGNORE, UserError
from registry.storage import Memo, stamp

BACKGROUND = ("background", "_background_", "__background__", "bg")
VOID = ("ignore", "void")
MAX_COLOURS = 254


class Legend(NamedTuple):
    """The arguments of a `MappedSplit`: each id's name, what each colour stands for, and each value's id."""

    classes: Mapping[int, str]
    colours: Colours
    ids: Mapping[int, int]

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
        first = 0 if classes and classes[0].lower() in BACKGROUND else 1
        return Legend.of([(name, value) for value, name in enumerate(classes, first)])
    by_value = all(key.isdecimal() and isinstance(name, str) for key, name in classes.items())
    pairs = [(str(name), key) for key, name in classes.items()] if by_value else list(classes.items())
    return Legend.of([(name, _value(name, value)) for name, value in pairs])


def derived(masks: Iterable[Path]) -> Legend:
    """From what the masks hold. Where that is only 0 and 255, the latter is a class."""
    files = sorted(masks)
    memo = Memo("legends", [[str(file.resolve()), stamp(file)] for file in files])
    if (found := memo.get()) is None:
        seen: set[Value] = set()
        for file, values in in_threads("Looking for classes", files, mask_values):
            seen.update(values)
            if sum(not isinstance(value, int) for value in seen) > MAX_COLOURS or _smoothed(values):
                raise UserError(
                    f"{file} has so many shades that it must be smoothed or lossy. Save the masks as plain PNG, or "
                    "name the classes."
                )
        memo.put(found := sorted(seen - {0}, key=lambda value: (value,) if isinstance(value, int) else (2**16, *value)))
    values = [value if isinstance(value, int) else tuple(value) for value in found]
    only_white = values == [IGNORE] or not all(isinstance(value, int) for value in values)
    return Legend.of([(f"class {value}", value) for value in values if value != IGNORE or only_white])


def _smoothed(values: Sequence[Value]) -> bool:
    """Whether a mask has the near-white greys that resizing or JPEG leaves beside white."""
    return {IGNORE, IGNORE - 1, IGNORE - 2} <= set(values)


def _value(name: str, text: str | Sequence[str]) -> Value:
    written = text if isinstance(text, str) else ",".join(text)
    if re.fullmatch(r"#[0-9a-fA-F]{6}", written):
        numbers = list(bytes.fromhex(written[1:]))
    else:
        numbers = [int(part) if part.strip().isdecimal() else -1 for part in written.strip("()").split(",")]
    if len(numbers) == 1 and 0 <= numbers[0] < 2**16:
        return numbers[0]
    if len(numbers) == 3 and all(0 <= number < 256 for number in numbers):
        return numbers[0] if len(set(numbers)) == 1 else (numbers[0], numbers[1], numbers[2])
    raise UserError(
        f"The class '{name}' has the value '{written}'. Give an id, [red, green, blue] or '#rrggbb' in quotes."
    )
