"""The work between a Llama-like layer's matrix products, with its gradients. It is computed in float32."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024  # that a program of SwiGLU takes
_HALF_HEADS = 1024  # elements that a program of the rotation takes from the first halves of its heads


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for [rows, width]. The two may be halves of one tensor."""
    apply: Callable[..., Tensor] = _SwiGLU.apply
    return apply(gate, up)


def rotated(states: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """RoPE on states [tokens, heads, dim], after each head's RMSNorm if there is a `weight`.

    cos and sin are [tokens, dim], of which only the second half is read.
    """
    apply: Callable[..., Tensor] = _Rotation.apply
    return apply(states, cos, sin, weight, epsilon)


def rotated_together(
    states: Tensor, cos: Tensor, sin: Tensor, queries: int, weights: list[Tensor], epsilon: float
) -> Tensor:
    """`rotated` without autograd, for so many heads of `queries` followed by the keys, in one launch."""
    states, (tokens, heads, dim) = dense_rows(states), states.shape
    outputs, sizes = states.new_empty(states.shape), _rotation_sizes(heads, dim)
    _rotate[(triton.cdiv(tokens * heads, sizes["ROWS"]),)](
        *(states, states.stride(0), cos.contiguous(), sin.contiguous(), *(weights or (None, None))),
        *(outputs, tokens, epsilon),
        QUERIES=queries,
        **sizes,
    )
    return outputs


def dense_rows(states: Tensor) -> Tensor:
    """Contiguous, except for any stride along the first axis."""
    return states if states[:1].is_contiguous() else states.contiguous()


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up, (rows, width) = dense_rows(gate), dense_rows(up), gate.shape
        ctx.save_for_backward(gate, up)
        outputs = gate.new_empty(rows, width)
        _swiglu[rows, triton.cdiv(width, _COLUMNS)](
            gate, gate.stride(0), up, up.stride(0), outputs, width, _COLUMNS
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), (rows, width) = ctx.saved_tensors, d_outputs.shape
        d_gate, d_up = gate.new_empty(rows, width), up.new_empty(rows, width)
        _swiglu_backward[rows, triton.cdiv(width, _COLUMNS)](
            gate, gate.stride(0), up, up.stride(0), d_outputs.contiguous(), d_gate, d_up, width, _COLUMNS
        )
        return d_gate, d_up


@triton.jit
def _swiglu(
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    outputs: tl.tensor,
    width: int,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside).to(tl.float32)
    tl.store(outputs + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _swiglu_backward(
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    d_outputs: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    width: int,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, places = columns < width, row * width + columns
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside).to(tl.float32)
    opening = tl.sigmoid(gate)
    passed = tl.load(d_outputs + places, inside).to(tl.float32) * opening
    tl.store(d_gates + places, passed * up * (1 + gate * (1 - opening)), inside)
    tl.store(d_ups + places, passed * gate, inside)


def _rotation_sizes(heads: int, dim: int) -> dict[str, int]:
    block = triton.next_power_of_2(dim // 2)
    return {"HEADS": heads, "HALF": dim // 2, "BLOCK": block, "ROWS": max(1, _HALF_HEADS // block)}


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, epsilon: float
    ) -> Tensor:
        ctx.save_for_backward(None if weight is None else states, cos, sin, weight)
        ctx.epsilon = epsilon
        weights = [] if weight is None else [weight, weight]
        return rotated_together(states, cos, sin, states.shape[1], weights, epsilon)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (states, cos, sin, weight), (tokens, heads, dim) = ctx.saved_tensors, d_outputs.shape
        d_states, sizes = d_outputs.new_empty(d_outputs.shape), _rotation_sizes(heads, dim)
        programs = triton.cdiv(tokens * heads, sizes["ROWS"])
        # Each program has a sum of its own, since atomic additions would not repeat bit for bit.
        d_weights = None if weight is None else d_outputs.new_empty(programs, dim, dtype=torch.float32)
        _rotate_backward[(programs,)](
            *(None if states is None else states.contiguous(), cos.contiguous(), sin.contiguous(), weight),
            *(d_outputs.contiguous(), d_states, d_weights, tokens, ctx.epsilon),
            **sizes,
        )
        return d_states, None, None, None if d_weights is None else d_weights.sum(0), None


@triton.jit
def _halves(heads: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(heads, inside, 0.0).to(tl.float32), tl.load(heads + HALF, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    states: tl.tensor,
    token_stride: int,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    outputs: tl.tensor,
    tokens: int,
    epsilon: float,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head, columns = (rows // HEADS).to(tl.int64), rows % HEADS, tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (columns < HALF)
    first, second = _halves(states + token * token_stride + head * 2 * HALF + columns, inside, HALF)
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        query_first, query_second = _halves(query_weight + columns, columns < HALF, HALF)
        key_first, key_second = _halves(key_weight + columns, columns < HALF, HALF)
        first *= scale * tl.where(head < QUERIES, query_first, key_first)
        second *= scale * tl.where(head < QUERIES, query_second, key_second)
    angles = (2 * token + 1) * HALF + columns
    cos, sin = tl.load(cosines + angles, inside), tl.load(sines + angles, inside)
    places = outputs + rows.to(tl.int64) * 2 * HALF + columns
    tl.store(places, first * cos - second * sin, inside)
    tl.store(places + HALF, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_backward(
    states: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    weight: tl.tensor,
    d_outputs: tl.tensor,
    d_states: tl.tensor,
    d_weights: tl.tensor,
    tokens: int,
    epsilon: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, columns = (rows // HEADS).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    inside, places = (token < tokens) & (columns < HALF), rows.to(tl.int64) * 2 * HALF + columns
    angles = (2 * token + 1) * HALF + columns
    cos, sin = tl.load(cosines + angles, inside, 0.0), tl.load(sines + angles, inside, 0.0)
    given_first, given_second = _halves(d_outputs + places, inside, HALF)
    d_first, d_second = given_first * cos + given_second * sin, given_second * cos - given_first * sin
    if weight is not None:
        first, second = _halves(states + places, inside, HALF)
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first, second = tl.where(inside, first * scale, 0.0), tl.where(inside, second * scale, 0.0)
        sums = d_weights + tl.program_id(0).to(tl.int64) * 2 * HALF + columns
        tl.store(sums, tl.sum(d_first * first, 0)[None, :], columns < HALF)
        tl.store(sums + HALF, tl.sum(d_second * second, 0)[None, :], columns < HALF)
        weight_first, weight_second = _halves(weight + columns, columns < HALF, HALF)
        d_first, d_second = d_first * weight_first, d_second * weight_second
        # Normalising removes the part of the gradient that lies along the input.
        along = tl.sum(d_first * first + d_second * second, 1)[:, None] / (2 * HALF)
        d_first, d_second = scale * (d_first - first * along), scale * (d_second - second * along)
    tl.store(d_states + places, d_first, inside)
    tl.store(d_states + places + HALF, d_second, inside)
