"""The stream of rows that training draws from."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Generic

import numpy as np

from rl_core.data.row_set import TOO_LONG, RowSet, RowT
from rl_core.errors import InputError
from rl_core.seeds import derive_seed

# If none of this many random rows fits, tokenising millions more would only delay the error.
_MAX_INITIAL_DROPS = 10_000


class PromptStream(Generic[RowT]):
    """An endless stream of training rows. The seed and the number drawn determine what comes next."""

    def __init__(self, prompt_set: RowSet[RowT], seed: int) -> None:
        self._prompts, self._seed = prompt_set, seed
        self._ahead: Iterator[RowT] = iter(())
        self.drawn = 0
        """Rows taken so far, dropped ones included."""
        self.dropped: dict[str, int] = {}
        """The number of dropped rows, by reason."""

    @property
    def epoch(self) -> int:
        """Completed passes over the set."""
        return self.drawn // len(self._prompts)

    def draw(self, count: int) -> list[RowT]:
        """The next `count` rows that fit, continuing into the next epoch if needed."""
        return [self._next_fitting() for _ in range(count)]

    def state(self) -> dict[str, Any]:
        return {"drawn": self.drawn, "dropped": dict(self.dropped), **self._order_settings()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`, without reading the rows before that position."""
        for name, value in self._order_settings().items():
            if state[name] != value:
                raise InputError(
                    f"data.{self._prompts.split}: cannot resume, as its {name} was {state[name]} "
                    f"and is now {value}"
                )
        self.drawn, self.dropped = state["drawn"], dict(state["dropped"])
        self._ahead = iter(())

    def _order_settings(self) -> dict[str, Any]:
        prompts = self._prompts
        return {"fingerprint": prompts.fingerprint, "seed": self._seed, "shuffle": prompts.config.shuffle}

    def _next_fitting(self) -> RowT:
        config, rows = self._prompts.config, len(self._prompts)
        noun, key = self._prompts.noun, self._prompts.limit_key
        lengths: list[int] = []
        reasons: Counter[str] = Counter()
        while reason := (prompt := self._next()).unfit:
            self.dropped[reason] = self.dropped.get(reason, 0) + 1
            lengths.append(prompt.tokens)
            reasons[reason] += 1
            whole_epoch = len(lengths) >= rows and self.drawn % rows == 0
            if whole_epoch or (config.shuffle and len(lengths) == self.drawn == _MAX_INITIAL_DROPS):
                if set(reasons) != {TOO_LONG}:
                    counts = ", ".join(f"{count} as {name}" for name, count in reasons.items())
                    raise InputError(f"every {noun} of data.{self._prompts.split} is dropped: {counts}")
                raise InputError(
                    f"data.{key} is {getattr(config, key)}, and none of "
                    f"{min(rows, len(lengths))} {noun}s of data.{self._prompts.split} fits: "
                    f"they have {min(lengths)} to {max(lengths)} tokens"
                )
        return prompt

    def _next(self) -> RowT:
        prompt = next(self._ahead, None)
        if prompt is None:
            self._ahead = self._prompts.read(self._next_indices())
            prompt = next(self._ahead)
        self.drawn += 1
        return prompt

    def _next_indices(self) -> list[int]:
        rows = len(self._prompts)
        start = self.drawn % rows
        end = min(rows, start + self._prompts.read_ahead)
        if not self._prompts.config.shuffle:
            return list(range(start, end))
        # Unlike Generator, RandomState promises the same numbers in every version of NumPy.
        random = np.random.RandomState(derive_seed(self._seed, "shuffle", self.epoch) % 2**32)
        return [int(index) for index in random.permutation(rows)[start:end]]
