"""Importing users' files, each with its own helper modules even when two projects use the same names."""

import ast
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from rl_core.errors import InputError
from rl_core.user_sources import INIT, Sources, file_of, is_installed, is_site_packages, module_file


@dataclass
class _FolderImports:
    """The import state of the user's files in one folder."""

    homes: dict[str, Path] = field(default_factory=dict)
    """The folder that contains each top-level module they import."""
    shadowing: set[str] = field(default_factory=set)
    """The modules among those that take precedence over a module of the same name on `sys.path`."""
    path: set[str] = field(default_factory=set)
    """The `sys.path` entries that were added only for these files."""
    modules: dict[str, ModuleType] = field(default_factory=dict)


_LOCK = threading.RLock()
_SOURCES: dict[Path, Sources] = {}
_SCOPES: dict[Path | None, _FolderImports] = {
    None: _FolderImports()
}  # None: code that is not given as a file
_ACTIVE: list[_FolderImports] = []


def import_user_module(source: str) -> ModuleType:
    """Import a dotted name or a `.py` file, once per process. The file may import the user's other files."""
    try:
        with own_imports(source):
            return importlib.import_module(
                _module_name(_sources(source)) if source.endswith(".py") else source
            )
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        _SOURCES.pop(_resolved(source), None)
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error


@contextmanager
def own_imports(source: str) -> Iterator[None]:
    """While `source` runs, hide the modules and `sys.path` entries of user files in other folders.

    Wrap calls as well as the import in it, because a function may import when it runs. It also works as a
    decorator.
    """
    with _LOCK:
        folder = _sources(source).file.parent if source.endswith(".py") else None
        scope = _SCOPES[folder]
        with _isolated_path(scope, folder), _isolated_modules(scope, folder):
            _ACTIVE.append(scope)
            try:
                yield
            finally:
                _ACTIVE.pop()


def forget_user_file(source: str) -> None:
    """Make the next import of a `.py` file reload it, and also its helper modules if any file was edited."""
    if (old := _SOURCES.pop(_resolved(source), None)) is None:
        return
    importlib.invalidate_caches()
    sys.modules.pop(_module_name(old), None)
    if Sources(old.file).files == old.files:
        return
    if old.package:
        _pop_modules([_alias(old.package)])
    for scope in _SCOPES.values():
        stale = [
            top for top, home in old.homes.items() if top in scope.modules and scope.homes.get(top) == home
        ]
        _pop_modules([top for top in stale if sys.modules.get(top) is scope.modules[top]])
        scope.modules = {
            name: kept for name, kept in scope.modules.items() if name.split(".")[0] not in stale
        }


def fingerprint(source: str) -> str:
    """Hash the code of a `.py` file or dotted name, and of the user's modules that it imports.

    Comments, formatting and the project's location do not affect the hash. Nothing is imported.
    """
    digest = hashlib.sha256()
    if file := Path(source) if source.endswith(".py") else file_of(source):
        sources = Sources(file)
        for path, code in sources.files.items():
            with suppress(SyntaxError, ValueError, RecursionError):
                code = ast.unparse(ast.parse(code)).encode()
            name = "" if path == sources.file else os.path.relpath(path, sources.file.parent)
            digest.update(repr((name, code)).encode())
    return digest.hexdigest()


def local_module(name: str, folder: Path) -> Path | None:
    """The file under `folder` for a dotted name, or None if Python can already import that name."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts) or (file := module_file(parts, folder)) is None:
        return None
    with own_imports(name):
        spec = importlib.util.find_spec(parts[0])
    return None if spec and spec.origin else file


def _resolved(source: str) -> Path:
    return Path(source).expanduser().resolve()


def _sources(source: str) -> Sources:
    if (file := _resolved(source)) not in _SOURCES:
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        sources = _SOURCES[file] = Sources(file)
        scope = _SCOPES.setdefault(file.parent, _FolderImports())
        if sources.package and _importable_by_name(sources.package):
            sources.homes[sources.package.name] = sources.package.parent
            scope.shadowing.add(sources.package.name)
        scope.homes |= sources.homes
        scope.shadowing |= {top for top in sources.homes if module_file([top], file.parent)}
    return _SOURCES[file]


def _importable_by_name(package: Path) -> bool:
    return (package / INIT).is_file() and package.name.isidentifier() and not is_installed(package.name)


def _module_name(sources: Sources) -> str:
    """The name to import the file by. Its package is used only if needed, as `__init__.py` may be heavy."""
    if (package := sources.package) is None:
        return _alias(sources.file)
    inner = sources.file.parent if sources.file.name == INIT else sources.file.with_suffix("")
    return ".".join(
        [package.name if _importable_by_name(package) else _alias(package), *inner.relative_to(package).parts]
    )


def _alias(path: Path) -> str:
    """A unique module name that encodes the path.

    Any process can import it, as a child of a `spawn` process pool must: the name is a submodule of this
    module, so importing it first installs `_UserModuleFinder`.
    """
    return f"{__name__}." + re.sub("[^a-zA-Z0-9]", lambda found: f"_{ord(found[0]):x}_", str(path))


class _UserModuleFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if _ACTIVE and name in _ACTIVE[-1].shadowing:
            return PathFinder.find_spec(name, [str(_ACTIVE[-1].homes[name])])
        if name.rpartition(".")[0] != __name__:
            return None
        encoded = name.rpartition(".")[2]
        place = Path(re.sub("_([0-9a-f]+)_", lambda found: chr(int(found[1], 16)), encoded))
        if not place.is_absolute():
            return None
        if (file := place / INIT if place.is_dir() else place).is_file():
            return importlib.util.spec_from_file_location(name, file)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(place)]
        return spec if place.is_dir() else None


__path__: list[str] = []  # Python imports submodules only of a module that has a __path__
sys.meta_path.insert(0, _UserModuleFinder())


@contextmanager
def _isolated_path(scope: _FolderImports, folder: Path | None) -> Iterator[None]:
    foreign = {entry for other in _SCOPES.values() for entry in other.path} - scope.path
    hidden = [(place, entry) for place, entry in enumerate(sys.path) if entry in foreign]
    sys.path[:] = before = [entry for entry in sys.path if entry not in foreign]
    needed = dict.fromkeys(map(str, (folder, *scope.homes.values()) if folder else ()))
    sys.path += [entry for entry in needed if entry not in before]
    try:
        yield
    finally:
        scope.path.update(entry for entry in sys.path if entry not in before and not is_site_packages(entry))
        for place, entry in hidden:
            if entry not in sys.path:
                sys.path.insert(place, entry)


@contextmanager
def _isolated_modules(scope: _FolderImports, folder: Path | None) -> Iterator[None]:
    """Swap in the scope's modules. On exit, clashing names are restored and new ones stay for `inspect`."""
    loaded = {
        top: _root_of(sys.modules[top])
        for top in scope.shadowing | _top_level_modules(scope)
        if top in sys.modules
    }
    for other in _SCOPES.values():
        loaded |= {
            top: other.homes.get(top)
            for top in _top_level_modules(other)
            if sys.modules.get(top) is other.modules[top]
        }
    clashing = [
        top
        for top, home in loaded.items()
        if sys.modules[top] is not scope.modules.get(top) and (home is None or home != scope.homes.get(top))
    ]
    hidden = _pop_modules(clashing)
    for name, module in scope.modules.items():
        sys.modules.setdefault(name, module)
    before = set(sys.modules)
    try:
        yield
    finally:
        if new := sys.modules.keys() - before:
            homes = {folder, *scope.homes.values(), *(Path(entry).resolve() for entry in scope.path)} - {None}
            tops = _top_level_modules(scope) | {
                top
                for top in new
                if "." not in top and (top in clashing or _root_of(sys.modules[top]) in homes)
            }
            scope.modules |= {name: sys.modules[name] for name in new if name.partition(".")[0] in tops}
        _pop_modules(clashing)
        sys.modules.update(hidden)


def _top_level_modules(scope: _FolderImports) -> set[str]:
    return {name for name in scope.modules if "." not in name}


def _root_of(module: ModuleType | None) -> Path | None:
    """The folder on `sys.path` in which a top-level module was found."""
    if (spec := getattr(module, "__spec__", None)) is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place).parent.resolve() if place and spec.origin not in ("built-in", "frozen") else None


def _pop_modules(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove these packages and their submodules from `sys.modules`, and return them."""
    if not packages:
        return {}
    prefixes = tuple(f"{package}." for package in packages)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(prefixes)}
