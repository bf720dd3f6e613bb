"""An algorithm as a list of stages. Only the passes that can change the gradient are in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from rl_core import InputError
from rl_core.dock import Consumer
from rl_core.records import Column
from rl_launch.config import Config, Role
from rl_launch.stages import passes
from rl_launch.stages.advantages import advantages_stage, has_kl_in_reward
from rl_launch.stages.encode import ATTACHED, ENCODE
from rl_launch.stages.generate import GENERATE
from rl_launch.stages.objective import TRAINING_REWARD
from rl_launch.stages.replay import REPLAY
from rl_launch.stages.reward_model import REWARD_MODEL
from rl_launch.stages.score import score_stage
from rl_launch.stages.stage import Kit, Phase, Stage

REVIEW = Consumer("review", (Column.VERDICT,))
"""The driver's look at what was generated."""

_TOKENS = (Column.PROMPT, Column.RESPONSE)
_SAMPLING = (Column.SAMPLING_LOGPROBS, Column.VERSIONS)
_REFERENCE = Stage(
    "reference",
    passes.reference_logprobs,
    _TOKENS,
    (Column.REF_LOGPROBS,),
    role=Role.REFERENCE,
    phase=Phase.FORWARD,
)
_VALUES = Stage(
    "values", passes.old_values, _TOKENS, (Column.OLD_VALUES,), role=Role.CRITIC, phase=Phase.FORWARD
)
GAP_CHECK = Stage("gap_check", passes.check_gap, (*_TOKENS, *_SAMPLING), phase=Phase.FORWARD)
"""Compares engine and actor on a few new tokens, in steps whose own passes may not."""

Purpose = Literal["train", "eval", "gap_check"]


class Recipe:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.score = score_stage(config)
        self.encoding = [ENCODE] if config.encoder else []
        """What a prompt goes through once, before anything else."""
        self.has_engine = config.run.replay is None
        self._generate, self._gap = self._attached([GENERATE if self.has_engine else REPLAY, GAP_CHECK])
        self.judging = self._attached([REWARD_MODEL] if config.reward_model else [])
        """What scoring waits for, once a response has ended."""
        reference = self._attached([_REFERENCE] if Role.REFERENCE in config.models else [])
        self.early = reference if config.trains_every_draw else []
        """What can start on a step's batch while it is still being generated."""
        self.preparation = ([] if self.early else reference) + self._attached(_preparation(config))
        """What the updates read, in the order of computing it."""
        self.updates = self._attached(_updates(config, [*self.early, *self.preparation]))
        self._training = [self._generate, *self.judging, *self.early, *self.preparation, *self.updates]
        self.on_workers = {stage.name: stage for stage in (*self.encoding, *self._training, self._gap)}
        sized = [self.score.name, *(stage.name for stage in self._training if stage.phase == Phase.FORWARD)]
        for name in config.cluster.claim_prompts.keys() - sized:
            raise InputError(
                f"cluster.claim_prompts.{name}: in this run, a size can be set for {', '.join(sized)}"
            )

    def consumers(self, purpose: Purpose | None = None) -> list[Consumer]:
        """Who gets the samples that are generated for this purpose; by default, for any."""
        stages: dict[Purpose | None, Sequence[Stage[Any]]] = {
            None: [*self.on_workers.values(), self.score],
            "train": [*self.encoding, *self._training, self.score],
            "eval": [*self.encoding, self._generate, *self.judging, self.score],
            "gap_check": [*self.encoding, self._generate, self._gap],
        }
        found = [consumer for stage in stages[purpose] for consumer in stage.consumers]
        return found if purpose == "gap_check" else [*found, REVIEW]

    def rows(self, groups: Sequence[int]) -> list[int]:
        """The ids of these groups' samples. A group below 0 is not for training, and has one sample."""
        size = self._config.algorithm.samples_per_prompt
        return [row for g in groups for row in (range(g * size, (g + 1) * size) if g >= 0 else [g])]

    def _attached(self, stages: Sequence[Stage[Kit]]) -> list[Stage[Kit]]:
        """Whichever runs a model on a prompt also reads what the encoding wrote."""
        extra = ATTACHED if self.encoding else ()
        return [replace(s, reads=(*s.reads, *extra)) if Column.PROMPT in s.reads else s for s in stages]


def _preparation(config: Config) -> list[Stage[Kit]]:
    algorithm, critic = config.algorithm, Role.CRITIC in config.models
    values, advantages = [_VALUES] if critic else [], advantages_stage(config)
    if has_kl_in_reward(algorithm):
        return [*values, _old_logprobs(), advantages]
    if not config.updates_once and algorithm.loss != "dpo":
        return [*values, advantages, _old_logprobs(Column.LOSS_MASK, Column.ADVANTAGES)]
    return [*values, advantages]


def _old_logprobs(*reads: str) -> Stage[Kit]:
    return Stage(
        "old_logprobs",
        passes.old_logprobs,
        reads=(*_TOKENS, *_SAMPLING, *reads),
        writes=(Column.OLD_LOGPROBS,),
        phase=Phase.FORWARD,
    )


def _updates(config: Config, before: Sequence[Stage[Kit]]) -> list[Stage[Kit]]:
    written = {column for stage in before for column in stage.writes}
    logprobs = [column for column in (Column.OLD_LOGPROBS, Column.REF_LOGPROBS) if column in written]
    reads, epochs = (*_TOKENS, Column.LOSS_MASK, TRAINING_REWARD), config.algorithm.epochs
    actor = Stage(
        "update",
        passes.update_actor,
        reads=(*reads, *_SAMPLING, Column.ADVANTAGES, *logprobs),
        phase=Phase.TRAIN,
        split="groups" if config.algorithm.loss == "dpo" else "samples",
        epochs=epochs,
    )
    critic = Stage(
        "critic_update",
        passes.update_critic,
        reads=(*reads, Column.OLD_VALUES, Column.RETURNS),
        role=Role.CRITIC,
        phase=Phase.TRAIN,
        epochs=epochs,
    )
    return [critic, actor] if Role.CRITIC in config.models else [actor]
