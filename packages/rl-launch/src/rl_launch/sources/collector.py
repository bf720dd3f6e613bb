"""Taking prompts through generation and scoring, for training and for evaluation."""

import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from rl_core.data import Prompt
from rl_core.records import Batch, Column, Ragged
from rl_core.seeds import derive_seed
from rl_launch.config import Config, Role
from rl_launch.results import FailureCount, SampleResult, TrainingBatch
from rl_launch.run.thumbnails import Thumbnails
from rl_launch.sources.groups import add_groups
from rl_launch.stages.generate import GENERATE
from rl_launch.stages.logprob_gap import GAP_CHECK
from rl_launch.stages.plan import RESULTS, Purpose
from rl_launch.stages.stage import GenerationLimits, Job
from rl_launch.workers.jobs import WorkerReport
from rl_launch.workers.pool import WorkerPool

_GAP_SAMPLES = _GAP_TOKENS = 4


class SampleCollector:
    def __init__(self, config: Config, workers: WorkerPool, thumbnails: Thumbnails | None = None) -> None:
        self._config, self._workers, self._stages = config, workers, workers.stages
        self._thumbnails = thumbnails
        self.scoring_seconds = 0.0
        """The wait for rewards after generation had ended, added up."""

    def add(self, prompts: Mapping[int, Prompt], purpose: Purpose) -> None:
        """Put these groups' rows in the dock, and start to encode their media."""
        samples = self._config.algorithm.samples_per_prompt
        sizes = {group: samples if group >= 0 else 1 for group in prompts}
        seeds = [derive_seed(self._config.run.seed, g, n) for g, size in sizes.items() for n in range(size)]
        sources = Ragged.from_json(_source(prompt, purpose) for prompt in prompts.values())
        shared = [
            {Column.PROMPT: torch.tensor(prompt.ids), Column.SOURCE: source, **prompt.cells}
            for prompt, source in zip(prompts.values(), sources, strict=True)
        ]
        seeded: dict[str, Ragged] = {Column.SEED: Ragged.from_scalars(torch.tensor(seeds))}
        add_groups(self._workers, sizes, shared, seeded, purpose)
        if self._thumbnails and purpose in ("train", "eval"):
            previews = (preview for prompt in prompts.values() for preview in prompt.previews)
            self._thumbnails.keep(previews, (purpose, self._workers.jobs.step))

    def collect(self, groups: Sequence[int], limits: GenerationLimits) -> dict[int, list[SampleResult]]:
        """Run one pass of generation, and return the groups that it finished, scored."""
        workers = self._workers
        # A paused episode lives on in its worker, so its group must come back to the same one.
        stays = self._config.agent and self._config.rollout.max_splits > 1 and groups[0] >= 0
        generation = workers.start(
            Job(GENERATE.name, groups, limits=limits, affinity_keys=groups if stays else ())
        )
        if limits.may_pause:  # only afterwards is it known which groups have finished
            paused = workers.wait(generation).paused_groups
            groups = [group for group in groups if group not in paused]
        return self.score(groups, generation, greedy=limits.greedy) if groups else {}

    def score(
        self, groups: Sequence[int], generation: Future[WorkerReport] | None = None, *, greedy: bool = False
    ) -> dict[int, list[SampleResult]]:
        """The scored samples of groups that have been generated, or that `generation` will finish."""
        workers, stages = self._workers, self._stages
        for stage in stages.reward_models if greedy else (*stages.reward_models, *stages.overlapped):
            workers.start(Job(stage.name, groups))
        if generation:
            workers.wait(generation)
        start = time.perf_counter()
        samples = self._read_results(groups)
        self.scoring_seconds += time.perf_counter() - start
        return samples

    def complete(
        self, prompts: Mapping[int, Prompt], limits: GenerationLimits
    ) -> dict[int, list[SampleResult]]:
        """The scored samples of held-out prompts."""
        self.add(prompts, "eval")
        scored = self.collect(list(prompts), limits)
        self._workers.wait_all()
        return scored

    def evaluate(self, batches: Iterable[Mapping[int, Prompt]]) -> list[SampleResult]:
        """Each held-out prompt's greedy response, with the prompt's place as its group."""
        samples = [
            replace(sample, group=-1 - group)
            for prompts in batches
            for group, (sample,) in self.complete(prompts, GenerationLimits(greedy=True)).items()
        ]
        failures = FailureCount()
        failures.add(samples)
        failures.check(self._config.scoring.max_failure_share)
        return samples

    def sample_held_out(self, prompts: Mapping[int, Prompt], step: int) -> TrainingBatch:
        """Sample one response to each prompt, for the algorithm's held-out stages."""
        self.add(prompts, "held_out")
        self._workers.start(Job(GENERATE.name, list(prompts), limits=GenerationLimits(whole_vocabulary=True)))
        results = self._read_results(list(prompts)) if self._stages.logs_held_out else {}
        return TrainingBatch(step, list(prompts), [replace(s, group=-1 - g) for g, (s,) in results.items()])

    def check_gap(self, prompt: Prompt, step: int) -> None:
        """Start to measure the log-prob gap of every rollout replica, on samples that nothing trains."""
        groups = list(range(-max(_GAP_SAMPLES, self._config.cluster.workers_of(Role.ROLLOUT)), 0))
        self.add(dict.fromkeys(groups, prompt), "gap_check")
        limit = min(_GAP_TOKENS, self._config.rollout.max_new_tokens)
        self._workers.start(
            Job(self._stages.gap_generate.name, groups, limits=GenerationLimits(max_new_tokens=limit))
        )
        self._workers.start(Job(GAP_CHECK.name, groups, step))

    def _read_results(self, groups: Sequence[int]) -> dict[int, list[SampleResult]]:
        dock, timeout = self._workers.dock, self._config.cluster.timeout_seconds
        claim = dock.claim(RESULTS.name, "the driver", among=self._stages.rows(groups), timeout=timeout)
        assert claim is not None, "only the driver reads them"
        samples: dict[int, list[SampleResult]] = {group: [] for group in groups}
        for group, fields in zip(claim.groups, dock.read(claim)[Column.VERDICT].to_json(), strict=True):
            samples[group].append(replace(SampleResult(**fields), group=group, sample=len(samples[group])))
        dock.write(claim, Batch(claim.ids, claim.groups))
        return samples


def _source(prompt: Prompt, split: str) -> dict[str, Any]:
    source = {k: v for k, v in vars(prompt).items() if k not in ("ids", "unfit", "cells", "previews")}
    if not source["variables"]:
        del source["variables"]
    names = [preview.name for preview in prompt.previews]
    return source | {"split": split} | ({"media": names} if names else {})
