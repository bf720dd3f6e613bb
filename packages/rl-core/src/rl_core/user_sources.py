"""Finding the user's own modules that a file imports, by reading it. None of it is run."""

import ast
import importlib.util
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

INIT = "__init__.py"


class _Import(NamedTuple):
    """`from ..a.b import c` has the level 2, the module ["a", "b"] and the names ["c"]."""

    level: int
    module: list[str]
    names: Sequence[str] = ()


class Sources:
    """A `.py` file and the modules that it imports, directly or not, apart from installed ones."""

    def __init__(self, file: Path) -> None:
        self.file = file.expanduser().resolve()
        self.files: dict[Path, bytes] = {}
        self.homes: dict[str, Path] = {}
        """For each top-level module among them, the folder that holds it: the file's own, or one above."""
        self.package: Path | None = None
        """The outermost folder of the file's package, if the file has to be imported as a part of one."""
        self._added: list[Path] = []  # folders that the code puts on sys.path itself
        self._waiting = [self.file]
        if self.file.name == INIT:
            self._join_package(self.file.parent)
        while self._waiting:
            if (path := self._waiting.pop(0)) not in self.files:
                with suppress(OSError, SyntaxError, ValueError):  # importing it will say so
                    self._read(path)

    def _read(self, path: Path) -> None:
        self.files[path] = path.read_bytes()
        nodes = list(ast.walk(ast.parse(self.files[path])))
        self._added += _added_to_path(nodes, path)
        for found in _imports(nodes):
            if found.level == 0:
                self._follow_absolute(found)
            elif found.level <= len(path.parents):
                folder = path.parents[found.level - 1]
                self._waiting += [folder / INIT, *_files_of(found, folder)]
                if folder in self.file.parents and (path == self.file or self.package):
                    self._join_package(folder)

    def _follow_absolute(self, found: _Import) -> None:
        if is_installed(top := found.module[0]):
            return
        # Anyone can put a module into a sticky folder, such as /tmp.
        above = (folder for folder in self.file.parents[1:] if not folder.stat().st_mode & stat.S_ISVTX)
        for folder in [self.homes[top]] if top in self.homes else [self.file.parent, *self._added, *above]:
            if files := _files_of(found, folder):
                self._waiting += files
                if folder in self.file.parents:
                    self.homes[top] = folder
                if folder / top in self.file.parents:
                    self._join_package(folder / top)
                return

    def _join_package(self, folder: Path) -> None:
        if (folder / INIT).is_file():
            *_, folder = takewhile(lambda outer: (outer / INIT).is_file(), (folder, *folder.parents))
        if self.package is None or folder in self.package.parents:
            self.package = folder
            self._waiting += [inner / INIT for inner in self.file.parents if inner.is_relative_to(folder)]


def module_file(parts: Sequence[str], folder: Path) -> Path | None:
    """The file that holds the module of this dotted name, under `folder`."""
    path = folder.joinpath(*parts)
    return next(filter(os.path.isfile, (path / INIT, Path(f"{path}.py"))), None)


def is_installed(top: str) -> bool:
    """Such a module goes before a file of its name beside the user's, such as verl's `math.py`."""
    if top in sys.stdlib_module_names:
        return True
    spec = PathFinder.find_spec(top, [entry for entry in sys.path if is_site_packages(entry)])
    return spec is not None and spec.origin is not None


def is_site_packages(folder: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(folder).parts)


def file_of(name: str) -> Path | None:
    """The file that Python would import for a dotted name."""
    top, *inner = name.split(".")
    with suppress(ValueError):
        if spec := importlib.util.find_spec(top):  # asking for the whole name would import its packages
            folders = map(Path, spec.submodule_search_locations or ())
            found = next(filter(None, (module_file(inner, folder) for folder in folders)), None)
            return found or (Path(spec.origin) if spec.origin and not inner else None)
    return None


def _files_of(found: _Import, folder: Path) -> list[Path]:
    """Those that the import runs, if it starts from `folder`."""
    modules = [found.module[: end + 1] for end in range(len(found.module))]
    modules += [[*found.module, name] for name in found.names]
    return [file for parts in modules if (file := module_file(parts, folder))]


def _imports(nodes: Sequence[ast.AST]) -> Iterator[_Import]:
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (_Import(0, alias.name.split(".")) for alias in names)
            case ast.ImportFrom(module, names, level):
                yield _Import(level, module.split(".") if module else [], [alias.name for alias in names])
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")) and name.strip("."):
                    yield _Import(len(name) - len(name.lstrip(".")), name.strip(".").split("."))


def _added_to_path(nodes: Sequence[ast.AST], file: Path) -> Iterator[Path]:
    """Where a call such as `sys.path.append(os.path.join(HERE, "..", "lib"))` may point."""
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.path.insert", "sys.path.append"):
            constants = [part for part in ast.walk(node) if isinstance(part, ast.Constant)]
            constants.sort(key=lambda part: (part.lineno, part.col_offset))
            parts = [part.value.strip("/") for part in constants if isinstance(part.value, str)]
            yield from (folder.joinpath(*parts).resolve() for folder in file.parents[:2] if parts)
