"""The sampler's keys and values: one preallocated row per sample, with the live rows kept in front."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rl_core.attention import Segments
from rl_core.builtin.architecture import Attention, over_segments


class KVCache:
    def __init__(self) -> None:
        self.rows = self.length = 0
        self._layers: list[list[Tensor]] = []  # keys and values, each [rows, kv_heads, length, dim]

    def resize(self, rows: int, length: int) -> None:
        """What lies within both the old size and the new is kept."""
        kept = slice(min(rows, self.rows)), slice(None), slice(min(length, self.length))
        self.rows, self.length = rows, length
        for layer in self._layers:
            for index, old in enumerate(layer):
                layer[index] = self._allocate(old)
                layer[index][kept] = old[kept]

    def move(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        if sources:
            source, target = torch.tensor([sources, targets], device=self._layers[0][0].device)
            for layer in self._layers:
                for stored in layer:
                    stored[target, :, :length] = stored[source, :, :length]

    def prefill(self, segments: Segments, owners: Sequence[range]) -> Attention:
        """Attention over a pack of prompts, which also stores each one in the rows of its owners."""
        attention, layer_numbers = over_segments(segments), count()

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            number = next(layer_numbers)
            if number == len(self._layers):
                self._layers.append([self._allocate(key), self._allocate(value)])
            for stored, new in zip(self._layers[number], (key, value), strict=True):
                for (start, length, *_), rows in zip(segments.all, owners, strict=True):
                    stored[rows.start : rows.stop, :, :length] = new[:, :, start : start + length]
            return attention(query, key, value, scale)

        return store_and_attend

    def decode(self, positions: Tensor, length: int, dtype: torch.dtype) -> Attention:
        """Attention for one new token in each leading row, at `positions` [rows], all below `length`."""
        rows, layers = torch.arange(len(positions), device=positions.device), iter(self._layers)
        unwritten = torch.arange(length, device=positions.device) > positions[:, None, None, None]
        mask = torch.zeros_like(unwritten, dtype=dtype).masked_fill_(unwritten, -torch.inf)

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = (stored[: len(rows), :, :length] for stored in next(layers))
            keys[rows, :, positions], values[rows, :, positions] = key[:, :, 0], value[:, :, 0]
            # The heads that share a key head pose as its queries, so that its keys are read once.
            grouped = query.reshape(len(rows), keys.shape[1], -1, query.shape[-1])
            output = scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
            return output.reshape(len(rows), 1, query.shape[1], -1)

        return store_and_attend

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, since a masked NaN would still spoil the sum.
        return like.new_zeros(self.rows, like.shape[1], self.length, like.shape[3])
