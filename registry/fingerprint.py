"""What a method's code is, so that an edit never returns an old score."""

import ast
import importlib.util
import inspect
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from registry.errors import UserError
from registry.storage import digest

HARNESS = ("registry", "protocols", "reports")
LIBRARIES = tuple({Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")})


@dataclass(frozen=True)
class Fingerprint:
    """The code behind a class.

    Attributes:
        code: A digest that comments, docstrings and layout do not move.
        sources: The digest of each source file's bytes, by path.
    """

    code: str
    sources: dict[str, str]


def unchanged(sources: dict[str, str]) -> bool:
    """Whether each file still has the digest of its bytes that `sources` gives."""
    return all(Path(file).is_file() and digest(Path(file).read_bytes()) == known for file, known in sources.items())


def check_imported(cls: type, code: str | None = None) -> Fingerprint:
    """The class's fingerprint, provided that the imported code is the given `code`, or else what is on disk now."""
    imported = fingerprint(cls)
    if not (imported.code == code if code else unchanged(imported.sources)):
        raise UserError(f"The code of {cls.__name__} has changed since Python imported it. Start Python again.")
    return imported


@cache
def fingerprint(cls: type) -> Fingerprint:
    """Covers the class's module and all that it imports, directly or not, apart from libraries and the harness.

    A method's is taken as it registers, and each file is read once in a process, so it describes the code that runs.
    """
    module = inspect.getmodule(cls)
    if module is None or not Path(getattr(module, "__file__", None) or "").is_file():
        raise UserError(f"{cls.__name__} has no source file to identify its results by. Define it in a .py file.")
    own = {"methods", cls.__module__.partition(".")[0]}
    pending = [(Path(str(module.__file__)), module.__package__ or "")]
    sources: dict[str, str] = {}
    programs = []
    while pending:
        file, package = pending.pop()
        if str(file) in sources:
            continue
        sources[str(file)], program, imports = _read(file, package)
        programs.append(program)
        pending += [found for name in imports if (found := _locate(name, own))]
    return Fingerprint(digest(sorted(programs)), sources)


@cache
def _read(file: Path, package: str) -> tuple[str, str, list[str]]:
    """The digests of a file's bytes and of its program, and what it imports."""
    source = file.read_bytes()
    tree = ast.parse(source)
    return digest(source), digest(_program(tree)), list(_imports(tree, package))


def _program(node: object) -> object:
    """A syntax tree as JSON, without docstrings, and without the empty fields in which Python's versions differ."""
    if isinstance(node, list):
        return [_program(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.AST):
        fields = {name: _program(value) for name, value in ast.iter_fields(node) if value is not None}
        return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The absolute names in import statements; those after `from … import` may or may not be modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _locate(name: str, own: set[str]) -> tuple[Path, str] | None:
    """The source and the package of a module that counts as the method's."""
    top = name.partition(".")[0]
    try:
        if top in HARNESS or (top not in own and _is_library(top)):
            return None
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    return Path(str(spec.origin)), spec.parent or ""


def _is_library(top: str) -> bool:
    spec = importlib.util.find_spec(top)
    if spec is None:
        return True
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()
    beside = place.parents[1] if place.stem == "__init__" else place.parent
    installed = {"site-packages", "dist-packages"} & set(place.parts) or any(beside.glob("*.dist-info"))
    return bool(installed) or any(map(place.is_relative_to, LIBRARIES))
