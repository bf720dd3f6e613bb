"""The built-in sampler's cache of earlier turns."""

import weakref
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from rl_core.builtin import TransformersRolloutConfig, kv_cache
from rl_core.builtin.prefix_cache import RadixTree
from rl_core.device import Device
from rl_core.errors import warn_once
from rl_core.records import Attachment, Batch, Column, Finish, Ragged, Request, Sampling
from rl_core.sizing import Workload
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.oracle import check_logprobs, generate, load_weights
from rl_core.testing.turns import FIRST_PROMPTS, play_episodes

DECODINGS = pytest.mark.parametrize("decoding", ["dynamic", "static"])
PROMPT = tuple(range(10, 50))


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen2", max_position_embeddings=8192)


def started(spec, oracle=Oracle, **settings):
    engine = TransformersRolloutConfig(**settings).build(spec, Device())
    load_weights(engine, oracle(spec).weights())
    return engine


@contextmanager
def prefilled():
    """The tokens of each prefill pass."""
    passes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[-1] == inputs[0].numel() > 1:
            passes.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield passes


@pytest.fixture
def sizes(monkeypatch):
    """The tokens that all of the cache's parts hold, after each change."""
    shapes, totals, resize = {}, [], kv_cache.Rows.resize

    def watched(rows, count, length):
        if rows.shape != (count, length):
            shapes[rows] = count * length
            totals.append(sum(shapes.values()))
        resize(rows, count, length)

    monkeypatch.setattr(kv_cache.Rows, "resize", watched)
    return totals


@pytest.mark.parametrize(
    ("family", "fields", "decoding"),
    [
        ("deepseek_v3", {"v_head_dim": 4}, "static"),
        ("gpt2", {}, "dynamic"),
        pytest.param("deepseek_v3", {"v_head_dim": 4}, "dynamic", marks=pytest.mark.thorough),
        pytest.param("gpt2", {}, "static", marks=pytest.mark.thorough),
    ],
)
def test_later_turns_have_the_logprobs_of_the_whole_context(tmp_path, family, fields, decoding):
    spec = tiny_model(tmp_path, family, **fields)
    check_logprobs(Oracle(spec), *play_episodes(started(spec, decoding=decoding), samples=2, turns=4))


@DECODINGS
def test_later_turns_follow_an_adapter(tmp_path, decoding):
    pytest.importorskip("peft")
    spec = with_trained_adapter(tmp_path / "adapter", tiny_model(tmp_path))
    check_logprobs(PeftOracle(spec), *play_episodes(started(spec, PeftOracle, decoding=decoding)))


@DECODINGS
def test_only_new_tokens_are_computed(spec, decoding):
    engine = started(spec, decoding=decoding)
    with prefilled() as passes:
        requests, completions = play_episodes(engine, FIRST_PROMPTS[:2], samples=4, turns=4, forks=False)
    assert len(requests) > 28

    def beginnings(tokens):
        return {tokens[:end] for end in range(1, len(tokens) + 1)}

    # A turn's last token is first run with the tool's result.
    decoded = {
        r.prompt + c.tokens[:end]
        for r, c in zip(requests, completions, strict=True)
        for end in range(1, len(c.tokens))
    }
    assert sum(passes) == len(set().union(*(beginnings(r.prompt) for r in requests)) - decoded)


def test_a_fork_and_a_late_episode_compute_only_where_they_differ(spec):
    engine, first = started(spec), Request(0, PROMPT, 30, seed=0, continues=True)
    later = [
        replace(first, id=1, prompt=(*PROMPT, 5, 6), seed=1),
        replace(first, id=2, prompt=(*PROMPT[:25], 1, 2, 3)),
        replace(first, id=3, prompt=(*PROMPT[:25], 1, 2, 4, 5)),
        replace(first, id=4, seed=4),  # only its last token is run again, for the logits
    ]
    with prefilled() as passes:
        engine.add([first])
        done = engine.step() + engine.step()
        engine.add(later)
        while engine.pending:
            done += engine.step()
    assert passes == [40, 2 + 3 + 2 + 1]
    check_logprobs(Oracle(spec), [first, *later], sorted(done, key=lambda completion: completion.id))


@DECODINGS
def test_a_turn_that_met_its_limit_can_be_extended(spec, decoding):
    engine = started(spec, decoding=decoding)
    firsts = [Request(i, PROMPT, 1 + 3 * i, seed=i, continues=True) for i in range(6)]
    seconds = [
        replace(r, prompt=(*PROMPT, *c.tokens, 9))
        for r, c in zip(firsts, generate(engine, firsts), strict=True)
    ]
    check_logprobs(Oracle(spec), seconds, generate(engine, seconds))


def test_a_groups_prompt_is_read_once_in_later_turns_too(spec, monkeypatch):
    """Even when the template has rewritten the prompt's end, as those that open with <think> do."""
    engine, read, decode = started(spec), set(), kv_cache.KVCache.decode
    firsts = [Request(i, PROMPT, 4, seed=i, continues=True) for i in range(4)]
    generate(engine, firsts)

    def watched(cache, written, query_slots, slot_rows, prompts, own):
        read.add((prompts.rows, own.rows))
        return decode(cache, written, query_slots, slot_rows, prompts, own)

    monkeypatch.setattr(kv_cache.KVCache, "decode", watched)
    generate(engine, [replace(r, prompt=(*PROMPT[:-2], 60 + r.id, 5, 6)) for r in firsts])
    assert read == {(1, 4)}


@pytest.mark.parametrize(("decoding", "cache_tokens"), [("dynamic", 260), ("static", 300)])
def test_a_small_cache_evicts_and_preempts_within_its_limit(spec, sizes, decoding, cache_tokens):
    settings = {"samples": 2, "budget": 90, "sampling": Sampling(0.8, stop_ids=frozenset({3, 8}))}
    engine = started(spec, decoding=decoding, cache_tokens=cache_tokens)
    with prefilled() as small:
        requests, completions = play_episodes(engine, **settings)
    assert 0.75 * cache_tokens < max(sizes) <= cache_tokens
    check_logprobs(Oracle(spec), requests, completions)
    roomy = started(spec)
    with prefilled() as large:
        _, expected = play_episodes(roomy, **settings)
    assert [c.tokens for c in completions] == [c.tokens for c in expected] and sum(small) > sum(large)
    engine.abort()
    assert play_episodes(engine, **settings)[1] == completions  # bit for bit


def test_a_preempted_sequence_is_aborted_with_its_tokens(spec):
    requests = [Request(i, (5, 6), 200, seed=i, continues=True) for i in range(3)]
    whole, engine = generate(started(spec), requests), started(spec, cache_tokens=400)
    engine.add(requests)
    assert not [completion for _ in range(70) for completion in engine.step()]
    parts = sorted(engine.abort(), key=lambda part: part.id)
    assert sorted(len(part.tokens) for part in parts) == [48, 48, 70]
    assert all(
        (part.tokens, part.finish) == (full.tokens[: len(part.tokens)], Finish.ABORTED)
        for part, full in zip(parts, whole, strict=True)
    )


def test_a_large_budget_costs_short_turns_nothing(spec, sizes):
    def cost(budget):
        engine, earlier = started(spec), len(sizes)
        with prefilled() as passes:
            play_episodes(engine, samples=8, budget=budget)
        return passes, [total - sizes[earlier] for total in sizes[earlier:]]

    assert cost(8000) == cost(200)


@pytest.mark.parametrize("ending", ["abort", "load", "sleep"])
def test_nothing_is_kept_beyond_a_pass(spec, monkeypatch, ending):
    def watched(rows, like):
        made.append(weakref.ref(tensor := allocate(rows, like)))
        return tensor

    engine, weights, made, allocate = started(spec), Oracle(spec).weights(), [], kv_cache.Rows._allocate
    monkeypatch.setattr(kv_cache.Rows, "_allocate", watched)
    generate(engine, [Request(0, PROMPT, 4, seed=0, continues=True)])
    assert any(tensor() is not None for tensor in made)
    {"abort": engine.abort, "load": lambda: load_weights(engine, weights), "sleep": engine.sleep}[ending]()
    assert all(tensor() is None for tensor in made)


def test_a_request_that_does_not_continue_is_not_kept(spec):
    engine = started(spec)
    generate(engine, [Request(0, (1, 2), 4, seed=0, continues=True)])
    with prefilled() as passes:
        for _ in range(2):
            generate(engine, [Request(1, PROMPT, 4, seed=0)])
    assert passes == [40, 40]


@DECODINGS
def test_states_after_an_image_serve_only_the_same_attachment(spec, decoding):
    def image(seed, slots, length):
        cell = torch.randn(len(slots), 32, generator=torch.Generator().manual_seed(seed))
        positions = torch.arange(length) - 2 * (torch.arange(length) > slots[-1])
        return Attachment(cell, torch.tensor(slots), positions[:, None])

    engine, oracle = started(spec, decoding=decoding), Oracle(spec)

    def cost(prompt, attachment):
        with prefilled() as passes:
            (made,) = generate(engine, [Request(0, prompt, 4, 0, attachment=attachment, continues=True)])
        cells = {
            Column.PROMPT: torch.tensor(prompt),
            Column.RESPONSE: torch.tensor(made.tokens),
            Column.EMBEDS: attachment.cell,
            Column.EMBED_SLOTS: attachment.slots,
            Column.POSITIONS: attachment.positions_of(len(prompt)),
        }
        batch = Batch([0], [0], {name: Ragged.from_rows([cell]) for name, cell in cells.items()})
        expected = oracle.outputs(batch)[Column.LOGPROBS].values
        torch.testing.assert_close(torch.tensor(made.logprobs), expected, rtol=0, atol=1e-4)
        return sum(passes)

    first, longer = image(0, [12, 13, 20, 21], 40), (*PROMPT, 5, 6, 7)
    assert cost(PROMPT, first) == 40
    assert cost(longer, first) == 3
    assert cost((*PROMPT[:16], 1, *PROMPT[17:]), first) == 24  # between the slots
    assert cost(longer, image(1, [12, 13, 20, 21], 43)) == 43 - 12


def test_a_model_that_runs_unpacked_says_once_that_it_recomputes(tmp_path, caplog):
    warn_once.cache_clear()
    engine = started(tiny_model(tmp_path, "bloom"))
    generate(engine, [Request(0, PROMPT, 2, seed=0)])
    assert "earlier turns" not in caplog.text
    play_episodes(engine, FIRST_PROMPTS[:1])
    assert caplog.text.count("computes the earlier turns again") == 1


def test_the_plan_counts_the_kept_turns(spec, sizes):
    config = TransformersRolloutConfig(cache_tokens=3000, max_new_tokens=60)
    single = Workload(1, "cpu", 40, 60, prompts=3, samples_per_prompt=4)
    planned = [
        config.footprint(spec, load).cache_tokens for load in (single, replace(single, multi_turn=True))
    ]
    play_episodes(started(spec, cache_tokens=3000), samples=4)
    assert planned[0] < max(sizes) <= planned[1] == 3000


def test_the_least_recently_used_endings_are_evicted_first():
    tree = RadixTree()
    for keys in ((1, 2, 3, 4), (1, 2, 5, 6, 7), (8, 9)):
        tree.add(keys)
    assert tree.find((1, 2, 3, 0)) == (range(2), range(2, 3))
    assert tree.evict(7) == (range(2), range(2, 4), range(7, 9))
    assert [tree.known((1, 2, 5)), tree.find((8, 9)), tree.size] == [2, (range(4, 6),), 6]
