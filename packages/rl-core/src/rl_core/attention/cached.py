"""Decoding attention over a KV cache. Scores are never rounded to half precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_core.attention import Options, kernel_for, plain
from rl_core.errors import warn_once


class _Visible(NamedTuple):
    """The keys that the queries see under one window."""

    first: Tensor  # int64 [rows, 1 or tokens]
    blind: Tensor | None  # bool [rows, queries, 1]: the query's window does not reach back to the row


class _Read(NamedTuple):
    """How an unfused kernel reads those keys."""

    gathered: tuple[Tensor, ...] | None  # the index of the keys to copy; None to read the rows in place
    mask: Tensor | None


class CachedAttention:
    """Each row attends to its first `lengths[row]` keys, at most `span`. All layers of a step share it.

    It never reads a tensor on the host, so a step can be captured as a CUDA graph. Pass `full` if every
    length equals `span`, to skip the mask.
    """

    def __init__(self, lengths: Tensor, span: int, dtype: torch.dtype, *, full: bool = False) -> None:
        self.rows, self.span = len(lengths), span
        self.lengths, self._dtype, self._full = lengths, dtype, full
        # By window, queries per row and key heads, in which a model's layers may differ.
        self._visible: dict[tuple[int | None, int], _Visible] = {}
        self._offsets: dict[tuple[int | None, int, int], tuple[Tensor, ...]] = {}
        self._reads: dict[tuple[int | None, int, int], _Read] = {}

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, options: Options, later: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """query [rows, queries, kv_heads, dim]; keys, values [rows or more, kv_heads, capacity, dim].

        A window ends at the row's last key, unless the queries are those of later tokens, equally many for
        each. `later` [rows, tokens] then says how far each of these tokens lies past that key.

        Returns the output, shaped like the query, and the float32 log-sum-exp, which is -inf where a query
        sees no key. Sinks are left to the caller, which may join several parts of a cache.
        """
        window = options.window
        if window is not None and later is None and window >= self.span:
            window = None
        if (kind := (window, query.shape[1])) not in self._visible:
            self._visible[kind] = self._find_visible(*kind, later)
        (first, blind), layout = self._visible[kind], (*kind, keys.shape[1])
        same_width = keys.shape[-1] == values.shape[-1]
        kernel = kernel_for(query[0], options.softcap)
        if hasattr(kernel, "attend_to_cache") and same_width:
            if layout not in self._offsets:
                self._offsets[layout] = kernel.cache_offsets(query, keys, first, self.lengths)
            span = min(self.span, window or self.span)
            output, log_sum = kernel.attend_to_cache(
                query, keys, values, self._offsets[layout], span, options.scale
            )
        else:
            if kernel is not plain:  # otherwise `kernel_for` has already warned
                cause = "this device has none" if same_width else "its values are narrower than its keys"
                warn_once(f"The sampler decodes without a fused attention kernel: {cause}.")
            if layout not in self._reads:
                self._reads[layout] = self._plan_read(*layout, first)
            output, log_sum = self._unfused(query, keys, values, self._reads[layout], options)
        return output, log_sum if blind is None else log_sum.masked_fill(blind, -torch.inf)

    def _find_visible(self, window: int | None, queries: int, later: Tensor | None) -> _Visible:
        lengths = self.lengths[:, None]
        if window is None:
            return _Visible(torch.zeros_like(lengths), None)
        if later is None:
            return _Visible((lengths - window).clamp_(min=0), None)
        # Kernels differ on a softmax over nothing, so a blind query gets one key, which is then discounted.
        first = (lengths + later - window).clamp_(min=0).minimum(lengths - 1)
        return _Visible(first, _for_each_query(later >= window, queries)[..., None])

    def _plan_read(self, window: int | None, queries: int, heads: int, first: Tensor) -> _Read:
        if window is None and self._full:
            return _Read(None, None)
        device, lengths = first.device, self.lengths[:, None]
        places, index = torch.arange(self.span, device=device)[None], None
        if window is not None and 2 * window < self.span:  # a copy then costs less than reading all keys
            places = (lengths - window).clamp_(min=0) + places[:, :window]
            rows = torch.arange(self.rows, device=device)
            index = rows[:, None, None], torch.arange(heads, device=device)[:, None], places[:, None]
        first = first if first.shape[1] == 1 else _for_each_query(first, queries)
        hidden = ((places >= lengths)[:, None] | (places[:, None] < first[..., None]))[:, None]
        return _Read(index, torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf))

    def _unfused(
        self, query: Tensor, keys: Tensor, values: Tensor, read: _Read, options: Options
    ) -> tuple[Tensor, Tensor]:
        query = query.transpose(1, 2)
        keys, values = (
            stored[: self.rows, :, : self.span] if read.gathered is None else stored[read.gathered]
            for stored in (keys, values)
        )
        if query.is_cpu and keys.shape[-1] == values.shape[-1] and options.softcap is None:
            flash = torch._scaled_dot_product_flash_attention_for_cpu
            output, log_sum = flash(query, keys, values, attn_mask=read.mask, scale=options.scale)
        else:
            output, log_sum = plain_attention(query, keys, values, read.mask, options)
        return output.transpose(1, 2), log_sum.transpose(1, 2)


def _for_each_query(values: Tensor, queries: int) -> Tensor:
    """[rows, tokens] -> [rows, queries]."""
    return values[..., None].expand(-1, -1, queries // values.shape[1]).flatten(1)


def plain_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """All are [rows, kv_heads, tokens, dim]."""
    # Upcast before the product: a key bias makes scores large, and bfloat16 would lose their differences.
    scores = (query.float() * options.scale_for(query)) @ keys.float().mT
    if options.softcap is not None:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
