"""A run's training and evaluation prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from rl_core.data import Prompt, PromptSet
from rl_core.records import Column

_EVALUATED_MEDIA_TOKENS = 2**16


@dataclass(frozen=True)
class Datasets:
    train: PromptSet
    held_out: PromptSet | None = None

    @cached_property
    def first(self) -> Prompt:
        return self.train.fitting(1)[0][0]

    def evaluation_batches(self) -> Iterator[dict[int, Prompt]]:
        """By group id, counted down from -1. Text comes as one batch; media are read a few at a time."""
        if self.held_out is None:
            return
        fit = islice((p for p in self.held_out if not p.unfit), self.held_out.config.max_eval_prompts)
        batch: dict[int, Prompt] = {}
        tokens = 0
        for place, prompt in enumerate(fit):
            if tokens >= _EVALUATED_MEDIA_TOKENS:
                yield batch
                batch, tokens = {}, 0
            batch[-1 - place] = prompt
            tokens += len(prompt.cells.get(Column.EMBED_SLOTS, ()))
        yield batch
