"""Running a response's code against a row's tests."""

import json
import math
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from rl_core.errors import InputError
from rl_core.rewards.code import harness
from rl_core.rewards.code.assertions import FunctionTests
from rl_core.rewards.code.row_tests import ProgramTests, read_tests
from rl_core.rewards.config import RewardConfig
from rl_core.rewards.extraction import code_block
from rl_core.rewards.records import Attempt, Failure, RewardOutcome, Score
from rl_core.sandbox import Sandbox, SandboxError, SandboxLimits, check_sandbox
from rl_core.sandbox.running import OVERHEAD_SECONDS

MAX_TIMEOUTS = 3
"""With `partial_credit`, the tests after this many time-outs count as failed without being run."""

_HARNESS = Path(harness.__file__).read_text()
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class CodeReward:
    """The `Reward` for `name: code`."""

    per_group = False

    def __init__(self, config: RewardConfig) -> None:
        check_sandbox()
        self._key, self._partial = config.tests_key, config.partial_credit
        self._limits = config.sandbox or SandboxLimits()

    def prepare(self, attempts: Sequence[Attempt]) -> float:
        """Each test has the sandbox's limit, so that a slow solution is wrong, and is not a failure."""
        try:
            tests = sum(len(read_tests(attempt.fields, attempt.answer, self._key)) for attempt in attempts)
        except InputError:  # `score` reports it
            return 0.0
        return min(tests * (self._limits.timeout_seconds + OVERHEAD_SECONDS), 7 * 86400)

    def score(self, attempts: Sequence[Attempt]) -> list[RewardOutcome]:
        return [self._score_one(attempt) for attempt in attempts]

    def _score_one(self, attempt: Attempt) -> RewardOutcome:
        passed = timeouts = 0
        try:
            tests = read_tests(attempt.fields, attempt.answer, self._key)
            code = code_block(attempt.response)
            if isinstance(tests, ProgramTests):
                results = self._run_as_program(code, tests)
            else:
                results = self._run_as_module(code, tests)
            for is_right, timed_out in results:
                passed, timeouts = passed + is_right, timeouts + timed_out
                if timeouts == MAX_TIMEOUTS or not (is_right or self._partial):
                    break
        except (InputError, SandboxError) as error:
            return Failure("error", f"cannot test the response: {error}")
        value = passed / len(tests) if self._partial else float(passed == len(tests))
        return Score(value, {"timed_out": float(timeouts > 0)})

    def _run_as_program(self, code: str, tests: ProgramTests) -> Iterator[tuple[bool, bool]]:
        """For each test, whether it passed and whether it timed out. No sandbox sees an expected output."""
        for given, expected in tests.pairs:
            room = max(self._limits.output_bytes, 2 * len(expected.encode()))
            limits = self._limits.model_copy(update={"output_bytes": room})
            with Sandbox(code, limits, stdin=given) as sandbox:
                result = sandbox.wait()
            yield (
                result.succeeded and same_output(result.stdout, expected),
                result.timed_out,
            )

    def _run_as_module(self, code: str, tests: FunctionTests) -> Iterator[tuple[bool, bool]]:
        # An indented response continues the prompt's function. Any other may use the prompt's imports.
        continues = code.lstrip("\r\n").startswith((" ", "\t")) and tests.prompt
        sources = [f"{tests.prompt}\n{code}"] if continues else [tests.prompt, code]
        done = 0
        while done < len(tests):
            marks, timed_out = self._run_pair(sources, tests, done)
            yield from ((mark == harness.PASSED, False) for mark in marks)
            done += len(marks) + 1
            if done <= len(tests):  # this test hung or crashed, and the rest get a new solution
                yield False, timed_out

    def _run_pair(self, sources: list[str], tests: FunctionTests, done: int) -> tuple[str, bool]:
        """The mark of each test that ended, after the first `done`, and whether time ran out."""
        job = {"steps": tests.steps, "replaced": tests.replaced, "calls": tests.calls}
        jobs = [{"sources": sources}, {**job, "done": done, "every": self._partial}]
        limits = self._limits.model_copy(update={"output_bytes": len(tests) + 4096})  # only marks are printed
        with ExitStack() as stack:
            first, second = socket.socketpair()
            with first, second:
                solution, checker = (
                    stack.enter_context(
                        Sandbox(_HARNESS, limits, stdin=end, files={"job.json": json.dumps(own)})
                    )
                    for end, own in zip((first, second), jobs, strict=True)
                )

            def restart_clocks(_: bytes) -> None:
                solution.restart_clock()
                checker.restart_clock()

            result = checker.wait(restart_clocks)
            marks, _, cause = result.stdout.partition(harness.BROKEN)
            if cause:
                raise InputError(f"the tests are broken: {cause}")
            if harness.USED not in marks and not done:
                ending = "" if result.succeeded else f". {result.as_text().splitlines()[-1]}"
                raise InputError(f"the tests are broken: they never use the solution{ending}")
            solution.stop()
            # Waiting raises if the solution's sandbox was at fault.
            timed_out = (harness.USED in marks and solution.wait().timed_out) or result.timed_out
        return marks.replace(harness.USED, ""), timed_out


def same_output(actual: str, expected: str) -> bool:
    """Line by line and word by word. Where a decimal is expected, a close number will do."""
    given, wanted = ([line.split() for line in text.strip().split("\n")] for text in (actual, expected))
    return list(map(len, given)) == list(map(len, wanted)) and all(
        map(_same_word, actual.split(), expected.split())
    )


def _same_word(actual: str, expected: str) -> bool:
    if actual == expected:
        return True
    if "." not in expected or not all(len(w) < 400 and _DECIMAL.fullmatch(w) for w in (actual, expected)):
        return False
    return math.isclose(float(actual), float(expected), rel_tol=harness.TOLERANCE, abs_tol=harness.TOLERANCE)
