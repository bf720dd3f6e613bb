"""Follows a script's assignments, branches, loops and functions, and collects the commands that it reaches.

A status is `True` for success, `False` for failure, and `None` where only running a command would tell. Both
ways of such a branch are followed, and a variable on which they disagree becomes unknown.
"""

import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from rl_core import InputError
from rl_launch.tools.convert.placeholders import cause_in, unknown
from rl_launch.tools.convert.shell import syntax
from rl_launch.tools.convert.shell.expansion import ARGUMENTS, STEP, Expander
from rl_launch.tools.convert.shell.expressions import holds, matches, negated
from rl_launch.tools.convert.shell.syntax import Command

Status = bool | None
_MAX_ROUNDS = 1000
_ASSIGNS = re.compile(r"([A-Za-z_]\w{0,99})\s*(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--)([A-Za-z_]\w*)")
_ONE_OVERRIDE = re.compile(r"[\w.+@-]+=[^=]*")
_EXPANDS_LATER = re.compile(r"[*?]|\{[^{}]*(,|\.\.)")  # file names and braces


@dataclass(frozen=True)
class Call:
    """A command that the script would start."""

    line: int
    words: list[str]


class _Jump(Exception):
    def __init__(self, word: str, status: Status = None) -> None:
        self.word, self.status = word, status


class Script:
    def __init__(self, state: Expander, is_wanted: Callable[[Sequence[str]], bool]) -> None:
        """The script is followed past an `exit` until it has reached a command that `is_wanted`."""
        self.state, self._is_wanted = state, is_wanted
        self.wanted: list[Call] = []
        self.others: list[Call] = []
        self.exported: dict[str, None] = {}
        self._functions: dict[str, Command] = {}
        self._hidden: list[dict[str, list[str] | None]] = []  # what each running function's `local` replaced
        self._depth = self._forks = self._open_forks = 0
        self._evaluating = False

    def follow(self, text: str) -> None:
        if "\0" in text:
            raise InputError(f"{self.state.path} is no text file")
        with suppress(_Jump):
            self._all(syntax.parse(re.sub("\r\n?", "\n", text), str(self.state.path)))

    def _all(self, body: Sequence[Command]) -> Status:
        status: Status = True
        for command in body:
            status = self._one(command)
        return status

    def _one(self, command: Command) -> Status:
        self.state.line = self.state.line if self._evaluating else command.line
        self.state.spend(STEP)
        self._depth += 1
        if self._depth > syntax.MAX_DEPTH:
            where = f"{self.state.path}, line {self.state.line}"
            raise InputError(f"{where}: nested more than {syntax.MAX_DEPTH} levels deep")
        try:
            return self._dispatch(command)
        finally:
            self._depth -= 1

    def _dispatch(self, command: Command) -> Status:
        match command:
            case syntax.Simple():
                return self._simple(command)
            case syntax.Calculation():
                return self._calculate(self.state.text(command.expression))
            case syntax.Chain():
                return self._chain(command)
            case syntax.Block():
                status = self._subshell(command.body) if command.is_subshell else self._all(command.body)
                return negated(status) if command.is_negated else status
            case syntax.If():
                if (status := self._all(command.condition)) is None:
                    return self._fork(command.line, [command.then, command.otherwise])
                return self._all(command.then if status else command.otherwise)
            case syntax.Case():
                return self._case(command)
            case syntax.For():
                self._for(command)
            case syntax.While():
                self._while(command)
            case syntax.Function():
                self._functions[command.name] = command.body
        return True

    def _chain(self, chain: syntax.Chain) -> Status:
        status = self._one(chain.first)
        for operator, command in chain.rest:
            if status is None:
                self._fork(chain.line, [[command], []])
            elif status == (operator == "&&"):
                status = self._one(command)
        return status

    def _subshell(self, body: Sequence[Command]) -> Status:
        outside = self._snapshot()
        try:
            return self._all(body)
        except _Jump as jump:
            return jump.status
        finally:
            self.state.variables = outside

    def _snapshot(self) -> dict[str, list[str]]:
        self.state.spend(len(self.state.variables))
        return dict(self.state.variables)

    def _fork(self, line: int, ways: Sequence[Sequence[Command]]) -> Status:
        before, results = self._snapshot(), []
        self._forks += 1
        self._open_forks += 1
        for way in ways:
            self.state.variables = dict(before)
            self.state.spend(2 * len(before))
            try:
                self._all(way)
            except _Jump as jump:
                if jump.word == "exit":
                    continue
                if not self.wanted:
                    self.state.note(f"line {line} may {jump.word} early; the lines after it were read too")
            results.append(self.state.variables)
        self._open_forks -= 1
        self.state.variables = results[0] if results else before
        for name in {name for result in results for name in result}:
            values = [result.get(name, []) for result in results]
            if any(value is not values[0] and value != values[0] for value in values):
                self.state.spend(STEP * sum(map(len, values)))
                self.state.assign(name, _either(values, f"{name}, which the branch on line {line} sets"))
        return None

    def _case(self, case: syntax.Case) -> Status:
        subject = self.state.for_test(self.state.text(case.subject))
        ways: list[list[Command]] = []
        for patterns, body in case.arms:
            self.state.spend(len(subject) * len(patterns))
            found = [matches(subject, self.state.pattern(pattern)) for pattern in patterns]
            if True in found:
                return self._fork(case.line, [*ways, body]) if ways else self._all(body)
            ways += [body] * (None in found)
        return self._fork(case.line, [*ways, []]) if ways else True

    def _for(self, loop: syntax.For) -> None:
        for item in self.state.fields(loop.items):
            unclear = unknown(f"{loop.name}, which the loop on line {loop.line} sets")
            self.state.assign(loop.name, [unclear if _EXPANDS_LATER.search(item) else item])
            if not self._round(partial(self._all, loop.body)):
                return

    def _while(self, loop: syntax.While) -> None:
        """It stops where a condition is unknown, and once it has reached a wanted command, as in a retry."""
        for _ in range(_MAX_ROUNDS):
            progress = (self._forks, len(self.wanted))
            if (status := self._all(loop.condition)) is None:
                self._fork(loop.line, [loop.body, []])
            if not (status and self._round(partial(self._all, loop.body))):
                return
            if progress != (self._forks, len(self.wanted)):
                return

    def _round(self, follow: Callable[[], Status]) -> bool:
        """Whether the loop goes on."""
        try:
            follow()
        except _Jump as jump:
            if jump.word not in ("break", "continue"):
                raise
            return jump.word == "continue"
        return True

    def _calculate(self, expression: str) -> Status:
        result = self.state.calculate(expression)
        for names in _ASSIGNS.findall(expression):
            self._forget("".join(names))
        return bool(result) if isinstance(result, int) else None

    def _forget(self, name: str) -> None:
        self.state.assign(name, [unknown(f"{name}, which line {self.state.line} sets")])

    def _simple(self, command: syntax.Simple) -> Status:
        state = self.state
        if command.words and syntax.plain(command.words[0]) == "[[":
            return holds(self._test_words(command.words[1:]), patterns=True)
        words = state.fields(command.words)
        program = words[0] if words else ""
        if program in ("", *syntax.DECLARATIONS):
            self._declare(words, command.assignments)
            return True
        if program in self._functions:
            return self._call(words, command.assignments)
        if self._is_wanted(words):
            self.wanted.append(Call(state.line, words))
            return None
        return self._builtin(words)

    def _test_words(self, words: Sequence[syntax.Word]) -> list[str]:
        texts: list[str] = []
        for word in words:
            is_pattern = bool(texts) and texts[-1] in ("=", "==", "!=")
            texts.append(
                self.state.pattern(word) if is_pattern else self.state.for_test(self.state.text(word))
            )
        return texts

    def _declare(self, words: Sequence[str], assignments: Sequence[syntax.Assignment]) -> None:
        state = self.state
        for name in (*(assignment.name for assignment in assignments), *filter(str.isidentifier, words[1:])):
            if words[:1] == ["export"]:
                self.exported[name] = None
            elif words and words[0] != "readonly" and self._hidden:
                self._hidden[-1].setdefault(name, state.variables.get(name))
        for assignment in assignments:
            old = state.variables.get(assignment.name, []) if assignment.appends else []
            state.spend(sum(map(len, old)) + len(old))
            if isinstance(assignment.value, list):
                state.assign(assignment.name, old + state.fields(assignment.value))
            else:
                state.assign(assignment.name, ["".join(old[:1]) + state.text(assignment.value), *old[1:]])

    def _call(self, words: Sequence[str], assignments: Sequence[syntax.Assignment]) -> Status:
        self._hidden.append({ARGUMENTS: self.state.variables[ARGUMENTS]})
        self._declare(["local"], assignments)
        self.state.variables[ARGUMENTS] = list(words[1:])
        try:
            return self._one(self._functions[words[0]])
        except _Jump as jump:
            if jump.word != "return":
                raise
            return jump.status
        finally:
            for name, value in self._hidden.pop().items():
                self.state.variables.pop(name, None)
                self.state.variables |= {} if value is None else {name: value}

    def _builtin(self, words: list[str]) -> Status:
        state = self.state
        match words:
            case ["[", *test, "]"] | ["test", *test]:
                return holds(list(map(state.for_test, test)), patterns=False)
            case ["true" | ":" | "echo" | "printf" | "mkdir" | "false" as word, *rest] if "-v" not in rest:
                return word != "false"
            case ["exit", *_] if not (self.wanted or self._open_forks):
                state.note(f"line {state.line} would end the script; the lines after it were read too")
            case ["exit" | "return" | "break" | "continue" as word, *rest]:
                raise _Jump(word, rest[0] == "0" if rest and rest[0].isdigit() else None)
            case ["shift", *rest]:
                count = state.calculate("".join(rest) or "1")
                state.variables[ARGUMENTS] = state.variables[ARGUMENTS][
                    count if isinstance(count, int) else 1 :
                ]
            case ["set", "--", *rest]:
                state.variables[ARGUMENTS] = rest
            case ["unset", *names]:
                for name in filter(str.isidentifier, names):
                    state.variables.pop(name, None)
            case ["let", *expressions]:
                return self._calculate(" ".join(expressions))
            case ["read" | "mapfile" | "readarray" | "getopts", *names] | ["printf", "-v", *names]:
                for name in filter(str.isidentifier, names):
                    self._forget(name)
                return None
            case ["cd" | "pushd", folder]:
                here = "" if folder.startswith(("\0", "~")) else "".join(state.variables.get("PWD", ""))
                state.variables["PWD"] = [posixpath.join(here, folder)]
            case ["source" | ".", file, *_]:
                state.note(f"line {state.line} reads {file:.200}, whose variables are not known")
            case ["eval", *rest]:
                return self._evaluate(" ".join(rest))
            case [*_, "bash" | "sh" | "/bin/bash", "-c" | "-lc", text]:
                return self._evaluate(text)
            case _:
                self.others.append(Call(state.line, [*map(state.for_test, words[:1]), *words[1:]]))
                return None
        return True

    def _evaluate(self, text: str) -> Status:
        """Commands in a string. They are reported with the line of that string."""
        if (cause := cause_in(text, variables=False)) and " " not in text.strip():
            self.state.note(f"line {self.state.line} evaluates {cause}, whose variables are not known")
            return None
        self.state.spend(STEP * len(text))
        body = syntax.parse(text, f"{self.state.path}, in the string on line {self.state.line}")
        outer, self._evaluating = self._evaluating, True
        try:
            return self._all(body)
        finally:
            self._evaluating = outer


def _either(ways: Sequence[list[str]], cause: str) -> list[str]:
    """A variable with one of several values. Of an array of overrides, only those that differ are lost."""
    common = set(ways[0]).intersection(*ways)
    others = [item for way in ways for item in way if item not in common]
    if not others or not all(map(_ONE_OVERRIDE.fullmatch, others)):
        return [unknown(cause)]
    lost = dict.fromkeys(f"{item.partition('=')[0]}={unknown(cause)}" for item in others)
    return [*(item for item in ways[0] if item in common), *lost]
