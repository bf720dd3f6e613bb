"""Decoding attention over a KV cache. Scores are never rounded to half precision."""

from functools import cached_property

import torch
from torch import Tensor

from rl_core.attention import kernel_for, plain
from rl_core.errors import warn_once


class CachedAttention:
    """Each row attends to its first `lengths[row]` keys, at most `span`. All layers of a step share it.

    It never reads a tensor on the host, so a step can be captured as a CUDA graph. Pass `full` if every
    length equals `span`, to skip the mask.
    """

    def __init__(self, lengths: Tensor, span: int, dtype: torch.dtype, *, full: bool = False) -> None:
        self.rows = len(lengths)
        self._lengths, self._span, self._dtype, self._full = lengths, span, dtype, full
        self._offsets: tuple[Tensor, ...] | None = None

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """query [rows, queries, kv_heads, dim]; keys, values [rows or more, kv_heads, capacity, dim].

        Returns the output, shaped like the query, and the float32 log-sum-exp.
        """
        same_width = keys.shape[-1] == values.shape[-1]
        if hasattr(kernel := kernel_for(query[0]), "attend_to_cache") and same_width:
            self._offsets = self._offsets or kernel.cache_offsets(query, keys, self._lengths)
            found: tuple[Tensor, Tensor] = kernel.attend_to_cache(
                query, keys, values, self._offsets, self._span, scale
            )
            return found
        query = query.transpose(1, 2)
        keys, values = (stored[: self.rows, :, : self._span] for stored in (keys, values))
        if query.is_cpu and same_width:
            fused = torch._scaled_dot_product_flash_attention_for_cpu
            output, log_sum = fused(query, keys, values, attn_mask=self._mask, scale=scale)
        else:
            if kernel is not plain:  # otherwise `kernel_for` has already warned
                cause = "this device has none" if same_width else "its values are narrower than its keys"
                warn_once(f"The sampler decodes without a fused attention kernel: {cause}.")
            output, log_sum = plain_attention(query, keys, values, self._mask, scale)
        return output.transpose(1, 2), log_sum.transpose(1, 2)

    @cached_property
    def _mask(self) -> Tensor | None:
        if self._full:
            return None
        beyond = torch.arange(self._span, device=self._lengths.device) >= self._lengths[:, None, None, None]
        return torch.zeros_like(beyond, dtype=self._dtype).masked_fill_(beyond, -torch.inf)


def plain_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """All are [rows, kv_heads, tokens, dim]."""
    # Upcast before the product: a key bias makes scores large, and bfloat16 would lose their differences.
    scores = (query.float() * (scale or query.shape[-1] ** -0.5)) @ keys.float().mT
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
