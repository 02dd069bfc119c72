"""Names and writes the files that are made from results, and never replaces a file that fssbench did not write."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import Field

from registry import UserError
from registry.storage import Stored, atomic, digest

MANIFEST = "fssbench-files.json"
PAGE = "report.html"
REFERENCES = "tables/references.bib"
SIGNATURES = {
    "results.csv": rb"method,protocol,fold,seed,train_seed,episodes,episodes_hash,.*,variant,identity\r?\n",
    "classes.csv": rb"method,protocol,fold,seed,train_seed,class_id,class,episodes,iou,data,identity\r?\n",
    "components.csv": rb"method,backbone,changes,size,shots,component,parameters,learnable,macs,flops,identity\r?\n",
    PAGE: rb"(?s)<!doctype html>.{0,200}<title>fssbench: ",
    "tables/*.csv": rb'([^"\n]|"[^"]*")*,Notes,Measured\r?\n',
    "tables/*.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\s+\\begin\{table\*?\}\[t\]\s",
    REFERENCES: rb"% The papers of the methods and data sets ",
    "tables/*.md": rb"(.*IoU \(%\) o[nf]|The cost of one uncached|.*\. Measured on) .*\s+\|.*\n\| --- \|",
    "figures/*.pdf": rb"(?s)%PDF(?!.*/CreationDate).*/Creator \(Matplotlib",
    "figures/*.png": rb"(?s)\x89PNG.{0,100}Matplotlib",
}
"""How our files start. This identifies those that no manifest lists, as earlier releases wrote none."""
REWRITTEN = r"(-ablation|-\d+shot-classes)?"
"""What follows a table's name in the names of the tables that every run writes with it."""
ENDINGS = {
    "tables": rf"{REWRITTEN}|-(.+-vs-.*|.{{80}})-[0-9a-f]{{4}}",
    "figures": r"-\d+shot-(classes|cost|chosen-.+|fold\d+-.+-[0-9a-f]{6}-[a-z]+)",
}
"""What follows a table's name in the names of the files made from it: those, `compare` tables and figures."""


class Manifest(Stored):
    """What fssbench has written into an output folder.

    Attributes:
        files: The digest of each file, by its path within the folder.
        tables: The key of the table that had each name.
    """

    files: dict[str, str] = Field({})
    tables: dict[str, str] = Field({})


def unique_names(names: Mapping[str, str], last_used: Mapping[str, str]) -> dict[str, str]:
    """Returns a file name for each table's key. Of tables that want one name, all but the newest get a suffix.

    Args:
        names: The name that each key wants, from the first table to be made to the last.
        last_used: When each key's results were last asked for.
    """
    newest = {names[key]: key for key in sorted(names, key=last_used.__getitem__)}
    return {key: name if newest[name] == key else name + _suffix(key) for key, name in names.items()}


def check_writable(folder: Path, files: Iterable[str], tables: Iterable[str], *, figures: bool = False) -> None:
    """Raises `UserError` if a command would end by replacing a file that fssbench did not write.

    Args:
        folder: The output folder, which need not exist.
        files: The paths within it that the command writes, besides the CSVs and tables that are rewritten anyway.
        tables: The names of the tables that it adds.
        figures: Whether it draws those tables' figures.
    """
    paths = list(files)
    if (folder / "results").is_dir():
        paths += ["results.csv", "classes.csv"]
    if any(folder.glob("profiles/*.json")):
        paths.append("components.csv")
    with locked_output(folder) if (folder / MANIFEST).exists() else nullcontext(Output(folder)) as output:
        names = {*tables, *output.manifest.tables}
        paths += [*output.rewritten(names), REFERENCES]
        if figures:
            paths += [path for path in output.listed("figures") if _table_of(path, names)]
        output.check(paths)


@contextmanager
def locked_output(folder: Path) -> Iterator["Output"]:
    """Yields an output folder that no other command can write tables or figures into meanwhile."""
    with FileLock(folder / ".lock"):
        yield Output(folder)


class Output:
    """The tables, CSVs, figures and report of an output folder. Paths are relative to the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest()
        if (folder / MANIFEST).exists():
            self.manifest = Manifest.load(folder / MANIFEST)

    def listed(self, subfolder: str) -> list[str]:
        """Returns the files in `tables` or `figures` that have one of our extensions."""
        patterns = [pattern for pattern in SIGNATURES if pattern.startswith(f"{subfolder}/")]
        return sorted(f"{subfolder}/{file.name}" for pattern in patterns for file in self.folder.glob(pattern))

    def rewritten(self, names: Iterable[str]) -> list[str]:
        """Returns the files of the tables with those names, and of their ablations and per-class tables."""
        stems = re.compile(f"({'|'.join(map(re.escape, names))}){REWRITTEN}")
        return [path for path in self.listed("tables") if stems.fullmatch(Path(path).stem)]

    def remove(self, paths: Iterable[str]) -> None:
        """Removes those of the files that are as fssbench wrote them."""
        ours = list(filter(self.is_ours, paths))
        for path in ours:
            (self.folder / path).unlink()
        kept = {path: known for path, known in self.manifest.files.items() if path not in ours}
        self._save(Manifest(files=kept, tables=self.manifest.tables))

    def is_ours(self, path: str) -> bool:
        """Returns whether a file is there, and is as fssbench wrote it."""
        if (content := self._read(path)) is None:
            return False
        if path in self.manifest.files:
            return self.manifest.files[path] == _digest(content)
        if path.endswith(".png") and not self.is_ours(path.removesuffix("png") + "pdf"):
            return False  # only the PDF tells our figure from any other of Matplotlib's
        return any(Path(path).match(pattern) and re.match(start, content) for pattern, start in SIGNATURES.items())

    def check(self, paths: Iterable[str]) -> None:
        """Raises `UserError` if any of the paths holds something that fssbench did not write."""
        taken = [path for path in dict.fromkeys(paths) if (self.folder / path).exists() and not self.is_ours(path)]
        if taken:
            reasons = [
                f"{self.folder / path} "
                + ("has changed since fssbench wrote it" if path in self.manifest.files else "is not fssbench's")
                for path in taken
            ]
            raise UserError(
                f"{'; '.join(reasons)}. fssbench writes its own output there, and yours would be lost. Move or rename "
                f"{'them' if len(taken) > 1 else 'it'} and repeat the command, or give a run another --out."
            )

    def write(self, files: Mapping[str, str | bytes], tables: Mapping[str, str] | None = None) -> None:
        """Writes all of the files, or none if one of them would replace a file of the user's.

        Args:
            files: The content for each path.
            tables: The current name of each table's key, from the first table to be made to the last. Where a name
                has passed to another table, the files of the table that had it are renamed too.
        """
        renames, names = self._renames(tables or {})
        old_paths, moved = self._moved(renames, names)
        contents = moved | {
            path: content.encode(errors="backslashreplace") if isinstance(content, str) else content
            for path, content in files.items()
        }
        changed = {path: content for path, content in contents.items() if content != self._read(path)}
        self.check(changed)
        removed = [path for path in old_paths if path not in contents]
        if old_paths and PAGE not in contents and self.is_ours(PAGE):
            removed.append(PAGE)  # it shows the tables under their old names
        kept = {path: known for path, known in self.manifest.files.items() if path not in (*changed, *removed)}
        # If the command is killed in between, the files that the manifest then lacks are known by their signatures.
        self._save(Manifest(files=kept, tables=self.manifest.tables))
        for path, content in sorted(changed.items()):  # a PDF before the PNG that it identifies
            with atomic(self.folder / path) as scratch:
                scratch.write_bytes(content)
        for path in removed:
            (self.folder / path).unlink()
        self._save(Manifest(files=kept | {path: _digest(content) for path, content in contents.items()}, tables=names))

    def _renames(self, tables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the new name for each old name that has moved, and the key that each name has from now on."""
        before = dict(self.manifest.tables)
        for key, name in tables.items():
            plain = name.removesuffix(_suffix(key))
            before.setdefault(plain, key)  # earlier releases gave the plain name to the first table
            before[plain + _suffix(key)] = key
        after, renames = {name: key for key, name in tables.items()}, {}
        for name, key in before.items():
            if key not in tables:  # its results are gone, so its files stay unless another table needs the name
                after[name + _suffix(key) if name in after else name] = key
            current = tables.get(key) or (name if after[name] == key else name + _suffix(key))
            if current != name:
                renames[name] = current
        return renames, after

    def _moved(self, renames: Mapping[str, str], names: Iterable[str]) -> tuple[list[str], dict[str, bytes]]:
        """Returns the paths of our files whose table has been renamed, and their contents by their new paths."""
        old_paths, contents = [], {}
        for path in (*self.listed("tables"), *self.listed("figures")):
            old = _table_of(path, {*renames, *names})
            if old in renames and self.is_ours(path):
                content = (self.folder / path).read_bytes()
                if path.endswith(".tex"):
                    content = content.replace(rf"\label{{tab:{old}".encode(), rf"\label{{tab:{renames[old]}".encode())
                old_paths.append(path)
                contents[path.replace(f"/{old}", f"/{renames[old]}", 1)] = content
        return old_paths, contents

    def _read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return (self.folder / path).read_bytes()
        return None

    def _save(self, manifest: Manifest) -> None:
        if manifest != self.manifest:
            manifest.save(self.folder / MANIFEST)
            self.manifest = manifest


def _table_of(path: str, names: Iterable[str]) -> str:
    """Returns the name of the table that a file in `tables` or `figures` is made from, or nothing."""
    stem = Path(path).stem
    ending = "" if stem.startswith("study-") else ENDINGS[path.partition("/")[0]]
    owners = [name for name in names if stem.startswith(name) and re.fullmatch(ending, stem[len(name) :])]
    return max(owners, key=len, default="")


def _suffix(key: str) -> str:
    return f"-{key[:8]}"


def _digest(content: bytes) -> str:
    return digest(content.replace(b"\r\n", b"\n"))  # Git may convert line endings
