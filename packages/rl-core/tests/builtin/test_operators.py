"""The decoding step's operators: the C kernels, packed weights and 8-bit weights."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear, silu

from rl_core import InputError
from rl_core.attention import Options
from rl_core.builtin import TransformersRolloutConfig, operators
from rl_core.builtin.cpu_kernels import CpuOperators
from rl_core.builtin.operators import Operators, Projection, packed_product
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.records import Request, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.oracle import check_logprobs, generate, load_weights, some_requests

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    warn_once.cache_clear()


def kernels(dtype=torch.float32, **options):
    return CpuOperators.of(dtype, **options) or pytest.skip(
        "the CPU kernels need Linux, AVX2 and a C compiler"
    )


def assert_rounded(found, exact):
    """Within the rounding of its dtype."""
    tolerance = 1e-5 if found.dtype == torch.float32 else 2**-8
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=2e-5)


def as_eight_bits_hold_it(weight):
    steps = weight.abs().amax(1, keepdim=True) / 127
    return (weight / steps).round().nan_to_num() * steps


@pytest.mark.parametrize(("features", "width"), [(64, 32), (101, 37), (3, 1), (16, 3), (40, 576)])
def test_a_product_is_right_and_has_the_same_bits_in_any_batch_and_layout(features, width):
    weight, inputs = torch.randn(features, width) / width**0.5, torch.randn(31, width)
    packed = kernels().product(weight)
    whole = packed(inputs)
    assert_rounded(whole, inputs.double() @ weight.double().T)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13):
        assert torch.equal(packed(inputs[31 - rows :]), whole[31 - rows :])
        assert torch.equal(kernels().linear(inputs[:rows], weight), whole[:rows])


def test_a_product_adds_to_some_columns_and_leaves_the_rest():
    weight, inputs, outputs = torch.randn(21, 8), torch.randn(7, 24), torch.randn(7, 50)
    expected = outputs.double()
    expected[:, 5:26] += inputs[:, 8:16].double() @ weight.double().T
    kernels().linear(inputs[:, 8:16], weight, add_to=outputs[:, 5:26])
    assert_rounded(outputs, expected)


def test_inputs_of_another_width_never_reach_the_kernel():
    with pytest.raises(ValueError, match="width 8 got"):
        kernels().product(torch.randn(4, 8))(torch.randn(2, 9))


def test_packed_copies_stay_within_their_limit(monkeypatch):
    monkeypatch.setattr(operators, "PACKED_BYTES", 1500)
    own, weights, inputs = kernels(), torch.ones(2, 16, 16), torch.ones(1, 16)
    products = [own.product(weight) for weight in weights]
    weights.mul_(2)  # only a product without a copy sees this
    assert [product(inputs)[0, 0] for product in products] == [16, 32]
    own.forget_weights()
    assert own.may_pack(weights[0])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN, as in torch for Linux")
def test_onednn_multiplies_by_a_packed_weight():
    weight, inputs = torch.randn(101, 48), torch.randn(9, 48)
    assert_rounded(packed_product(weight)(inputs), linear(inputs.double(), weight.double()))


@pytest.mark.parametrize("kind", [Operators, kernels])
@pytest.mark.parametrize("width", [64, 37])
def test_an_eight_bit_product_rounds_each_output_on_its_own_scale(kind, width):
    weight, inputs = torch.randn(101, width) * torch.rand(101, 1), torch.randn(9, width)
    weight[7] = 0
    found = kind(int8=True).product(weight)(inputs)
    assert_rounded(found, inputs.double() @ as_eight_bits_hold_it(weight).double().T)
    assert 1e-3 < (found - inputs @ weight.T).abs().max() < 0.3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [6, 38, 64])
def test_the_operators_on_rows_follow_their_formulas(dtype, width):
    own, states = kernels(dtype), (3 * torch.randn(5, 2 * width)).to(dtype)
    states[0, :2] = torch.tensor([-200, 200])
    first, second = states.double().chunk(2, 1)
    assert_rounded(own.swiglu(states), silu(first) * second)

    norm = SimpleNamespace(weight=torch.randn(width).to(dtype), variance_epsilon=0.5)
    expected = first / (first.square().mean(1, keepdim=True) + 0.5).sqrt() * norm.weight
    assert_rounded(own.normed(states[:, :width], norm), expected)

    cos, sin = torch.randn(2, 5, 1, 1, width).to(dtype)
    heads = states.view(5, 2, 1, width)
    expected = heads.double() * cos + heads.double().roll(width // 2, -1) * sin
    assert_rounded(own.rotated(heads[:, :1], cos, sin), expected[:, :1])
    assert torch.equal(states[:, width:].double(), second)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "dim", "window"), [(3, 64, None), (7, 12, None), (1, 16, 2), (2, 32, 100)])
def test_attention_sees_the_prompt_the_response_and_its_own_branch(dtype, group, dim, window):
    # Tokens 1 and 2 are a root and a draft on it, which is stored apart. There are enough to share blocks.
    others = [[token, 1, 150, 2, 30 + token, 9, 1] for token in range(4, 40)]
    places = torch.tensor(
        [
            [1, 0, 1, 0, 70, 70, 0],
            [2, 0, 1, 0, 75, 71, 1],
            [0, 1, 150, 2, 0, 0, 0],
            [3, 1, 150, 1, 9, 9, 0],
            *others,
        ]
    )
    paths = places[places[:, 0].argsort(), 4:5].contiguous()
    query, key, value = (torch.randn(40, heads, 1, dim).to(dtype) for heads in (2 * group, 2, 2))
    prompts, responses = torch.randn(2, 2, 2, 150, dim).to(dtype), torch.randn(2, 3, 2, 76, dim).to(dtype)
    stored = responses.clone()
    for token, _, _, row, slot, _, _ in places.tolist():
        stored[:, row, :, slot] = torch.stack([key[token, :, 0], value[token, :, 0]])

    found = kernels(dtype).attend(
        (query, key, value), list(prompts), list(responses), places, paths, Options(0.7, window)
    )
    assert torch.equal(responses, stored)
    for token, prompt, length, row, slot, written, _ in places.tolist():
        seen = torch.cat([prompts[:, prompt, :, :length], stored[:, row][:, :, [*range(written), slot]]], 2)
        keys, values = seen[:, :, -(window or 0) :].double().repeat_interleave(group, 1)
        expected = (0.7 * query[token].double() @ keys.mT).softmax(-1) @ values
        assert_rounded(found[token, 0], expected[:, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_is_not_lost(dtype):
    assert kernels(dtype).swiglu(torch.tensor([[math.nan, 1.0]], dtype=dtype)).isnan().all()


def started(spec, weights, **settings):
    engine = TransformersRolloutConfig(**settings).build(spec, Device())
    load_weights(engine, weights)
    return engine


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_samples_logprobs_have_the_same_bits_whatever_is_decoded_beside_it(tmp_path, family, lora):
    kernels()
    spec = tiny_model(tmp_path / "model", family)
    spec = with_trained_adapter(tmp_path / "adapter", spec) if lora else spec
    engine = started(spec, (PeftOracle if lora else Oracle)(spec).weights())
    requests = [Request(i, (3, 4, 5), 70 - 3 * i, i, Sampling(0.9)) for i in range(15)]
    together = generate(engine, requests)
    for index in (0, 8):
        assert generate(engine, [requests[index]]) == [together[index]]


@pytest.mark.parametrize(
    ("family", "fields", "settings", "packed_bytes"),
    [
        ("qwen2", {}, {}, 20000),  # biases, and some weights that are not packed
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, {}, 2**31),
        ("llama", {}, {"quantization": "int8"}, 2**31),
    ],
)
def test_all_layers_in_one_call_give_the_bits_of_one_by_one(
    tmp_path, monkeypatch, family, fields, settings, packed_bytes
):
    kernels()
    monkeypatch.setattr(operators, "PACKED_BYTES", packed_bytes)
    spec, requests = tiny_model(tmp_path, family, **fields), some_requests(Sampling(0.7))
    engine = started(spec, Oracle(spec).weights(), **settings)
    assert engine._decoder._lean_step.in_one_call
    found = generate(engine, requests)
    engine._decoder._lean_step.in_one_call = None
    expected = generate(engine, requests)
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    # In 8 bits, the one call scales a product and adds it to the residual with a single rounding.
    logprobs = ([each.logprobs for each in side] for side in (found, expected))
    torch.testing.assert_close(*logprobs, rtol=0, atol=1e-5 if settings else 0)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "need a C compiler"), ("false", "could not compile")]
)
def test_without_a_compiler_the_sampler_says_so_and_is_right(tmp_path, monkeypatch, caplog, compiler, cause):
    kernels()
    monkeypatch.setenv("CC", compiler)
    spec, requests = tiny_model(tmp_path), some_requests(Sampling(0.7))
    check_logprobs(oracle := Oracle(spec), requests, generate(started(spec, oracle.weights()), requests))
    assert "without its faster CPU kernels" in caplog.text and cause in caplog.text


def test_eight_bits_are_refused_where_they_cannot_take_effect(tmp_path):
    config, spec = TransformersRolloutConfig(quantization="int8"), tiny_model(tmp_path, "mamba", state_size=4)
    with pytest.raises(InputError, match="cannot use 8-bit weights"):
        config.build(spec, Device())
    with pytest.raises(InputError, match="on an NPU"):
        config.check(spec, 1, "npu")
    with pytest.raises(InputError, match="in 4 bits"):
        config.check(replace(spec, quantization="nf4"), 1, "cpu")


def test_a_small_adapter_is_not_rounded_away_beside_a_large_residual():
    """In bfloat16, 256 + 0.75 + 0.75 is 256, but 256 + 1.5 is 258."""
    weight = torch.full((1, 1), 0.75, dtype=torch.bfloat16)
    factors = SimpleNamespace(a=torch.ones_like(weight)[None], b=weight[None], scale=1)
    projection = Projection([SimpleNamespace(lora={"weight": factors})], weight, None, Operators())
    assert projection(torch.ones_like(weight), torch.full_like(weight, 256)).item() == 258
