"""One draw for the whole batch, and steps that are scheduled ahead as on an accelerator."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_core.device import Device
from rl_core.records import Finish, Request, Sampling
from rl_core.testing import Oracle, run_ranks, tiny_model
from rl_core.testing.rollout_contract import check_logprobs, generate, load_weights, some_requests
from rl_vllm import VllmRolloutConfig

AHEAD = {"engine_args": {"async_scheduling": True}}
STOPPING = some_requests(Sampling(0.7, top_k=50, stop_ids=frozenset(range(4, 24))))


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def test_the_numbers_are_splitmix64s():
    from rl_vllm.sampling import uniforms

    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for the seed 1234567
    found = uniforms(np.full(3, 1234567, np.uint64), np.arange(1, 4, dtype=np.uint64))
    assert found.tolist() == [(number >> 40) / 2**24 for number in published]


def test_a_larger_batch_takes_no_more_operations_to_draw(spec, build):
    engine, counts = build(spec), []
    load_weights(engine, Oracle(spec).weights())
    drawing = engine._engine._worker.model_runner.sampler.topk_topp_sampler
    draw = drawing.forward

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[-1] += 1
            return func(*args, **(kwargs or {}))

    def counted(logits, generators, *limits):
        assert not generators  # on an accelerator, each would be a kernel of its own
        counts.append(0)
        with Counting():
            return draw(logits, generators, *limits)

    drawing.forward = counted
    for size in (2, 32):
        generate(engine, [Request(i, (5,), 1, seed=i) for i in range(size)])
    assert counts[0] == counts[1] > 0


def test_scheduling_ahead_changes_no_sample_and_leaves_no_step_for_new_weights(spec, build):
    oracle = Oracle(spec)
    weights = oracle.weights()
    load_weights(plain := build(spec), weights)
    expected = generate(plain, STOPPING)
    assert {completion.finish for completion in expected} == {Finish.STOP, Finish.LENGTH}

    engine = build(spec, **AHEAD)
    in_flight = engine._engine.llm.engine_core.engine_core.batch_queue
    for interrupt in (lambda: None, engine.sleep):
        load_weights(engine, {name: 2 * tensor for name, tensor in weights.items()})
        engine.add(some_requests(Sampling()))
        engine.step(), engine.step()
        assert {len(part.tokens) for part in engine.abort()} == {1} and in_flight
        interrupt()
        load_weights(engine, weights)
        assert not in_flight
        found = generate(engine, STOPPING)
        assert [c.tokens for c in found] == [c.tokens for c in expected]
        check_logprobs(oracle, STOPPING, found)


def test_tensor_parallel_ranks_draw_alike_while_scheduling_ahead(spec):
    oracle = Oracle(spec)
    weights = oracle.weights()

    def rank():
        torch.seed()
        engine = VllmRolloutConfig(max_new_tokens=16, tensor_parallel=2, **AHEAD).build(spec, Device())
        load_weights(engine, weights)
        engine.add(STOPPING)
        early = engine.step() + engine.step() + engine.abort()
        return early, generate(engine, STOPPING)  # the aborted step is still in flight

    first, second = run_ranks(2, rank)
    assert first == second
    check_logprobs(oracle, STOPPING, first[1])


def test_min_p_applies_after_top_p(spec, build):
    """Before it, min-p would leave two tokens, of which the first alone makes up top-p."""
    oracle = Oracle(spec)
    load_weights(engine := build(spec), oracle.weights())
    probs, tokens = oracle.next_logprobs((5,), [0])[0].detach().exp().topk(3)
    first, second, third = probs.tolist()
    sampling = Sampling(top_p=0.99 * first / (first + second), min_p=(second + third) / 2 / first)
    assert first < sampling.top_p
    found = generate(engine, [Request(i, (5,), 1, i, sampling) for i in range(40)])
    assert {completion.tokens[0] for completion in found} == set(tokens[:2].tolist())
