"""The stateless worker that scores whole groups as they become ready, for as long as the run lasts."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from rl_core.dock import Dock, DockTimeout
from rl_core.rewards import ScoringPool
from rl_launch.config import Config
from rl_launch.stages.score import ScoringContext, score_stage
from rl_launch.stages.stage import Job
from rl_launch.timeline import TimelineTrack, marking
from rl_launch.workers.jobs import SingleRankChannel, consume

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ScoringWorker:
    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase, dock: Dock) -> None:
        given = {
            "episodes": bool(config.agent),
            "environment": bool(config.agent and config.agent.environment),
        }
        pool = ScoringPool(config.rewards, config.scoring, **given) if config.rewards else None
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
        job = Job(stage.name, ())
        while True:
            with marking(*markers), suppress(DockTimeout):  # having nothing to score is no failure
                consume(stage, self._context, job, self._dock, SingleRankChannel(), claim_next, claims=1)

    def close(self) -> None:
        if self._context.pool is not None:
            self._context.pool.close()
