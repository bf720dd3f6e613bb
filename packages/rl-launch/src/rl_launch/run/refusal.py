"""The error of a refused resume, which says how to branch instead. The command line imports it at once."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

from rl_core import InputError


class ResumeRefused(InputError):
    """`overrides` make a branch of the run, or a new run if it has no checkpoint that fits."""

    def __init__(self, problem: str, overrides: Mapping[str, object]) -> None:
        self._problem, self._overrides = problem, overrides
        self._aim = "To branch from it instead" if "run.start_from" in overrides else "To start afresh"
        super().__init__(f"{problem}\n{self._aim}, set {shlex.join(self._arguments())}")

    def with_command(self, command: Sequence[str]) -> InputError:
        """`command` is the one that was refused."""
        kept = [word for word in command if word.partition("=")[0] not in self._overrides]
        kept = [
            word for word in kept if not ("run.steps" in self._overrides and word.startswith("run.epochs="))
        ]
        return InputError(f"{self._problem}\n{self._aim}, run:\n  {shlex.join([*kept, *self._arguments()])}")

    def _arguments(self) -> list[str]:
        def as_yaml(text: str) -> str:
            return text if re.fullmatch(r"[\w/.-]+", text) else json.dumps(text, ensure_ascii=False)

        return [f"{key}={as_yaml(str(value))}" for key, value in self._overrides.items()]
