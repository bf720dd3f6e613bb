"""A user's reward, tool, environment or program, which a config names in a file or holds as a callable."""

import difflib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import PlainSerializer
from pydantic.json_schema import SkipJsonSchema

from rl_core.errors import InputError
from rl_core.user_code import callable_fingerprint, fingerprint, import_user_module, source_of

IN_PYTHON = "<python>"
"""The `path` of what is given as a callable. A saved config holds only this and the callable's name."""


def name_of(function: Callable[..., Any]) -> str:
    inner = _unwrap_partial(function)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


CallableField = Annotated[Callable[..., Any], PlainSerializer(name_of, when_used="json"), SkipJsonSchema()]
"""The type of a config key that takes a callable. JSON gets only its name."""


class PickledCallable:
    """A snapshot of a callable and all that it refers to. Only the process that calls it unpickles it."""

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
        self.source = source_of(function)
        # A module's functions are pickled by reference, but another node may lack the module, so also pickle
        # them by value.
        module = sys.modules.get(getattr(_unwrap_partial(function), "__module__", ""))
        if module and module.__name__ not in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
            cloudpickle.register_pickle_by_value(module)
            with suppress(Exception):  # the pickle by reference may still work
                self._pickles.append(cloudpickle.dumps(function))
            cloudpickle.unregister_pickle_by_value(module)

    def unpickle(self) -> Callable[..., Any]:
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
        return self.unpickle()(**arguments)


def _unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrap_partial(function.func) if isinstance(function, partial) else function


def code_fingerprint(given: object, path: str | None) -> str:
    """A hash of a callable or, if `given` is a name, of its file. It is the same in every process."""
    if callable(given):
        return given.fingerprint if isinstance(given, PickledCallable) else callable_fingerprint(given)
    return "" if path in (None, IN_PYTHON) else fingerprint(str(path))


def import_name(path: str, name: str, kind: str) -> Any:
    """What the user's file or module has under that name. `kind` is the word for it in a message."""
    module = import_user_module(path)
    if (found := getattr(module, name, None)) is None:
        close = difflib.get_close_matches(name, [k for k, v in vars(module).items() if callable(v)], n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"{path} has no {kind} {name!r}{hint}")
    return found
