"""Importing users' files, so that each finds its own modules even if another's have the same names."""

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
class _Scope:
    """What the user's files in one folder have imported."""

    homes: dict[str, Path] = field(default_factory=dict)
    """Where the top-level modules that they import lie."""
    first: set[str] = field(default_factory=set)
    """Those of them that go before a namesake on `sys.path`."""
    path: set[str] = field(default_factory=set)
    """Entries of `sys.path` that are there only for them."""
    modules: dict[str, ModuleType] = field(default_factory=dict)


_LOCK = threading.RLock()
_SOURCES: dict[Path, Sources] = {}
_SCOPES: dict[Path | None, _Scope] = {None: _Scope()}  # None is for code that is not named as a file
_ACTIVE: list[_Scope] = []


def import_user_module(source: str) -> ModuleType:
    """Import a dotted name, or a `.py` file, which may import the user's other files. Once per process."""
    try:
        with own_imports(source):
            return importlib.import_module(_name_of(_sources(source)) if source.endswith(".py") else source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        _SOURCES.pop(_resolved(source), None)
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error


@contextmanager
def own_imports(source: str) -> Iterator[None]:
    """While the code of `source` runs, hide the modules and `sys.path` entries of users' files elsewhere.

    It wraps calls as well as the import, since a function may import as it runs. It is also a decorator.
    """
    with _LOCK:
        folder = _sources(source).file.parent if source.endswith(".py") else None
        scope = _SCOPES[folder]
        with _own_path(scope, folder), _own_modules(scope, folder):
            _ACTIVE.append(scope)
            try:
                yield
            finally:
                _ACTIVE.pop()


def forget_user_file(source: str) -> None:
    """Have a `.py` file read again when it is next imported, and its modules too if one has been edited."""
    if (old := _SOURCES.pop(_resolved(source), None)) is None:
        return
    importlib.invalidate_caches()
    sys.modules.pop(_name_of(old), None)
    if Sources(old.file).files == old.files:
        return
    if old.package:
        _remove([_alias(old.package)])
    for scope in _SCOPES.values():
        stale = [
            top for top, home in old.homes.items() if top in scope.modules and scope.homes.get(top) == home
        ]
        _remove([top for top in stale if sys.modules.get(top) is scope.modules[top]])
        scope.modules = {
            name: kept for name, kept in scope.modules.items() if name.split(".")[0] not in stale
        }


def fingerprint(source: str) -> str:
    """Of the code of a `.py` file or a dotted name, and of the user's modules that it imports.

    Comments, layout and the place of the project do not count. Nothing is imported.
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
    """The file of a dotted name under `folder`, unless Python finds a module of that name by itself."""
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
        scope = _SCOPES.setdefault(file.parent, _Scope())
        if sources.package and _has_own_name(sources.package):
            sources.homes[sources.package.name] = sources.package.parent
            scope.first.add(sources.package.name)
        scope.homes |= sources.homes
        scope.first |= {top for top in sources.homes if module_file([top], file.parent)}
    return _SOURCES[file]


def _has_own_name(package: Path) -> bool:
    return (package / INIT).is_file() and package.name.isidentifier() and not is_installed(package.name)


def _name_of(sources: Sources) -> str:
    """Only a file that needs its package is imported with it: a package's `__init__.py` may be heavy."""
    if (package := sources.package) is None:
        return _alias(sources.file)
    inner = sources.file.parent if sources.file.name == INIT else sources.file.with_suffix("")
    return ".".join(
        [package.name if _has_own_name(package) else _alias(package), *inner.relative_to(package).parts]
    )


def _alias(path: Path) -> str:
    """A module name that spells out the path.

    It clashes with no other, and any process can import it, as the child of a `spawn` process pool must:
    being under this module, it brings `_Finder` with it.
    """
    return f"{__name__}." + re.sub("[^a-zA-Z0-9]", lambda found: f"_{ord(found[0]):x}_", str(path))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if _ACTIVE and name in _ACTIVE[-1].first:
            return PathFinder.find_spec(name, [str(_ACTIVE[-1].homes[name])])
        if name.rpartition(".")[0] != __name__:
            return None
        spelt = name.rpartition(".")[2]
        place = Path(re.sub("_([0-9a-f]+)_", lambda found: chr(int(found[1], 16)), spelt))
        if not place.is_absolute():
            return None
        if (file := place / INIT if place.is_dir() else place).is_file():
            return importlib.util.spec_from_file_location(name, file)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(place)]
        return spec if place.is_dir() else None


__path__: list[str] = []  # Python imports names under a module only if it has one
sys.meta_path.insert(0, _Finder())


@contextmanager
def _own_path(scope: _Scope, folder: Path | None) -> Iterator[None]:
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
def _own_modules(scope: _Scope, folder: Path | None) -> Iterator[None]:
    """Afterwards a name means what it did before, and what is new stays in `sys.modules` for `inspect`."""
    loaded = {top: _home(sys.modules[top]) for top in scope.first | _tops(scope) if top in sys.modules}
    for other in _SCOPES.values():
        loaded |= {
            top: other.homes.get(top) for top in _tops(other) if sys.modules.get(top) is other.modules[top]
        }
    clashing = [
        top
        for top, home in loaded.items()
        if sys.modules[top] is not scope.modules.get(top) and (home is None or home != scope.homes.get(top))
    ]
    hidden = _remove(clashing)
    for name, module in scope.modules.items():
        sys.modules.setdefault(name, module)
    before = set(sys.modules)
    try:
        yield
    finally:
        if new := sys.modules.keys() - before:
            homes = {folder, *scope.homes.values(), *(Path(entry).resolve() for entry in scope.path)} - {None}
            tops = _tops(scope) | {
                top for top in new if "." not in top and (top in clashing or _home(sys.modules[top]) in homes)
            }
            scope.modules |= {name: sys.modules[name] for name in new if name.partition(".")[0] in tops}
        _remove(clashing)
        sys.modules.update(hidden)


def _tops(scope: _Scope) -> set[str]:
    return {name for name in scope.modules if "." not in name}


def _home(module: ModuleType | None) -> Path | None:
    """The folder on `sys.path` in which a top-level module was found."""
    if (spec := getattr(module, "__spec__", None)) is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(place).parent.resolve() if place and spec.origin not in ("built-in", "frozen") else None


def _remove(packages: Collection[str]) -> dict[str, ModuleType]:
    """Take these and their submodules out of `sys.modules`."""
    if not packages:
        return {}
    prefixes = tuple(f"{package}." for package in packages)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(prefixes)}
