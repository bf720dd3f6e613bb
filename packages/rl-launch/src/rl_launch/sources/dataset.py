"""The source of batches whose responses are in the data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rl_core.data import PromptStream, RowSet, TokenGroup, TrainingRow
from rl_core.records import Column, Ragged
from rl_launch.config import Config
from rl_launch.results import DatasetSample, PromptCounts, TrainingBatch, loss_mask_spans
from rl_launch.run.thumbnails import Thumbnails
from rl_launch.sources.groups import add_groups
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PAIR = ("chosen", "rejected")


class DatasetSource:
    """A `Source` that reads `run.prompts_per_step` rows a step. A batch may span the end of an epoch."""

    def __init__(
        self,
        config: Config,
        rows: RowSet[TrainingRow],
        tokenizer: PreTrainedTokenizerBase,
        workers: WorkerPool,
        thumbnails: Thumbnails,
    ) -> None:
        self._config, self._tokenizer, self._workers, self._thumbnails = (
            config,
            tokenizer,
            workers,
            thumbnails,
        )
        self._stream, self._size = PromptStream(rows, config.run.seed), config.run.prompts_per_step
        self._read_ahead: list[TrainingRow] = []
        self._trained = self._cut = 0
        self._note_position()

    def next_batch(self, step: int) -> TrainingBatch:
        rows, self._read_ahead = self._read_ahead or self._stream.draw(self._size), []
        groups = token_groups(rows, self._config)
        batch = add_batch(self._workers, dict(enumerate(groups)), step)
        self._thumbnails.keep((p for group in groups for p in group.previews), ("train", step))
        samples = [s for number, row in enumerate(rows, self._trained) for s in self._samples(number, row)]
        self._trained += len(rows)
        self._cut += sum(row.cut for row in rows)
        self._note_position()
        return replace(batch, dataset_samples=samples)

    def prefetch(self, step: int) -> None:
        if step <= self._config.run.steps:
            self._read_ahead = self._stream.draw(self._size)

    def finish_step(self, report: WorkerReport) -> PromptCounts:
        return self._counts

    def save_state(self, folder: Path) -> dict[str, Any]:
        return {"stream": self._position, "trained": self._trained, "cut": self._cut}

    def load_state(self, folder: Path, state: Any) -> None:
        self._stream.restore(state["stream"])
        self._trained, self._cut = state["trained"], state["cut"]
        self._note_position()

    def _note_position(self) -> None:
        """Keep where the stream stands after a batch, since `prefetch` then moves it on."""
        stream = self._stream
        self._position = stream.state()
        self._counts = PromptCounts(
            stream.drawn,
            self._trained,
            0,
            {"too_long": 0, **stream.dropped},
            stream.epoch,
            self._cut,
            source_names=stream.reported_sources,
            source_epochs=stream.source_epochs,
        )

    def _samples(self, number: int, row: TrainingRow) -> Iterator[DatasetSample]:
        is_pair = self._config.algorithm.row_kind == "preference"
        responses = ((group, response) for group in row.groups for response in group.responses)
        for place, (group, response) in enumerate(responses):
            mask = response.loss_mask
            yield DatasetSample(
                group=number,
                sample=place,
                prompt=str(self._tokenizer.decode(list(group.prompt))),
                response=str(self._tokenizer.decode(list(response.ids))),
                tokens=sum(mask),
                data_source=row.data_source,
                row=row.origin,
                label=_PAIR[place] if is_pair else None,
                media=[preview.name for preview in group.previews],
                spans=() if all(mask) else loss_mask_spans(response.ids, mask, self._tokenizer.decode),
            )


def token_groups(rows: Sequence[TrainingRow], config: Config) -> list[TokenGroup]:
    """The rows' groups. One with more samples than a group may have is split, and repeats its prompt."""
    most = config.algorithm.max_group_size
    return [
        replace(group, responses=group.responses[first : first + most])
        for row in rows
        for group in row.groups
        for first in range(0, len(group.responses), most)
    ]


def add_batch(workers: WorkerPool, groups: Mapping[int, TokenGroup], step: int) -> TrainingBatch:
    """Put these groups in the dock, which holds one batch at a time. Those below 0 are held out."""
    responses = [response for group in groups.values() for response in group.responses]
    columns: dict[str, Ragged] = {
        Column.RESPONSE: Ragged.from_lists([response.ids for response in responses], torch.int64),
        Column.LOSS_MASK: Ragged.from_lists([response.loss_mask for response in responses], torch.bool),
    }
    sizes = {number: len(group.responses) for number, group in groups.items()}
    shared = [{Column.PROMPT: torch.tensor(group.prompt), **group.cells} for group in groups.values()]
    add_groups(workers, sizes, shared, columns, "held_out" if min(groups) < 0 else "train")
    return TrainingBatch(step, list(groups), token_groups=groups)
