"""The stateless worker that scores whole groups as they become ready, for as long as the run lasts."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from rl_core.dock import Dock, DockTimeout
from rl_core.rewards import ScoringPool
from rl_launch.config import Config
from rl_launch.observing.timeline import marking, scorers_lane
from rl_launch.stages.score import Judge, score_stage
from rl_launch.stages.stage import Job
from rl_launch.workers.consumer import Alone, consume

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Scorer:
    def __init__(self, config: Config, tokenizer: PreTrainedTokenizerBase, dock: Dock) -> None:
        pool = ScoringPool(config.rewards, config.scoring) if config.rewards else None
        self._judge, self._dock = Judge(config, tokenizer, pool), dock

    def serve(self, holder: str) -> None:
        """It ends with the `DockError` of a dock that has failed or was closed."""
        config = self._judge.config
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
        lane = scorers_lane(config, holder)
        while True:
            with marking(*lane), suppress(DockTimeout):  # having nothing to score is no failure
                consume(stage, self._judge, Job(stage.name, ()), self._dock, Alone(), claim_next, claims=1)

    def close(self) -> None:
        if self._judge.pool is not None:
            self._judge.pool.close()
