"""Finding the tests in a dataset's row, in the shapes that public datasets have."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_core.data.rows import is_blank, list_columns, look_up, parse_cell
from rl_core.errors import InputError
from rl_core.rewards.code.assertions import FunctionTests, read_assertions

TEST_COLUMNS = ("input_output", "test", "tests", "test_list", "test_cases", "unit_tests", "verification_info")
_FUNCTION_COLUMNS = ("fn_name", "entry_point", "func_name", "metadata.func_name")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solution", "solutions")
_PAIR_KEYS = (("input", "output"), ("input", "expected_output"), ("stdin", "stdout"))


@dataclass(frozen=True)
class ProgramTests:
    """Tests that run the solution as a program."""

    pairs: Sequence[tuple[str, str]]
    """Each standard input, and the output that is expected for it."""

    def __len__(self) -> int:
        return len(self.pairs)


def read_tests(
    fields: Mapping[str, Any], answer: str | None, key: str | None
) -> ProgramTests | FunctionTests:
    """The tests in the column `key`, or else in a usual column or the answer. Raises `InputError`."""
    row = dict(fields)
    value = _first(row, [key] if key else TEST_COLUMNS)
    if value is not None:
        return _read(value, row)
    looked = f"in {key!r}" if key else f"in its answer or in a column named {', '.join(TEST_COLUMNS)}"
    missing = f"the row has no tests {looked}; {list_columns([row])}. Name their column with tests_key"
    if key or not answer:
        raise InputError(missing)
    try:
        return _read(answer, row)
    except InputError as error:
        raise InputError(f"{missing}. In the answer, {error}") from None


def reference_solution(fields: Mapping[str, Any]) -> str | None:
    """A right solution, if the row has one."""
    value = parse_cell(_first(dict(fields), _SOLUTION_COLUMNS))
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else None


def _first(row: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((value for key in keys if not is_blank(value := look_up(row, key))), None)


def _read(value: Any, row: dict[str, Any]) -> ProgramTests | FunctionTests:
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    if is_json and isinstance(value := parse_cell(value.strip()), str):
        raise InputError(f"the tests are not valid JSON: {value!r:.80}")
    if isinstance(value, dict):
        row = {**row, **{name: item for name, item in value.items() if not is_blank(item)}}
        if (nested := _first(value, [*TEST_COLUMNS, "assert_case"])) is not None:
            return _read(nested, row)
        if (inputs := value.get("inputs")) is not None:
            outputs = value.get("outputs")
            if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
                raise InputError("the tests' inputs and outputs must be lists of the same length")
            return _from_pairs(list(zip(inputs, outputs, strict=True)), row)
    items = [parse_cell(item) for item in value] if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str) for item in items):
        pairs = [_pair(item) for item in items]
        return _from_pairs(pairs, {**row, **_first_function(items)})
    setup = [parse_cell(look_up(row, column)) or [] for column in _SETUP_COLUMNS]
    parts = [str(part) for cell in (*setup, items) for part in (cell if isinstance(cell, list) else [cell])]
    prompt = look_up(row, "prompt")
    source = "\n".join(map(textwrap.dedent, parts))
    return read_assertions(source, _function_name(row), prompt if isinstance(prompt, str) else "")


def _first_function(items: list[dict[str, Any]]) -> dict[str, str]:
    """Some datasets name the function in each pair."""
    return {"fn_name": name} if items and (name := _function_name(items[0])) else {}


def _function_name(row: dict[str, Any]) -> str | None:
    return None if (name := _first(row, _FUNCTION_COLUMNS)) is None else str(name).strip()


def _pair(item: Any) -> tuple[Any, Any]:
    for given, expected in _PAIR_KEYS:
        if isinstance(item, dict) and given in item and expected in item:
            return item[given], item[expected]
    raise InputError(f"a test must be an assertion, or have an input and an output, but is {item!r:.80}")


def _from_pairs(pairs: list[tuple[Any, Any]], row: dict[str, Any]) -> ProgramTests | FunctionTests:
    if not pairs:
        raise InputError("the list of tests is empty")
    if (name := _function_name(row)) is None:
        if any(expected is None for _, expected in pairs):
            raise InputError("a test has no output")
        return ProgramTests([(_as_lines(given), _as_lines(expected)) for given, expected in pairs])
    if not all(part.removesuffix("()").isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r:.80} is not the name of a function")
    calls = [_as_call(*pair) for pair in pairs]
    test = f"_result = {name}(*_calls[_number][0])\nassert _matches_json(_result, _calls[_number][1])"
    # APPS and TACO put each result of some rows into a list of one item.
    if all(isinstance(expected, list) and len(expected) == 1 for _, expected in pairs):
        test += " or _matches_json([_result], _calls[_number][1])"
    return FunctionTests([(f"_number = {n}\n{test}", True) for n in range(len(calls))], [name], calls)


def _as_lines(value: Any) -> str:
    if isinstance(value, list):
        rows = (" ".join(map(str, line)) if isinstance(line, list) else str(line) for line in value)
        return "".join(row.removesuffix("\n") + "\n" for row in rows)
    return "" if value is None else str(value).replace("\r\n", "\n")


def _as_call(given: Any, expected: Any) -> tuple[list[Any], Any]:
    """The arguments and the result. LiveCodeBench and verl write each argument as a line of JSON."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = [json.loads(line) for line in given.strip().split("\n")]
            expected = json.loads(expected) if isinstance(expected, str) else expected
    return given if isinstance(given, list) else [given], expected
