"""The sampler's KV cache: one row per prompt and one per response, with the live rows first."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import count
from math import prod

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl_core.attention import Segments
from rl_core.attention.cached import CachedAttention
from rl_core.attention.segments import Path, indices_of
from rl_core.builtin.architecture import Attention, over_segments


class Rows:
    def __init__(self) -> None:
        self.shape = 0, 0  # rows, and tokens in each
        self._layers: list[list[Tensor]] = []  # keys and values, each [rows, kv_heads, tokens, dim]

    def resize(self, rows: int, length: int) -> None:
        """Resize, keeping the entries that lie within both sizes."""
        if (rows, length) != self.shape:
            kept = slice(min(rows, self.shape[0])), slice(None), slice(min(length, self.shape[1]))
            self.shape = rows, length
            for layer in self._layers:
                for index, old in enumerate(layer):
                    layer[index] = self._allocate(old)
                    layer[index][kept] = old[kept]

    def copy(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        if sources and length:
            source, target = torch.tensor([sources, targets], device=self._layers[0][0].device)
            for layer in self._layers:
                for stored in layer:
                    stored[target, :, :length] = stored[source, :, :length]

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values, allocated on first use with the heads, widths and dtype of these."""
        if number == len(self._layers):
            self._layers.append([self._allocate(key), self._allocate(value)])
        return self._layers[number]

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, since a NaN would survive the attention mask.
        return like.new_zeros(self.shape[0], like.shape[1], self.shape[1], like.shape[3])


class KVCache:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.prompts, self.responses = Rows(), Rows()

    def resize(self, prompts: Sequence[int], responses: Sequence[int]) -> None:
        """Resize both parts to (rows, tokens). Shrinking comes first, to keep the peak memory down."""
        changes = (self.prompts, prompts), (self.responses, responses)
        for rows, shape in sorted(changes, key=lambda change: prod(change[1]) - prod(change[0].shape)):
            rows.resize(*shape)

    def prefill(self, segments: Segments, paths: Sequence[Path], first: int) -> Attention:
        """Attention over a pack of prompts, which also caches their keys and values from row `first` on."""
        attention, layer_numbers = over_segments(segments), count()
        indices = pad_sequence([indices_of(path) for path in paths], batch_first=True).to(self._device)

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            number = next(layer_numbers)
            self.responses.layer(number, key, value)
            for stored, new in zip(self.prompts.layer(number, key, value), (key, value), strict=True):
                stored[first : first + len(indices), :, : indices.shape[1]] = new[0][:, indices].transpose(
                    0, 1
                )
            return attention(query, key, value, scale)

        return store_and_attend

    def decode(
        self,
        written: Tensor,
        query_slots: Tensor,
        slot_rows: Tensor,
        prompts: CachedAttention,
        own: CachedAttention,
    ) -> Attention:
        """Attention for one new token per live response, which is cached after the `written` tokens.

        Queries that share keys are batched, so that the keys are read once: the heads of a GQA group and, for
        a prompt's keys, all of its responses. `query_table` gives that arrangement.
        """
        rows, layer_numbers = torch.arange(len(written), device=self._device), count()
        heads = cache(partial(torch.arange, device=self._device))

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            number = next(layer_numbers)
            keys, values = self.responses.layer(number, key, value)
            # With a slice for the heads, a GPU's deterministic kernel would copy the whole layer twice.
            indices = rows[:, None], heads(keys.shape[1]), written[:, None]
            keys[indices], values[indices] = key[:, :, 0], value[:, :, 0]
            grouped = query.reshape(len(rows), keys.shape[1], -1, query.shape[-1]).transpose(1, 2)
            later, later_sum = own(grouped, keys, values, scale)
            together = grouped.index_select(0, slot_rows).view(prompts.rows, -1, *grouped.shape[2:])
            keys, values = self.prompts.layer(number, key, value)
            seen, seen_sum = (
                part.reshape(len(slot_rows), -1, *part.shape[2:]).index_select(0, query_slots)
                for part in prompts(together, keys, values, scale)
            )
            # The prompt's weight is often near 1, where bfloat16 would round the remainder badly.
            output = later.float().lerp(seen.float(), (seen_sum - later_sum).sigmoid_()[..., None])
            return output.to(later.dtype).transpose(1, 2).reshape(len(rows), 1, query.shape[1], -1)

        return store_and_attend


def query_table(prompt_of: Sequence[int], prompts: int, width: int) -> tuple[list[int], list[int]]:
    """Arrange responses in a [prompts, width] table. Returns each response's slot and each slot's response.

    Empty slots hold 0.
    """
    query_slots, slot_rows, taken = [], [0] * (prompts * width), [0] * prompts
    for response, prompt in enumerate(prompt_of):
        query_slots.append(prompt * width + taken[prompt])
        slot_rows[query_slots[-1]] = response
        taken[prompt] += 1
    return query_slots, slot_rows
