"""FP8 in vLLM, against plain transformers whose layers are rounded here by a table of all FP8 values."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import linear, silu

from rl_core import InputError
from rl_core.device import Device
from rl_core.records import Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.lora import PeftOracle, with_lora, written_by_peft
from rl_core.testing.oracle import generate, load_weights, some_requests
from rl_vllm import VllmRolloutConfig

REQUESTS = some_requests(Sampling(0.7))
TP, EP = {"tensor_parallel": 2}, {"tensor_parallel": 2, "expert_parallel": 2}
EXACT = ("lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b")
EXACT += ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")
# E4M3: four bits of exponent with a bias of 7, three of mantissa, subnormals, and no value above 448.
VALUES = torch.tensor([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)][:-1])


def rounded(rows, parts=1):
    """Each of a row's `parts` has its own scale, as where tensor-parallel ranks split the columns."""
    rows = rows.unflatten(-1, (parts, -1))
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    nearest = torch.bucketize((rows / scales).abs(), (VALUES[1:] + VALUES[:-1]) / 2)
    return (rows.sign() * VALUES[nearest] * scales).flatten(-2)


def product(weight, bias, parts, x):
    return linear(rounded(x, parts), rounded(weight, parts), bias)


def mixed(experts, parts, x, chosen, shares):
    def expert(number):
        gate, up = product(experts.gate_up_proj[number], None, 1, x).chunk(2, -1)
        return product(experts.down_proj[number], None, parts, silu(gate) * up)

    outputs = torch.stack([expert(number) for number in range(len(experts.down_proj))], 1)
    return (outputs[torch.arange(len(x))[:, None], chosen] * shares[..., None]).sum(1)


def in_fp8(oracle, tensor_parallel=1, expert_parallel=1):
    oracle = copy.deepcopy(oracle)
    for path, module in oracle.model.named_modules():
        name = path.removesuffix(".base_layer").rpartition(".")[2]
        if name == "experts":
            module.forward = partial(mixed, module, tensor_parallel // expert_parallel)
        elif isinstance(module, torch.nn.Linear) and name not in EXACT and "lora_" not in path:
            parts = tensor_parallel if name in ("o_proj", "out_proj", "down_proj") else 1
            module.forward = partial(product, module.weight, module.bias, parts)
    return oracle


@torch.no_grad()
def gaps(oracle, completions):
    found = []
    for request, completion in zip(REQUESTS, completions, strict=True):
        table = oracle.next_logprobs(request.prompt, completion.tokens, 0.7)
        found.append(table[range(len(table)), list(completion.tokens)] - torch.tensor(completion.logprobs))
    return torch.cat(found).abs()


def check(oracle, completions, **layout):
    """An input that lies between two FP8 values may round either way, and so move its whole sample."""
    assert gaps(in_fp8(oracle, **layout), completions).quantile(0.7) < 1e-4
    assert 1e-2 < gaps(oracle, completions).mean() < 0.25


def start(spec, **layout):
    config = VllmRolloutConfig(max_new_tokens=16, quantization="fp8", **layout)
    return config.build(spec, Device(), max_prompt_tokens=176)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("qwen2", 1, {}),
        ("qwen3_moe", 2, TP),
        pytest.param("qwen2", 2, TP, marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", 2, EP, marks=pytest.mark.thorough),
        pytest.param("qwen3_5_moe_text", 1, {}, marks=pytest.mark.thorough),
        pytest.param("gemma3_text", 1, {}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_each_sync_is_rounded_anew_also_after_sleep(tmp_path, family, ranks, layout):
    specs = [tiny_model(tmp_path / str(n), family, seed=n, tie_word_embeddings=ranks == 1) for n in range(3)]
    oracles = list(map(Oracle, specs))
    weights = [oracle.weights() for oracle in oracles]

    def rank():
        engine, found = start(specs[0], **layout), []
        assert {region.dtype for region in engine.wanted()} == {torch.float32}
        places = [parameter.untyped_storage() for parameter in engine._engine.model.parameters()]
        for version, own in enumerate(weights):
            if version == 2:
                engine.sleep()
            load_weights(engine, own, version)
            found.append(generate(engine, REQUESTS))
        # A captured graph would go on reading these.
        assert places == [parameter.untyped_storage() for parameter in engine._engine.model.parameters()]
        return found

    for oracle, completions in zip(oracles, run_ranks(ranks, rank)[-1], strict=True):
        check(oracle, completions, **layout)


def test_an_adapter_stays_exact_on_a_rounded_base(tmp_path):
    base = tiny_model(tmp_path)
    oracle = PeftOracle(
        spec := with_lora(base, path=written_by_peft(tmp_path / "adapter", Oracle(base).model))
    )
    factors = oracle.weights()

    def rank():
        engine = start(spec)
        load_weights(engine, {name: 2 * tensor for name, tensor in factors.items()})
        engine.sleep()
        load_weights(engine, factors, 1)
        return generate(engine, REQUESTS)

    check(oracle, run_ranks(1, rank)[0])


def test_rows_of_any_size_keep_their_precision_and_zeros_stay_zeros(monkeypatch):
    from rl_vllm import fp8

    monkeypatch.setattr(fp8, "_QUANTIZED_ELEMENTS", 100)
    values = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))
    values *= torch.tensor([0, 1e-9, 1, 1e6])[:, None]
    found, scales = fp8.quantize_rows(values)
    torch.testing.assert_close(found.float() * scales, rounded(values), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("family", "dtype", "device", "message"),
    [
        ("llama", torch.bfloat16, "npu", "needs vLLM's kernels for a GPU"),
        ("llama", torch.float32, "cuda", "need model.dtype: bfloat16"),
        ("gpt_oss", torch.bfloat16, "cuda", "experts have biases"),
    ],
)
def test_where_it_cannot_run_it_is_refused(tmp_path, family, dtype, device, message):
    spec = replace(tiny_model(tmp_path, family), dtype=dtype)
    with pytest.raises(InputError, match=message):
        VllmRolloutConfig(max_new_tokens=8, quantization="fp8").check(spec, 1, device)


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    config = VllmRolloutConfig(quantization="fp8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (8, 9)].__getitem__)
    with pytest.raises(InputError, match=r"capability 8\.9 or more.*this one has 8\.0"):
        config.check_device(Device("cuda", 0))
    config.check_device(Device("cuda", 1))


@pytest.mark.parametrize(
    ("family", "passed", "message"),
    [("gpt2", {}, "none of this model's layers"), ("qwen3_moe", {"moe_backend": "cutlass"}, "need triton")],
)
def test_layers_that_cannot_be_rounded_at_each_sync_are_refused(tmp_path, family, passed, message):
    spec = tiny_model(tmp_path, family)

    def rank():
        with pytest.raises(InputError, match=message):
            start(spec, engine_args=passed)

    run_ranks(1, rank)
