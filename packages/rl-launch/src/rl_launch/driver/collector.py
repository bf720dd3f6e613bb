"""From prompts to scored samples, by way of the dock."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from rl_core.data import Prompt
from rl_core.records import Batch, Column, Ragged
from rl_core.seeds import derive_seed
from rl_launch.config import Config, Role
from rl_launch.driver.unscored import FailureTally
from rl_launch.run.thumbnails import Thumbnails
from rl_launch.stages.encode import home
from rl_launch.stages.generate import GENERATE
from rl_launch.stages.recipe import GAP_CHECK, REVIEW, Purpose
from rl_launch.stages.stage import Goal, Job
from rl_launch.workers.crew import Crew

Sample = dict[str, Any]
"""A line of `samples/*.jsonl`."""

_GAP_SAMPLES = _GAP_TOKENS = 4


class Collector:
    def __init__(self, config: Config, crew: Crew, thumbnails: Thumbnails | None = None) -> None:
        self._config, self._crew, self._recipe = config, crew, crew.recipe
        self._thumbnails = thumbnails
        self.scoring_seconds = 0.0
        """The wait for rewards after generation had ended, added up."""

    def add(self, prompts: Mapping[int, Prompt], purpose: Purpose) -> None:
        """Put the samples-to-be of these groups in the dock, and start to encode their media."""
        members = [self._recipe.rows([group]) for group in prompts]
        places = [place for place, rows in enumerate(members) for _ in rows]
        seeds = [
            derive_seed(self._config.run.seed, g, n)
            for g, rows in zip(prompts, members, strict=True)
            for n in range(len(rows))
        ]
        shared: dict[str, Ragged] = {
            Column.PROMPT: Ragged.from_lists([prompt.ids for prompt in prompts.values()], torch.int64),
            Column.SOURCE: Ragged.from_json(_source(prompt, purpose) for prompt in prompts.values()),
        }
        for name in next(iter(prompts.values())).cells:
            shared[name] = Ragged.from_rows(prompt.cells[name] for prompt in prompts.values())
        columns = {name: column.take(places) for name, column in shared.items()}
        columns[Column.SEED] = Ragged.from_scalars(torch.tensor(seeds))
        groups = list(prompts)
        batch = Batch(self._recipe.rows(groups), [groups[i] for i in places], columns, frozenset(shared))
        self._crew.dock.add(batch, [c.name for c in self._recipe.consumers(purpose)])
        for stage in self._recipe.encoding:
            self._crew.start(Job(stage.name, groups, homes=[home(prompt) for prompt in prompts.values()]))
        if self._thumbnails and purpose != "gap_check":
            previews = (preview for prompt in prompts.values() for preview in prompt.previews)
            self._thumbnails.keep(previews, (purpose, self._crew.clock.step))

    def collect(self, groups: Sequence[int], goal: Goal) -> dict[int, list[Sample]]:
        """Run one pass of generation, and return the groups that it made whole, scored."""
        crew, recipe = self._crew, self._recipe
        generation = crew.start(Job(GENERATE.name, groups, goal=goal))
        if goal.tokens or goal.share < 1:  # only afterwards is it known which groups are whole
            paused = crew.wait(generation).paused_groups
            groups = [group for group in groups if group not in paused]
        if not groups:
            return {}
        for stage in recipe.judging if goal.greedy else (*recipe.judging, *recipe.early):
            crew.start(Job(stage.name, groups))
        crew.wait(generation)
        start = time.perf_counter()
        samples = self._review(groups)
        self.scoring_seconds += time.perf_counter() - start
        return samples

    def complete(self, prompts: Mapping[int, Prompt], goal: Goal) -> dict[int, list[Sample]]:
        """The scored samples of held-out prompts."""
        self.add(prompts, "eval")
        scored = self.collect(list(prompts), goal)
        self._crew.finish()
        return scored

    def evaluate(self, batches: Iterable[Mapping[int, Prompt]]) -> list[Sample]:
        """Each held-out prompt's greedy response, with the prompt's place as its group."""
        samples = [
            {**sample, "group": -1 - group}
            for prompts in batches
            for group, (sample,) in self.complete(prompts, Goal(greedy=True)).items()
        ]
        failures = FailureTally()
        failures.add(samples)
        failures.check(self._config.scoring.max_failure_share)
        return samples

    def check_gap(self, prompt: Prompt, step: int) -> None:
        """Start to measure the log-prob gap of every rollout replica, on samples that nothing trains."""
        groups = list(range(-max(_GAP_SAMPLES, self._config.cluster.workers_of(Role.ROLLOUT)), 0))
        self.add(dict.fromkeys(groups, prompt), "gap_check")
        limit = min(_GAP_TOKENS, self._config.rollout.max_new_tokens)
        self._crew.start(Job(GENERATE.name, groups, goal=Goal(limit=limit)))
        self._crew.start(Job(GAP_CHECK.name, groups, step))

    def discard(self, groups: Sequence[int]) -> None:
        self._crew.dock.drop(self._recipe.rows(groups))

    def _review(self, groups: Sequence[int]) -> dict[int, list[Sample]]:
        dock, timeout = self._crew.dock, self._config.cluster.timeout_seconds
        claim = dock.claim(REVIEW.name, "the driver", among=self._recipe.rows(groups), timeout=timeout)
        assert claim is not None, "no one else reviews"
        samples: dict[int, list[Sample]] = {group: [] for group in groups}
        for group, verdict in zip(claim.groups, dock.read(claim)[Column.VERDICT].to_json(), strict=True):
            samples[group].append({"group": group, "sample": len(samples[group]), **verdict})
        dock.write(claim, Batch(claim.ids, claim.groups))
        return samples


def _source(prompt: Prompt, split: str) -> dict[str, Any]:
    source = {k: v for k, v in vars(prompt).items() if k not in ("ids", "unfit", "cells", "previews")}
    names = [preview.name for preview in prompt.previews]
    return source | {"split": split} | ({"media": names} if names else {})
