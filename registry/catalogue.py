"""The registries of methods and benchmarks by name.

Entries are found by reading source files, so listing them does not import torch, and a new file needs no
edit elsewhere. A module is imported when its entry is first asked for.
"""

import ast
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from registry.errors import UserError, unknown
from registry.fingerprint import OPENED_ON_IMPORT, ROOT, is_built_in, our_sources, own_sources
from registry.opened_files import watching
from registry.pretrained_loads import LOADED_ON_IMPORT, noting_loads

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Entry:
    """A registered name, and where its class is defined.

    Attributes:
        name: What users type.
        summary: The first line of the class's docstring.
        module: The module that registers it.
        file: The module's source file, where that is known without importing it.
    """

    name: str
    summary: str
    module: str
    file: Path | None = None


class Registry:
    """Methods or benchmarks by name: built-in ones, installed packages' entry points, and those in users' files."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self.package = package
        self._plugin_folders: set[Path] = set()
        self._classes: dict[str, type] = {}

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Every entry by name."""
        entries: dict[str, Entry] = {}
        for file in sorted(ROOT.joinpath(*self.package.split(".")).rglob("[!.]*.py")):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            for entry in self._scan_file(file, module):
                self._add(entries, entry)
        for entry_point in importlib.metadata.entry_points(group=f"fssbench.{self.kind}s"):
            self._add(entries, Entry(entry_point.name, f"Plug-in from {entry_point.module}.", entry_point.module))
        return entries

    def register(self, name: str) -> Callable[[Class], Class]:
        """Returns a class decorator. Write the name as a literal, so that it can be listed without an import."""

        def decorate(cls: Class) -> Class:
            self._add(self.entries, Entry(name, _first_line(cls.__doc__), cls.__module__))
            if name in self._classes:
                raise UserError(f"The {self.kind} '{name}' is registered twice in {cls.__module__}. Rename one.")
            if self.kind == "method":  # read its files now, so that a later edit is not mistaken for the running code
                our_sources()
                if not is_built_in(cls):
                    own_sources(cls)
            self._classes[name] = cls
            return cls

        return decorate

    def add_file(self, file: Path) -> list[str]:
        """Makes the entries of a user's Python file available, and returns their names."""
        if not file.is_file():
            raise UserError(f"There is no {self.kind} file {file}. Check the path.")
        file = file.resolve()
        entries = list(self._scan_file(file, f"fssbench_plugin_{file.stem.replace('.', '_')}"))
        if not entries:
            raise UserError(
                f'{file} registers no {self.kind}. Put @{self.kind.upper()}S.register("name") on its class.'
            )
        for entry in entries:
            if entry.name not in self.entries or self.entries[entry.name].file != file:
                self._add(self.entries, entry)
        return [entry.name for entry in entries]

    def entry(self, name: str) -> Entry:
        """Returns the entry with this name, without importing its module."""
        if name not in self.entries:
            raise unknown(self.kind, name, self.entries)
        return self.entries[name]

    def get(self, name: str) -> Any:
        """Returns the class with this name, importing its module on first use."""
        entry = self.entry(name)
        if name not in self._classes:
            try:
                with self._record_opened_files(entry.module):
                    self._import(entry)
            except ImportError as error:
                raise UserError(
                    f"The {self.kind} '{name}' cannot be imported: {error}. Install what it needs."
                ) from None
        if name not in self._classes:
            raise UserError(f"{entry.module} does not register '{name}'. Use the same name in both places.")
        return self._classes[name]

    @contextmanager
    def _record_opened_files(self, module: str) -> Iterator[None]:
        if module in sys.modules or module.startswith(f"{self.package}."):
            yield
            return
        with watching() as files, noting_loads() as loads:
            yield
        LOADED_ON_IMPORT[module] = loads
        OPENED_ON_IMPORT.setdefault(module.partition(".")[0], set()).update(files)

    def _import(self, entry: Entry) -> None:
        if entry.file is None or entry.module.startswith(f"{self.package}."):
            importlib.import_module(entry.module)
            return
        spec = importlib.util.spec_from_file_location(entry.module, entry.file)
        assert spec is not None
        assert spec.loader is not None
        folder = entry.file.parent
        for neighbour in folder.glob("*.py"):
            imported = Path(getattr(sys.modules.get(neighbour.stem), "__file__", None) or "")
            if imported.parent in self._plugin_folders - {folder}:
                raise UserError(f"Python would use {imported} in place of {neighbour}. Run one method at a time.")
        self._plugin_folders.add(folder)
        sys.modules[entry.module] = module = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(folder))  # as for a script, its neighbours come first
        try:
            spec.loader.exec_module(module)
        finally:
            sys.path.remove(str(folder))
            sys.path.append(str(folder))

    def _add(self, entries: dict[str, Entry], entry: Entry) -> None:
        first = entries.setdefault(entry.name, entry)
        if first.module != entry.module or (entry.file is not None and first.file != entry.file):
            locations = f"{first.file or first.module} and in {entry.file or entry.module}"
            raise UserError(f"The {self.kind} '{entry.name}' is registered in {locations}. Rename one.")

    def _scan_file(self, file: Path, module: str) -> Iterator[Entry]:
        source = file.read_bytes()
        if b".register(" not in source:
            return
        try:
            tree = ast.parse(source)
        except SyntaxError as error:
            raise UserError(f"{file}, line {error.lineno}: {error.msg}. Correct it and run again.") from None
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                for decorator in node.decorator_list:
                    match decorator:
                        case ast.Call(ast.Attribute(owner, "register"), [ast.Constant(str(name))]):
                            if ast.unparse(owner).endswith(f"{self.kind.upper()}S"):
                                yield Entry(name, _first_line(ast.get_docstring(node)), module, file)


def _first_line(docstring: str | None) -> str:
    return (docstring or "").strip().partition("\n")[0]


METHODS = Registry("method", "methods")
BENCHMARKS = Registry("benchmark", "protocols.benchmarks")
