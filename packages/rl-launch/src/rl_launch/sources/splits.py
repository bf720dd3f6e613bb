"""A run's training and evaluation data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from rl_core.data import Prompt, PromptSet, RowSet, TrainingRow
from rl_core.records import Column

_EVALUATED_MEDIA_TOKENS = 2**16
_Row = TypeVar("_Row", Prompt, TrainingRow)


@dataclass(frozen=True)
class Datasets:
    train: RowSet[Any]
    held_out: RowSet[Any] | None = None
    held_out_prompts: PromptSet | None = None
    """`data.eval` as prompts, if the run generates from it."""
    evaluated_at_once: int | None = None
    """The most prompts in one of the `evaluation_batches`."""

    @cached_property
    def first(self) -> Any:
        return self.train.fitting(1)[0][0]

    def evaluation_batches(self) -> Iterator[dict[int, Prompt]]:
        """The held-out prompts by group id, counted down from -1."""
        done = 0
        prompts = self.held_out_prompts
        for batch in in_batches(prompts, self.evaluated_at_once) if prompts else ():
            yield {-1 - place: prompt for place, prompt in enumerate(batch, done)}
            done += len(batch)


def in_batches(rows: RowSet[_Row], most: int | None = None) -> Iterator[list[_Row]]:
    """The rows to evaluate on. A batch has at `most` so many, and only a few media."""
    batch: list[_Row] = []
    tokens = 0
    for row in islice((row for row in rows if not row.unfit), rows.config.max_eval_prompts):
        if tokens >= _EVALUATED_MEDIA_TOKENS or len(batch) == most:
            yield batch
            batch, tokens = [], 0
        batch.append(row)
        parts = row.groups if isinstance(row, TrainingRow) else [row]
        tokens += sum(len(part.cells.get(Column.EMBED_SLOTS, ())) for part in parts)
    yield batch
