"""Reads the YAML files that users write."""

from pathlib import Path
from typing import Any, TypeVar

import yaml

from registry.errors import UserError
from registry.records import Record

MAX_BYTES = 2**20
Kind = TypeVar("Kind", bound=Record)


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so that `no` and `007` stay names, and refuses a key that is given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def read_record(kind: type[Kind], file: Path) -> Kind:
    """Returns the record of class `kind` that a YAML file describes. Empty values take their defaults."""
    values = read_mapping(file)
    try:
        return kind.parse({key: value for key, value in values.items() if value not in ("", "~")})
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def read_mapping(file: Path) -> dict[str, Any]:
    """Returns a YAML file's keys and values. Every value is text, or a list or mapping of text."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path.")
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is larger than 1 MiB, which is the limit for YAML. Check that it is the right file.")
    try:
        values = yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{file}{line}: {error.problem}. Correct it: indent with spaces, and put paths in single quotes or none."
        ) from None
    except RecursionError:
        raise UserError(f"{file} nests its lists or keys too deeply. Check that it is the right file.") from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} holds no 'key: value' lines. Write one on each line, with a space after the colon.")
    return values
