"""The sampler's static step, uncaptured and as a graph would run it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_core import InputError
from rl_core.builtin import TransformersRolloutConfig, sampler, static_decoding
from rl_core.builtin.graphs import CheckedGraphs
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.records import Request, Sampling
from rl_core.testing import Oracle, RolloutContract, tiny_model
from rl_core.testing.oracle import check_logprobs, generate, load_weights, some_requests
from rl_core.testing.routing import check_routes
from rl_core.testing.turns import play_episodes

aten = torch.ops.aten
NEED_THE_HOST = {
    aten.item,
    aten.is_nonzero,
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.lift_fresh,
}


class Tape(TorchDispatchMode):
    """As a CUDA graph, it replays the same operators on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in NEED_THE_HOST:
            raise RuntimeError(f"{func} needs the host")
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def __call__(self):
        self.replays += 1
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    tapes = None

    def __init__(self, device):
        TapeRecorder.tapes = []

    def record(self, step):
        with Tape() as tape:
            step()
        self.tapes.append(tape)
        return tape

    def reset(self):
        for tape in self.tapes:
            tape.calls = None  # a replay would fail


@pytest.fixture(autouse=True, scope="module")
def tapes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "CudaRecorder", TapeRecorder)
        patch.setattr(static_decoding, "SHORTEST_SPAN", 16)
        yield


@pytest.mark.thorough
class TestStatic(RolloutContract):
    def config(self, **settings):
        return TransformersRolloutConfig(decoding="static", **settings)


class TestGraphsOnASmallCache(RolloutContract):
    def config(self, **settings):
        return TransformersRolloutConfig(decoding="graph", cache_tokens=400, **settings)


def started(spec, **settings):
    warn_once.cache_clear()
    engine = TransformersRolloutConfig(**settings).build(spec, Device())
    load_weights(engine, Oracle(spec).weights())
    return engine


def mixed_requests():
    """Groups of uneven size, which end at many times and are sampled in three ways."""
    stop_ids = frozenset({4, 5, 6})
    samplings = [
        Sampling(0.7, stop_ids=stop_ids),
        Sampling(0),
        Sampling(1.2, top_k=9, top_p=0.9, stop_ids=stop_ids, banned_ids=frozenset(range(10, 40))),
    ]
    prompts = [tuple(range(7 + int(i**0.5), 9 + 3 * int(i**0.5))) for i in range(40)]
    return [Request(i, prompts[i], 1 + 13 * i % 60, i, samplings[i % 3]) for i in range(40)]


@pytest.mark.parametrize(
    ("family", "fields", "cache_tokens"),
    [
        pytest.param("qwen2", {"pad_token_id": 0}, None, marks=pytest.mark.thorough),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}, 900),
        ("gpt_oss", {}, None),
        ("qwen3_5_text", {}, 2000),
        ("qwen3_moe", {}, None),
        pytest.param("granite", {"logits_scaling": 4.0}, None, marks=pytest.mark.thorough),
        ("gpt2", {"max_position_embeddings": 76}, None),  # a row that ran on would pass the last position
    ],
)
def test_graphs_give_the_samples_of_dynamic_decoding(tmp_path, caplog, family, fields, cache_tokens):
    spec, requests = tiny_model(tmp_path, family, **fields), mixed_requests()
    found = generate(started(spec, decoding="graph", cache_tokens=cache_tokens), requests)
    assert "CUDA graphs" not in caplog.text and sum(tape.replays for tape in TapeRecorder.tapes) > 50
    check_logprobs(Oracle(spec), requests, found)
    expected = generate(started(spec, decoding="dynamic"), requests)
    assert [(c.tokens, c.finish) for c in found] == [(c.tokens, c.finish) for c in expected]
    assert len({c.finish for c in found}) == 2


def test_graphs_record_routes(tmp_path, caplog):
    spec, requests = tiny_model(tmp_path, "qwen3_moe"), mixed_requests()[:12]
    found = generate(started(spec, decoding="graph", routing_replay=True), requests)
    assert "CUDA graphs" not in caplog.text and sum(tape.replays for tape in TapeRecorder.tapes) > 20
    check_routes(Oracle(spec), requests, found)


def test_graphs_check_drafts(tmp_path, caplog):
    spec = tiny_model(tmp_path, "qwen3_moe")
    requests = [Request(i, (5, 6 + i // 2), 60 - 9 * i, i, Sampling(0.2)) for i in range(5)]
    found = generate(started(spec, decoding="graph", draft_tokens=4, routing_replay=True), requests)
    assert "CUDA graphs" not in caplog.text and sum(tape.replays for tape in TapeRecorder.tapes) > 20
    assert len(TapeRecorder.tapes) < 10 < sum(completion.accepted for completion in found)
    assert [c.tokens for c in found] == [c.tokens for c in generate(started(spec), requests)]
    check_logprobs(Oracle(spec), requests, found)
    check_routes(Oracle(spec), requests, found)


def test_few_shapes_serve_all_steps_and_the_host_hears_of_tokens_in_bursts(tmp_path, monkeypatch):
    engine, downloads, tolist = started(tiny_model(tmp_path), decoding="graph"), [], torch.Tensor.tolist
    TapeRecorder.tapes.clear()
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: downloads.append(1) or tolist(tensor))
    requests = [Request(i, (5, 6 + i // 8), 66 + 2 * i, seed=i) for i in range(64)]
    assert [len(c.tokens) for c in generate(engine, requests)] == [r.max_new_tokens for r in requests]
    # 64 rows at four spans, and then 32, 16 and 8 rows at the last. Each burst downloads two tensors.
    assert len(TapeRecorder.tapes) <= 8
    assert len(downloads) <= 2 * (1 + 4 + 192 / static_decoding.BURST_TOKENS)


def test_requests_may_join_while_others_are_being_decoded(tmp_path):
    spec, requests = tiny_model(tmp_path), mixed_requests()
    engine, done = started(spec, decoding="graph"), []
    for first in range(0, 40, 10):
        engine.add(requests[first : first + 10])
        done += [completion for _ in range(3) for completion in engine.step()]
    while engine.pending:
        done += engine.step()
    check_logprobs(Oracle(spec), requests, sorted(done, key=lambda completion: completion.id))


def test_later_turns_replay_the_graphs_of_the_first(tmp_path):
    spec = tiny_model(tmp_path)
    engine = started(spec, decoding="graph")
    TapeRecorder.tapes.clear()
    check_logprobs(Oracle(spec), *play_episodes(engine, turns=5, budget=50))
    assert len(TapeRecorder.tapes) <= 3  # one for each span
    assert all(tape.calls for tape in TapeRecorder.tapes)


def test_a_replay_that_differs_is_refused_at_start_up(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Tape, "__call__", lambda tape: None)
    spec, requests = tiny_model(tmp_path), some_requests(Sampling(0.7))
    engine = started(spec, decoding="graph")
    assert ["a replay gave another result" in message for message in caplog.messages] == [True]
    check_logprobs(Oracle(spec), requests, generate(engine, requests))
    assert len(TapeRecorder.tapes) == 1


def test_no_earlier_graph_is_replayed_after_a_capture_has_failed():
    state = torch.zeros(1)
    graphs = CheckedGraphs(TapeRecorder(Device()))
    earlier = graphs.run_and_capture(lambda: state.add_(1), [state])
    earlier()
    graphs.run_and_capture(lambda: state.add_(state.item()), [state])
    earlier()
    assert state == 5 and TapeRecorder.tapes[0].replays == 2  # its check, and the first call


def test_a_model_that_cannot_be_captured_says_why_and_goes_on(tmp_path, caplog):
    def consults_the_host(module, inputs, output):
        return output if isinstance(module, torch.nn.Linear) and output.isfinite().all() else None

    spec, requests = tiny_model(tmp_path, "granite"), some_requests(Sampling(0.7))
    with torch.nn.modules.module.register_module_forward_hook(consults_the_host):
        engine = started(spec, decoding="graph")
    assert "without CUDA graphs" in caplog.text and "needs the host" in caplog.text
    check_logprobs(Oracle(spec), requests, generate(engine, requests))


def test_decoding_that_cannot_take_effect_is_refused(tmp_path):
    spec = tiny_model(tmp_path, "bloom")
    with pytest.raises(InputError, match="graph needs a cuda device, and this is npu"):
        TransformersRolloutConfig(decoding="graph").check(spec, 1, "npu")
    with pytest.raises(InputError, match="runs unpacked"):
        TransformersRolloutConfig(decoding="static").build(spec, Device())
