"""The gated delta net over prefix trees, against its recurrence run token by token along each path."""

import random
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

from rl_core import recurrent
from rl_core.attention import Segment, Segments
from rl_core.batching import PrefixTree
from rl_core.errors import warn_once
from rl_core.recurrent import DeltaInputs, fused, plain

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 5, 3
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM


def random_tree(seed):
    """Sequences that leave earlier ones anywhere, often a token or two after another branch."""
    draw, tree, sequences = random.Random(seed), PrefixTree(1), [[]]
    for number in range(9):
        stem = draw.choice(sequences[-3:])
        kept = draw.choice([0, len(stem), max(0, len(stem) - 1), draw.randint(0, len(stem))])
        sequences.append(stem[:kept] + [number] * draw.choice([1, 1, 2, 3, 9, 64, 65, 140]))
        tree.begin(sequences[-1])
    return Segments(tree.segments)


def random_inputs(tokens, width=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(tokens)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    # From a head that forgets nearly nothing to one that forgets quickly.
    decay = -normal(tokens, HEADS).exp() * torch.tensor([0.001, 0.02, 0.3, 3.0])
    tensors = normal(tokens, CHANNELS), decay, normal(tokens, HEADS).sigmoid(), normal(CHANNELS, width)
    return converted(DeltaInputs(*tensors, KEY_HEADS, KEY_DIM), dtype)


def converted(inputs, dtype):
    """The filters hold float32 values, which is how the convolution reads them."""
    return inputs._replace(
        projected=inputs.projected.to(dtype),
        decay=inputs.decay.to(torch.promote_types(dtype, torch.float32)),
        strength=inputs.strength.to(dtype),
        filters=inputs.filters.float().to(dtype),
    )


def delta_rule(query, key, value, decay, strength, state):
    query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    state = state * decay.exp()[:, None, None]
    error = value - (key[:, :, None] * state).sum(1)
    state = state + key[:, :, None] * (strength[:, None] * error)[:, None]
    return (query[:, :, None] * state).sum(1) / KEY_DIM**0.5, state


def token_by_token(inputs, segments):
    after, outputs = {}, []
    zeros = inputs.projected.new_zeros
    rows = list(zip(inputs.projected, inputs.decay, inputs.strength, strict=True))
    for segment in segments.all:
        fresh = zeros(inputs.filters.shape[::-1]), zeros(HEADS, KEY_DIM, VALUE_DIM)
        window, state = after[segment.prefix[-1][-1]] if segment.prefix else fresh
        for token in range(segment.start, segment.start + segment.length):
            projected, *gates = rows[token]
            window = torch.cat([window[1:], projected[None]])
            mixed = silu((window * inputs.filters.T).sum(0))
            query, key = mixed[: -HEADS * VALUE_DIM].view(2, KEY_HEADS, -1)[:, [0, 0, 1, 1]]
            output, state = delta_rule(query, key, mixed[-HEADS * VALUE_DIM :].view(HEADS, -1), *gates, state)
            after[token] = window, state
            outputs.append(output)
    return torch.stack(outputs)


def with_gradients(function, inputs, segments):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:4]]
    output = function(DeltaInputs(*leaves, *inputs[4:]), segments)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


def assert_scans_right(inputs, segments, tolerance):
    expected = with_gradients(token_by_token, converted(inputs, torch.float64), segments)
    found = with_gradients(recurrent.scan, inputs, segments)
    assert found[0].dtype == inputs.projected.dtype
    for name, ours, exact in zip(("output", *DeltaInputs._fields), found, expected, strict=False):
        error = float((ours - exact).norm() / exact.norm())
        assert error < tolerance, f"{name} is off by {error:.1e}"


@pytest.mark.parametrize(("seed", "width"), [(0, 4), (1, 4), (2, 4), (3, 4), (4, 2), (5, 7), (6, 1)])
def test_outputs_and_gradients_follow_each_path_of_a_tree(seed, width):
    segments = random_tree(seed)
    assert_scans_right(random_inputs(segments.tokens, width), segments, 1e-6)


def test_a_window_spans_several_short_branches():
    segments = Segments(
        [
            Segment(0, 5),
            Segment(5, 2, (range(1),)),
            Segment(7, 3, (range(1), range(5, 6))),
            Segment(10, 4, (range(1), range(5, 6), range(7, 8))),
            Segment(14, 1),
        ]
    )
    assert_scans_right(random_inputs(segments.tokens), segments, 1e-6)


def test_float32_keeps_a_weak_decay_that_follows_a_huge_one():
    segments = Segments([Segment(0, 100), Segment(100, 30, (range(70),))])
    inputs = random_inputs(segments.tokens, dtype=torch.float32)
    inputs.decay[::17] = -1e6
    assert_scans_right(inputs, segments, 1e-5)


def test_one_token_repeated_at_full_strength_without_decay_is_stable():
    segments = Segments([Segment(0, 130)])
    inputs = random_inputs(segments.tokens, dtype=torch.float32)
    inputs.projected[4:] = inputs.projected[3] + 0.01 * inputs.projected[4:]
    inputs.decay.zero_(), inputs.strength.fill_(1)
    assert_scans_right(inputs, segments, 1e-4)


def test_bfloat16_is_rounded_only_at_the_ends():
    segments = random_tree(1)
    assert_scans_right(random_inputs(segments.tokens, dtype=torch.bfloat16), segments, 1e-2)


def test_steps_continue_from_any_token_of_a_prefill():
    stem, ends = random_tree(2), (0, 1, 7, 7, 70)
    prefixes = {
        t: (*s.prefix, range(s.start, t + 1)) for s in stem.all for t in range(s.start, s.start + s.length)
    }
    tails = [Segment(stem.tokens + 5 * row, 5, prefixes[end]) for row, end in enumerate(ends)]
    whole = Segments([*stem.all, *tails])
    inputs = random_inputs(whole.tokens)
    expected = token_by_token(inputs, whole)

    def part(tokens):
        return DeltaInputs(*(tensor[tokens] for tensor in inputs[:3]), *inputs[3:])

    output, state = recurrent.prefill(part(slice(stem.tokens)), stem, ends)
    torch.testing.assert_close(output, expected[: stem.tokens])
    for step in range(5):
        tokens = slice(stem.tokens + step, None, 5)
        torch.testing.assert_close(recurrent.step(part(tokens), state), expected[tokens])


def test_the_fused_kernel_gets_the_arguments_that_it_documents(monkeypatch):
    def chunk_gated_delta_rule(
        q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    ):
        assert output_final_state and use_qk_l2norm_in_kernel and cu_seqlens.dtype == torch.int64
        assert q.shape == k.shape == (1, cu_seqlens[-1], HEADS, KEY_DIM)
        outputs, finals = [], []
        for number, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
            state = q.new_zeros(HEADS, KEY_DIM, VALUE_DIM) if initial_state is None else initial_state[number]
            for token in range(start, stop):
                output, state = delta_rule(*(x[0, token] for x in (q, k, v, g, beta)), state)
                outputs.append(output)
            finals.append(state)
        return torch.stack(outputs)[None], torch.stack(finals)

    library = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", library)
    monkeypatch.setattr(recurrent, "kernel_for", lambda _: fused.scan)
    segments = random_tree(3)
    inputs = random_inputs(segments.tokens)
    torch.testing.assert_close(recurrent.scan(inputs, segments), token_by_token(inputs, segments))


@pytest.mark.parametrize(
    ("kind", "dtype", "width", "library", "notice"),
    [
        ("cpu", torch.bfloat16, 128, object(), None),
        ("cuda", torch.bfloat16, 128, object(), None),
        ("cuda", torch.bfloat16, 128, None, "flash-linear-attention cannot be imported"),
        ("cuda", torch.float32, 128, object(), "does not take torch.float32"),
        ("cuda", torch.bfloat16, 512, object(), "512 wide"),
        ("npu", torch.bfloat16, 128, object(), "only on NVIDIA GPUs"),
    ],
)
def test_an_accelerator_that_runs_the_plain_scan_says_why(
    monkeypatch, caplog, kind, dtype, width, library, notice
):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", library)
    monkeypatch.setattr(fused, "_import_failure", fused._import_failure.__wrapped__)
    warn_once.cache_clear()
    kernel = recurrent.kernel_for(
        SimpleNamespace(device=SimpleNamespace(type=kind), dtype=dtype, shape=(width,))
    )
    assert kernel is (fused.scan if kind == "cuda" and not notice else plain.scan)
    assert notice in caplog.text if notice else not caplog.text
