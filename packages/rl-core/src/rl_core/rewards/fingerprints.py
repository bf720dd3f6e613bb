"""Telling whether a callable is the one that an earlier process had.

Its pickle would not do: that holds file names, line numbers, and sets in the order of their hashes.
"""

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

_DEEPEST = 60  # of objects within objects, well inside Python's own limit


def callable_fingerprint(function: Any) -> str:
    """Of its code, its defaults, and the values in its closure and the globals that it reads."""
    return _Hasher().digest(function).hex()


class _Hasher:
    def __init__(self) -> None:
        self._open: list[int] = []
        self._known: dict[int, tuple[Any, bytes]] = {}  # it holds each object, so that no id is used again

    def digest(self, value: Any) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            text = hex(value) if type(value) is int else repr(value)  # a huge integer has no repr
            return hashlib.sha256(text.encode()).digest()
        if id(value) in self._known:
            return self._known[id(value)][1]
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return b"again"
        self._open.append(id(value))
        digests = [self.digest(part) for part in _parts(value)]
        self._open.pop()
        if isinstance(value, set | frozenset):
            digests.sort()
        digest = hashlib.sha256(b"".join([type(value).__name__.encode(), *digests])).digest()
        self._known[id(value)] = value, digest
        return digest


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, ModuleType):
        own = _is_users(value.__name__) and getattr(value, "__file__", None)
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
        if _is_users(value.__module__):
            # abc, copyreg and dataclasses keep their own books on a class.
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
    elif not isinstance(value, logging.Logger | os._Environ):  # these belong to the process
        yield from _state(value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    if _is_users(function.__globals__.get("__name__", "__main__")):
        names = dict.fromkeys(_names(function.__code__, "LOAD_GLOBAL", "LOAD_NAME"))
        imports = [name for name in _names(function.__code__, "IMPORT_NAME") if name]
        yield [
            fingerprint(name) for name in imports if _is_users(name) and not is_installed(name.split(".")[0])
        ]
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield [function.__globals__[name] for name in names if name in function.__globals__]
    else:
        yield from (function.__module__, function.__qualname__)
    # A library's decorator or factory keeps the user's function, or its settings, here.
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner, *operations)


def _state(value: Any) -> list[Any]:
    """What pickle would keep of it. A lock or a connection counts only by its type."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]
    except Exception:  # each type refuses in its own way
        return [type(value)]


def _is_users(module: str) -> bool:
    if (top := module.partition(".")[0]) == "__main__" or module.startswith("rl_core.user_code."):
        return True
    if top == "rl_core" or top in sys.stdlib_module_names:
        return False
    return not is_site_packages(getattr(sys.modules.get(module), "__file__", None) or "")
