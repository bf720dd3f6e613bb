"""Passes over the vocabulary. Each reads the logits once, in their own dtype, and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_core.gpu.layers import dense_rows

_BLOCK = 2048
_MARGIN = tl.constexpr(2**-22)  # more than the rounding of a parallel sum
LOWEST = tl.constexpr(-1e30)  # a running maximum starts here, since -inf less -inf would be NaN


def statistics(
    logits: Tensor, targets: Tensor, first: int, soft_cap: float | None, temperature: float
) -> Tensor:
    """logits [tokens, width] of the ids from `first` on -> float32 [3, tokens].

    The three are the log of the normaliser, the expected logit, and the target's logit or else 0.
    """
    tokens, width = logits.shape
    found = logits.new_empty(3, tokens, dtype=torch.float32)
    _statistics[(tokens,)](
        logits, width, targets.contiguous(), first, *found, _cap(soft_cap), float(temperature), _BLOCK
    )
    return found


def into_gradient(
    logits: Tensor,
    targets: Tensor,
    first: int,
    soft_cap: float | None,
    temperature: float,
    normaliser: Tensor,
    d_logprobs: Tensor,
    entropy: Tensor | None,
    d_entropy: Tensor | None,
) -> Tensor:
    """Overwrite such logits with their gradient, given the results for the whole vocabulary."""
    tokens, width = logits.shape
    given = (None if t is None else t.contiguous() for t in (normaliser, d_logprobs, entropy, d_entropy))
    _gradient[tokens, triton.cdiv(width, _BLOCK)](
        logits, width, targets.contiguous(), first, *given, _cap(soft_cap), float(temperature), _BLOCK
    )
    return logits


def draw(logits: Tensor, temperature: float, uniforms: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens by inverse CDF and their log-probs, for uniforms [draws, numbers] and each draw's row."""
    logits, (count, width) = dense_rows(logits), logits.shape
    blocks = triton.cdiv(width, _BLOCK)
    log_sums = logits.new_empty(count, blocks, dtype=torch.float32)
    tokens = torch.empty(uniforms.shape, dtype=torch.int64, device=logits.device)
    logprobs = log_sums.new_empty(uniforms.shape)
    table = logits, logits.stride(0), width, float(temperature), log_sums
    _block_log_sums[count, blocks](*table, _BLOCK)
    _draw[uniforms.shape](
        *(*table, rows.contiguous(), uniforms.float().contiguous(), tokens, logprobs),
        *(_BLOCK, max(2, triton.next_power_of_2(blocks))),
    )
    return tokens, logprobs


def _cap(soft_cap: float | None) -> float | None:
    return float(soft_cap) if soft_cap else None


@triton.jit
def capped(scores: tl.tensor, cap: float | None) -> tl.tensor:
    """cap * tanh(scores / cap), unless `cap` is None."""
    if cap is not None:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    return scores


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["targets", "means", "picked"])
def _statistics(
    logits: tl.tensor,
    width: int,
    targets: tl.tensor,
    first: int,
    normalisers: tl.tensor,
    means: tl.tensor,
    picked: tl.tensor,
    soft_cap: float | None,
    temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    own = logits + token * width
    top = tl.full([], LOWEST, tl.float32)
    total, weighted = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = capped(tl.load(own + columns, columns < width, 0.0).to(tl.float32), soft_cap) / temperature
        seen = tl.where(columns < width, scores, -float("inf"))
        highest = tl.maximum(top, tl.max(seen, 0))
        odds, shrink = tl.exp(seen - highest), tl.exp(top - highest)
        top, total = highest, total * shrink + tl.sum(odds, 0)
        weighted = weighted * shrink + tl.sum(tl.where(odds > 0, odds * scores, 0.0), 0)
    column = tl.load(targets + token) - first
    target = tl.load(own + column, (column >= 0) & (column < width), 0.0).to(tl.float32)
    tl.store(normalisers + token, top + tl.log(total))
    tl.store(means + token, weighted / total)
    tl.store(picked + token, capped(target, soft_cap) / temperature)


@triton.jit(
    do_not_specialize=["first"], do_not_specialize_on_alignment=["targets", "d_logprobs", "d_entropies"]
)
def _gradient(
    logits: tl.tensor,
    width: int,
    targets: tl.tensor,
    first: int,
    normalisers: tl.tensor,
    d_logprobs: tl.tensor,
    entropies: tl.tensor,
    d_entropies: tl.tensor,
    soft_cap: float | None,
    temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = logits + token * width + columns, columns < width
    scores = capped(tl.load(places, inside, 0.0).to(tl.float32), soft_cap)
    logprobs = scores / temperature - tl.load(normalisers + token)
    probs, is_target = tl.exp(logprobs), columns == tl.load(targets + token) - first
    gradient = tl.load(d_logprobs + token) * (is_target.to(tl.float32) - probs)
    if d_entropies is not None:
        gradient -= tl.load(d_entropies + token) * probs * (logprobs + tl.load(entropies + token))
    if soft_cap is not None:
        gradient *= 1 - (scores / soft_cap) * (scores / soft_cap)
    tl.store(places, gradient / temperature, inside)


@triton.jit
def _tempered(row: tl.tensor, block: int, width: int, temperature: float, BLOCK: tl.constexpr) -> tl.tensor:
    columns = block * BLOCK + tl.arange(0, BLOCK)
    if (block + 1) * BLOCK <= width:  # a mask of an odd width would prevent vector loads
        logits = tl.load(row + columns).to(tl.float32)
    else:
        logits = tl.load(row + columns, columns < width, -float("inf")).to(tl.float32)
    return logits / temperature


@triton.jit
def _block_log_sums(
    logits: tl.tensor, stride: int, width: int, temperature: float, log_sums: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    scores = _tempered(logits + row * stride, block, width, temperature, BLOCK)
    top = tl.maximum(tl.max(scores, 0), LOWEST)
    tl.store(log_sums + row * tl.num_programs(1) + block, top + tl.log(tl.sum(tl.exp(scores - top), 0)))


@triton.jit
def _locate(weights: tl.tensor, share: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The interval that lies at this share of the weights' total, and the share of it that comes before.

    The draw stays away from both ends, so that rounding cannot select a weight too small to count.
    """
    numbers, ends = tl.arange(0, SIZE), tl.where(weights > 0, tl.cumsum(weights, 0), 0.0)
    drawn = tl.minimum(tl.maximum(share, _MARGIN), 1 - _MARGIN) * tl.max(ends, 0)
    found = tl.min(tl.where(ends > drawn, numbers, SIZE), 0) % SIZE  # none is found among NaNs
    start = tl.max(tl.where(numbers < found, ends, 0.0), 0)
    return found, (drawn - start) / (tl.max(tl.where(numbers == found, ends, 0.0), 0) - start)


@triton.jit(do_not_specialize_on_alignment=["rows", "uniforms"])
def _draw(
    logits: tl.tensor,
    stride: int,
    width: int,
    temperature: float,
    log_sums: tl.tensor,
    rows: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Pick a block, and then a token in it."""
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    row, blocks, count = tl.load(rows + tl.program_id(0)), tl.arange(0, BLOCKS), tl.cdiv(width, BLOCK)
    sums = tl.load(log_sums + row * count + blocks, blocks < count, -float("inf"))
    top, own = tl.max(sums, 0), logits + row * stride
    weights = tl.exp(sums - top)
    total = tl.sum(weights, 0)
    block, rest = _locate(weights, tl.load(uniforms + place), BLOCKS)
    within, _ = _locate(tl.exp(_tempered(own, block, width, temperature, BLOCK) - top), rest, BLOCK)
    token = block * BLOCK + within
    tl.store(tokens + place, token)
    logprob = tl.load(own + token).to(tl.float32) / temperature - top - tl.log(total)
    # A log-prob that is not a number must stay so, since that is how broken weights are noticed.
    tl.store(logprobs + place, tl.where(logprob > 0, 0.0, logprob))
