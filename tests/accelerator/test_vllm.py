"""vLLM on this machine's device, in its default mode: with graphs and scheduling ahead on an accelerator."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from rl_core import InputError
from rl_core.records import Column, Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import generate, load_weights, some_requests
from rl_core.testing.routing import ReplayOracle, as_batch
from rl_core.testing.stopping import check_stop_strings
from rl_launch.config.cluster import ClusterConfig
from rl_launch.workers.environment import device_environment, kernels_for

if not find_spec("vllm"):  # otherwise the first to import it must be the backend, which chooses its platform
    pytest.importorskip("vllm")
pytestmark = pytest.mark.accelerator

REQUESTS = some_requests(Sampling(0.7, top_p=0.95, stop_ids=frozenset(range(4, 14))))
# Of the mean gap. An accelerator's float32 attention may round to TF32.
LIMITS = {torch.float32: 2e-3, torch.bfloat16: 0.05}
FEW_GRAPHS = {"max_sequences": 16, "max_batch_tokens": 256, "max_new_tokens": 16}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Heads of a width that every attention kernel takes."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3", tie_word_embeddings=True, **sizes)


@pytest.fixture
def build(device):
    from rl_vllm import VllmRolloutConfig
    from rl_vllm.memory import can_free_pool, pool_bytes

    if pool_bytes(["weights"]) and not can_free_pool():
        pytest.skip("this vLLM runs one engine in a process: run each of these tests by itself")
    engines = []

    def build(spec, **settings):
        config = VllmRolloutConfig(**{**FEW_GRAPHS, **settings})
        engines.append(config.build(spec, device, max_prompt_tokens=160))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()


@torch.no_grad()
def gap(oracle, completions):
    gaps = []
    for request, completion in zip(REQUESTS, completions, strict=True):
        table = oracle.next_logprobs(request.prompt, completion.tokens, request.sampling.temperature)
        gaps.append(table[range(len(table)), list(completion.tokens)] - torch.tensor(completion.logprobs))
    return float(torch.cat(gaps).abs().mean())


def test_a_response_ends_with_the_token_that_completes_a_stop_string(spec, build):
    engine = build(spec, max_new_tokens=32)
    load_weights(engine, Oracle(spec).weights())
    check_stop_strings(engine, spec)


def test_it_agrees_with_transformers_after_each_load(spec, build, device, dtype):
    spec = replace(spec, dtype=getattr(torch, dtype))
    streams = torch.get_device_module(device.kind)
    oracle, stream, engine = Oracle(spec), streams.current_stream(), build(spec)
    random = torch.Generator().manual_seed(0)
    for version in range(2):
        load_weights(engine, oracle.weights(), version)
        completions = generate(engine, REQUESTS)
        assert gap(oracle, completions) < LIMITS[spec.dtype]
        engine.add(REQUESTS)
        engine.step(), engine.step(), engine.abort()  # which leaves a step in flight
        for parameter in oracle.model.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=random)
        assert gap(oracle, completions) > 4 * LIMITS[spec.dtype]  # so stale weights would show
    assert streams.current_stream() == stream


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_windows_sinks_and_recurrent_layers_agree_after_a_second_load(tmp_path, build, family):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "tie_word_embeddings": False}
    if family == "qwen3_5_text":
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    if family == "gpt_oss":
        sizes["num_experts_per_tok"] = 4  # all, so that rounding changes no choice
    spec = replace(tiny_model(tmp_path, family, **sizes), dtype=torch.bfloat16)
    oracle, engine = Oracle(spec), build(spec, max_batch_tokens=2048)  # a page of a state has many tokens
    load_weights(engine, {name: 3 * tensor for name, tensor in oracle.weights().items()})
    assert gap(oracle, generate(engine, REQUESTS)) > 4 * LIMITS[spec.dtype]
    load_weights(engine, oracle.weights(), 1)
    assert gap(oracle, generate(engine, REQUESTS)) < LIMITS[spec.dtype]


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_moe", marks=pytest.mark.thorough)])
def test_fp8_is_near_transformers_after_each_load_and_sleep(tmp_path, build, device, family):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    if family == "qwen3_moe":
        sizes |= {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
    specs = [tiny_model(tmp_path / str(seed), family, seed=seed, **sizes) for seed in range(2)]
    start = partial(build, replace(specs[0], dtype=torch.bfloat16), quantization="fp8")
    if device.kind == "npu" or (device.kind == "cuda" and torch.cuda.get_device_capability() < (8, 9)):
        with pytest.raises(InputError, match=r"rollout\.quantization: fp8 needs"):
            start()
        return
    engine, oracles = start(), list(map(Oracle, specs))
    for version, (oracle, other) in enumerate([oracles, oracles[::-1]]):
        load_weights(engine, oracle.weights(), version)
        completions = generate(engine, REQUESTS)
        assert gap(oracle, completions) < 0.3 < 1 < gap(other, completions)
        engine.sleep()


def test_accepted_drafts_have_the_log_probs_of_transformers(spec, build, device):
    if device.kind == "npu":
        with pytest.raises(InputError, match="draft_tokens"):
            build(spec, draft_tokens=3)
        return
    oracle, engine = Oracle(spec), build(spec, draft_tokens=3, max_sequences=48)
    load_weights(engine, oracle.weights())
    # Each sample is drafted from a twin with the same seed, which has a head start.
    twins = [replace(request, id=100 + request.id, max_new_tokens=16) for request in REQUESTS]
    engine.add(twins)
    for _ in range(5):
        engine.step()
    engine.add(REQUESTS)
    done = {completion.id: completion for _ in range(32) for completion in engine.step()}
    completions = [done[request.id] for request in REQUESTS]
    assert sum(completion.accepted for completion in completions) > 10
    assert gap(oracle, completions) < LIMITS[torch.float32]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@torch.no_grad()
def test_images_enter_later_layers_and_see_both_ways(tmp_path, build, device, family):
    case = pytest.importorskip("rl_multimodal.testing").MediaCase(tmp_path, family)
    if family == "gemma3" and device.kind == "npu":
        with pytest.raises(InputError, match="only causal"):
            build(case.spec)
        return
    oracle, engine = case.oracle(), build(case.spec)
    load_weights(engine, oracle.weights())
    requests = [request for request in case.requests() if request.id % 10 < 2]  # no continuations
    for request, done in zip(requests, generate(engine, requests), strict=True):
        expected = oracle.row_outputs(
            request.id // 10, torch.tensor(done.tokens), request.sampling.temperature
        )
        assert (expected[Column.LOGPROBS] - torch.tensor(done.logprobs)).abs().mean() < LIMITS[torch.float32]


def test_sleep_frees_the_cache_and_the_peak_leaves_it_out(spec, build, device, monkeypatch):
    blocks = 2**11
    engine = build(spec, mode="eager", engine_args={"num_gpu_blocks_override": blocks})
    oracle = Oracle(spec)
    load_weights(engine, oracle.weights())
    generate(engine, REQUESTS)
    cache = engine._engine.model.model.layers[0].self_attn.attn.kv_cache
    size = blocks * 16 * 2 * 2 * 64 * 4  # at least: tokens, layers, key and value, width, bytes
    awake = device.used_bytes()
    engine.sleep()
    if device.kind == "cpu":  # whose allocator keeps what is freed
        assert cache.untyped_storage().nbytes() == 0
    else:
        assert awake - device.used_bytes() >= size
        monkeypatch.setattr("rl_core.device._earlier_peak", 0)  # so that only the sleep counts
        assert device.peak_bytes() <= torch.get_device_module(device.kind).memory_allocated() - size
    load_weights(engine, oracle.weights())
    assert gap(oracle, generate(engine, REQUESTS)) < LIMITS[spec.dtype]


def test_a_second_engine_takes_over_the_process_or_is_refused_where_vllm_allows_none(spec, build):
    from rl_vllm.memory import can_free_pool

    oracle = Oracle(spec)
    load_weights(first := build(spec, mode="eager"), oracle.weights())
    generate(first, REQUESTS)
    if can_free_pool():
        load_weights(second := build(spec, mode="eager"), oracle.weights())
        assert gap(oracle, generate(second, REQUESTS)) < LIMITS[spec.dtype]
    else:
        with pytest.raises(InputError, match="Start a new process"):
            build(spec, mode="eager")


def test_deterministic_mode_starts_and_repeats_to_the_bit(spec, build, device, monkeypatch):
    cluster, spec = ClusterConfig(deterministic=True), replace(spec, dtype=torch.bfloat16)
    for name, value in device_environment(cluster, device.kind).items():
        monkeypatch.setenv(name, value)
    oracle, runs = Oracle(spec), []
    with kernels_for(cluster):
        engine = build(spec)
        for _ in range(2):
            load_weights(engine, oracle.weights())
            runs.append(generate(engine, REQUESTS))
            engine.sleep()
    assert runs[0] == runs[1] and gap(oracle, runs[0]) < LIMITS[spec.dtype]


def test_its_routes_explain_its_logprobs(build, device, tmp_path):
    """Its routers have another bias for their choice than the oracle's."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    spec = tiny_model(tmp_path, "glm4_moe", num_hidden_layers=3, moe_intermediate_size=64, **sizes)
    oracle, dtype = Oracle(spec), torch.bfloat16 if device.has_bfloat16 else torch.float32
    engine = build(replace(spec, dtype=dtype), routing_replay=True)
    load_weights(engine, {name: -3 * w if "e_score" in name else w for name, w in oracle.weights().items()})
    batch = as_batch(REQUESTS, generate(engine, REQUESTS))
    with_replay, without = (
        (own.outputs(batch, 0.7)[Column.LOGPROBS].values - batch[Column.SAMPLING_LOGPROBS].values)
        .abs()
        .mean()
        for own in (ReplayOracle(oracle), oracle)
    )
    assert with_replay < LIMITS[dtype] < without / 4
