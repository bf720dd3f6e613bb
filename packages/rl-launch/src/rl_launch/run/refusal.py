"""The error of a refused resume, which says how to branch instead."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

from rl_core import InputError
from rl_launch.config.references import holds_key, may_show_key


class ResumeRefused(InputError):
    """`overrides` make a branch of the run, or a new run if it has no checkpoint that fits."""

    def __init__(self, problem: str, overrides: Mapping[str, object]) -> None:
        self._problem, self._overrides = problem, overrides
        self._aim = "To branch from it instead" if "run.start_from" in overrides else "To start afresh"
        super().__init__(f"{problem}\n{self._aim}, set {shlex.join(self._arguments())}")

    def with_command(self, config: str, overrides: Sequence[str]) -> InputError:
        """Of the `train` command that was refused. One that may hold a key is not repeated."""
        if any(may_show_key(override) or holds_key(override) for override in overrides):
            return self
        replaced = {*self._overrides, *["run.epochs"] * ("run.steps" in self._overrides)}
        kept = [override for override in overrides if override.partition("=")[0] not in replaced]
        command = shlex.join(["rl-launch", "train", config, *kept, *self._arguments()])
        return InputError(f"{self._problem}\n{self._aim}, run:\n  {command}")

    def _arguments(self) -> list[str]:
        def as_yaml(text: str) -> str:
            return text if re.fullmatch(r"[\w/.-]+", text) else json.dumps(text, ensure_ascii=False)

        return [f"{key}={as_yaml(str(value))}" for key, value in self._overrides.items()]
