"""One rank, beyond the contract."""

import json
import math
import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rl_core import InputError, RunError
from rl_core.records import Finish, Request, Sampling, Shard
from rl_core.seeds import derive_seed
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import cut
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests

REQUESTS = some_requests(Sampling(0.7))


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(build):
    def start(spec, **settings):
        engine = build(spec, **settings)
        load_weights(engine, Oracle(spec).weights())
        return engine

    return start


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("mistral", {"sliding_window": 40}),
        ("gemma2", {"sliding_window": 40, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("mixtral", {"num_local_experts": 4}),
        ("bloom", {}),  # ALiBi, and a loader that reorders the fused projection
    ],
)
def test_other_architectures_need_no_table(tmp_path, start, family, fields):
    spec = tiny_model(tmp_path, family, **fields)
    oracle = Oracle(spec)
    oracle.model.set_attn_implementation("eager")  # the others drop the cap on attention scores
    if family == "bloom":  # transformers approximates its GELU, and vLLM does not
        for block in oracle.model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    check_logprobs(oracle, REQUESTS, generate(start(spec, max_sequences=8, max_batch_tokens=64), REQUESTS))


def test_overrides_reach_vllm_and_no_weight_file_is_read(tmp_path, build):
    spec = replace(tiny_model(tmp_path, "qwen3"), overrides={"num_hidden_layers": 1, "rms_norm_eps": 0.1})
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    oracle = Oracle(spec)
    weights = oracle.weights()
    (tmp_path / "model.safetensors").unlink()
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps({**fields, "quantization_config": fp8}))
    engine = build(spec)
    load_weights(engine, weights)
    check_logprobs(oracle, REQUESTS, generate(engine, REQUESTS))


def test_a_batch_may_mix_settings(spec, start):
    kinds = [
        Sampling(0),
        Sampling(0.5, top_k=3),
        Sampling(1.4),
        Sampling(0.7, top_p=0.8),
        Sampling(min_p=0.2),
    ]
    requests = [replace(request, sampling=kinds[request.id % 5]) for request in REQUESTS]
    engine = start(spec)
    together = generate(engine, requests)
    check_logprobs(Oracle(spec), requests, together)
    assert [c.tokens for c in together] == [generate(engine, [request])[0].tokens for request in requests]


def test_scheduling_changes_no_sample(spec, start):
    def tokens(**settings):
        return [completion.tokens for completion in generate(start(spec, **settings), REQUESTS)]

    plain = tokens(prefix_caching=False, chunked_prefill=False)
    assert tokens(max_sequences=4, max_batch_tokens=16) == plain


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [70 + 2 * 6, 3]),  # two whole blocks of 32 are computed once
        ({"prefix_caching": False}, [3 * 70, 3]),
        ({"max_sequences": 2}, [70 + 6, 2, 6, 1]),
        ({"max_sequences": 3, "max_batch_tokens": 50}, [50, 20 + 2 * 6, 3]),
    ],
)
def test_limits_and_the_prefix_cache_take_effect(spec, start, settings, steps):
    engine, found = start(spec, **settings), []

    def record(module, inputs):
        if type(module).__name__ == "VocabParallelEmbedding":
            found.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        generate(engine, [Request(i, tuple(range(10, 80)), 2, seed=i) for i in range(3)])
    assert found == steps


def test_later_turns_compute_less_than_a_block_again(spec, start):
    engine, found, prompt = start(spec, max_new_tokens=100), [], tuple(range(10, 80))

    def record(module, inputs):
        if type(module).__name__ == "VocabParallelEmbedding":
            found.append(len(inputs[0]))

    context = prompt
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        for turn in range(3):
            (made,) = generate(engine, [Request(turn, context, 30, seed=turn, continues=True)])
            context += (*made.tokens, 5, 6, 7)
    assert [tokens for tokens in found if tokens > 1] == [70, 103 - 96, 136 - 128]


def test_results_stream_and_abort_keeps_the_tokens_so_far(spec, start):
    engine, requests = start(spec), [Request(i, (5, 6), budget, seed=i) for i, budget in enumerate((9, 1, 3))]
    whole = generate(engine, requests)
    engine.add(requests)
    assert [[completion.id for completion in engine.step()] for _ in range(4)] == [[1], [], [2], []]
    (part,) = engine.abort()
    assert (part.tokens, part.finish) == (whole[0].tokens[:4], Finish.ABORTED)
    assert part.logprobs == pytest.approx(whole[0].logprobs[:4], abs=1e-5)


@pytest.mark.parametrize("done", [0, 5, 8])
def test_an_interrupted_sample_continues_with_its_own_ids_and_budget(tmp_path, start, done):
    spec = tiny_model(tmp_path)
    for path in tmp_path.glob("tokenizer*"):  # so that nothing can be decoded and encoded again
        path.unlink()
    engine, request = start(spec), Request(0, (5, 6, 7), 8, seed=0, sampling=Sampling(0))
    (whole,) = generate(engine, [request])
    engine.add([request])
    (part,) = [completion for _ in range(done) for completion in engine.step()] + engine.abort()
    (rest,) = generate(engine, [replace(request, prompt=(5, 6, 7, *part.tokens), max_new_tokens=8 - done)])
    assert (len(part.tokens), part.finish) == (done, Finish.LENGTH if done == 8 else Finish.ABORTED)
    assert (part.tokens + rest.tokens, rest.finish) == (whole.tokens, Finish.LENGTH)
    check_logprobs(Oracle(spec), [request], [replace(whole, logprobs=part.logprobs + rest.logprobs)])


def test_samples_of_a_uniform_model_differ_and_repeat_on_another_engine(spec, build):
    weights = Oracle(spec).weights()
    weights["lm_head.weight"].zero_()

    def samples(run_seed):
        load_weights(engine := build(spec), weights)
        completions = generate(engine, [Request(i, (5,), 16, derive_seed(run_seed, i)) for i in range(8)])
        assert completions[0].logprobs == pytest.approx([-math.log(100)] * 16)  # of 101 rows
        return [completion.tokens for completion in completions]

    first = samples(0)
    assert samples(0) == first and len({*first, *samples(1)}) == 16


def test_caches_are_cleared_for_new_weights_or_it_is_an_error(spec, start):
    engine, weights = start(spec), Oracle(spec).weights()
    features = engine._engine._worker.model_runner.encoder_cache
    features["an image"] = torch.ones(1)
    load_weights(engine, weights, 1)
    assert not features
    pool = engine._engine.llm.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    in_use = pool.get_new_blocks(1)
    with pytest.raises(RunError, match="could not clear its prefix cache"):
        load_weights(engine, weights, 2)
    pool.free_blocks(in_use)
    with pytest.raises(RunError, match="no weights"):
        engine.add(REQUESTS)


def test_a_bucket_is_not_kept(spec, build):
    engine, oracle = build(spec), Oracle(spec)

    def buckets():
        for shard in cut(oracle.weights(), reversed(engine.wanted())):
            values = shard.tensor.t().contiguous().t()  # strided, as a view of a trainer's weights may be
            yield [Shard(shard.region, values)]
            values.fill_(torch.nan)

    engine.load(buckets(), 0)
    check_logprobs(oracle, REQUESTS, generate(engine, REQUESTS))


def test_sleep_frees_memory_and_the_cache_wakes_last(spec, build):
    engine = build(spec)
    model = engine._engine.model

    def awake():
        cache = model.model.layers[0].self_attn.attn.kv_cache
        return [tensor.untyped_storage().nbytes() > 0 for tensor in (model.lm_head.weight, cache)]

    assert awake() == [False, False]
    load_weights(engine, Oracle(spec).weights())
    assert awake() == [True, False]
    engine.sleep(), engine.sleep()
    assert awake() == [False, False]
    with pytest.raises(RunError, match="no weights"):
        engine.add(REQUESTS)
    load_weights(engine, Oracle(spec).weights())
    engine.add([])
    assert awake() == [True, True]


def test_bad_requests_are_refused_whole(spec, start):
    engine, good = start(spec, max_prompt_tokens=8), Request(0, (5,) * 8, 32, seed=0)
    for bad, error, message in [
        (replace(good, id=1, prompt=(5,) * 9), InputError, "data.max_prompt_tokens"),
        (replace(good, id=1, prompt=()), ValueError, "empty prompt"),
        (replace(good, id=1, sampling=Sampling(0.001)), ValueError, "temperature"),
        (good, ValueError, "pending already"),
    ]:
        with pytest.raises(error, match=message):
            engine.add([good, bad])
        assert not engine.pending
    assert len(generate(engine, [good])[0].tokens) == 32


def test_logits_that_are_not_finite_are_an_error(spec, build):
    engine, weights = build(spec), Oracle(spec).weights()
    weights["model.norm.weight"][0] = torch.nan
    load_weights(engine, weights, 7)
    with pytest.raises(RunError, match="not finite under weight version 7"):
        generate(engine, REQUESTS)


def test_a_new_engine_ends_the_last(spec, start):
    first, second = start(spec), start(spec)
    with pytest.raises(RunError, match="newer engine"):
        load_weights(first, Oracle(spec).weights())
    check_logprobs(Oracle(spec), REQUESTS, generate(second, REQUESTS))
    second.close()
    assert not dist.is_initialized()


def test_global_random_streams_go_on_undisturbed(spec, build):
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    weights = Oracle(spec).weights()

    def use_engine():
        load_weights(engine := build(spec), weights)
        generate(engine, REQUESTS)

    assert draws(use_engine) == draws(lambda: None)


GUEST = """
import gc, os, sys
from rl_vllm import VllmRolloutConfig
assert "torch" not in sys.modules

import psutil, torch
from pathlib import Path
from rl_core.device import Device
from rl_core.model import ModelSpec
from rl_core.records import Request
from rl_core.weights import ShardFiles, Transfer

def state():
    functions = torch.set_num_threads, torch.Event, torch.cuda.Stream, torch.Tensor.pin_memory
    variables = [os.getenv(name) for name in ("LD_PRELOAD", "RANK", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME")]
    return torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), functions, variables

def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        print(event, arguments[1:])
        raise RuntimeError("no connection is allowed")

sys.addaudithook(audit)
torch.set_num_threads(3)
before, folder = state(), Path(sys.argv[1])
engine = VllmRolloutConfig(max_new_tokens=2).build(ModelSpec(folder, torch.bfloat16, 100), Device())
held = ShardFiles(folder).shards()
engine.load(Transfer([s.region for s in held], engine.wanted(), torch.device("cpu")).run(held), 0)
engine.add([Request(0, (5, 6), 2, seed=0)])
assert [len(engine.step()), len(engine.step())] == [0, 1]
assert state() == before and not gc.get_freeze_count(), (state(), before)
assert not psutil.Process().children(), [child.cmdline() for child in psutil.Process().children()]
assert {c.laddr.ip for c in psutil.Process().net_connections()} <= {"127.0.0.1", "::1"}
import vllm.usage.usage_lib
assert not vllm.usage.usage_lib.is_usage_stats_enabled()
"""


def test_it_is_a_quiet_guest_in_a_fresh_process(spec, tmp_path):
    variables = {
        k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "DO_NOT", "GLOO_", "MASTER_"))
    }
    variables["VLLM_CACHE_ROOT"] = str(tmp_path)  # as on a first run
    command = [sys.executable, "-c", GUEST, str(spec.folder)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", ""), result.stderr
