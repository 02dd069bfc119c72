"""Decides what a user's masks mean: as declared, else by the one plain reading. It lists them if there are several."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from protocols.benchmark import number_classes
from protocols.benchmarks.custom.mask_stats import MaskStats
from protocols.data.label_map import LabelMap
from protocols.data.masks import CLEAR, parse_value, spell_value
from protocols.runtime.console import log_once
from registry import IGNORE, UserError

BACKGROUND, VOID = "background", "ignore"
ROLES = dict.fromkeys((BACKGROUND, "bg", "unlabeled", "unlabelled"), BACKGROUND) | {VOID: VOID, "void": VOID}
VOC_VOID = -0xE0E0C0
Meaning = dict[int, str]
"""The name of each mask value: a class's, `background` or `ignore`."""
Declared = Sequence[str] | Mapping[str, str | Sequence[str]]
"""The `classes` of a YAML file."""


def decide(masks: Sequence[Path], classes: Declared, *, exact: bool = False) -> tuple[dict[int, str], LabelMap]:
    """Returns the name of each class id and the masks' label map, or stops and shows the YAML of each reading.

    If the ids are declared to be `exact`, thin bands of them are not taken for the traces of interpolation.
    """
    declared = declared_meaning(classes)
    by_order = not isinstance(classes, Mapping)
    ids = [*declared, IGNORE] if by_order and len(class_names(declared)) == 1 else declared
    black = declared.get(0, BACKGROUND) != BACKGROUND
    stats = MaskStats.of(masks, () if by_order else declared, ids, black)
    if stats.means["merged"] and min(stats.values, default=0) < 0:
        raise UserError(
            "Some masks have a band for each object, but those with three or four bands are marked as colours. Save "
            "them all with PHOTOMETRIC=MINISBLACK, or as one band of class ids."
        )
    if not exact and stats.interpolated(declared=not by_order):
        raise UserError(
            "The masks' edges are lined with the ids in between, as resizing with interpolation leaves them. Resize "
            "them by nearest neighbour. If every pixel does hold its class's id, add 'exact_ids: true'."
        )
    options = _listed(stats, declared) if by_order and declared else [declared] if declared else guesses(stats)
    first, *others = dict.fromkeys(_yaml(full) for option in options for full in completed(stats, option))
    if others:
        raise UserError(
            "\n  ".join(["The masks can be read in several ways. Put the right line in the file:", first, *others])
        )
    if not declared and stats.means["shaded"] and len(class_names(options[0])) > 1:
        raise UserError(
            "The masks have shades, as from JPEG or resizing, in which a small class can hide. Put this line in the "
            f"file, with any class that it lacks:\n  {first}"
        )
    if not declared:
        log_once(f"No classes are declared, so the masks are read as {first}")
    return label_map(completed(stats, options[0])[0], stats.indexed)


def declared_meaning(classes: Declared) -> Meaning:
    """Reads names in id order, `name: value` or `name: colour` lines, or `value: name` lines."""
    if not isinstance(classes, Mapping):
        if twice := [name for name in classes if classes.count(name) > 1]:
            raise UserError(f"The classes name '{twice[0]}' twice. Give each a name of its own.")
        names = [_role(name) for name in classes]
        names = names[1:] if [*classes[:1], *names[1:2]] == ["__ignore__", BACKGROUND] else names  # LabelMe's -1
        return dict(enumerate(names, 0 if names and names[0] in ROLES else 1))
    by_value = all(parse_value(key) is not None and isinstance(name, str) for key, name in classes.items())
    meaning: Meaning = {}
    for name, text in [(str(name), key) for key, name in classes.items()] if by_value else classes.items():
        if (value := parse_value(text)) is None:
            raise UserError(
                f"The class '{name}' has the value '{text}'. Give an id, [red, green, blue] or '#rrggbb' in quotes."
            )
        if value in meaning:
            raise UserError(f"The classes give {spell_value(value)} two meanings. Give each value to one class.")
        meaning[value] = _role(name)
    return meaning


def guesses(stats: MaskStats, *, one_class: bool = False) -> list[Meaning]:
    """Returns each plausible reading of masks about which nothing is declared, or only that they hold `one_class`."""
    values = sorted(stats.values, key=lambda value: (value < 0, abs(value)))
    labels = {*values} - {0, IGNORE, VOC_VOID}
    are_ids = min(labels, default=-1) > 0 and max(labels) <= 20 + 4 * len(labels)

    def reading(background: int = 0, void: int | None = None) -> Meaning:
        binary = (not labels or {*values} <= {0, 1}) and stats.nodata.keys() <= {0} and len(values) < 3
        names = {value: "foreground" if binary else f"class {_title(value)}" for value in values if value != void}
        return names | {background: BACKGROUND} if background in values else names

    if len(values) > 1 and stats.means["white"] > 0.5 and not (are_ids and 0 in values):
        return [reading(max(values)), reading()]
    if len(values) > 1 and not (are_ids or 0 in values):
        return [reading(stats.values.most_common(1)[0][0]), reading()]
    if len(values) == 2 and 0 in values and stats.means["black"] < 0.1:
        return [reading(), reading(values[1])]
    if stats.means["faint"] > 0.2 and not (labels or one_class):
        raise UserError(
            "The masks have shades, and marks that are too thin to show their true value. Name that value or colour, "
            "as in classes: {crack: 255} in a YAML file, or --label 255."
        )
    if stats.means["black paint"] and len(values) > 1:
        return [reading(), reading(CLEAR)]
    if void := next((value for value in (IGNORE, VOC_VOID) if labels and value in values), None):
        return [reading(void=void)] if are_ids else [reading(), reading() | {void: VOID}]
    return [reading()]


def completed(stats: MaskStats, meaning: Meaning) -> list[Meaning]:
    """Returns the meaning with each plausible role for an undeclared 0, 255 and no-data: background or ignored."""
    meaning = dict.fromkeys(stats.values.keys() & {0, CLEAR} - meaning.keys(), BACKGROUND) | meaning
    names, options = class_names(meaning), [meaning]
    grounded = any(meaning.get(value) == BACKGROUND for value in stats.values)
    labelled = sum(stats.values[value] for value, name in meaning.items() if name in names)
    no_outline = stats.means["255 alone"] > 0 or stats.values[IGNORE] > 10 * labelled
    for value in sorted({*stats.nodata, *stats.values.keys() & {IGNORE}} - meaning.keys()):
        roles = [VOID] if grounded or len(names) > 1 else [BACKGROUND]  # or every pixel would be the target
        mostly = stats.means["white"] > 0.5 if value in stats.values else stats.nodata[value] > stats.values.total()
        if roles == [VOID] and mostly and (value in stats.values or not grounded):
            roles.append(BACKGROUND)
        elif roles == [VOID] and value in stats.values and no_outline:
            roles += [f"class {value}", *names[: len(names) == 1]]
        options = [option | {value: role} for option in options for role in roles]
    return options


def class_names(meaning: Meaning) -> list[str]:
    """Returns the names that are classes, in order."""
    return [name for name in dict.fromkeys(meaning.values()) if name not in ROLES]


def label_map(meaning: Meaning, indexed: bool | None = None) -> tuple[dict[int, str], LabelMap]:
    """Numbers the classes in order. Returns the name of each id, and the id of each value."""
    classes = number_classes(class_names(meaning))
    ids = {name: label for label, name in classes.items()} | {BACKGROUND: 0, VOID: IGNORE}
    return classes, LabelMap({value: ids[name] for value, name in meaning.items()}, indexed)


def _listed(stats: MaskStats, listed: Meaning) -> list[Meaning]:
    """Returns the readings of names in id order. They are plain if the last name's id is in the masks."""
    names, marks = class_names(listed), sorted(stats.values.keys() - {0}, key=abs)
    if max(listed) in stats.values or (0 in listed and listed.keys() & marks):
        return [listed]
    if len(names) == len(marks) == 1 or (len(names) == 1 and len(stats.values) == 2):  # black and white, or the like
        options = [option for option in guesses(stats, one_class=True) if len(class_names(option)) == 1]
        options = [{value: names[0] if name not in ROLES else name for value, name in read.items()} for read in options]
        return [option for option in options if 0 not in listed or option.get(0) != names[0]] or [listed]
    from_zero = {value - 1: name for value, name in listed.items()}
    return [
        listed,
        *[from_zero] * (0 not in listed),
        *[dict(zip(marks, names, strict=False))] * (len(marks) == len(names)),
    ]


def _role(name: str) -> str:
    return ROLES.get(name.strip("_").lower(), name)


def _title(value: int) -> str:
    return str(value) if value >= 0 else f"({spell_value(value).replace(',', ', ')})"


def _yaml(meaning: Meaning) -> str:
    def entry(value: int, name: str) -> str:
        text = name if re.fullmatch(r"\w[\w ]*", name) else json.dumps(name, ensure_ascii=False)
        return f"{value}: {text}" if value >= 0 else f"'#{-value:06x}': {text}"

    return f"classes: {{{', '.join(entry(*item) for item in meaning.items())}}}"
