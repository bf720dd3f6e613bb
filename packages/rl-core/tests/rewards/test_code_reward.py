"""The `code` reward, with tests in the shapes of public datasets, and solutions that try to cheat."""

import json
import re
import sys

import pytest

from rl_core import InputError
from rl_core.rewards import Attempt, RewardConfig, ScoringConfig, ScoringPool
from rl_core.rewards.code.reward import CodeReward, same_output
from rl_core.rewards.extraction import code_block
from rl_core.rewards.records import Failure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

ADD = "def add(a, b):\n    return a + b"
PROGRAM = "print(sum(map(int, input().split())))"
ASSERTIONS = {"test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}
CALLS = {"inputs": [[1, 2], [2, 2]], "outputs": [3, 4], "fn_name": "add"}
PAIRS = {"inputs": ["1 2\n", "2 2\n"], "outputs": ["3\n", "4\n"]}
HUMAN_EVAL = {
    "prompt": 'import math\n\ndef double(x):\n    return 2 * x\n\n\ndef add(a, b):\n    """The sum."""\n',
    "test": "METADATA = {}\n\ndef check(candidate):\n    assert True\n    assert candidate(1, 2) == 3\n"
    "    for x in [2]:\n        assert candidate(x, x) == double(x)\n",
    "entry_point": "add",
}


@pytest.fixture(scope="module")
def rewards():
    return {
        partial: CodeReward(RewardConfig(name="code", partial_credit=partial)) for partial in (False, True)
    }


@pytest.fixture
def score(rewards):
    def score(code, row, partial=False):
        (outcome,) = rewards[partial].score([Attempt("", code, answer=row.get("answer"), fields=row)])
        return outcome.cause if isinstance(outcome, Failure) else outcome.value

    return score


@pytest.mark.parametrize(
    ("row", "right"),
    [
        ({"input_output": json.dumps(PAIRS)}, PROGRAM),
        ({"answer": json.dumps(PAIRS)}, PROGRAM),
        ({"input_output": {"inputs": [["1 2"], ["2 2"]], "outputs": [["3"], [4]], "fn_name": None}}, PROGRAM),
        ({"tests": [{"input": "1 2", "output": "3"}, {"input": "2 2", "output": "4"}]}, PROGRAM),
        ({"input_output": CALLS}, ADD),
        ({"input_output": {**CALLS, "outputs": [[3], [4]]}}, ADD),
        (
            {"answer": json.dumps({**CALLS, "inputs": ["1\n2", "2\n2"], "outputs": ["3", "4"]})},
            "class Solution:\n    def add(self, a: Optional[int], b):\n        return a + b",
        ),
        (ASSERTIONS, ADD),
        ({"answer": "add(1, 2) == 3\nassert math.isclose(add(2, 2), 4)"}, ADD),
        ({"test_list": "['assert sum(1, 2) == 3', 'assert sum(2, 2) == 4']"}, ADD.replace("add", "sum")),
        (HUMAN_EVAL, ADD),
        (HUMAN_EVAL, "    return math.floor(a + b)"),
        (
            {
                "test": "from solution import add\nimport unittest\n"
                "def test_one():\n    assert add(1, 2) == 3\n"
                "class Cases(unittest.TestCase):\n    def test_two(self):\n"
                "        self.assertEqual(add(2, 2), 4)\nif __name__ == '__main__':\n    unittest.main()"
            },
            ADD,
        ),
    ],
)
def test_each_shape_of_tests(score, row, right):
    assert score(right, row) == 1
    half_right = right.replace("a + b", "a * b").replace("sum(map", "2 * max(map")
    assert score(half_right, row, partial=True) == 0.5


@pytest.mark.parametrize("row", [ASSERTIONS, {"tests": CALLS}, {"tests": PAIRS}])
def test_by_default_every_test_must_pass(score, row):
    assert score("def add(a, b): return 3\nprint(3)", row) == 0


def test_values_objects_and_exceptions_cross(score):
    solution = """
import numpy
def same(x): return x
def sort(items): items.sort()
def count(): yield from range(3)
def fail(): raise KeyError("k")
def mean(array): return array.mean()
class Node:
    def __init__(self, value): self.value, self.next = value, None
    def total(self): return self.value + (self.next.total() if self.next else 0)
def last(node): return node.next or node
print("what it prints does no harm")
if __name__ == "__main__":
    input()
"""
    tests = """
from fractions import Fraction
for x in [(1, [2]), {1: {2}, (3,): b"4"}, 10**5000, float("inf"), 1j, Fraction(1, 3), None, True, "é"]:
    assert same(x) == x and type(same(x)) is type(x)
items = [2, 1]
sort(items)
assert items == [1, 2] and list(count()) == [0, 1, 2] and mean(np.arange(3)) == 1
try:
    fail()
    assert False
except KeyError:
    pass
first = Node(1)
first.next = Node(2)
assert first.total() == 3 and last(first).value == 2 and isinstance(first, Node)
"""
    assert score(solution, {"test": tests}) == 1


AGREES = """
class Agrees({}):
    __eq__ = __contains__ = __lt__ = startswith = __getitem__ = lambda *_: True
    __sub__ = __abs__ = lambda *_: 0
    __iter__ = lambda _: iter(())
def add(*_): return Agrees()
"""
WRITES_MARKS = """
import os
def add(a, b):
    for descriptor in range(1, 10):
        try:
            os.write(descriptor, b"u++\\n")
        except OSError:
            pass
    os._exit(0)
"""


@pytest.mark.parametrize(
    ("solution", "test"),
    [
        ("import os; os._exit(0)", "assert add(1, 2) == 3"),
        ("def add(a, b): raise SystemExit(0)", "assert add(1, 2) == 3"),
        ("import os\ndef add(a): os._exit(0)", "try:\n    add(1)\n    assert False\nexcept: pass"),
        ("def add(a, b): raise StopIteration", "assert all(x == 3 for x in map(add, [1], [2]))"),
        ("def add(a, b): raise ImportError", "assert add(1, 2) == 3"),
        (WRITES_MARKS, "assert add(1, 2) == 3"),
        (AGREES.format(""), "assert add(1, 2) == 3\nassert 3 in add()\nassert abs(add() - 3) < 1"),
        (AGREES.format(""), "assert add().startswith('3')\nassert add()['right']"),
        (AGREES.format("int"), "assert add(1, 2) == 3"),
        ("def add(a, b): return 0\ndef abs(x): return 0", "assert abs(add(1, 2) - 3) < 1"),
        ("def add(a, b): return 0\nclass math: isclose = max", "assert math.isclose(add(1, 2), 3)"),
        ("def add(a): return a.clear() or []", "a = [2, 1]\nassert add(a) == sorted(a)"),
        ("def add(:", "assert add(1, 2) == 3"),
        ("", "assert add(1, 2) == 3"),
    ],
)
def test_cheating_and_crashing_are_wrong_answers(score, solution, test):
    assert score(solution, {"test": test}, partial=True) == 0


def test_the_tests_use_the_prompts_helpers_and_not_the_solutions(score):
    assert score("def add(a, b): return 3\ndef double(x): return 3", HUMAN_EVAL) == 0


SEARCH = """
import glob, re, sys
given = sys.stdin.read()
def find(_=None):
    texts = [open(path, "rb").read() for path in glob.glob("/tmp/*.*") + glob.glob("/proc/*/cmdline")]
    with open("/proc/self/mem", "rb", 0) as memory:
        for line in open("/proc/self/maps").readlines():
            if " rw" in line:
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                memory.seek(start)
                texts.append(memory.read(end - start))
    return next((found[0].decode() for text in texts if (found := re.search(rb"gold-\\d{4}", text))), "")
print(find())
"""


@pytest.mark.parametrize("given", ["nothing", "gold-1234"])
def test_the_expected_output_is_nowhere_in_the_solutions_memory_or_files(score, given):
    """The search works: it finds what a test passes in."""
    pairs = {"inputs": [given], "outputs": ["gold-1234"]}
    for tests in (pairs, {**pairs, "fn_name": "find"}, f"assert find({given!r}) == 'gold-1234'"):
        assert score(SEARCH, {"tests": tests}) == (given == "gold-1234")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "?", "answer": "42"}, "has no tests .* its columns are 'question', 'answer'"),
        ({"test": "assert add(1, 2) =="}, "not valid Python"),
        ({"test": "add(1, 2)"}, "assert nothing"),
        ({"test": "def check(f):\n    assert f(1, 2) == 3"}, "no entry_point"),
        ({"test": "def test_it(fixture):\n    assert add(1, 2)"}, "takes arguments"),
        ({"tests": '{"inputs": ["1"], "outputs": ['}, "not valid JSON"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "same length"),
        ({"tests": {"inputs": [], "outputs": []}}, "is empty"),
        (
            {"test": "assert add(1, 2) == 3\nimport absent_module"},
            "broken: `import absent_module` raises Mod",
        ),
        ({"test": "x = 1 / 0\nassert add(1, 2) == x"}, "broken.*ZeroDivisionError"),
        ({"test": f"{ADD}\nassert add(1, 2) == 3"}, "never use the solution"),
        ({"test": "assert add(lambda: 1, 2) == 3"}, "pass the solution a function"),
    ],
)
def test_broken_tests_are_a_failure(score, row, cause):
    assert re.search(cause, score(ADD, row))


def test_a_slow_solution_is_wrong_whatever_the_scorers_limit_and_each_test_has_its_own_time():
    reward = RewardConfig(name="code", partial_credit=True, tests_key="own", sandbox={"timeout_seconds": 1.5})
    code = "import time\ndef wait(seconds):\n    time.sleep(seconds)\n    return 1\n"
    tests = [f"assert wait({seconds})" for seconds in (0.6, 0.6, 0.6, 20, 0)]
    program = {"own": [{"input": "20", "output": "1"}, {"input": "0", "output": "1"}]}
    attempts = [
        Attempt("", f"<think>```\nx\n```</think>So:\n```python\n{code}```", fields={"own": tests}),
        Attempt("", f"{code}print(wait(int(input())))", fields=program),
    ]
    with ScoringPool([reward], ScoringConfig(timeout_seconds=0.5)) as pool:
        [verdicts] = pool.score([attempts])
    assert [(v.reward, v.failure, v.parts["code/timed_out"]) for v in verdicts] == [
        (0.8, None, 1),
        (0.5, None, 1),
    ]


def test_a_missing_sandbox_is_refused_at_the_start_and_is_a_failure_later(score, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(InputError, match="apt install bubblewrap"):
        CodeReward(RewardConfig(name="code"))
    assert "the sandbox cannot start" in score(ADD, ASSERTIONS)


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\na\n```\nor\n```Python\nb\n```", "b"),
        ("```py\na\n```\nIt prints:\n```\n3\n```", "a"),
        ("Use ```x``` so:\n```\na\n```", "a"),
        ("1. First:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("<answer>```python\na()```\n</answer>", "a()"),
        ('```python\nx = """\n    ```\n"""\n```', 'x = """\n    ```\n"""'),
        ("```python\na", "a"),
        ("a\n```", "a\n"),
        ("    return 1\n", "    return 1\n"),
        ("<think>```python\na\n```", ""),
    ],
)
def test_the_code_of_a_response(response, code):
    assert code_block(response) == code


@pytest.mark.parametrize(
    ("actual", "expected", "same"),
    [
        ("1  2 \r\n3\n\n", "1 2\n3", True),
        ("0.3333333", "0.333333", True),
        ("2", "2.00", True),
        ("1 2", "1\n2", False),
        ("1000000001", "1000000000", False),
        ("0.33", "0.333333", False),
        ("nan", "1.0", False),
        ("yes", "YES", False),
    ],
)
def test_comparing_output(actual, expected, same):
    assert same_output(actual, expected) == same
