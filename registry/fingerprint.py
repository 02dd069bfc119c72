"""Identifies a network's code, so that an edit that changes its scores never returns an old one.

A built-in network is known by its `version`. A plug-in is known by its own files, by the files that it loads, and by
the versions of what it imports from `methods`.

Release 0.2 used digests of the source for both. `version_1.json` keeps those digests, and version 1 still goes by
them, so that the checkpoints and results of 0.2 keep their identities.
"""

import ast
import importlib.util
import inspect
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from registry.errors import UserError
from registry.opened_files import PACKAGES, ROOT, is_installed, is_ours
from registry.storage import digest, file_digest

OPENED_ON_IMPORT: dict[str, set[Path]] = {}
"""The files that each plug-in's module read while the registry imported it."""


@dataclass(frozen=True)
class Fingerprint:
    """The code behind a class.

    Attributes:
        code: Identifies it. Comments, docstrings and layout do not change it.
        sources: The digest of the bytes of each file that it depends on, by path.
    """

    code: str
    sources: dict[str, str]


class Source(NamedTuple):
    """A Python file: the digests of its bytes and of its program, and its imports, strings and declared versions."""

    content: str
    program: str
    imports: list[str]
    strings: set[str]
    versions: list[int]


def is_built_in(cls: type) -> bool:
    """Returns whether the class lies in `methods` and declares its own version."""
    return cls.__module__.startswith("methods.") and "version" in vars(cls)


def unchanged(sources: dict[str, str]) -> bool:
    """Returns whether each file still has the digest that `sources` gives."""
    return all(Path(file).is_file() and content_digest(Path(file)) == known for file, known in sources.items())


def content_digest(file: Path) -> str:
    """Returns the digest of a file's bytes. That of a large file is kept in the cache folder."""
    return file_digest(file) if file.stat().st_size > 2**20 else digest(file.read_bytes())


def check_imported(cls: type, code: str | None = None) -> Fingerprint:
    """Returns the class's fingerprint, provided that what was imported is that `code`, or else what is on disk now."""
    imported = fingerprint(cls)
    if not (imported.code == code if code else unchanged(imported.sources)):
        raise UserError(f"The code of {cls.__name__} has changed since Python imported it. Start Python again.")
    return imported


@cache
def fingerprint(cls: type) -> Fingerprint:
    """Identifies a class as it was imported. Each source is read once in a process, so this is the code that runs."""
    return fingerprint_with(cls, ())


def fingerprint_with(cls: type, loaded: Collection[Path]) -> Fingerprint:
    """Identifies a class together with the present content of the files that it reads as it is built and run."""
    if is_built_in(cls):
        version = vars(cls)["version"]
        code = _version_1()["networks"].get(cls.__name__) if version == 1 else None
        return Fingerprint(code or f"v{version}", {})
    sources, ours = own_sources(cls, [file for file in loaded if file.suffix == ".py"])
    read = {*OPENED_ON_IMPORT.get(cls.__module__.partition(".")[0], ()), *loaded}
    read |= {weights for file in read if file.name == "config.json" for weights in file.parent.glob("*.safetensors")}
    data = {file: content_digest(file) for file in sorted(read) if file.suffix != ".py" and _is_own(file, cls)}
    parts = [*(source.program for source in sources.values()), *_versions(ours)]
    files = {file: source.content for file, source in sources.items()} | data
    return Fingerprint(
        digest([*sorted(parts), *data.values()]), {str(file): content for file, content in files.items()}
    )


def own_sources(cls: type, more: Iterable[Path] = ()) -> tuple[dict[Path, Source], set[str]]:
    """Returns the plug-in's Python files, and the names of the built-in modules that they import."""
    module = inspect.getmodule(cls)
    if module is None or not Path(getattr(module, "__file__", None) or "").is_file():
        raise UserError(f"{cls.__name__} has no source file to identify its results by. Define it in a .py file.")
    package, sources, ours = cls.__module__.partition(".")[0], dict[Path, Source](), set[str]()
    pending = [(Path(str(module.__file__)).resolve(), module.__package__ or ""), *_parents(module.__name__)]
    dynamic = sorted({*more, *(file for file in OPENED_ON_IMPORT.get(package, ()) if file.suffix == ".py")})
    pending[:0] = [(file, "") for file in dynamic if _is_own(file, cls) and _read(file, "").program != _EMPTY]
    while pending:
        file, parent = pending.pop()
        if file not in sources:
            sources[file] = _read(file, parent)
            for name in sources[file].imports:
                if _versioned_files(name) or name == "methods":
                    ours.add(name)
                elif located := _locate(name, {"methods", package}):
                    pending += [located, *_parents(name)]
    return sources, ours


def _is_own(file: Path, cls: type) -> bool:
    """Returns whether a file that was opened is neither a library's nor fssbench's."""
    home = Path(inspect.getfile(cls)).resolve().parents[max(0, cls.__module__.count(".") - 1)]
    return not is_ours(file) and (not is_installed(file) or ("." in cls.__module__ and file.is_relative_to(home)))


def _versions(modules: set[str]) -> list[str]:
    """Returns what stands for those built-in modules and all that they import: the digests of 0.2, and any raises."""
    released = _version_1()["modules"]
    old = _reachable(modules & released.keys(), lambda name: released[name][1:])
    now = _reachable(
        modules, lambda name: [each for file in _versioned_files(name) for each in _read(file, "").imports]
    )
    raised = {
        f"{file.relative_to(ROOT).as_posix()} {versions}"
        for name in now
        for file in _versioned_files(name)
        if max(versions := _read(file, "").versions, default=1) > 1
    }
    return [*(released[name][0] for name in old), *raised]


def _reachable(names: set[str], imports: Callable[[str], Iterable[str]]) -> set[str]:
    reached = set(names)
    while new := {imported for name in reached for imported in imports(name)} - reached:
        reached |= new
    return reached


@cache
def _versioned_files(module: str) -> list[Path]:
    """Returns the files of the module's method, or of the shared layers, if they declare a version; else none."""
    package, unit, *_ = [*module.split("."), ""]
    folder = ROOT / package
    files = [*folder.glob(f"{unit}.py"), *folder.glob(f"{unit}/*.py")] if package == "methods" and unit else []
    return files if any(_read(file, "").versions for file in files) else []


@cache
def _version_1() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("version_1.json").read_bytes())


@cache
def our_sources() -> dict[str, str]:
    """Returns the digest of each file of the built-in methods and the registry, as this process first saw it."""
    files = [*ROOT.glob("methods/**/[!.]*.py"), *ROOT.glob("registry/[!.]*.*")]
    return {str(file): content_digest(file) for file in files}


@cache
def _read(file: Path, package: str) -> Source:
    tree = ast.parse(content := file.read_bytes())
    strings, versions = set(), []
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)):
                strings.add(text)
            case ast.Assign([ast.Name("version" | "VERSION")], ast.Constant(int(version))):
                versions.append(version)
    return Source(digest(content), digest(_program(tree)), list(_imports(tree, package)), strings, versions)


def _program(node: object) -> object:
    """Returns a syntax tree as JSON, without docstrings or the empty fields in which Python's versions differ."""
    if isinstance(node, list):
        return [_program(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.AST):
        fields = {name: _program(value) for name, value in ast.iter_fields(node) if value is not None}
        return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yields the absolute names in import statements; those after `from … import` may or may not be modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _locate(name: str, own: set[str]) -> tuple[Path, str] | None:
    """Returns the source and the package of a module that counts as the plug-in's."""
    top = name.partition(".")[0]
    try:
        if top not in own and (top in PACKAGES or _is_library(top)):
            return None
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    return Path(str(spec.origin)).resolve(), spec.parent or ""


def _parents(name: str) -> list[tuple[Path, str]]:
    """Returns the `__init__.py` of each package that the module lies in, unless it does nothing."""
    packages = list(accumulate(name.split(".")[:-1], "{}.{}".format))
    located = (_locate(package, {packages[0]}) for package in packages if package != "methods")
    return [found for found in located if found and _read(*found).program != _EMPTY]


def _is_library(top: str) -> bool:
    spec = importlib.util.find_spec(top)
    if spec is None:
        return True
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), "")).resolve()
    beside = place.parents[1] if place.stem == "__init__" else place.parent
    return is_installed(place) or any(beside.glob("*.dist-info"))


_EMPTY = digest(_program(ast.parse("")))
