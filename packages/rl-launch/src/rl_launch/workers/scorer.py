"""The stateless worker that scores whole groups as they become ready, for as long as the run lasts."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from rl_core.dock import Claim, Dock, DockTimeout
from rl_core.rewards import ScoringPool
from rl_launch.config import Config
from rl_launch.stages.score import PendingScores, ScoringContext, finish_scoring, score_stage, start_scoring
from rl_launch.stages.stage import Job
from rl_launch.timeline import TimelineTrack, in_engine, marking, span
from rl_launch.workers.jobs import SingleRankChannel, consume

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Event = Claim | tuple[Claim, PendingScores] | Exception
"""A new claim, one that has been scored, or what ended the claiming."""


def scorer_count(config: Config, nodes: int) -> int:
    """One for each node, unless a reward allows fewer calls at once than that."""
    return min([nodes, *(reward.max_concurrent_calls or nodes for reward in config.rewards)])


class ScoringWorker:
    def __init__(
        self, config: Config, tokenizer: PreTrainedTokenizerBase, dock: Dock, rank: int = 0, scorers: int = 1
    ) -> None:
        episodes, environment = bool(config.agent), bool(config.agent and config.agent.environment)
        pool = None
        if config.rewards:
            pool = ScoringPool(
                config.rewards,
                config.scoring,
                episodes=episodes,
                environment=environment,
                rank=rank,
                pools=scorers,
            )
        self._context, self._dock = ScoringContext(config, tokenizer, pool), dock

    def serve(self, holder: str) -> None:
        """It ends with the `DockError` of a dock that has failed or was closed."""
        config = self._context.config
        stage = score_stage(config)
        claim_next = partial(
            self._dock.claim,
            stage.name,
            holder,
            size=config.cluster.claim_prompts.get(stage.name, config.scoring.processes),
            at_least=1,
            groups=True,
            standing=True,
            timeout=config.cluster.timeout_seconds,
        )
        markers = [TimelineTrack(config, holder).span] if config.profile.timeline else []
        if self._context.pool and self._context.pool.has_async_rewards:
            with marking(*markers):
                self._serve_overlapped(stage.name, claim_next)
        job = Job(stage.name, ())
        while True:
            with marking(*markers), suppress(DockTimeout):  # having nothing to score is no failure
                consume(stage, self._context, job, self._dock, SingleRankChannel(), claim_next, claims=1)

    def _serve_overlapped(self, name: str, claim_next: Callable[[], Claim | None]) -> NoReturn:
        """One thread goes on claiming while calls are in flight, and this one writes what has been scored."""
        events: SimpleQueue[_Event] = SimpleQueue()
        threading.Thread(
            target=self._claim_all, args=(claim_next, events), name="claims", daemon=True
        ).start()
        while True:
            self._handle(events.get())
            with span(name):  # from one claim until none is open, since spans may not overlap
                open_claims = 1
                while open_claims:
                    with in_engine():
                        event = events.get()
                    open_claims += self._handle(event)

    def _claim_all(self, claim_next: Callable[[], Claim | None], events: SimpleQueue[_Event]) -> None:
        def start(claim: Claim) -> None:
            events.put(claim)
            pending = start_scoring(self._context, self._dock.read(claim))
            pending.verdicts.add_done_callback(lambda _: events.put((claim, pending)))

        try:
            while True:
                with suppress(DockTimeout):
                    if (claim := claim_next()) is not None:
                        start(claim)
        except Exception as error:
            events.put(error)

    def _handle(self, event: _Event) -> int:
        """Return the change in the number of open claims."""
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Claim):
            return 1
        claim, pending = event
        self._dock.write(claim, finish_scoring(self._context.config, pending).batch)
        return -1

    def close(self) -> None:
        if self._context.pool is not None:
            self._context.pool.close()
