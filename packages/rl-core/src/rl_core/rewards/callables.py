"""Rewards that are given as Python callables, and pickling them for a scorer process."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rl_core.errors import InputError
from rl_core.rewards.fingerprints import callable_fingerprint

IN_PYTHON = "<python>"
"""The `path` of a reward given as a callable. A saved config holds only this and the function's name."""


def name_of(function: Callable[..., Any]) -> str:
    inner = _unwrap_partial(function)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


class Packed:
    """A snapshot of a callable and everything that it refers to. Only a scorer process unpickles it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import cloudpickle  # type: ignore[import-untyped]

        self.__name__ = name_of(function)
        self._search_path = list(sys.path)  # a Ray worker's sys.path has fewer entries
        try:
            self._pickles = [cloudpickle.dumps(function)]
        except Exception as error:  # pickling can raise any exception
            raise InputError(
                f"{self.__name__} cannot be sent to a scorer's process: {error}. Open locks, files and"
                " connections inside the function, or put it in a file and name that as path"
            ) from None
        self.fingerprint = callable_fingerprint(function)
        # A module's functions are pickled by reference, but another node may lack the module, so also pickle
        # them by value.
        module = sys.modules.get(getattr(_unwrap_partial(function), "__module__", ""))
        if module and module.__name__ not in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
            cloudpickle.register_pickle_by_value(module)
            with suppress(Exception):  # the pickle by reference may still work
                self._pickles.append(cloudpickle.dumps(function))
            cloudpickle.unregister_pickle_by_value(module)

    def unpack(self) -> Callable[..., Any]:
        sys.path += [folder for folder in self._search_path if folder not in sys.path]
        for pickled in self._pickles:
            try:
                function: Callable[..., Any] = pickle.loads(pickled)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
            else:
                return function
        raise InputError(
            f"a scorer cannot load {self.__name__}: {cause}. Install what it imports on every node,"
            " or put it in a file and name that as path"
        )

    def __call__(self, **arguments: Any) -> Any:
        return self.unpack()(**arguments)


def _unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrap_partial(function.func) if isinstance(function, partial) else function
