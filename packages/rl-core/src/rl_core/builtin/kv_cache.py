"""The sampler's keys and values: a row for each prompt and one for each response, the live ones in front."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from math import prod

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl_core.attention import Segments
from rl_core.attention.segments import Path, places_of
from rl_core.builtin.architecture import Attention, over_segments


class Rows:
    def __init__(self) -> None:
        self.shape = 0, 0  # rows, and tokens in each
        self._layers: list[list[Tensor]] = []  # keys and values, each [rows, kv_heads, tokens, dim]

    def resize(self, rows: int, length: int) -> None:
        """What lies within both the old size and the new is kept."""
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
        """It is made at its first use, with the heads, widths and dtype of these."""
        if number == len(self._layers):
            self._layers.append([self._allocate(key), self._allocate(value)])
        return self._layers[number]

    def leading(self, rows: int, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        return ((keys[:rows, :, :length], values[:rows, :, :length]) for keys, values in self._layers)

    def _allocate(self, like: Tensor) -> Tensor:
        # Zeros, since a masked NaN would still spoil the sum.
        return like.new_zeros(self.shape[0], like.shape[1], self.shape[1], like.shape[3])


class KVCache:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.prompts, self.responses = Rows(), Rows()

    def resize(self, prompts: Sequence[int], responses: Sequence[int]) -> None:
        """Each is rows and tokens. What shrinks goes first, so that the whole never exceeds both sizes."""
        changes = (self.prompts, prompts), (self.responses, responses)
        for rows, shape in sorted(changes, key=lambda change: prod(change[1]) - prod(change[0].shape)):
            rows.resize(*shape)

    def prefill(self, segments: Segments, paths: Sequence[Path], first: int) -> Attention:
        """Attention over a pack of prompts, which also stores them, in the rows from `first`."""
        attention, layer_numbers = over_segments(segments), count()
        places = pad_sequence([places_of(path) for path in paths], batch_first=True).to(self._device)

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            number = next(layer_numbers)
            self.responses.layer(number, key, value)
            for stored, new in zip(self.prompts.layer(number, key, value), (key, value), strict=True):
                stored[first : first + len(places), :, : places.shape[1]] = new[0][:, places].transpose(0, 1)
            return attention(query, key, value, scale)

        return store_and_attend

    def decode(
        self, prompt_lengths: Sequence[int], prompts: Sequence[int], written: Sequence[int]
    ) -> Attention:
        """Attention for one new token in each leading response, given its prompt's row and its length so far.

        All the queries that see a key head's keys are put side by side, so that those are read once: the
        heads that share it, and for a prompt, all its responses too.
        """
        rows, places = torch.arange(len(written), device=self._device), self._tensor(written)
        prompt_mask, own_mask = self._mask(prompt_lengths), self._mask([length + 1 for length in written])
        prompt_layers = self.prompts.leading(len(prompt_lengths), max(prompt_lengths))
        own_layers = self.responses.leading(len(written), max(written) + 1)
        width, seats = _seats(prompts)
        seat_of = self._tensor(seats)
        seated = rows.new_zeros(len(prompt_lengths) * width).index_copy_(0, seat_of, rows)

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = next(own_layers)
            keys[rows, :, places], values[rows, :, places] = key[:, :, 0], value[:, :, 0]
            grouped = query.reshape(len(rows), keys.shape[1], -1, query.shape[-1]).transpose(1, 2)
            own, own_sum = _attend(grouped, keys, values, own_mask, scale)
            together = grouped.index_select(0, seated).view(len(prompt_lengths), -1, *grouped.shape[2:])
            seen, seen_sum = (
                part.reshape(len(seated), -1, *part.shape[2:]).index_select(0, seat_of)
                for part in _attend(together, *next(prompt_layers), prompt_mask, scale)
            )
            # The prompt's share is often near 1, where bfloat16 would round the rest badly.
            output = own.float().lerp(seen.float(), (seen_sum - own_sum).sigmoid_()[..., None]).to(own.dtype)
            return output.transpose(1, 2).reshape(len(rows), 1, query.shape[1], -1)

        return store_and_attend

    def _mask(self, lengths: Sequence[int]) -> Tensor | None:
        if min(lengths) == max(lengths):
            return None
        beyond = torch.arange(max(lengths), device=self._device) >= self._tensor(lengths)[:, None, None, None]
        return torch.zeros_like(beyond, dtype=self._dtype).masked_fill_(beyond, -torch.inf)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self._device)


def _seats(prompts: Sequence[int]) -> tuple[int, list[int]]:
    """A table with a line for each prompt: its width, and each response's place in it."""
    taken = Counter(prompts)
    width, seats = max(taken.values()), []
    for prompt in prompts:
        taken[prompt] -= 1
        seats.append(prompt * width + taken[prompt])
    return width, seats


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """query [rows, queries, kv_heads, dim] -> the output, alike, and the log of its softmax's denominator."""
    query = query.transpose(1, 2)
    if query.device.type == "cpu" and keys.shape[-1] == values.shape[-1]:
        fused = torch._scaled_dot_product_flash_attention_for_cpu
        output, log_sum = fused(query, keys, values, attn_mask=mask, scale=scale)
    else:
        scores = (query @ keys.mT).float() * (scale or query.shape[-1] ** -0.5)
        scores = scores if mask is None else scores + mask
        output, log_sum = scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
    return output.transpose(1, 2), log_sum.transpose(1, 2)
