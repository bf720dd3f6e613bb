"""Static analysis of which of the user's modules a file imports. No user code is run."""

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


class UserSources:
    """A `.py` file and the modules that it imports, directly or indirectly, except installed ones."""

    def __init__(self, file: Path) -> None:
        self.file = file.expanduser().resolve()
        self.files: dict[Path, bytes] = {}
        self.roots: dict[str, Path] = {}
        """The folder that contains each top-level module: the file's own folder, or one above it."""
        self.package: Path | None = None
        """The root folder of the file's package, if the file must be imported as part of one."""
        self._added_folders: list[Path] = []  # folders that the code puts on sys.path itself
        self._queue = [self.file]
        if self.file.name == INIT:
            self._set_package(self.file.parent)
        while self._queue:
            if (path := self._queue.pop(0)) not in self.files:
                with suppress(OSError, SyntaxError, ValueError):  # the real import reports the error
                    self._read(path)

    def with_packages(self) -> dict[Path, bytes]:
        """`files`, and the other modules of their packages, which a package may import by a computed name."""
        packages = [home / top for top, home in self.roots.items()]
        if self.package and (self.package / INIT).is_file():
            packages.append(self.package)
        return {file: file.read_bytes() for package in packages for file in _modules_in(package)} | self.files

    def _read(self, path: Path) -> None:
        self.files[path] = path.read_bytes()
        nodes = list(ast.walk(ast.parse(self.files[path])))
        self._added_folders += _added_to_path(nodes, path)
        for found in _imports(nodes):
            if found.level == 0:
                self._follow_absolute(found)
            elif found.level <= len(path.parents):
                folder = path.parents[found.level - 1]
                self._queue += [folder / INIT, *_files_of(found, folder)]
                if folder in self.file.parents and (path == self.file or self.package):
                    self._set_package(folder)

    def _follow_absolute(self, found: _Import) -> None:
        if is_installed(top := found.module[0]):
            return
        # Skip sticky folders such as /tmp, where any user can plant a module.
        above = (folder for folder in self.file.parents[1:] if not folder.stat().st_mode & stat.S_ISVTX)
        for folder in (
            [self.roots[top]] if top in self.roots else [self.file.parent, *self._added_folders, *above]
        ):
            if files := _files_of(found, folder):
                self._queue += files
                if folder in self.file.parents:
                    self.roots[top] = folder
                if folder / top in self.file.parents:
                    self._set_package(folder / top)
                return

    def _set_package(self, folder: Path) -> None:
        if (folder / INIT).is_file():
            *_, folder = takewhile(lambda outer: (outer / INIT).is_file(), (folder, *folder.parents))
        if self.package is None or folder in self.package.parents:
            self.package = folder
            self._queue += [inner / INIT for inner in self.file.parents if inner.is_relative_to(folder)]


def _modules_in(package: Path) -> Iterator[Path]:
    """Virtual environments, and folders whose name cannot be imported, are left out."""
    for folder, inner, names in os.walk(package):
        inner[:] = [n for n in inner if n.isidentifier() and not Path(folder, n, "pyvenv.cfg").exists()]
        yield from filter(Path.is_file, (Path(folder, name) for name in names if name.endswith(".py")))


def module_file(parts: Sequence[str], folder: Path) -> Path | None:
    """The file that holds the module of this dotted name, under `folder`."""
    path = folder.joinpath(*parts)
    return next(filter(os.path.isfile, (path / INIT, Path(f"{path}.py"))), None)


def is_installed(top: str) -> bool:
    """Whether `top` is a standard or installed module.

    Such a module takes precedence over a file of the same name beside the user's, such as verl's `math.py`.
    """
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
        if spec := importlib.util.find_spec(top):  # the full name would import its parent packages
            folders = map(Path, spec.submodule_search_locations or ())
            found = next(filter(None, (module_file(inner, folder) for folder in folders)), None)
            return found or (Path(spec.origin) if spec.origin and not inner else None)
    return None


def _files_of(found: _Import, folder: Path) -> list[Path]:
    """The files that the import statement runs, if it is resolved from `folder`."""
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
    """The folders that a call such as `sys.path.append(os.path.join(HERE, "..", "lib"))` may add."""
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.path.insert", "sys.path.append"):
            constants = [part for part in ast.walk(node) if isinstance(part, ast.Constant)]
            constants.sort(key=lambda part: (part.lineno, part.col_offset))
            parts = [part.value.strip("/") for part in constants if isinstance(part.value, str)]
            yield from (folder.joinpath(*parts).resolve() for folder in file.parents[:2] if parts)
