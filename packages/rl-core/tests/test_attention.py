"""Each kernel against a dense mask over the whole pack.

A fused one needs its device, so a plain implementation of its documented meaning gets the arguments.
"""

import importlib.util
import inspect
import logging
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.attention import Block, Options, Segment, Segments, attend, cached, cuda, kernel_for, plain
from rl_core.attention.segments import copies_of
from rl_core.errors import warn_once
from rl_core.testing import npu_kernels

# Each pack is groups of (prompt length, response lengths).
PACKS = {
    "one token": [(1, [])],
    "no sharing": [(5, []), (3, []), (9, [])],
    "one group": [(4, [3, 1, 7])],
    "several buckets": [(70, [1, 60, 2, 58]), (1, [5]), (90, []), (6, [80, 3])],
    "long responses": [(9, [530, 4, 515])],
}
# heads, key-value heads, value dim, scale
SHAPES = [(4, 4, 8, None), (6, 2, 8, 0.2), (4, 1, 4, None)]


def lay_out(groups):
    """The segments, and bool [tokens, tokens] of which token may see which."""
    segments, owners = [], []
    for group, (prompt, responses) in enumerate(groups):
        start = len(owners)
        for sample, length in enumerate([prompt, *responses]):
            segments.append(Segment(len(owners), length, (range(start, start + prompt),) if sample else ()))
            owners += [(group, sample)] * length
    group, sample = torch.tensor(owners).T
    visible = (group[:, None] == group) & ((sample[:, None] == sample) | (sample == 0))
    return Segments(segments), visible.tril()


def dense(query, key, value, visible, scale, softcap=None, sinks=None):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def with_options(causal, window, spans=()):
    """A token's place in its sample is the number of tokens that it sees causally."""
    visible, place = causal.clone(), causal.sum(1)
    for span in spans:
        visible[span.start : span.stop, span.start : span.stop] = True
    return visible & (place[:, None] - place < (window or len(causal)))


def documented_varlen_attn(*arguments, **options):
    """What FlashAttention computes from these arguments: its causal mask is aligned to the bottom right."""
    bound = inspect.signature(varlen_attn).bind(*arguments, **options)
    bound.apply_defaults()
    query, key, value, queries, keys, max_q, max_k = bound.args
    assert queries.dtype == keys.dtype == torch.int32
    assert (queries[-1], keys[-1]) == (len(query), len(key))
    assert (max_q, max_k) == (queries.diff().max(), keys.diff().max())
    assert key.shape == value.shape and query.shape[-1] == key.shape[-1]
    assert bound.kwargs.get("enable_gqa", True) or query.shape[1] == key.shape[1]
    left, right = bound.kwargs["window_size"]
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True):
        ahead = torch.arange(k1 - k0) - torch.arange(k1 - k0 - (q1 - q0), k1 - k0)[:, None]
        visible = ((ahead <= right) | (right < 0)) & ((-ahead <= left) | (left < 0))
        outputs.append(dense(query[q0:q1], key[k0:k1], value[k0:k1], visible, bound.kwargs["scale"]))
    return torch.cat(outputs)


def flash_weights(query, key, queries, keys, max_q, max_k, options):
    """Unnormalised, as [heads, queries, keys]."""
    assert (max_q, max_k) == (queries.diff().max(), keys.diff().max())
    assert queries.dtype == keys.dtype == torch.int32
    blocks = [torch.ones(q, k) for q, k in zip(queries.diff().tolist(), keys.diff().tolist(), strict=True)]
    left = options.get("window_size_left", -1)
    right = 0 if options["is_causal"] else options.get("window_size_right", -1)
    blocks = [b if right < 0 else b.tril(b.shape[1] - len(b) + right) for b in blocks]
    visible = torch.block_diag(*(b if left < 0 else b.triu(b.shape[1] - len(b) - left) for b in blocks))
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (torch.einsum("qhd,khd->hqk", query, key) * options["scale"]).exp() * visible


def on_meta(operator, arguments, options):
    """torch's own operator checks the arguments against its schema, and gives the shapes of the results."""

    def move(value):
        return value.to("meta") if isinstance(value, torch.Tensor) else value

    return operator(*map(move, arguments), **{name: move(value) for name, value in options.items()})


def documented_flash_forward(*arguments, **options):
    shapes = on_meta(torch.ops.aten._flash_attention_forward, arguments, options)
    query, key, value, *lengths = arguments
    assert key.shape == value.shape and options["dropout_p"] == 0
    weights = flash_weights(query, key, *lengths, options)
    value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    results = torch.einsum("hqk,khd->qhd", weights / weights.sum(2, True), value), weights.sum(2).log()
    assert [result.shape for result in results] == [shape.shape for shape in shapes[:2]]
    return results


@torch.enable_grad()
def documented_flash_backward(*arguments, **options):
    on_meta(torch.ops.aten._flash_attention_backward, arguments, options)
    upstream, query, key, value, output, log_sum, *lengths = arguments
    assert key.shape == value.shape and upstream.shape == output.shape == query.shape
    inputs = query, key, value = [states.detach().requires_grad_() for states in (query, key, value)]
    weights = flash_weights(query, key, *lengths, options)
    weights = weights / log_sum.exp()[..., None]
    mixed = torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(len(weights) // key.shape[1], 1))
    return torch.autograd.grad(mixed - weights.sum(2).T[..., None] * output, inputs, upstream)


@pytest.fixture
def npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", npu_kernels)
    yield importlib.import_module("rl_core.attention.npu")
    del sys.modules["rl_core.attention.npu"]


@pytest.fixture(params=["plain", "plain on a GPU", "cuda", "npu"])
def kernel(request, monkeypatch, npu):
    if request.param == "plain on a GPU":
        monkeypatch.setattr(plain, "_takes_grouped_heads", lambda device: False)
    monkeypatch.setattr(cuda, "varlen_attn", documented_varlen_attn)
    monkeypatch.setattr(cuda, "_flash_forward", documented_flash_forward)
    monkeypatch.setattr(cuda, "_flash_backward", documented_flash_backward)
    monkeypatch.setattr(plain, "_BLOCK_QUERIES", 3)
    monkeypatch.setattr(plain, "_SHORTEST_PIECE", 5)
    return {"cuda": cuda, "npu": npu}.get(request.param, plain)


def check(
    kernel, segments, visible, heads, kv_heads, value_dim, scale, window=None, softcap=None, sinks=False
):
    random = torch.Generator().manual_seed(0)
    shapes = [(heads, 8), (kv_heads, 8), (kv_heads, value_dim), (heads, value_dim)]
    *inputs, upstream = (
        torch.randn(len(visible), *shape, generator=random, dtype=torch.float64, requires_grad=True)
        for shape in shapes
    )
    sinks = torch.linspace(-2, 3, heads, dtype=torch.float64, requires_grad=True) if sinks else None
    found = attend(*inputs, segments, Options(scale, window, softcap, sinks), kernel)
    expected = dense(*inputs, visible, scale, softcap, sinks)
    inputs += [] if sinks is None else [sinks]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, inputs, upstream) for output in (found, expected))
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", PACKS)
def test_output_and_gradients_are_those_of_a_dense_mask(kernel, name, shape):
    check(kernel, *lay_out(PACKS[name]), *shape)


# Responses that branch off one another, and a second prompt that branches off the first before its images.
TREE = [
    Segment(0, 23),
    Segment(23, 14, (range(23),)),
    Segment(37, 1, (range(23),)),
    Segment(38, 9, (range(23), range(23, 25))),
    Segment(47, 12, (range(3),)),
    Segment(59, 4, (range(3), range(47, 59))),
    Segment(63, 2),
]
SPANS = [range(4, 8), range(10, 21), range(47, 50), range(55, 59)]


def causal_mask(segments):
    visible = torch.eye(sum(segment.length for segment in segments), dtype=torch.bool)
    for start, length, prefix in segments:
        for run in (*prefix, range(start, start + length)):
            visible[start : start + length, run.start : run.stop] = True
    return visible.tril()


@pytest.mark.parametrize("spans", [(), SPANS], ids=["causal", "spans"])
@pytest.mark.parametrize("sinks", [False, True], ids=["", "sinks"])
def test_windows_sinks_and_spans_are_those_of_a_dense_mask(kernel, sinks, spans):
    for window, shape in zip([None, 1, 3, 7, 24, 36, 37], SHAPES * 3, strict=False):
        visible = with_options(causal_mask(TREE), window, spans)
        check(kernel, Segments(TREE, spans), visible, *shape, window, sinks=sinks)


@pytest.mark.parametrize(("window", "sinks"), [(None, False), (7, False), (7, True)])
def test_a_soft_cap_holds_beside_the_other_options(window, sinks):
    visible = with_options(causal_mask(TREE), window, SPANS)
    check(plain, Segments(TREE, SPANS), visible, *SHAPES[1], window, softcap=0.7, sinks=sinks)


@pytest.mark.parametrize("window", [100, 520, 600])
def test_long_segments_keep_their_window(window):
    segments, visible = lay_out(PACKS["long responses"])
    check(plain, segments, with_options(visible, window), 2, 1, 8, None, window)


def test_the_comparison_catches_a_window_that_counts_along_the_pack(kernel):
    by_index = causal_mask(TREE).triu(1 - 7)
    with pytest.raises(AssertionError, match="not close"):
        check(kernel, Segments(TREE), by_index, *SHAPES[0], 7)


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        for result in results if isinstance(results, tuple | list) else [results]:
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return results


@pytest.mark.parametrize(
    ("options", "spans", "most"),
    [
        (Options(window=16), (), 8),
        (Options(window=16, sinks=torch.zeros(1)), (), 8),
        (Options(softcap=5.0), (), 512),
        (Options(), [range(3000, 3064)], 64),
    ],
)
def test_a_long_sample_never_has_all_its_scores_at_once(options, spans, most):
    states = torch.ones(4096, 1, 2, requires_grad=True)
    with Sizes() as sizes:
        attend(states, states, states, Segments([Segment(0, 4096)], spans), options).sum().backward()
    assert sizes.largest <= most * 4096


def test_a_response_gets_only_the_keys_of_its_prompt_that_its_window_reaches():
    keys, block = lay_out([(50, [2, 3])])[0].as_block(torch.device("cpu"), 4)
    assert block.keys == (50, 5, 6)
    assert keys[50:].tolist() == [47, 48, 49, 50, 51, 47, 48, 49, 52, 53, 54]


@pytest.mark.parametrize("span", [range(21, 25), range(4, 4), range(64, 66)])
def test_a_span_must_lie_in_one_segment(span):
    with pytest.raises(ValueError, match="one segment"):
        Segments(TREE, [span])


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_a_soft_cap_gets_the_plain_kernel_with_a_notice(npu, caplog, kind):
    warn_once.cache_clear()
    assert kernel_for(SimpleNamespace(device=SimpleNamespace(type=kind)), 50.0) is plain
    assert "soft cap" in caplog.text


class RoundingEachAddition(TorchDispatchMode):
    """As a GPU's atomic additions do, and a CPU's kernel does not."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket not in (torch.ops.aten.index_add, torch.ops.aten.index_add_):
            return func(*args, **kwargs or {})
        total, _, index, rows = args
        for place, row in zip(index.tolist(), rows, strict=True):
            total[place] += row
        return total


@pytest.mark.parametrize(("gather", "total"), [(copies_of, 320), (lambda x, i: x.index_select(0, i), 256)])
def test_the_gradients_of_many_copies_add_up_beyond_bfloat16(gather, total):
    states = torch.ones(2, 3, 4, dtype=torch.bfloat16, requires_grad=True)
    with RoundingEachAddition():
        gather(states, torch.tensor([1] + [0] * 320)).sum().backward()
    assert states.grad[:, 0, 0].tolist() == [total, 1]


def test_a_prefix_may_be_several_runs(kernel):
    segments = [Segment(0, 4), Segment(4, 3, (range(2),)), Segment(7, 2, (range(2), range(4, 6)))]
    seen = ["1", "11", "111", "1111", "11001", "110011", "1100111", "11001101", "110011011"]
    visible = torch.tensor([[flag == "1" for flag in row.ljust(9, "0")] for row in seen])
    check(kernel, Segments(segments), visible, *SHAPES[1])


def test_the_comparison_catches_a_planted_mask(kernel):
    segments, visible = lay_out(PACKS["one group"])
    *others, last = segments.all
    with pytest.raises(AssertionError, match="not close"):
        check(kernel, Segments([*others, last._replace(prefix=(range(5),))]), visible, *SHAPES[0])


def test_the_comparison_catches_the_top_left_causal_mode(npu, monkeypatch):
    monkeypatch.setattr(npu, "_BOTTOM_RIGHT_CAUSAL", 2)
    check(npu, *lay_out(PACKS["no sharing"]), *SHAPES[0])  # where the two modes agree
    with pytest.raises(AssertionError, match="not close"):
        check(npu, *lay_out(PACKS["one group"]), *SHAPES[0])


def test_the_comparison_catches_a_window_that_is_not_causal(monkeypatch):
    def unmasked(*arguments, **options):
        return documented_varlen_attn(*arguments, **{**options, "window_size": (-1, -1)})

    monkeypatch.setattr(cuda, "varlen_attn", unmasked)
    with pytest.raises(AssertionError, match="not close"):
        check(cuda, *lay_out(PACKS["one group"]), *SHAPES[0])


def test_a_pack_of_more_sequences_than_the_npu_kernel_takes_is_split(npu):
    check(npu, *lay_out([(2, [1] * 1030)]), 1, 1, 8, None)


def test_a_pack_of_more_keys_than_the_npu_kernel_takes_is_split(npu, monkeypatch):
    keys, kernel = [], npu_kernels.npu_fusion_attention
    monkeypatch.setattr(npu, "_MAX_TOKENS", 12)
    monkeypatch.setattr(
        npu_kernels, "npu_fusion_attention", lambda *a, **k: keys.append(len(a[1])) or kernel(*a, **k)
    )
    check(npu, *lay_out(PACKS["one group"]), *SHAPES[1])
    assert keys == [4 + 7, 5, 11]


def test_an_npus_tensor_gets_its_kernel_though_mindspeed_calls_it_cuda(npu):
    def query(dim):
        device = SimpleNamespace(type="npu")
        return SimpleNamespace(device=device, is_cuda=True, dtype=torch.bfloat16, shape=(5, 4, dim))

    assert (kernel_for(query(128)), kernel_for(query(1024))) == (npu, plain)


def test_torch_2_11_gets_the_fused_kernel_though_it_has_no_switch_for_grouped_heads(monkeypatch):
    def as_in_2_11(query, key, value, queries, keys, max_q, max_k, *, scale=None, window_size=(-1, -1)):
        options = {"scale": scale, "window_size": window_size, **cuda._GROUPED}
        return documented_varlen_attn(query, key, value, queries, keys, max_q, max_k, **options)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", as_in_2_11)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    older = importlib.util.module_from_spec(cuda.__spec__)
    cuda.__spec__.loader.exec_module(older)
    assert older.obstacle(torch.zeros(5, 4, 8, dtype=torch.bfloat16)) is None
    check(older, *lay_out(PACKS["one group"]), *SHAPES[1])


@pytest.mark.parametrize(
    ("dtype", "dim", "capability", "cause"),
    [
        (torch.float32, 128, 9, "does not take torch.float32"),
        (torch.bfloat16, 100, 9, "are 100 wide"),
        (torch.bfloat16, 128, 7, "needs an Ampere GPU"),
        (torch.bfloat16, 128, 8, None),
    ],
)
def test_a_gpu_that_gets_the_plain_kernel_says_why_once(monkeypatch, caplog, dtype, dim, capability, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    query = SimpleNamespace(device=torch.device("cuda", capability), dtype=dtype, shape=(5, 4, dim))
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "rl_core"):
        assert {kernel_for(query), kernel_for(query)} == {plain if cause else cuda}
    assert [cause in message for message in caplog.messages] == ([True] if cause else [])


def documented_flash_on_a_cache(*arguments, seqused_k, **options):
    """A sequence's keys are the first `seqused_k` from its start."""
    on_meta(torch.ops.aten._flash_attention_forward, arguments, {**options, "seqused_k": seqused_k})
    query, key, value, queries, starts, max_q, max_k = arguments
    assert seqused_k.dtype == starts.dtype == torch.int32 and key.stride(-1) == value.stride(-1) == 1
    assert (starts[:-1] + seqused_k <= len(key)).all() and starts[-1] <= len(key)
    assert 1 <= seqused_k.min() <= seqused_k.max() <= max_k
    used = torch.cat([start + torch.arange(n) for start, n in zip(starts, seqused_k, strict=False)])
    ends = torch.tensor([0, *seqused_k.cumsum(0)], dtype=torch.int32)
    options["scale"] = options["scale"] or query.shape[-1] ** -0.5
    lengths = queries, ends, max_q, int(seqused_k.max())
    return documented_flash_forward(query, key[used], value[used], *lengths, **options)


@pytest.mark.parametrize("spare_rows", [0, 2])
@pytest.mark.parametrize("scale", [None, 0.2])
@pytest.mark.parametrize(("kernel", "value_dim"), [(cuda, 8), (cuda, 4), (plain, 8), (plain, 4)])
def test_cached_keys_are_read_up_to_each_rows_length(monkeypatch, kernel, value_dim, scale, spare_rows):
    monkeypatch.setattr(cuda, "_flash_forward", documented_flash_on_a_cache)
    monkeypatch.setattr(cached, "kernel_for", lambda query, softcap: kernel)
    random, lengths = torch.Generator().manual_seed(0), [5, 1, 7]
    query = torch.randn(3, 2, 4, 8, generator=random).transpose(1, 2)
    keys, values = (torch.randn(3 + spare_rows, 2, 9, dim, generator=random) for dim in (8, value_dim))
    attention = cached.CachedAttention(torch.tensor(lengths), 8, torch.float32)
    for row, (output, log_sum) in enumerate(
        zip(*attention(query, keys, values, Options(scale)), strict=True)
    ):
        key, value = (stored[row, :, : lengths[row]].transpose(0, 1) for stored in (keys, values))
        visible = torch.ones(4, lengths[row], dtype=torch.bool)
        torch.testing.assert_close(output, dense(query[row], key, value, visible, scale))
        scores = torch.einsum("qhd,khd->qhk", query[row], key) * (scale or 8**-0.5)
        torch.testing.assert_close(log_sum, scores.logsumexp(2))


@pytest.mark.parametrize("later", [None, [[1, 3], [2, 9], [4, 1]]], ids=["own", "earlier"])
@pytest.mark.parametrize("window", [1, 3, 6, 12])
@pytest.mark.parametrize(("kernel", "softcap"), [(cuda, None), (plain, None), (plain, 0.7)])
def test_cached_keys_are_read_within_each_querys_window(monkeypatch, kernel, softcap, window, later):
    monkeypatch.setattr(cuda, "_flash_forward", documented_flash_on_a_cache)
    monkeypatch.setattr(cached, "kernel_for", lambda query, softcap: kernel)
    random, lengths = torch.Generator().manual_seed(0), [5, 1, 8]
    query, keys, values = (torch.randn(*s, 8, generator=random) for s in [(3, 4, 2), (4, 2, 9), (4, 2, 9)])
    attention = cached.CachedAttention(torch.tensor(lengths), 8, torch.float32)
    found = attention(query, keys, values, Options(0.3, window, softcap), later and torch.tensor(later))
    for row, (output, log_sum) in enumerate(zip(*found, strict=True)):
        key, value = (stored[row, :, : lengths[row]].transpose(0, 1) for stored in (keys, values))
        places = lengths[row] - 1 + torch.tensor(later[row] if later else [0, 0]).repeat_interleave(2)
        visible = places[:, None] - torch.arange(lengths[row]) < window
        sees = visible.any(1)
        torch.testing.assert_close(output[sees], dense(query[row], key, value, visible, 0.3, softcap)[sees])
        scores = torch.einsum("qhd,khd->qhk", query[row], key) * 0.3
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        torch.testing.assert_close(log_sum, scores.masked_fill(~visible[:, None], -torch.inf).logsumexp(2))
        assert output.isfinite().all()


@pytest.mark.parametrize("offset", [0, 10, 100])
def test_an_offset_common_to_all_keys_costs_bfloat16_decoding_no_accuracy(offset):
    """Narrower values take the path of a device without a fused kernel."""
    random = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(*shape, generator=random) for shape in [(1, 4, 2, 64), (1, 2, 200, 64), (1, 2, 200, 32)]
    )
    query, keys, values = query.bfloat16(), (keys + offset).bfloat16(), values.bfloat16()
    found, _ = cached.CachedAttention(torch.tensor([200]), 200, torch.bfloat16)(
        query, keys, values, Options()
    )
    wide = query[0].double(), keys[0].transpose(0, 1).double(), values[0].transpose(0, 1).double()
    expected = dense(*wide, torch.ones(4, 200, dtype=torch.bool), None)
    assert (found[0] - expected).norm() < 0.005 * expected.norm()


def check_blocks(kernel, shape, own_causal=True):
    """Two sequences, whose keys come in two blocks: earlier ones, and the queries' own after two more."""
    heads, kv_heads, value_dim, scale = *shape[:3], shape[3] or 0.3
    random = torch.Generator().manual_seed(0)
    query, key, value, upstream = (
        torch.randn(*size, generator=random, dtype=torch.float64, requires_grad=True)
        for size in [(11, heads, 8), (23, kv_heads, 8), (23, kv_heads, value_dim), (11, heads, value_dim)]
    )
    earlier = torch.block_diag(torch.ones(4, 3), torch.ones(7, 5))
    own = torch.block_diag(torch.ones(4, 6).tril(2), torch.ones(7, 9).tril(2))
    output = dense(query, key, value, torch.cat([earlier, own], 1).bool(), scale)
    expected = torch.autograd.grad(output, (query, key, value), upstream)

    blocks = [(slice(8), Block((4, 7), (3, 5), False)), (slice(8, 23), Block((4, 7), (6, 9), own_causal))]
    with torch.no_grad():
        parts = [kernel.block_forward(query, key[k], value[k], block, scale) for k, block in blocks]
        log_sum = torch.logaddexp(parts[0][1], parts[1][1])
        torch.testing.assert_close(
            sum(part * (own - log_sum).exp()[..., None] for part, own in parts), output
        )
        of_query, of_key, of_value = zip(
            *(
                kernel.block_backward(upstream, query, key[k], value[k], output, log_sum, block, scale)
                for k, block in blocks
            ),
            strict=True,
        )
    torch.testing.assert_close((sum(of_query), torch.cat(of_key), torch.cat(of_value)), expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_blocks_add_up_to_the_output_and_gradients_of_a_dense_mask(kernel, shape):
    check_blocks(kernel, shape)


def test_the_comparison_catches_a_block_in_the_wrong_mode(kernel):
    with pytest.raises(AssertionError, match="not close"):
        check_blocks(kernel, SHAPES[0], own_causal=False)


@pytest.mark.parametrize("second", [Segment(4, 2), Segment(2, 2), Segment(3, 0)])
def test_segments_must_tile_the_pack(second):
    with pytest.raises(ValueError, match="does not start at token 3"):
        Segments([Segment(0, 3), second])
