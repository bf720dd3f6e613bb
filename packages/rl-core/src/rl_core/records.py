"""The records that all packages exchange.

A prompt is drawn once and becomes a *group* of *samples*. Each stage of a step adds *columns* to the samples,
and a `Batch` is some samples with some of their columns. A rollout engine turns a `Request` into a
`Completion`. Weights travel as `Shard`s in the coordinates of a Hugging Face checkpoint.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


class Column(StrEnum):
    """The columns that DockRL's own stages use. Any other string names a column of your own."""

    # One cell per group.
    PROMPT = "prompt_ids"  # int64 [prompt]
    SOURCE = "source"  # JSON: the dataset row, for rewards and logs
    POSITIONS = "position_ids"  # int64 [prompt, axes]; response positions continue from the maximum
    MEDIA = "media"  # the prompt's images, videos and sounds, for the model's Encoder
    EMBEDS = "embeds"  # the Embedder's input; for a text model, the [n, hidden] embeddings
    EMBED_SLOTS = "embed_slots"  # int64 [n], the prompt tokens whose input embeddings those replace
    # One value per sample.
    SEED = "seed"  # int64
    FINISH = "finish"  # int8, a Finish
    REWARD = "reward"  # float64; NaN when scoring failed
    VERDICT = "verdict"  # JSON: the response's text, each reward, any failure
    SCORE = "score"  # float32, from a score head
    # One cell per episode of an agent; see `rl_core.agents.rows`.
    ROWS = "rows"  # int64 [rows, 3]: start in the response, tokens kept of the row before, and which media
    ROW_MEDIA = "row_media"  # uint8: the attachments of rows that have other media than the prompt
    EPISODE = "episode"  # JSON: its messages, its counts and its own reward
    RECORD = "record"  # JSON lines: what it had done at each pause
    # The experts that the engine chose; see `rl_core.routing`.
    ROUTES = "routes"  # [prompt + response - 1, layers, experts per token], or empty for a sample without
    ROW_ROUTES = "row_routes"  # int64 [rows]: how many of an episode's ROUTES belong to each of its rows
    # One value per response token.
    RESPONSE = "response_ids"  # int64
    LOSS_MASK = "loss_mask"  # bool
    OUTPUT_MASK = "output_mask"  # bool; where it is false, a trainer may skip its head and give 0
    VERSIONS = "versions"  # int32, the weight version that sampled the token, or NOT_SAMPLED
    SAMPLING_LOGPROBS = "sampling_logprobs"
    OLD_LOGPROBS = "old_logprobs"
    REF_LOGPROBS = "ref_logprobs"
    ADVANTAGES = "advantages"
    LOGPROBS = "logprobs"
    ENTROPY = "entropy"
    VALUES = "values"
    OLD_VALUES = "old_values"
    RETURNS = "returns"


NOT_SAMPLED = -1
"""In VERSIONS, a token of a tool's result or of the chat template."""


class Ragged:
    """Rows of one dtype that differ in their first axis: flat `values` plus `offsets`.

    Selecting rows copies nothing: the flat tensor is only put together when it is asked for.
    """

    __slots__ = ("_rows", "_values", "lengths")

    def __init__(self, values: Tensor, lengths: Iterable[int]) -> None:
        """`values` is [sum(lengths), ...]."""
        self.lengths = tuple(lengths)
        if values.ndim == 0 or len(values) != sum(self.lengths):
            raise ValueError(f"lengths add up to {sum(self.lengths)}, but values are {tuple(values.shape)}")
        self._values: Tensor | None = values
        self._rows: tuple[Tensor, ...] | None = None

    @classmethod
    def from_rows(cls, rows: Iterable[Tensor]) -> Ragged:
        """Rows of shape [length, ...], kept as they are."""
        ragged = cls.__new__(cls)
        ragged._rows, ragged._values = tuple(rows), None
        kinds = {(row.dtype, tuple(row.shape[1:])) for row in ragged._rows}
        if len(kinds) > 1:
            raise ValueError(f"rows must agree in dtype and in all axes but the first; got {kinds}")
        ragged.lengths = tuple(row.shape[0] for row in ragged._rows)
        return ragged

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Ragged:
        return cls(torch.tensor([value for row in rows for value in row], dtype=dtype), map(len, rows))

    @classmethod
    def from_scalars(cls, values: Tensor) -> Ragged:
        """One value per row; `values` is [rows, ...]."""
        return cls(values, [1] * len(values))

    @classmethod
    def from_json(cls, objects: Iterable[Any]) -> Ragged:
        """One JSON document per row, as bytes, so that nothing stored or sent is ever a pickle."""
        encoded = (bytearray(json.dumps(item), "ascii") for item in objects)
        return cls.from_rows(torch.frombuffer(row, dtype=torch.uint8) for row in encoded)

    def to_json(self) -> list[Any]:
        return [json.loads(row.numpy().tobytes()) for row in self]

    def to_lists(self) -> list[list[Any]]:
        return [row.tolist() for row in self]

    @property
    def values(self) -> Tensor:
        if self._values is None:
            self._values = torch.cat(self.rows) if self.rows else torch.empty(0)
        return self._values

    @property
    def offsets(self) -> Tensor:
        """int64 [rows + 1]; row i is `values[offsets[i]:offsets[i + 1]]`."""
        return torch.tensor([0, *accumulate(self.lengths)])

    @property
    def rows(self) -> tuple[Tensor, ...]:
        if self._rows is None:
            self._rows = self.values.split_with_sizes(self.lengths) if self.lengths else ()
        return self._rows

    def take(self, indices: Sequence[int]) -> Ragged:
        if len(indices) == 0:
            return Ragged(self[0][:0], ()) if self.lengths else self  # keeps the dtype
        return Ragged.from_rows(self.rows[index] for index in indices)

    def like(self, values: Tensor) -> Ragged:
        """A `Ragged` of other values with the same row lengths."""
        return Ragged(values, self.lengths)

    def spread(self, per_row: Tensor) -> Tensor:
        """[rows] -> [sum(lengths)]: repeat each row's value for each of its elements."""
        return per_row.repeat_interleave(torch.tensor(self.lengths, dtype=torch.int64, device=per_row.device))

    def to(self, device: torch.device | str) -> Ragged:
        return self.like(self.values.to(device))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, {sum(self.lengths)} elements)"


@dataclass(frozen=True)
class Batch:
    """Samples and their columns. Every column has one row per sample.

    The columns named in `shared` belong to the group: its samples see the same cell, which is stored
    and sent once. Membership of a group is `groups` alone, never order or prompt text.
    """

    ids: Sequence[int]
    groups: Sequence[int]
    columns: Mapping[str, Ragged] = field(default_factory=dict)
    shared: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        parts: list[tuple[str, Sized]] = [("groups", self.groups), *self.columns.items()]
        for name, column in parts:
            if len(column) != len(self.ids):
                raise ValueError(f"{name} has {len(column)} rows, but the batch has {len(self.ids)} samples")

    def take(self, indices: Sequence[int]) -> Batch:
        """The samples at these indices, in this order."""
        columns = {name: column.take(indices) for name, column in self.columns.items()}
        return Batch([self.ids[i] for i in indices], [self.groups[i] for i in indices], columns, self.shared)

    def with_columns(self, columns: Mapping[str, Ragged]) -> Batch:
        return replace(self, columns={**self.columns, **columns})

    def members(self) -> dict[int, list[int]]:
        """Each group's sample indices, in order of first appearance."""
        members: dict[int, list[int]] = {}
        for index, group in enumerate(self.groups):
            members.setdefault(group, []).append(index)
        return members

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Ragged:
        if name not in self.columns:
            raise KeyError(f"the batch has no column {name}; it has {', '.join(self.columns) or 'none'}")
        return self.columns[name]


class Finish(IntEnum):
    """Why a completion ended."""

    STOP = 0  # its last token is a stop id, or completes a stop string
    LENGTH = 1
    ABORTED = 2


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. Temperature 0 is greedy, with log-probs taken at temperature 1.

    Log-probs are tempered, over the real vocabulary, and taken before banned ids, top-k, top-p and min-p.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    stop_ids: frozenset[int] = frozenset()
    banned_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Attachment:
    """A prompt's EMBEDS, EMBED_SLOTS and POSITIONS. A group's requests share one, by identity."""

    cell: Tensor
    slots: Tensor
    positions: Tensor

    @property
    def shift(self) -> int:
        """Position id minus token index, for the tokens after the prompt (Qwen's `rope_delta`)."""
        return int(self.positions.max()) + 1 - len(self.positions)

    def positions_of(self, tokens: int) -> Tensor:
        """int64 [tokens, axes], for the prompt and what has been generated after it."""
        later = torch.arange(len(self.positions), tokens) + self.shift
        return torch.cat([self.positions, later[:, None].expand(-1, self.positions.shape[1])])


@dataclass(frozen=True)
class Request:
    """One sample to generate. To continue a sample, put its tokens so far at the end of `prompt`."""

    id: int
    prompt: tuple[int, ...]
    max_new_tokens: int
    seed: int
    sampling: Sampling = Sampling()
    attachment: Attachment | None = None
    continues: bool = False  # a later request may extend this one, so its keys and values are worth keeping
    stop: tuple[str, ...] = ()  # the response ends with the token that completes one of these strings
    resumed_tokens: int = 0  # how many of `prompt` are the response so far, where a stop string may begin


@dataclass(frozen=True)
class Completion:
    """The new tokens of one request, all sampled under one weight version."""

    id: int
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish: Finish
    version: int
    routes: Tensor | None = field(default=None, compare=False)
    """With routing replay, unless it was aborted: those of the request's prompt and of these tokens."""
    drafted: int = field(default=0, compare=False)
    """With `rollout.draft_tokens`: how many guessed tokens the model checked for this request."""
    accepted: int = field(default=0, compare=False)
    """How many of those were right."""


@dataclass(frozen=True, slots=True)
class Region:
    """A box of `size` at `offset` within the tensor that a Hugging Face checkpoint stores as `name`."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def whole(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> Region:
        return cls(name, tuple(shape), (0,) * len(shape), tuple(shape), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Shard:
    """A region's values. `tensor` has the region's size, and may be a strided view of live weights."""

    region: Region
    tensor: Tensor

    def renamed(self, name: str) -> Shard:
        return Shard(replace(self.region, name=name), self.tensor)
