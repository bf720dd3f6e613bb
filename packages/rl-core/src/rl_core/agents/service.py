"""The generation service: episodes run as coroutines on one thread, and the engine serves their turns."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, TypeVar

from torch import Tensor

from rl_core.agents.media import ContextMedia
from rl_core.interfaces import Rollout
from rl_core.records import Completion, Finish, Request, Sampling
from rl_core.seeds import derive_seed

ROUND_STEPS = 8
"""The engine takes new turns every so many steps, so that they share one prefill."""

_Result = TypeVar("_Result")
_Value = TypeVar("_Value")


@dataclass
class Sampled:
    """The model's tokens of one turn so far, each with its log-prob and the version of the weights."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Turn:
    context: tuple[int, ...]
    max_tokens: int
    seed: int
    sampling: Sampling
    sampled: Sampled
    media: ContextMedia | None = None
    is_last: bool = False
    stop: tuple[str, ...] = ()
    engine_stopped: bool = False  # whether the engine has ended it, at a stop id or a stop string
    routes: Tensor | None = None  # of its context and its tokens, as the engine last ran them

    @property
    def stopped(self) -> bool:
        return self.engine_stopped or not self.sampling.stop_ids.isdisjoint(self.sampled.tokens[-1:])

    @property
    def tokens_left(self) -> int:
        return 0 if self.stopped else max(0, self.max_tokens - len(self.sampled.tokens))


_Asked = tuple[Turn, asyncio.Future[None]]


@dataclass(eq=False)
class _Live(Generic[_Result]):
    """An episode, from its start until its result has been handed over."""

    id: int
    task: asyncio.Task[_Result]
    waiting: list[_Asked] = field(default_factory=list)
    in_engine: int = 0
    due: int = 0  # the round in which the engine expects its next turn
    allowance: float = math.inf  # the tokens that it may still sample in this pass

    @property
    def is_away(self) -> bool:
        """Whether it is busy with its tools, its environment or its program."""
        return not (self.waiting or self.in_engine or self.task.done())

    @property
    def is_paused(self) -> bool:
        return bool(self.waiting) and not self.in_engine and self.allowance <= 0


@dataclass
class Rounds:
    """What timing decided in one replica's pass. Given this, the pass can be repeated."""

    count: int = 0
    """How many rounds it ran. Without episodes, a round is one step of the engine."""
    arrivals: dict[int, list[int]] = field(default_factory=dict)
    """From the first round that did not wait for a late episode: the episodes that each round took in."""


@dataclass
class PassClock:
    """Ends a pass from outside: when it is interrupted, or where a recorded one ended."""

    rounds: Rounds = field(default_factory=Rounds)
    """So far."""
    recorded: Rounds | None = None
    interrupted: Future[None] = field(default_factory=Future)

    @property
    def is_over(self) -> bool:
        return self.rounds.count >= self.recorded.count if self.recorded else self.interrupted.done()


@dataclass
class Pass:
    """The limits of one pass of generation, and what it has done so far."""

    patience_seconds: float = math.inf
    """How long the engine may wait for late episodes while it has other work."""
    pause_after_tokens: int | None = None
    should_pause: Callable[[], bool] = lambda: False
    announce: Callable[[Sequence[Request] | None], None] = lambda requests: None
    """Tells the other ranks of the replica each round's requests, and with None that the pass is over."""
    clock: PassClock = field(default_factory=PassClock)
    completions: list[Completion] = field(default_factory=list)
    waited_seconds: float = 0.0
    in_order: bool = True
    """Whether every turn has reached the engine in the round in which it was due."""


def advance(engine: Rollout, requests: Sequence[Request]) -> Iterator[Completion]:
    """One round. Every rank of a replica runs the same ones."""
    if requests:
        engine.add(requests)
    for _ in range(ROUND_STEPS):
        if engine.pending:
            yield from engine.step()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():  # its episode may have been cancelled
        future.set_result(None)


class GenerationService(Generic[_Result]):
    """It lives for the whole run, and so does an episode that is paused between two passes.

    Which turns share a batch decides their rounding. So an episode's next turn is due in a fixed round, and
    the engine waits for it there, which makes a pass repeatable. Once a pass has used up its patience, it
    takes turns as they come, and a slow tool holds up only its own episode.

    `generate` is for the episodes. All other methods are for the thread that owns the engine.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True).start()
        self._changed = threading.Condition()
        self._live: dict[int, _Live[_Result]] = {}
        self._running: dict[int, tuple[_Live[_Result], _Asked, int]] = {}  # with its grant, by request id
        self._request_ids = count()

    def call(self, coroutine: Coroutine[Any, Any, _Value]) -> _Value:
        """Run it on the episodes' thread, and wait for it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def start(self, episodes: dict[int, Coroutine[Any, Any, _Result]]) -> None:
        async def create() -> None:
            for episode, coroutine in episodes.items():
                self._live[episode] = _Live(episode, task := asyncio.create_task(coroutine))
                task.add_done_callback(self._notify)

        self.call(create())

    def cancel(self, episodes: Collection[int]) -> None:
        """End these episodes, and wait until they have closed what they hold."""

        async def end() -> None:
            tasks = [self._live[episode].task for episode in episodes if episode in self._live]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for episode in episodes:
                self._live.pop(episode, None)

        self.call(end())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def generate(self, episode: int, turn: Turn) -> None:
        """Return once `turn.sampled` is whole, which may take several passes."""
        if turn.tokens_left:
            whole = self._loop.create_future()
            with self._changed:
                self._live[episode].waiting.append((turn, whole))
                self._changed.notify()
            await whole

    def serve(self, engine: Rollout, episodes: Sequence[int], state: Pass) -> Iterator[dict[int, _Result]]:
        """One pass over these episodes. It yields results as they come; the episodes left over are paused."""
        active = [self._live[episode] for episode in episodes]
        for live in active:
            live.due, live.allowance = 0, state.pause_after_tokens or math.inf
        clock = state.clock
        clock.interrupted.add_done_callback(self._notify)
        patience = math.inf if clock.recorded else state.patience_seconds
        for number in count():
            with self._changed:
                if clock.recorded and number >= min(clock.recorded.arrivals, default=math.inf):
                    present = self._wait_as_recorded(active, clock.recorded.arrivals.get(number, ()), state)
                else:
                    patience -= self._wait(active, number, state, patience)
                    present = [live for live in active if self._is_due(live, number) or not state.in_order]
                if clock.is_over:
                    break
                clock.rounds.count += 1
                if not state.in_order:
                    arrived = [live.id for live in present if live.waiting or live.task.done()]
                    if arrived or not clock.rounds.arrivals:
                        clock.rounds.arrivals[number] = arrived
                ended = [live for live in present if live.task.done()]
                admitted = [each for live in present if not live.task.done() for each in self._admit(live)]
                gone = {*ended, *(live for live in present if live.is_paused)}
            active = [live for live in active if live not in gone]
            if ended:
                yield {live.id: self._live.pop(live.id).task.result() for live in ended}
            requests = [self._request(*each) for each in admitted]
            if requests or (active and self._running):
                state.announce(requests)
                for completion in advance(engine, requests):
                    self._deliver(completion, state, due=number + 2)
            if not active or state.should_pause():
                break
        state.announce(None)
        for completion in engine.abort():  # this also drops the turns that the engine has cached
            self._deliver(completion, state, due=0)

    def _is_due(self, live: _Live[_Result], number: int) -> bool:
        return live.due <= number or not self._running

    def _wait(self, active: Sequence[_Live[_Result]], number: int, state: Pass, patience: float) -> float:
        """Until there is work, and then for the episodes that are due. Returns the time of the latter."""
        start, clock = time.perf_counter(), state.clock
        self._changed.wait_for(
            lambda: self._running or clock.is_over or not all(live.is_away for live in active)
        )
        with_work = time.perf_counter()
        if state.in_order:
            late = [live for live in active if self._is_due(live, number)]

            def all_back() -> bool:
                while late and not late[-1].is_away:
                    late.pop()
                return not late or clock.is_over

            state.in_order = self._changed.wait_for(all_back, None if math.isinf(patience) else patience)
        state.waited_seconds += (end := time.perf_counter()) - start
        return end - with_work

    def _wait_as_recorded(
        self, active: Sequence[_Live[_Result]], arrivals: Collection[int], state: Pass
    ) -> list[_Live[_Result]]:
        """Wait for the episodes that this round took in when it was recorded, and return them."""
        start, present = time.perf_counter(), [live for live in active if live.id in arrivals]
        self._changed.wait_for(lambda: not any(live.is_away for live in present))
        state.waited_seconds += time.perf_counter() - start
        state.in_order = False
        return present

    def _admit(self, live: _Live[_Result]) -> Iterator[tuple[_Live[_Result], _Asked, int]]:
        while live.waiting and live.allowance > 0:
            asked = live.waiting.pop(0)
            grant = int(min(asked[0].tokens_left, live.allowance))
            live.allowance -= grant
            live.in_engine += 1
            yield live, asked, grant

    def _request(self, live: _Live[_Result], asked: _Asked, grant: int) -> Request:
        turn = asked[0]
        request = Request(
            id=next(self._request_ids),
            prompt=(*turn.context, *turn.sampled.tokens),
            max_new_tokens=grant,
            seed=derive_seed(turn.seed, len(turn.sampled.tokens)),
            sampling=turn.sampling,
            attachment=turn.media.attachment if turn.media else None,
            continues=not turn.is_last,
            stop=turn.stop,
            resumed_tokens=len(turn.sampled.tokens),
        )
        self._running[request.id] = live, asked, grant
        return request

    def _deliver(self, completion: Completion, state: Pass, due: int) -> None:
        live, (turn, whole), grant = self._running.pop(completion.id)
        state.completions.append(completion)
        turn.sampled.tokens += completion.tokens
        turn.sampled.logprobs += completion.logprobs
        turn.sampled.versions += [completion.version] * len(completion.tokens)
        turn.engine_stopped, turn.routes = completion.finish == Finish.STOP, completion.routes
        with self._changed:
            live.in_engine, live.due = live.in_engine - 1, due
            live.allowance += grant - len(completion.tokens)
            if turn.tokens_left:
                live.waiting.insert(0, (turn, whole))
            else:
                self._loop.call_soon_threadsafe(_resolve, whole)

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify()
