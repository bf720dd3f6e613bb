"""Fingerprints of callables that are stable across processes."""

import copyreg
import dis
import functools
import hashlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from rl_core.user_code import fingerprint
from rl_core.user_sources import is_installed, is_site_packages

_MAX_DEPTH = 60  # of nested objects, well below Python's recursion limit


def callable_fingerprint(function: Any) -> str:
    """Hash a callable's code, defaults, closure and the globals that it reads, equally in any process.

    Hashing its pickle would not work: that holds file names, line numbers, and sets in hash order.
    """
    return _Hasher().digest(function).hex()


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
