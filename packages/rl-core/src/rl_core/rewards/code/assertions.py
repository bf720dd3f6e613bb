"""Cutting the Python source of a row's tests into steps, so that each test is counted by itself."""

import ast
import builtins
import collections
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rl_core.errors import InputError

# Tests that were written to follow the solution in one file rely on its imports.
_IMPORTS = {
    **{name: f"from collections import {name}" for name in collections.__all__},
    **{name: f"from math import {name}" for name in ("isclose", "inf")},
    **{name: f"from typing import {name}" for name in ("Any", "Dict", "List", "Optional", "Set", "Tuple")},
}
_MODULES = {name: f"import {name}" for name in (*sys.stdlib_module_names, "numpy", "pytest")}
_MODULES["np"] = "import numpy as np"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class FunctionTests:
    """Tests that call the solution."""

    steps: Sequence[tuple[str, bool]]
    """Each statement, and whether it ends a test."""
    replaced: Sequence[str] = ()
    """Names that mean the solution's function even if Python has a built-in of that name."""
    calls: Sequence[Any] = ()
    """JSON data, which the steps read as `_calls`."""
    prompt: str = ""
    """The start of the solution, where the prompt is one."""

    def __len__(self) -> int:
        return sum(ends_test for _, ends_test in self.steps)


@lru_cache(maxsize=16)  # the responses of a group have the same tests
def read_assertions(source: str, entry_point: str | None, prompt: str) -> FunctionTests:
    """`prompt` is used only if it is Python that defines `entry_point`, as HumanEval's is."""
    try:
        statements = list(_plain_statements(_parse(source)))
        helpers = _prompt_helpers(prompt, entry_point)
        statements = _with_check_inlined(statements, entry_point)
        statements += _uncalled_tests(statements)
    except (SyntaxError, RecursionError) as error:
        raise InputError(f"the tests are not valid Python: {error}") from None
    ends = [_is_test(statement) for statement in statements]
    if not any(ends):
        raise InputError(f"the tests assert nothing: {source!r:.80}")
    last = max(index for index, is_test in enumerate(ends) if is_test)
    ends[last], ends[-1] = False, True  # what follows the last test belongs to it
    imports, replaced = _resolve_names([*(helpers or []), *statements], entry_point)
    steps = [(step, False) for step in (*imports, *map(ast.unparse, helpers or []))]
    steps += zip(map(ast.unparse, statements), ends, strict=True)
    return FunctionTests(steps, replaced, prompt="" if helpers is None else prompt)


def _parse(source: str) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):  # about the data's escape sequences
        tree = ast.parse(source, "tests")
        compile(tree, "tests", "exec")  # this finds more, such as a `return` outside a function
    return tree.body


def _prompt_helpers(prompt: str, entry_point: str | None) -> list[ast.stmt] | None:
    """The rest of the prompt's code. Tests that use it must not get the solution's version."""
    with suppress(SyntaxError, ValueError):
        statements = _parse(prompt) if entry_point else []
        helpers = [s for s in statements if not (isinstance(s, _DEFINITIONS) and s.name == entry_point)]
        if len(helpers) < len(statements):
            return helpers
    return None


def _plain_statements(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                yield from _plain_statements(statement.body)
            case ast.Expr(value=ast.Call(func=ast.Attribute(ast.Name(id="unittest" | "pytest"), "main"))):
                pass  # `_uncalled_tests` finds their tests
            case ast.ImportFrom(module="solution"):
                for name in statement.names:
                    yield from _parse(f"{name.asname} = {name.name}" if name.asname else "")
            case ast.Expr(value=ast.Compare() as comparison):  # it would otherwise always pass
                yield from _parse(f"assert {ast.unparse(comparison)}")
            case _:
                yield statement


def _with_check_inlined(statements: list[ast.stmt], entry_point: str | None) -> list[ast.stmt]:
    """Call HumanEval's `check(candidate)`, statement by statement where that means the same."""
    check = next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check"), None)
    if check is None or len(check.args.args) != 1:
        return statements
    if "check" not in _used_names(statements):
        if entry_point is None:
            raise InputError("the tests define check(), but the row has no entry_point to give it")
        statements = [*statements, *_parse(f"check({entry_point})")]
    match statements[-1]:
        case ast.Expr(value=ast.Call(func=ast.Name(id="check"), args=[candidate])):
            body = [f"{check.args.args[0].arg} = {ast.unparse(candidate)}", *map(ast.unparse, check.body)]
            with suppress(SyntaxError):
                return [*statements[:-1], *_parse("\n".join(body))]
    return statements


def _uncalled_tests(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Calls of the functions and methods that pytest or unittest would find."""
    used, calls = _used_names(statements), []
    for statement in statements:
        if not isinstance(statement, _DEFINITIONS) or statement.name in used:
            continue
        in_class = isinstance(statement, ast.ClassDef)
        for test in statement.body if in_class else [statement]:
            if isinstance(test, ast.FunctionDef | ast.AsyncFunctionDef) and test.name.startswith("test"):
                if isinstance(test, ast.AsyncFunctionDef) or len(test.args.args) > in_class:
                    raise InputError(f"{test.name} is async or takes arguments, and such tests cannot be run")
                calls += [f"_run_method({statement.name}, {test.name!r})" if in_class else f"{test.name}()"]
    return _parse("\n".join(calls))


def _is_test(statement: ast.stmt) -> bool:
    if isinstance(statement, _DEFINITIONS) or not _used_names([statement]):  # `assert True` earns nothing
        return False
    for node in ast.walk(statement):
        match node:
            case ast.Assert() | ast.Raise():
                return True
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                if name.startswith(("assert", "test", "_run_method")) or name in ("check", "raises"):
                    return True
    return False


def _used_names(statements: Sequence[ast.stmt]) -> set[str]:
    return {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _resolve_names(statements: Sequence[ast.stmt], entry_point: str | None) -> tuple[list[str], list[str]]:
    """The imports that the tests leave out, and any name that must be taken for the solution's."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    free, modules, innermost_calls = _used_names(statements), set(), []
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                free.discard(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                free.discard(name)
            case ast.alias():
                free.discard((node.asname or node.name).partition(".")[0])
            case ast.Attribute(value=ast.Name(id=name)) if name in _MODULES:
                modules.add(name)
            case ast.Call(func=ast.Name(id=name)):
                if not any(isinstance(inner, ast.Call) for own in node.args for inner in ast.walk(own)):
                    innermost_calls.append(name)
    replaced = [entry_point] if entry_point else []
    if not replaced and not free - modules - _IMPORTS.keys() - vars(builtins).keys() - {"_run_method"}:
        replaced = [name for name in innermost_calls if name in free][:1]  # one task of MBPP is `sum`
    wanted = sorted(free - set(replaced))
    return [
        _MODULES[n] if n in modules else _IMPORTS[n] for n in wanted if n in modules or n in _IMPORTS
    ], replaced
