"""Decoding for accelerators: steps of a few static shapes, run in bursts with no host sync.

A step reads its inputs from device buffers, samples there, and writes the tokens back as the next step's
inputs. The host uploads the buffers before a burst and downloads the tokens after it. A sample that ends
within a burst keeps its row until the burst ends, and its extra tokens are discarded.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from rl_core import gpu
from rl_core.attachments import AttachmentEmbedder
from rl_core.attention.cached import CachedAttention
from rl_core.builtin.decoding import BURST_TOKENS, BatchedDecoder, CacheSize, DecodeRow
from rl_core.builtin.graphs import CheckedGraphs, Recorder, Step
from rl_core.builtin.kv_cache import power_of_two, query_table
from rl_core.builtin.operators import Operators
from rl_core.builtin.routers import RouteRecorder
from rl_core.builtin.sampling import SequenceState, sample_next_tokens
from rl_core.records import Request, Sampling

FEWEST_ROWS = 8
SHORTEST_SPAN = 256


class _Shape(NamedTuple):
    """What a captured step depends on, besides the addresses of the cache and the weights."""

    rows: int
    prompts: int
    width: int  # query slots per prompt
    span: int  # response tokens that attention reads
    samplings: tuple[Sampling, ...]


class _Buffers:
    """A step's inputs and outputs. The integers are views of one tensor, so that one copy uploads them."""

    def __init__(self, shape: _Shape, device: torch.device) -> None:
        self._sizes = [shape.rows] * 7 + [shape.prompts * shape.width, shape.prompts]
        self.integers = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        (
            self.tokens,
            self.positions,
            self.written,  # tokens in the response's row of the cache
            self.last,  # the most that `written` may reach
            self.ended,  # 1 once the step at `last` is done
            self.sampling,  # an index into the shape's samplings
            self.query_slots,
            self.slot_rows,
            self.prompt_lengths,
        ) = self.integers.split_with_sizes(self._sizes)
        self.uniforms = torch.zeros(shape.rows, dtype=torch.float32, device=device)
        self.logprobs = torch.zeros_like(self.uniforms)

    def upload(self, *columns: Sequence[int]) -> None:
        """Fill the integer views, in order. Padding rows are zeros, and stay at their first token."""
        padded = [[*own, *[0] * (size - len(own))] for own, size in zip(columns, self._sizes, strict=True)]
        self.integers.copy_(torch.from_numpy(np.concatenate(padded)))


class StaticDecoder(BatchedDecoder):
    """With a `recorder`, each shape's step is captured when it is first needed.

    A graph holds the addresses of the cache and the weights, so it is dropped with the cache.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        embedder: AttachmentEmbedder,
        vocab_size: int,
        cache_tokens: Callable[[], int],
        routers: RouteRecorder | None,
        operators: Operators,
        draft_tokens: int,
        recorder: Recorder | None,
    ) -> None:
        self._graphs = CheckedGraphs(recorder)
        self._steps: dict[_Shape, tuple[_Buffers, Step]] = {}
        super().__init__(
            model, embedder, vocab_size, cache_tokens, routers, operators, draft_tokens, self._graphs
        )
        if recorder is not None:
            self._capture_at_start_up()

    def clear(self) -> None:
        self._drop_steps()
        super().clear()

    @torch.no_grad()
    def _capture_at_start_up(self) -> None:
        """Capture once at start-up, so that a failure is reported early."""
        waiting = deque(SequenceState(Request(i, (0, i), max_new_tokens=2, seed=i)) for i in range(2))
        while waiting or self.active:
            self.step(waiting)

    def _resize(self, size: CacheSize) -> None:
        if size != self._cache_size:
            self._drop_steps()
        super()._resize(size)

    def _drop_steps(self) -> None:
        self._steps.clear()
        if self._speculator:
            self._speculator.drop_steps()
        self._graphs.reset()
        self._width = 1

    def _branches(self, decode_row: DecodeRow) -> Sequence[DecodeRow]:
        """One row per sample, since the host does not see where samples diverge within a burst."""
        return [
            DecodeRow(decode_row.prompt, [sequence])
            for sequence in decode_row.sequences
            if sequence.finish is None
        ]

    def _decode(self) -> None:
        sequences = self.active
        written = list(map(self._written, self._decode_rows))
        left = [sequence.limit - sequence.length for sequence in sequences]
        last = [done + more - 1 for done, more in zip(written, left, strict=True)]
        # Bursts grow with the responses, so that short ones waste few steps.
        burst_steps = min(BURST_TOKENS, max(len(sequence.tokens) for sequence in sequences), max(left))
        if self._speculate(burst_steps):
            return
        shape = self._shape(sequences, max(written) + burst_steps)
        buffers, step = self._steps.get(shape) or (_Buffers(shape, self._device), None)
        buffers.upload(
            [sequence.tokens[-1] for sequence in sequences],
            [sequence.position for sequence in sequences],
            written,
            last,
            [],
            [shape.samplings.index(sequence.request.sampling) for sequence in sequences],
            *query_table([decode_row.prompt for decode_row in self._decode_rows], shape.prompts, shape.width),
            [*map(len, self._prompts), *[1] * (shape.prompts - len(self._prompts))],
        )
        drawn = np.zeros((burst_steps, shape.rows), dtype=np.float32)
        drawn[:, : len(sequences)] = np.transpose([sequence.uniforms(burst_steps) for sequence in sequences])
        tokens, logprobs = [], []
        for uniforms in torch.from_numpy(drawn).to(self._device):
            buffers.uniforms.copy_(uniforms)
            if step is None:
                advance = partial(self._advance, shape, buffers)
                updated = [buffers.integers, buffers.logprobs, *self._cache.states.tensors(shape.rows)]
                step = self._graphs.run_and_capture(advance, updated)
                self._steps[shape] = buffers, step
            else:
                step()
            tokens.append(buffers.tokens.clone())
            logprobs.append(buffers.logprobs.clone())
        by_row = (torch.stack(made, 1)[: len(sequences)].tolist() for made in (tokens, logprobs))
        for sequence, *made in zip(sequences, *by_row, strict=True):
            sequence.take(*made)

    def _shape(self, sequences: Sequence[SequenceState], longest: int) -> _Shape:
        """The step's shape: powers of two, capped by the cache's size."""
        size = self._cache_size
        rows = min(size.responses, power_of_two(max(len(sequences), FEWEST_ROWS)))
        self._width = max(self._width, self._max_rows_per_prompt())  # it only grows, which saves captures
        samplings = {sequence.request.sampling for sequence in sequences}
        span = min(size.response_tokens, power_of_two(max(longest, SHORTEST_SPAN)))
        if gpu.has_kernels(self._device):  # they read only each row's own length, so one capture serves all
            span = size.response_tokens
        return _Shape(rows, min(size.prompts, rows), self._width, span, tuple(samplings))

    def _advance(self, shape: _Shape, buffers: _Buffers) -> None:
        attention = self._cache.decode(
            buffers.written,
            buffers.query_slots,
            buffers.slot_rows,
            CachedAttention(buffers.prompt_lengths, self._cache_size.prompt_tokens, self._dtype),
            CachedAttention(buffers.written + 1, shape.span, self._dtype),
        )
        logits = self._next_logits(buffers.tokens[:, None], buffers.positions[:, None], attention)
        if self._routers:  # a row that has ended goes on in the next slot, which no sequence reads
            self._cache.store_routes(buffers.written + buffers.ended, self._routers.take())
        for number, sampling in enumerate(shape.samplings):
            picked, chosen = (
                sample_next_tokens(logits, sampling, buffers.uniforms),
                buffers.sampling == number,
            )
            for buffer, values in zip((buffers.tokens, buffers.logprobs), picked, strict=True):
                buffer.copy_(values.where(chosen, buffer))
        # A row at `max_new_tokens` stops advancing, so it stays within the cache and the model's positions.
        going = buffers.written < buffers.last
        buffers.written.add_(going)
        buffers.positions.add_(going)
        if self._routers:
            buffers.ended.copy_(~going)
