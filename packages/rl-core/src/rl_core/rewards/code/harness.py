"""The program of both sandboxes when tests call a solution. It runs alone, without rl_core.

One sandbox holds the solution, and answers requests. The other holds the tests, trusts no reply, and is the
only one whose output is read. Each has a `job.json`, and a socket to the other as its standard input. Only
plain data crosses. Any other object stays with the solution, and the tests get a `Remote` for it.
"""

import builtins
import json
import math
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

# The tests' report. USED comes before the first request, and BROKEN is followed by a message.
USED, PASSED, FAILED, BROKEN = "u", "+", "-", "!"
TOLERANCE = 1e-6

# What LeetCode's starter code takes for granted.
_PRELUDE = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from collections import *
"""
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "dict": dict}
_TEXT_NUMBERS = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions"}


class Channel:
    """Lines of JSON. `refer` gives a number to an object that is not plain data, and `resolve` finds it."""

    def __init__(self, refer: Callable[[Any], int]) -> None:
        self._refer = refer
        self._reader, self._writer = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        sys.set_int_max_str_digits(0)

    def pack(self, *values: Any) -> bytes:
        return json.dumps(self._encode(values)).encode() + b"\n"

    def send(self, line: bytes) -> None:
        self._writer.write(line)
        self._writer.flush()

    def receive(self, resolve: Callable[[int], Any]) -> Any:
        return _decode(json.loads(self._reader.readline()), resolve)

    def _encode(self, value: Any) -> Any:
        """A subclass crosses as its plain type, so it cannot bring an `__eq__` of its own."""
        if value is None or isinstance(value, int | float | str):
            return value
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [self._encode(item) for item in value]]
        for name, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                return [name, [self._encode(item) for item in value.items()]]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, range):
            return ["range", [value.start, value.stop, value.step]]
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            items = self._encode(value.tolist())
            return ["array", [items, value.dtype.str]] if isinstance(value, numpy.ndarray) else items
        if type(value).__name__ in _TEXT_NUMBERS:
            return [type(value).__name__, str(value)]
        return ["object", self._refer(value)]


def _decode(data: Any, resolve: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    name, content = data
    if kind := _COLLECTIONS.get(name):
        return kind(_decode(item, resolve) for item in content)
    if kind := _MAPPINGS.get(name):
        return kind(dict(_decode(item, resolve) for item in content))
    if name == "bytes":
        return bytes.fromhex(content)
    if name == "range":
        return range(*content)
    if name == "array":
        dtype = content[1] if content[1][1] in "biufcSU" else "O"  # any other would not cross back
        return __import__("numpy").array(_decode(content[0], resolve), dtype)
    if name == "object":
        return resolve(content)
    return getattr(__import__(_TEXT_NUMBERS[name]), name)(str(content))


def _changeable(arguments: Any, keywords: Any) -> list[Any]:
    return [value for value in (*arguments, *keywords.values()) if isinstance(value, list | dict | set)]


def serve_solution(sources: list[str]) -> None:
    objects: dict[int, Any] = {}
    numbers: dict[int, int] = {}

    def refer(value: Any) -> int:
        objects[number := numbers.setdefault(id(value), len(numbers))] = value
        return number

    def find(name: str) -> Any:
        if not loaded:
            raise RuntimeError("the solution raised an error when it was loaded")
        if name not in vars(module) and hasattr(vars(module).get("Solution"), name):
            return getattr(module.Solution(), name)
        return getattr(module, name)

    def call(function: Any, arguments: Any, keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        return result, _changeable(arguments, keywords) if result is None else []

    operations: dict[str, Any] = {"find": find, "call": call, "item": lambda owner, key: owner[key]}
    operations |= {f.__name__: f for f in (getattr, setattr, bool, len, str, repr, iter, isinstance)}
    operations["next"] = lambda iterator: next(((item,) for item in iterator), ())
    channel, loaded = Channel(refer), False
    module = sys.modules["solution"] = type(sys)("solution")
    with suppress(BaseException):
        for source in (_PRELUDE, *sources):
            exec(compile(source, "solution.py", "exec"), vars(module))
        loaded = True
    while True:  # until the tests end, and `receive` fails
        operation, *operands = channel.receive(objects.__getitem__)
        try:
            reply = channel.pack(None, operations[operation](*operands))
        except BaseException as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = channel.pack(kind.__name__, str(error))
        channel.send(reply)


class Solution:
    """The tests' side of the channel, and their report."""

    def __init__(self) -> None:
        self._report = os.dup(1)
        self.channel = Channel(self._refer)
        self._remotes: dict[tuple[int, bool, bool], Remote] = {}
        self.used = False

    def report(self, mark: str) -> None:
        os.write(self._report, mark.encode(errors="replace"))

    def give_up(self, cause: str) -> NoReturn:
        self.report(BROKEN + cause[:500])
        os._exit(0)

    def ask(self, *request: Any, has_methods: bool = False, may_call: bool = True) -> Any:
        def resolve(number: int) -> Remote:
            key = (int(number), has_methods, may_call)
            return self._remotes.setdefault(key, Remote(self, *key))

        line = self.channel.pack(*request)
        if not self.used:
            self.used = True
            self.report(USED)
        try:
            self.channel.send(line)
            error, value = self.channel.receive(resolve)
        except Exception:  # it ended or sent nonsense; leave, since a test might catch an exception
            os._exit(0)
        if error is None:
            return value
        kind = getattr(builtins, str(error), None)
        # SystemExit would end the tests, StopIteration a loop of theirs, and ImportError means broken tests.
        is_safe = isinstance(kind, type) and not issubclass(kind, StopIteration | ImportError)
        raise (kind if is_safe and kind and issubclass(kind, Exception) else RuntimeError)(str(value))

    def _refer(self, value: Any) -> int:
        if not isinstance(value, Remote):
            self.give_up(f"they pass the solution a {type(value).__name__}, and only plain data can reach it")
        return value._number


class Remote:
    """An object of the solution. It equals only itself, and takes part in no arithmetic.

    It `has_methods` only if the tests made it from a capitalised name, as in `Stack()`. Otherwise a function
    could return an object that agrees to everything, as in `f(1).startswith("expected")`.
    """

    _solution: Solution
    _number: int
    _has_methods: bool
    _may_call: bool

    def __init__(self, solution: Solution, number: int, has_methods: bool, may_call: bool) -> None:
        vars(self).update(_solution=solution, _number=number, _has_methods=has_methods, _may_call=may_call)

    def _ask(self, operation: str, *operands: Any, may_call: bool = True) -> Any:
        return self._solution.ask(
            operation, self, *operands, has_methods=self._has_methods, may_call=may_call
        )

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if not self._may_call:
            raise TypeError("the methods of an object that a function returned cannot be called")
        result, changed = self._ask("call", arguments, keywords)
        if result is not None:  # or it could pass `f(items) == sorted(items)` by emptying the list
            return result
        pack = self._solution.channel.pack
        for own, new in zip(_changeable(arguments, keywords), changed, strict=True):
            if pack(own) != pack(new):  # it worked in place
                own.clear()
                own.extend(new) if isinstance(own, list) else own.update(new)
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._ask("getattr", name, may_call=self._has_methods)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        if not self._has_methods:
            raise TypeError("an object that a function returned cannot be indexed")
        return self._ask("item", key)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._ask("iter")
        while item := self._solution.ask("next", iterator, has_methods=self._has_methods):
            yield item[0]

    def __next__(self) -> Any:
        return next(iter(self))

    def __bool__(self) -> bool:
        return self._ask("bool") is True

    def __len__(self) -> int:
        return int(self._ask("len"))

    def __str__(self) -> str:
        return str(self._ask("str"))

    def __repr__(self) -> str:
        return str(self._ask("repr"))

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._solution.ask("isinstance", value, self) is True


class _Builtins(dict[str, Any]):
    """A name that neither the tests nor Python define is the solution's, so it cannot replace `abs`."""

    def __init__(self, solution: Solution, replaced: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in replaced})
        self._solution = solution

    def __missing__(self, name: str) -> Any:
        value = self._solution.ask("find", name, has_methods=name[0].isupper())
        if isinstance(value, Remote):
            self[name] = value
        return value


def matches_json(actual: Any, expected: Any) -> bool:
    """JSON has no tuples, only text as keys, and rounded floats."""
    if hasattr(type(actual), "tolist"):
        actual = actual.tolist()
    if isinstance(expected, list):
        same_length = isinstance(actual, list | tuple) and len(actual) == len(expected)
        return same_length and all(map(matches_json, actual, expected))
    if isinstance(expected, dict) and isinstance(actual, dict):
        keys = [key if isinstance(key, str) else json.dumps(key) for key in actual]
        values = map(expected.get, keys)
        return sorted(keys) == sorted(expected) and all(map(matches_json, actual.values(), values))
    if isinstance(expected, float) and isinstance(actual, int | float):
        return math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(actual == expected)


def _run_method(test_class: Any, name: str) -> None:
    if hasattr(test_class, "debug"):  # a unittest.TestCase
        test_class.setUpClass()
        test_class(name).debug()
    else:
        getattr(test := test_class(), "setup_method", lambda: None)()
        getattr(test, name)()


def run_tests(steps: list[tuple[str, bool]], replaced: list[str], calls: Any, done: int, every: bool) -> None:
    """Run the tests after the first `done`, up to the first that fails unless `every` one is wanted.

    Each step is a statement, and whether it ends a test.
    """
    solution, number, failed = Solution(), 0, False
    names: dict[str, Any] = {"__name__": "tests", "__builtins__": _Builtins(solution, replaced)}
    names |= {"_run_method": _run_method, "_matches_json": matches_json, "_calls": calls}
    for source, ends_test in steps:
        try:
            if number >= done or not ends_test:
                exec(compile(source, "tests.py", "exec"), names)
        except BaseException as error:
            if isinstance(error, ImportError) or not (solution.used or done):
                solution.give_up(f"`{source[:80]}` raises {type(error).__name__}: {error}")
            failed = True
        if number >= done and (ends_test or (failed and not every)):
            solution.report(FAILED if failed else PASSED)
            if failed and not every:
                return
        if ends_test:
            number, failed = number + 1, False


if __name__ == "__main__":
    with os.fdopen(os.open("job.json", os.O_RDONLY)) as file:
        job = json.load(file)
    serve_solution(**job) if "sources" in job else run_tests(**job)
    os._exit(0)
