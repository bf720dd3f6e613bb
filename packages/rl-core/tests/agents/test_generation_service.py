"""Episodes over the built-in sampler: their order, their independence, and their pauses."""

import asyncio
import random
import threading
from contextlib import closing

import pytest
import torch

from rl_core.agents.service import GenerationService, Pass, Sampled, Turn
from rl_core.builtin.config import TransformersRolloutConfig
from rl_core.device import Device
from rl_core.records import Sampling
from rl_core.testing import Oracle, tiny_model
from rl_core.testing.oracle import load_weights

SAMPLING = Sampling(0.7, stop_ids=frozenset(range(4, 10)))


@pytest.fixture(scope="module")
def oracle_and_engine(tmp_path_factory):
    spec = tiny_model(tmp_path_factory.mktemp("model"))
    oracle, engine = Oracle(spec), TransformersRolloutConfig().build(spec, Device())
    load_weights(engine, oracle.weights())
    return oracle, engine


@pytest.fixture
def engine(oracle_and_engine):
    return oracle_and_engine[1]


@pytest.fixture
def service():
    with closing(GenerationService()) as service:
        yield service


async def three_turns(service, number, tool, sampling=SAMPLING):
    context, turns = (1, 20 + number % 2), []
    for seed in range(3):
        turns.append(Turn(context, 30, 10 * number + seed, sampling, Sampled()))
        await service.generate(number, turns[-1])
        context = (*context, *turns[-1].sampled.tokens, 50)
        await tool(number)
    return turns


async def at_once(number):
    pass


def results_of(service, engine, episodes, state):
    return {
        number: turns for ended in service.serve(engine, episodes, state) for number, turns in ended.items()
    }


def test_the_batches_do_not_depend_on_how_long_tools_take(service, oracle_and_engine):
    oracle, engine = oracle_and_engine

    def run(seed):
        rng, rounds = random.Random(seed), []
        state = Pass(announce=lambda requests: rounds.append([r.prompt for r in requests or ()]))
        service.start(
            {n: three_turns(service, n, lambda _: asyncio.sleep(rng.random() / 30)) for n in range(8)}
        )
        results = results_of(service, engine, range(8), state)
        assert state.in_order and sum(map(bool, rounds)) > 3
        return (
            rounds,
            [(number, [turn.sampled for turn in turns]) for number, turns in results.items()],
            results,
        )

    first, second = run(0), run(1)
    assert first[:2] == second[:2]
    for turn in (turn for turns in first[2].values() for turn in turns):
        tokens = turn.sampled.tokens
        expected = oracle.next_logprobs(turn.context, tokens, 0.7)[range(len(tokens)), tokens].detach()
        torch.testing.assert_close(torch.tensor(turn.sampled.logprobs), expected, atol=1e-4, rtol=0)


def test_a_slow_tool_holds_up_only_its_own_episode(service, engine):
    others_done, order = threading.Event(), []

    async def tool(number):
        if number == 0:
            assert await asyncio.to_thread(others_done.wait, 60)

    service.start({number: three_turns(service, number, tool) for number in range(4)})
    state = Pass(patience_seconds=0.05)
    for ended in service.serve(engine, range(4), state):
        order += ended
        if len(order) == 3:
            others_done.set()
    assert order[-1] == 0 and sorted(order) == [0, 1, 2, 3] and not state.in_order


def test_a_paused_episode_goes_on_in_the_next_pass_with_what_is_left_of_its_turn(service, engine):
    greedy = Sampling(0, stop_ids=SAMPLING.stop_ids)
    service.start({number: three_turns(service, number, at_once, greedy) for number in range(2)})
    whole = results_of(service, engine, range(2), Pass())
    service.start({number: three_turns(service, number, at_once, greedy) for number in range(2)})
    found, passes = {}, 0
    while left := [number for number in range(2) if number not in found]:
        state, passes = Pass(pause_after_tokens=7), passes + 1
        found |= results_of(service, engine, left, state)
        assert sum(len(completion.tokens) for completion in state.completions) <= 7 * len(left)
        assert not engine.pending
    tokens = [[turn.sampled.tokens for turn in results[n]] for results in (whole, found) for n in range(2)]
    assert tokens[:2] == tokens[2:]
    assert passes == -(-max(sum(map(len, turns)) for turns in tokens) // 7) > 2


def test_a_cancelled_episode_closes_what_it_holds_and_an_error_reaches_the_caller(service, engine):
    closed = []

    async def holding():
        try:
            await three_turns(service, 0, at_once, Sampling())
        finally:
            await asyncio.sleep(0.01)
            closed.append(0)

    service.start({0: holding()})
    assert not results_of(service, engine, [0], Pass(should_pause=lambda: True))
    assert not closed and not engine.pending
    service.cancel([0])
    assert closed == [0]
    service.start({1: three_turns(service, 1, lambda _: 1 / 0)})
    with pytest.raises(ZeroDivisionError):
        results_of(service, engine, [1], Pass())
