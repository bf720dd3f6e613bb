"""All stages of a run: the source's, the scorer's and the algorithm's, in the order in which they run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from rl_core import InputError
from rl_core.dock import Consumer
from rl_core.records import Column
from rl_launch.config import Config
from rl_launch.stages.generate import ENCODE, GENERATE, MEDIA_COLUMNS
from rl_launch.stages.logprob_gap import GAP_CHECK
from rl_launch.stages.replay import REPLAY
from rl_launch.stages.reward_model import REWARD_MODEL
from rl_launch.stages.score import score_stage
from rl_launch.stages.stage import TOKEN_COLUMNS, Phase, Stage, StageContext

RESULTS = Consumer("review", (Column.VERDICT,))
"""The driver, which reads each scored sample's `SampleResult`."""

Purpose = Literal["train", "eval", "gap_check"]


class StagePlan:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.algorithm = config.algorithm.build(config)
        self.has_engine = config.run.replay is None
        self.encoding = [ENCODE] if config.encoder else []
        """What a prompt goes through once, before anything else."""
        self._generate, self._gap = self._with_media([GENERATE if self.has_engine else REPLAY, GAP_CHECK])
        self.reward_models = self._with_media([REWARD_MODEL] if config.reward_model else [])
        """What scoring waits for, once a response has ended."""
        self.score = score_stage(config)

        own = self.algorithm.stages()
        overlapped = [stage for stage in own if config.trains_every_draw and _can_overlap(stage)]
        rest = [stage for stage in own if stage not in overlapped]
        self.overlapped = self._with_media(overlapped)
        """The algorithm's stages that start on a batch while it is still being generated."""
        self.preparation = self._with_media([stage for stage in rest if stage.phase != Phase.TRAIN])
        self.updates = self._with_media([stage for stage in rest if stage.phase == Phase.TRAIN])

        self._training = [
            self._generate,
            *self.reward_models,
            *self.overlapped,
            *self.preparation,
            *self.updates,
        ]
        self.on_workers = {stage.name: stage for stage in (*self.encoding, *self._training, self._gap)}
        self._check_inputs()
        sized = [self.score.name, *(stage.name for stage in self._training if stage.phase == Phase.FORWARD)]
        for name in config.cluster.claim_prompts.keys() - sized:
            raise InputError(
                f"cluster.claim_prompts.{name}: in this run, a size can be set for {', '.join(sized)}"
            )

    def consumers(self, purpose: Purpose | None = None) -> list[Consumer]:
        """The dock's consumers of the samples that are generated for this purpose; by default, for any."""
        stages: dict[Purpose | None, Sequence[Stage[Any]]] = {
            None: [*self.on_workers.values(), self.score],
            "train": [*self.encoding, *self._training, self.score],
            "eval": [*self.encoding, self._generate, *self.reward_models, self.score],
            "gap_check": [*self.encoding, self._generate, self._gap],
        }
        found = [consumer for stage in stages[purpose] for consumer in stage.consumers]
        return found if purpose == "gap_check" else [*found, RESULTS]

    def rows(self, groups: Sequence[int]) -> list[int]:
        """The ids of these groups' samples. A group below 0 is not for training, and has one sample."""
        size = self._config.algorithm.samples_per_prompt
        return [row for g in groups for row in (range(g * size, (g + 1) * size) if g >= 0 else [g])]

    def _with_media(self, stages: Sequence[Stage[StageContext]]) -> list[Stage[StageContext]]:
        """A stage that runs a model on a prompt also reads the prompt's encoded media."""
        extra = MEDIA_COLUMNS if self.encoding else ()
        return [replace(s, reads=(*s.reads, *extra)) if Column.PROMPT in s.reads else s for s in stages]

    def _check_inputs(self) -> None:
        """A stage that reads a column which nothing writes would wait for it until the time-out."""
        written = {Column.PROMPT, Column.SOURCE, Column.SEED, *MEDIA_COLUMNS, *self.score.writes}
        for stage in self._training:
            about = f"algorithm.name: the stage {stage.name} of {self._config.algorithm.name}"
            if missing := [column for column in stage.reads if column not in written]:
                raise InputError(f"{about} reads {', '.join(missing)}, which no stage before it writes")
            if stage.role not in (*self._config.models, GENERATE.role):
                raise InputError(f"{about} runs on the {stage.role}, which is not among its config's roles")
            written.update(stage.writes)


def _can_overlap(stage: Stage[StageContext]) -> bool:
    """A frozen model's pass over the tokens depends on neither the rewards nor an update."""
    return stage.phase == Phase.FORWARD and not stage.role.trains and set(stage.reads) <= set(TOKEN_COLUMNS)
