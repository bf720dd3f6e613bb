"""All stages of a run: the source's, the scorer's and the algorithm's, in the order in which they run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from rl_core import InputError
from rl_core.dock import Consumer
from rl_core.records import Column
from rl_launch.config import Config, Role
from rl_launch.stages.generate import ENCODE, EPISODE_COLUMNS, GENERATE, GENERATE_EPISODES, MEDIA_COLUMNS
from rl_launch.stages.logprob_gap import GAP_CHECK
from rl_launch.stages.replay import REPLAY
from rl_launch.stages.reward_model import REWARD_MODEL
from rl_launch.stages.routes import with_route_columns
from rl_launch.stages.score import score_stage
from rl_launch.stages.stage import TOKEN_COLUMNS, Phase, Stage, StageContext

RESULTS = Consumer("review", (Column.VERDICT,))
"""The driver, which reads each scored sample's `SampleResult`."""

GENERATED = Consumer("generated", (Column.FINISH,))
"""The driver of an asynchronous run, which takes groups as their responses end."""

Purpose = Literal["train", "eval", "held_out", "gap_check"]
"""`eval` is generated and scored. `held_out` goes through the algorithm's `held_out_stages`."""


class StagePlan:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.algorithm = config.algorithm.build(config)
        self.has_engine = config.has_engine
        self.encoding = [ENCODE] if config.encoder else []
        """What a prompt goes through once, before anything else."""
        generate = REPLAY if config.run.replay else GENERATE
        self._generate, self._gap = self._with_routes(self._with_media([generate, GAP_CHECK]))
        self.gap_generate = self._generate
        """What generates the samples of a gap check, which are single turns in any run."""
        if config.agent:
            self.gap_generate = replace(self._generate, name="gap_generate")
            media = (Column.MEDIA, Column.EMBEDS) if self.encoding else ()
            episodes = replace(GENERATE_EPISODES, reads=(*GENERATE_EPISODES.reads, *media))
            self._generate = with_route_columns(episodes)
        judge = (
            replace(REWARD_MODEL, reads=(*TOKEN_COLUMNS, Column.EPISODE)) if config.agent else REWARD_MODEL
        )
        self.reward_models = self._with_media([judge] if config.reward_model else [])
        """What scoring waits for, once a response has ended."""
        self.score = score_stage(config)

        own, generates = self.algorithm.stages(), config.algorithm.generates
        overlapped = [s for s in own if generates and config.trains_every_draw and _can_overlap(s)]
        rest = [stage for stage in own if stage not in overlapped]
        self.overlapped = self._with_inputs(overlapped)
        """The algorithm's stages that start on a batch while it is still being generated."""
        self.preparation = self._with_inputs([stage for stage in rest if stage.phase != Phase.TRAIN])
        self.updates = self._with_inputs([stage for stage in rest if stage.phase == Phase.TRAIN])
        self.held_out = self._with_inputs(self.algorithm.held_out_stages())

        sampling = [self._generate, *self.reward_models] if Role.ROLLOUT in config.roles else []
        self.training = [*(sampling if generates else ()), *self.overlapped, *self.preparation, *self.updates]
        """What a training step's samples go through on the workers, once their media are encoded."""
        self._held_out = [self._generate, *self.held_out] if generates else self.held_out
        self.logs_held_out = generates and not config.has_rewards
        """Without rewards there are no greedy responses, so an evaluation logs its sampled ones."""
        gap_check = [self.gap_generate, self._gap] if generates else []
        everything = (*self.encoding, *sampling, *self.training, *self.held_out, *gap_check)
        self.on_workers = {stage.name: stage for stage in everything}
        self._check_inputs(self.training, self.score.writes if generates else ())
        self._check_inputs(self._held_out)
        sized = [self.score.name] if sampling else []
        sized += [s.name for s in self.on_workers.values() if s.phase == Phase.FORWARD and s is not self._gap]
        for name in config.cluster.claim_prompts.keys() - sized:
            raise InputError(
                f"cluster.claim_prompts.{name}: in this run, a size can be set for {', '.join(sized)}"
            )

    def consumers(self, purpose: Purpose | None = None) -> list[Consumer]:
        """The dock's consumers of the samples that are added for this purpose; by default, for any."""
        scoring = [self.score] if self._config.algorithm.generates else []
        stages: dict[Purpose | None, Sequence[Stage[Any]]] = {
            None: [*self.on_workers.values(), self.score],
            "train": [*self.encoding, *self.training, *scoring],
            "held_out": [*self.encoding, *self._held_out, *[self.score] * self.logs_held_out],
            "eval": [*self.encoding, self._generate, *self.reward_models, self.score],
            "gap_check": [*self.encoding, self.gap_generate, self._gap],
        }
        found = [consumer for stage in stages[purpose] for consumer in stage.consumers]
        found += [RESULTS] if self.score in stages[purpose] else []
        found += [GENERATED] if self._config.rollout.asynchronous and purpose in (None, "train") else []
        return found if purpose in ("eval", "gap_check") else [*found, *self.algorithm.driver_consumers]

    def rows(self, groups: Sequence[int]) -> list[int]:
        """The ids that these groups' samples may have. A smaller group uses the first of its ids.

        A group below 0 is not for training. If it is generated, it has one sample.
        """
        algorithm = self._config.algorithm
        sizes = (1 if group < 0 and algorithm.generates else algorithm.max_group_size for group in groups)
        return [row for g, size in zip(groups, sizes, strict=True) for row in range(g * size, (g + 1) * size)]

    def _with_media(self, stages: Sequence[Stage[StageContext]]) -> list[Stage[StageContext]]:
        """A stage that runs a model on a prompt also reads the prompt's encoded media."""
        extra = MEDIA_COLUMNS if self.encoding else ()
        return [replace(s, reads=(*s.reads, *extra)) if Column.PROMPT in s.reads else s for s in stages]

    def _with_inputs(self, stages: Sequence[Stage[StageContext]]) -> list[Stage[StageContext]]:
        """A stage that runs a model on episodes also reads how they divide into rows."""

        def widened(stage: Stage[StageContext]) -> Stage[StageContext]:
            return replace(stage, reads=tuple(dict.fromkeys((*stage.reads, *EPISODE_COLUMNS))))

        wide = [widened(s) if self._config.agent and Column.PROMPT in s.reads else s for s in stages]
        return self._with_routes(self._with_media(wide))

    def _with_routes(self, stages: Sequence[Stage[StageContext]]) -> list[Stage[StageContext]]:
        """Generation may write the routes of a mixture of experts, and the actor's passes read them."""
        return list(map(with_route_columns, stages) if self._config.algorithm.generates else stages)

    def _check_inputs(self, stages: Sequence[Stage[StageContext]], scored: Sequence[str] = ()) -> None:
        """A stage that reads a column which nothing writes would wait for it until the time-out."""
        generates = self._config.algorithm.generates
        given = (Column.SOURCE, Column.SEED) if generates else (Column.RESPONSE, Column.LOSS_MASK)
        written = {Column.PROMPT, *given, Column.MEDIA, *MEDIA_COLUMNS, *scored}
        for stage in stages:
            about = f"algorithm.name: the stage {stage.name} of {self._config.algorithm.name}"
            if missing := [column for column in stage.reads if column not in written]:
                raise InputError(f"{about} reads {', '.join(missing)}, which no stage before it writes")
            if stage.role not in (*self._config.models, GENERATE.role):
                raise InputError(f"{about} runs on the {stage.role}, which is not among its config's roles")
            written.update(stage.writes)


def _can_overlap(stage: Stage[StageContext]) -> bool:
    """A frozen model's pass over the tokens depends on neither the rewards nor an update."""
    return stage.phase == Phase.FORWARD and not stage.role.trains and set(stage.reads) <= set(TOKEN_COLUMNS)
