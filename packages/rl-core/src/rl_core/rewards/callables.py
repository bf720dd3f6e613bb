"""Rewards that Python code hands over as objects, and their way to a scorer's process."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rl_core.errors import InputError
from rl_core.rewards.fingerprints import callable_fingerprint

IN_PYTHON = "<python>"
"""The `path` of such a reward. A saved config holds only this and the function's name."""


def name_of(function: Callable[..., Any]) -> str:
    inner = _inner(function)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


class Packed:
    """A callable, with all that it refers to, as it is now. Only a scorer unpacks it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import cloudpickle  # type: ignore[import-untyped]

        self.__name__ = name_of(function)
        self._search_path = list(sys.path)  # a Ray worker has a shorter one
        try:
            self._pickles = [cloudpickle.dumps(function)]
        except Exception as error:  # each type refuses in its own way
            raise InputError(
                f"{self.__name__} cannot be sent to a scorer's process: {error}. Open locks, files and"
                " connections inside the function, or put it in a file and name that as path"
            ) from None
        self.fingerprint = callable_fingerprint(function)
        # What a module defines is pickled as its name, but another node may not have that module.
        module = sys.modules.get(getattr(_inner(function), "__module__", ""))
        if module and module.__name__ not in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
            cloudpickle.register_pickle_by_value(module)
            with suppress(Exception):  # the name may still do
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


def _inner(function: Callable[..., Any]) -> Callable[..., Any]:
    return _inner(function.func) if isinstance(function, partial) else function
