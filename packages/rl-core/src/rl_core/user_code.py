"""Importing users' files, and fingerprinting their code so that a resume can tell whether it has changed.

Each file finds its own helper modules, even when two projects use the same module names.
"""

import ast
import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import re
import sys
import textwrap
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from rl_core.errors import InputError
from rl_core.user_sources import INIT, UserSources, file_of, is_installed, is_site_packages, module_file


@dataclass
class _FolderImports:
    """The import state of the user's files in one folder."""

    roots: dict[str, Path] = field(default_factory=dict)
    """The folder that contains each top-level module they import."""
    shadowing: set[str] = field(default_factory=set)
    """The modules among those that take precedence over a module of the same name on `sys.path`."""
    path: set[str] = field(default_factory=set)
    """The `sys.path` entries that were added only for these files."""
    modules: dict[str, ModuleType] = field(default_factory=dict)


_LOCK = threading.RLock()
_SOURCES: dict[Path, UserSources] = {}
_SCOPES: dict[Path | None, _FolderImports] = {
    None: _FolderImports()
}  # None: code that is not given as a file
_ACTIVE: list[_FolderImports] = []


def import_user_module(source: str) -> ModuleType:
    """Import a dotted name or a `.py` file, once per process. The file may import the user's other files."""
    try:
        with isolated_imports(source):
            return importlib.import_module(
                _module_name(_sources(source)) if source.endswith(".py") else source
            )
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        _SOURCES.pop(_resolved(source), None)
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error


@contextmanager
def isolated_imports(source: str) -> Iterator[None]:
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


def path_for_child() -> str:
    """PYTHONPATH for a new process, without the folders of users' files: there they would hide each other."""
    own = {entry for folder, scope in _SCOPES.items() if folder for entry in scope.path}
    return os.pathsep.join(str(entry) for entry in sys.path if entry not in own)


def forget_user_file(source: str) -> None:
    """Make the next import of a `.py` file reload it, and also its helper modules if any file was edited."""
    if (old := _SOURCES.pop(_resolved(source), None)) is None:
        return
    importlib.invalidate_caches()
    sys.modules.pop(_module_name(old), None)
    if UserSources(old.file).files == old.files:
        return
    if old.package:
        _pop_modules([_alias(old.package)])
    for scope in _SCOPES.values():
        stale = [
            top for top, root in old.roots.items() if top in scope.modules and scope.roots.get(top) == root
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
        sources = UserSources(file)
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
    with isolated_imports(name):
        spec = importlib.util.find_spec(parts[0])
    return None if spec and spec.origin else file


def _resolved(source: str) -> Path:
    return Path(source).expanduser().resolve()


def _sources(source: str) -> UserSources:
    if (file := _resolved(source)) not in _SOURCES:
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        sources = _SOURCES[file] = UserSources(file)
        scope = _SCOPES.setdefault(file.parent, _FolderImports())
        if sources.package and _importable_by_name(sources.package):
            sources.roots[sources.package.name] = sources.package.parent
            scope.shadowing.add(sources.package.name)
        scope.roots |= sources.roots
        scope.shadowing |= {top for top in sources.roots if module_file([top], file.parent)}
    return _SOURCES[file]


def _importable_by_name(package: Path) -> bool:
    return (package / INIT).is_file() and package.name.isidentifier() and not is_installed(package.name)


def _module_name(sources: UserSources) -> str:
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
            return PathFinder.find_spec(name, [str(_ACTIVE[-1].roots[name])])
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
    needed = dict.fromkeys(map(str, (folder, *scope.roots.values()) if folder else ()))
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
            top: other.roots.get(top)
            for top in _top_level_modules(other)
            if sys.modules.get(top) is other.modules[top]
        }
    clashing = [
        top
        for top, root in loaded.items()
        if sys.modules[top] is not scope.modules.get(top) and (root is None or root != scope.roots.get(top))
    ]
    hidden = _pop_modules(clashing)
    for name, module in scope.modules.items():
        sys.modules.setdefault(name, module)
    before = set(sys.modules)
    try:
        yield
    finally:
        if new := sys.modules.keys() - before:
            roots = {folder, *scope.roots.values(), *(Path(entry).resolve() for entry in scope.path)} - {None}
            tops = _top_level_modules(scope) | {
                top
                for top in new
                if "." not in top and (top in clashing or _root_of(sys.modules[top]) in roots)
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


_MAX_DEPTH = 60  # of nested objects, well below Python's recursion limit


def callable_fingerprint(function: Any) -> str:
    """Hash a callable's code, defaults, closure and the globals that it reads, equally in any process.

    Hashing its pickle would not work: that holds file names, line numbers, and sets in hash order.
    """
    return _Hasher().digest(function).hex()


def source_of(function: Any) -> str:
    """The definition of a callable, or of an object's class, to read. Empty if Python does not have it."""
    if isinstance(function, functools.partial):
        return source_of(function.func)
    if isinstance(factories := getattr(function, "factories", None), dict):  # of several environments
        return "\n\n".join(dict.fromkeys(map(source_of, factories.values())))
    if isinstance(function, MethodType):
        function = function.__self__
    try:
        function = inspect.unwrap(function)
        defined = function if isinstance(function, FunctionType | type) else type(function)
        return textwrap.dedent(inspect.getsource(defined))
    except (OSError, TypeError, ValueError, SyntaxError):
        return ""


class _Hasher:
    def __init__(self) -> None:
        self._in_progress: list[int] = []
        self._cache: dict[int, tuple[Any, bytes]] = {}  # keeps objects alive, so that no id is reused

    def digest(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            text = hex(value) if type(value) is int else repr(value)  # a huge integer has no repr
            return hashlib.sha256(text.encode()).digest()
        if id(value) in self._cache:
            return self._cache[id(value)][1]
        if id(value) in self._in_progress or len(self._in_progress) > _MAX_DEPTH:
            return b"again"
        self._in_progress.append(id(value))
        digests = [self.digest(part) for part in _hashed_parts(value)]
        self._in_progress.pop()
        if isinstance(value, set | frozenset):
            digests.sort()
        digest = hashlib.sha256(b"".join([type(value).__name__.encode(), *digests])).digest()
        self._cache[id(value)] = value, digest
        return digest


def _hashed_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, ModuleType):
        own = _is_user_module(value.__name__) and getattr(value, "__file__", None)
        yield fingerprint(own) if own else value.__name__
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, CodeType):
        yield from (
            value.co_code,
            value.co_consts,
            value.co_names,
            value.co_varnames,
            value.co_exceptiontable,
        )
    elif isinstance(value, type):
        yield value.__name__
        if _is_user_module(value.__module__):
            # Skip the bookkeeping attributes that abc, copyreg and dataclasses add to a class.
            members = {
                n: m for n, m in vars(value).items() if callable(m) or not n.startswith(("__", "_abc_"))
            }
            yield from (value.__bases__, members)
    elif type(value) in (list, tuple) or isinstance(value, set | frozenset):
        yield from value
    elif type(value) is dict or isinstance(value, MappingProxyType):
        yield from value.items()
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif inspect.getattr_static(value, "__wrapped__", None):  # such as a `functools.cache`
        yield from (type(value), value.__wrapped__)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle has an address
        flat = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8)
        yield from (str(value.dtype), tuple(value.shape), hashlib.sha256(flat.numpy()).digest())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif not isinstance(value, logging.Logger | os._Environ):  # these differ between processes
        yield from _pickle_state(value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    if _is_user_module(function.__globals__.get("__name__", "__main__")):
        names = dict.fromkeys(_instruction_names(function.__code__, "LOAD_GLOBAL", "LOAD_NAME"))
        imports = [name for name in _instruction_names(function.__code__, "IMPORT_NAME") if name]
        yield [
            fingerprint(name)
            for name in imports
            if _is_user_module(name) and not is_installed(name.split(".")[0])
        ]
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield [function.__globals__[name] for name in names if name in function.__globals__]
    else:
        yield from (function.__module__, function.__qualname__)
    # A library's decorator or factory keeps the user's function, or its settings, in its closure.
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _instruction_names(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instruction_names(inner, *operations)


def _pickle_state(value: Any) -> list[Any]:
    """The state that pickle would save. An unpicklable value, such as a lock, counts only by its type."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]
    except Exception:  # pickling can raise any exception
        return [type(value)]


def _is_user_module(module: str) -> bool:
    if (top := module.partition(".")[0]) == "__main__" or module.startswith("rl_core.user_code."):
        return True
    if top == "rl_core" or top in sys.stdlib_module_names:
        return False
    return not is_site_packages(getattr(sys.modules.get(module), "__file__", None) or "")
