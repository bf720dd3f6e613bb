"""The gated delta net (Qwen3.5, Qwen3-Next) over a pack with shared prefixes, for every trainer and device.

A short causal convolution makes each token's query q, key k and value v. Each head then keeps a state S:

    S = exp(decay) * S;   S += outer(k, strength * (v - k @ S));   output = q @ S

The state and the convolution's window start from zeros at each root of the prefix tree, and fork with it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from rl_core.attention.segments import Segments, copies_of
from rl_core.errors import warn_once
from rl_core.recurrent import fused, plain
from rl_core.recurrent.tree import plan_levels, plan_windows


class DeltaInputs(NamedTuple):
    """What a layer computes from each token alone, and the weights that it mixes tokens with."""

    projected: Tensor  # [tokens, channels]: all queries, all keys, then all values, before the convolution
    decay: Tensor  # float32 [tokens, heads], from `log_decay`
    strength: Tensor  # [tokens, heads], between 0 and 1
    filters: Tensor  # [channels, width]
    key_heads: int  # each serves `heads / key_heads` consecutive heads
    key_dim: int

    def split(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[tokens, channels] -> query and key [tokens, key_heads, key_dim], value [tokens, heads, dim]."""
        keys = self.key_heads * self.key_dim
        query, key, value = convolved.split_with_sizes([keys, keys, convolved.shape[1] - 2 * keys], 1)
        return (
            query.unflatten(1, (self.key_heads, -1)),
            key.unflatten(1, (self.key_heads, -1)),
            value.unflatten(1, (self.decay.shape[1], -1)),
        )


class DeltaState(NamedTuple):
    """All that a layer needs to continue some sequences."""

    window: Tensor  # [sequences, width - 1, channels]: the latest rows of `projected`
    memory: Tensor  # float32 [sequences, heads, key_dim, value_dim]


def log_decay(raw: Tensor, bias: Tensor, log_rate: Tensor) -> Tensor:
    """raw [tokens, heads], the others [heads] -> float32 [tokens, heads], at most 0."""
    return -log_rate.float().exp() * softplus(raw.float() + bias)


def scan(inputs: DeltaInputs, segments: Segments) -> Tensor:
    """[tokens, heads, value_dim]. Each token follows its segment's prefix, and its own segment's tokens."""
    return _scan(inputs, segments, ())[0]


def prefill(inputs: DeltaInputs, segments: Segments, ends: tuple[int, ...]) -> tuple[Tensor, DeltaState]:
    """As `scan`, and the state after each of the tokens `ends`."""
    output, finals = _scan(inputs, segments, ends)
    device, width = output.device, inputs.filters.shape[1]
    memory = torch.stack([finals[level][run] for level, run in segments.plan(plan_levels, ends, device).ends])
    window = _with_zeros(inputs.projected)[segments.plan(plan_windows, width, ends, device).ends]
    return output, DeltaState(window, memory)


def step(inputs: DeltaInputs, state: DeltaState) -> Tensor:
    """One token for each sequence -> [sequences, heads, value_dim]. It updates `state` in place."""
    window = torch.cat([state.window, inputs.projected[:, None]], 1)
    state.window.copy_(window[:, 1:])
    convolved = silu((window * inputs.filters.T.float()).sum(1).to(window.dtype))
    return plain.step(*inputs.split(convolved), inputs.decay, inputs.strength, state.memory)


def kernel_for(query: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    """flash-linear-attention's scan, if it is installed and takes this query; otherwise the plain one."""
    if query.device.type != "cpu":
        if (obstacle := fused.obstacle(query)) is None:
            return fused.scan
        warn_once(f"Recurrent layers run without the fused kernel, which is slower: {obstacle}.")
    return plain.scan


def _scan(inputs: DeltaInputs, segments: Segments, ends: tuple[int, ...]) -> tuple[Tensor, list[Tensor]]:
    """The outputs, and for each level the states after its runs."""
    plan = segments.plan(plan_levels, ends, inputs.projected.device)
    sizes = [sum(level.lengths) for level in plan.levels]
    by_level = (
        tensor.index_select(0, plan.order).split_with_sizes(sizes)
        for tensor in (_convolve(inputs, segments, ends), inputs.decay, inputs.strength)
    )
    outputs, finals = [], list[Tensor]()
    for level, convolved, decay, strength in zip(plan.levels, *by_level, strict=True):
        query, key, value = inputs.split(convolved)
        initial = finals[-1].index_select(0, level.parents) if finals else None
        output, final = kernel_for(query)(query, key, value, decay, strength, initial, level)
        outputs.append(output)
        finals.append(final)
    return torch.cat(outputs).index_select(0, plan.places), finals


def _convolve(inputs: DeltaInputs, segments: Segments, ends: tuple[int, ...]) -> Tensor:
    """[tokens, channels], summed in float32. Each segment is preceded by a copy of its prefix's last rows."""
    projected, taps = inputs.projected, inputs.filters.T.float().contiguous().unbind()
    plan = segments.plan(plan_windows, len(taps), ends, projected.device)
    rows = copies_of(_with_zeros(projected), plan.rows)
    count = len(rows) - len(taps) + 1
    total = rows[:count] * taps[0]
    for shift, tap in enumerate(taps[1:], start=1):
        total.addcmul_(rows[shift : shift + count], tap)
    return silu(total.to(projected.dtype).index_select(0, plan.outputs))


def _with_zeros(projected: Tensor) -> Tensor:
    return pad(projected, (0, 0, 0, 1))
