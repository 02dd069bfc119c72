"""The files in which annotation tools list their classes."""

import csv
from pathlib import Path

from protocols.data.layout import read_lines
from protocols.data.masks import parse_value
from registry import UserError

NAMES = ("_classes.csv", "labelmap.txt", "class_names.txt")
"""What Roboflow, CVAT and LabelMe call the class files of their masks."""
SUFFIXES = (".csv", ".txt", ".names")


def read_classes(file: Path) -> tuple[str, ...] | dict[str, str]:
    """Returns the classes as a YAML file would declare them: names in order, or the name of each value or colour."""
    lines = [(number, line) for number, line in read_lines(file) if line.strip(",")]
    if not lines:
        raise UserError(f"{file} lists no classes. Write one on each line.")
    if file.suffix.lower() == ".csv":
        rows = (next(csv.reader([line[:9999]], skipinitialspace=True)) for _, line in lines)
        pairs = [(row[0], "".join(row[1:2])) for row in rows]
        start, form = int(not pairs[0][0].strip().isdecimal()), "a pixel value, a comma and a name"
    elif ":" in lines[0][1]:
        pairs = [(parts[1] if parts[1:] else "", parts[0]) for parts in (line.rsplit(":", 3) for _, line in lines)]
        start, form = 0, "name:red,green,blue::"
    else:
        return tuple(line for _, line in lines)
    classes: dict[str, str] = {}
    for (number, _), (value, name) in zip(lines[start:], pairs[start:], strict=True):
        if parse_value(value) is None or not name.strip() or value.strip() in classes:
            raise UserError(f"{file}, line {number}, gives no class a value of its own. Write {form}.")
        classes[value.strip()] = name.strip()
    if not classes:
        raise UserError(f"{file} lists no classes. Write {form} on each line.")
    return classes
