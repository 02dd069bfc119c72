"""Looks at a folder of labelled images, writes a YAML protocol for it, and shows what it read."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from protocols.arguments import new_parser, run_command
from protocols.check import check
from registry import UserError
from registry.storage import write_text

HINTS = """
# size: 512               # the side that images are resized to (256)
# rules: {min_area: 256}  # the pixels of a class that an image needs to count for it (2048)
# folds: 2                # or a list of each fold's classes (3)
"""


def init(folder: str | Path, out: str | Path | None = None) -> Path:
    """Writes a protocol for the folder, and returns its file. No file with other content is replaced.

    Args:
        folder: Images with masks or shapes, in any layout that is known.
        out: The YAML file. By default it has the folder's name, and lies in the working folder.
    """
    from protocols.benchmarks.custom.discovery import describe

    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the one that holds the images and labels, unpacked.")
    file = Path(out or f"{folder.resolve().name or 'data'}.yaml").expanduser()
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{file} is not named as a protocol must be. End --out with .yaml.")
    first, *others = describe(folder)
    here, there = file.parent.resolve(), folder.resolve()
    root = os.path.relpath(there, here) if there.is_relative_to(here.parent) else there
    text = _yaml({"root": Path(root).as_posix()} | first)
    for keys in others[:5]:
        text += "\n# The folder can also be read with these lines:\n"
        text += "".join(f"# {line}\n" for line in _yaml(keys).splitlines())
    if file.exists() and file.read_bytes() != (text + HINTS).encode():
        raise UserError(f"{file} exists, and would be lost. Give another file as --out, or remove it.")
    write_text(file, text + HINTS)
    return file


def _yaml(keys: dict[str, Any]) -> str:
    return yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=1000)


def _command(**arguments: Any) -> None:
    file = init(**arguments)
    print(f"Wrote {file}:\n\n{file.read_text('utf-8').removesuffix(HINTS)}", flush=True)
    protocol = f"--protocol {shlex.quote(str(file))}"
    again = f"After a change, `fssbench check {protocol}` reads the data again."
    try:
        checked = check(str(file))
    except UserError as error:
        raise UserError(f"{error}\n{again}") from None
    print(checked.report)
    if checked.error:
        raise UserError(f"{checked.error}\n{again}")
    if checked.refusal:
        print(f"\nBefore a run: {checked.refusal}\n{again}")
    else:
        print(f"\nNext: fssbench run --method dino {protocol}")


def main(argv: Sequence[str] | None = None, prog: str = "fssbench init") -> int:
    """Runs the command with these arguments, and returns its exit status."""
    parser = new_parser(prog, __doc__)
    parser.add_argument("folder", metavar="FOLDER", help="images with masks, or an annotation tool's export")
    parser.add_argument("--out", metavar="FILE", help="the YAML file to write (default: the folder's name, here)")
    return run_command(parser, argv, _command)
