"""Log-probs and entropy from hidden states, in memory that does not grow with tokens x vocabulary.

The vocabulary is processed in blocks. The first `KEPT_LOGITS` logits are kept for the backward pass, which
recomputes the others. Each block's weight gradient is written once, and blocks on other tensor-parallel ranks
combine like local ones. For a frozen head, as under LoRA, the forward pass already finds the gradient.

On a GPU, one kernel does a block's work in each pass. Recomputing then costs less than those two savings.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear

from rl_core import gpu

_BLOCK_LOGITS = {"cpu": 1 << 21}  # stays in cache
_ACCELERATOR_BLOCK_LOGITS = 1 << 26
KEPT_LOGITS = 1 << 26  # 256 MiB


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary of `size` real tokens, split over `group`. This rank's rows begin at `start`."""

    size: int
    start: int = 0
    group: dist.ProcessGroup | None = None


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocabulary: Vocabulary,
    *,
    bias: Tensor | None = None,
    soft_cap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    weight_gradient: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """hidden [tokens, dim], weight [rows, dim], targets [tokens] -> float32 log-probs and entropy [tokens].

    With a `soft_cap`, logits become cap * tanh(logits / cap) before the temperature applies.
    With a `group`, the gradient of `hidden` is this rank's part: the caller sums it over the group.
    With a float32 `weight_gradient`, the backward pass adds the weight's gradient to that, and returns none.
    """
    apply: Callable[..., tuple[Tensor, Tensor | None]] = _LogProbs.apply
    return apply(hidden, weight, bias, targets, vocabulary, soft_cap, temperature, entropy, weight_gradient)


def score_from_logits(logits: Tensor) -> Tensor:
    """[n, labels] -> float32 [n]: the only label's logit, or else the log-odds of the last label."""
    logits = logits.float()
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, -1] - logits[:, :-1].logsumexp(1)


def block_logits(device: str) -> int:
    """The number of logits in one block."""
    return _BLOCK_LOGITS.get(device, _ACCELERATOR_BLOCK_LOGITS)


def _block_rows(hidden: Tensor, weight: Tensor, vocabulary: Vocabulary) -> list[slice]:
    real = min(len(weight), vocabulary.size - vocabulary.start)
    width = max(256, block_logits(hidden.device.type) // max(1, len(hidden)) & -256)
    edges = {*range(0, real, width), real}
    if hidden.device.type == "cuda":  # its fast products need aligned widths, and vocabularies are often odd
        edges.add(real & -64)
    return [slice(*pair) for pair in pairwise(sorted(edges))] if real > 0 else []


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    return linear(hidden, weight[rows], None if bias is None else bias[rows])


def _blocks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocabulary: Vocabulary,
    soft_cap: float | None,
    temperature: float,
    *,
    kept: dict[int, Tensor],
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield each block's weight rows, float32 logits, target columns [tokens, 1] and target-in-block mask.

    Logits that are in `kept`, under their first row, are taken out of it instead of being computed.
    """
    for rows in _block_rows(hidden, weight, vocabulary):
        if (logits := kept.pop(rows.start, None)) is None:
            logits = _product(hidden, weight, bias, rows).float()
            if soft_cap:
                logits.div_(soft_cap).tanh_().mul_(soft_cap)
            if temperature != 1:
                logits /= temperature
        wanted = targets[:, None] - (vocabulary.start + rows.start)
        columns = wanted.clamp(0, logits.shape[1] - 1)
        yield rows, logits, columns, columns == wanted


def _combine(parts: Tensor) -> Tensor:
    """[parts, 3, tokens] -> [3, tokens] of: log of the normaliser, expected logit, the target's logit."""
    normalisers, expected, picked = parts.unbind(1)
    shares = normalisers.softmax(0)
    return torch.stack([normalisers.logsumexp(0), (shares * expected).sum(0), picked.sum(0)])


class _EarlyGradient:
    """The gradient of a log-prob by its hidden state: the target's row, less the rows' mean by probability.

    The target is kept out of the sum, since the two would cancel in bfloat16 when it is nearly certain.
    """

    def __init__(self, hidden: Tensor) -> None:
        self._dtype = hidden.dtype
        self._sum = torch.zeros_like(hidden, dtype=torch.float32)
        self._top = self._sum.new_full([len(hidden)], -torch.inf)

    def add(self, odds: Tensor, top: Tensor, rows: Tensor) -> None:
        """`odds` [tokens, rows] are exp(logit - top), and 0 at the target."""
        highest = torch.maximum(self._top, top)
        self._sum.mul_((self._top - highest).exp()[:, None])
        self._sum.addcmul_(odds.to(rows.dtype) @ rows, (top - highest).exp()[:, None])
        self._top = highest

    def slope(self, weight: Tensor, own: Tensor, picked: Tensor, normaliser: Tensor) -> Tensor:
        """[tokens, dim]. `own` is each target's row in `weight`, which may lie on another rank."""
        rows = own.clamp(0, len(weight) - 1)
        rest = -(picked - normaliser).expm1() * (rows == own)
        others = self._sum * (self._top - normaliser).exp()[:, None]
        return (rest[:, None] * weight[rows] - others).to(self._dtype)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        vocabulary: Vocabulary,
        soft_cap: float | None,
        temperature: float,
        with_entropy: bool,
        weight_gradient: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        zeros = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # A part with zero probability, for ranks that hold only vocabulary padding.
        parts = [torch.stack([zeros + torch.finfo(torch.float32).min, zeros, zeros])]
        ctx.fused = gpu.has_kernels(hidden.device)
        frozen_head = ctx.needs_input_grad[:3] == (True, False, False)
        early = (
            _EarlyGradient(hidden) if frozen_head and not (with_entropy or soft_cap or ctx.fused) else None
        )
        ctx.settings, ctx.weight_gradient, ctx.kept = (vocabulary, soft_cap, temperature), weight_gradient, {}
        if ctx.fused:
            from rl_core.gpu.logits import statistics

            for rows in _block_rows(hidden, weight, vocabulary):
                block = _product(hidden, weight, bias, rows), targets, vocabulary.start + rows.start
                parts.append(statistics(*block, soft_cap, temperature))
        else:
            parts += _statistics(ctx, (hidden, weight, bias, targets), with_entropy, early)
        whole = _combine(torch.stack(parts))
        if vocabulary.group is not None and len(hidden):
            parts = [torch.empty_like(whole) for _ in range(vocabulary.group.size())]
            dist.all_gather(parts, whole, group=vocabulary.group)
            whole = _combine(torch.stack(parts))
        normaliser, expected, picked = whole
        entropy = normaliser - expected if with_entropy else None
        ctx.early = early is not None
        if early:
            own = targets - vocabulary.start
            ctx.save_for_backward(early.slope(weight, own, picked, normaliser) / temperature)
            return picked - normaliser, None
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser, entropy)
        return picked - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.early:
            (slope,) = ctx.saved_tensors
            return (d_logprobs[:, None] * slope).to(slope.dtype), *[None] * 8
        saved, vocabulary = ctx.saved_tensors, ctx.settings[0]  # recomputation lets them be read only once
        hidden, weight, bias = saved[:3]
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        total = ctx.weight_gradient
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and total is None else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        if d_weight is not None:
            # Zero the padding rows. With no tokens zero all: an empty matmul may leave its output unset.
            d_weight[max(0, vocabulary.size - vocabulary.start) if len(hidden) else 0 :] = 0
        gradients = _fused_gradients if ctx.fused else _gradients
        for rows, d_logits in gradients(ctx, saved, d_logprobs, d_entropy):
            _add_product(d_hidden, d_logits, weight[rows])
            if total is not None:
                _add_product(total[rows], d_logits.T, hidden)
            elif d_weight is not None:
                torch.mm(d_logits.T, hidden, out=d_weight[rows])
            if d_bias is not None:
                d_bias[rows] = d_logits.sum(0)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, *[None] * 6


def _statistics(
    ctx: Any, inputs: tuple[Any, ...], with_entropy: bool, early: _EarlyGradient | None
) -> Iterator[Tensor]:
    """Each block's part for `_combine`. It also fills `ctx.kept`, or else `early`."""
    (hidden, weight, _, _), keeps = inputs, ctx.needs_input_grad[0] and not early
    for rows, logits, columns, inside in _blocks(*inputs, *ctx.settings, kept={}):
        picked = logits.gather(1, columns).where(inside, 0).squeeze(1)
        top = logits.amax(1)
        if keeps and rows.stop * len(hidden) <= KEPT_LOGITS:
            ctx.kept[rows.start], logits = logits, logits - top[:, None]
        else:
            logits -= top[:, None]
        odds = logits.exp() if with_entropy else logits.exp_()
        total = odds.sum(1)
        expected = top + odds.mul_(logits).sum(1) / total if with_entropy else torch.zeros_like(top)
        yield torch.stack([top + total.log(), expected, picked])
        if early:
            early.add(odds.scatter_(1, columns, odds.gather(1, columns) * ~inside), top, weight[rows])


def _gradients(
    ctx: Any, saved: tuple[Any, ...], d_logprobs: Tensor, d_entropy: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Each block's weight rows, and the gradient of its logits."""
    (hidden, weight, bias, targets, normaliser, entropy), (_, soft_cap, temperature) = saved, ctx.settings
    d_picked = d_logprobs[:, None] / temperature
    for rows, logits, columns, inside in _blocks(hidden, weight, bias, targets, *ctx.settings, kept=ctx.kept):
        slope = 1 - (logits * (temperature / soft_cap)).square_() if soft_cap else None
        logits -= normaliser[:, None]
        factor = -d_picked
        if d_entropy is not None:
            factor = factor - d_entropy[:, None] / temperature * (logits + entropy[:, None])
        d_logits = logits.exp_().mul_(factor).scatter_add_(1, columns, d_picked * inside)
        yield rows, (d_logits if slope is None else d_logits.mul_(slope)).to(hidden.dtype)


def _fused_gradients(
    ctx: Any, saved: tuple[Any, ...], d_logprobs: Tensor, d_entropy: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    from rl_core.gpu.logits import into_gradient

    hidden, weight, bias, targets, normaliser, entropy = saved
    vocabulary, soft_cap, temperature = ctx.settings
    for rows in _block_rows(hidden, weight, vocabulary):
        block = _product(hidden, weight, bias, rows), targets, vocabulary.start + rows.start
        yield rows, into_gradient(*block, soft_cap, temperature, normaliser, d_logprobs, entropy, d_entropy)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
