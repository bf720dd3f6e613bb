"""Scoring: the rules, the reward model's score and the length penalty, summed into each sample's reward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from rl_core.algorithms import overlong_penalty
from rl_core.records import Batch, Column, Finish, Ragged
from rl_core.rewards import Attempt, ScoringPool, Verdict
from rl_core.rewards.extraction import TagDecoder, with_opening_tag
from rl_core.rewards.records import TrainerState
from rl_launch.config import Config
from rl_launch.config.schema import OVERLONG_LABEL
from rl_launch.results import SampleResult
from rl_launch.safe_text import redact
from rl_launch.stages.stage import Job, Stage, StageOutput
from rl_launch.timeline import in_engine

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class ScoringContext:
    """What a scoring worker gives the score stage."""

    config: Config
    tokenizer: PreTrainedTokenizerBase
    pool: ScoringPool | None  # None without `rewards`

    @cached_property
    def tags(self) -> TagDecoder:
        return TagDecoder(self.tokenizer, [reward.pattern or "" for reward in self.config.rewards])


def score_stage(config: Config) -> Stage[ScoringContext]:
    reads = (Column.SOURCE, Column.SEED, Column.RESPONSE, Column.FINISH, Column.VERSIONS)
    return Stage(
        "score",
        score,
        reads=(*reads, Column.SCORE) if config.reward_model else reads,
        writes=(Column.REWARD, Column.VERDICT),
        split="groups",
    )


def score(context: ScoringContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    sources, responses = batch[Column.SOURCE].to_json(), batch[Column.RESPONSE].to_lists()
    seeds, versions = batch[Column.SEED].to_lists(), batch[Column.VERSIONS].to_lists()
    # Users' functions get the text that verl and TRL would give them.
    texts = context.tokenizer.batch_decode(responses, skip_special_tokens=True)
    tagged = [context.tags.decode(ids) or text for ids, text in zip(responses, texts, strict=True)]
    attempts = [
        Attempt(
            source["prompt"],
            texts[index],
            responses[index],
            source["answer"],
            source["fields"],
            source["data_source"],
            seed=seeds[index][0],
            # By the weights, since the step at which a scorer comes to a sample depends on timing.
            trainer_state=TrainerState(versions[index][-1], context.config.run.steps),
            tagged_response=with_opening_tag(source["text"], tagged[index]),
        )
        for index, source in enumerate(sources)
    ]
    results = []
    for index, verdict in enumerate(_rule_verdicts(context, batch, attempts)):
        config, source, tokens = context.config, sources[index], len(responses[index])
        if model := config.reward_model:
            verdict = _plus(verdict, model.label, batch[Column.SCORE][index].item(), model.weight)
        if (overlong := config.algorithm.overlong) and source["split"] == "train":
            penalty = overlong_penalty(tokens, config.rollout.max_new_tokens, config.overlong_tokens)
            verdict = _plus(verdict, OVERLONG_LABEL, penalty, overlong.penalty)
        results.append(
            SampleResult(
                prompt=source["text"],
                response=tagged[index],
                finish_reason=Finish(int(batch[Column.FINISH][index])).name.lower(),
                reward=verdict.reward,
                rewards=verdict.parts,
                answer=source["answer"],
                data_source=source["data_source"],
                tokens=tokens,
                version=versions[index][0],
                media=source.get("media", ()),
                failure=verdict.failure,
                message=redact(verdict.message or ""),  # a reward's error may quote its key
                failed=verdict.failed,
            )
        )
    rewards = torch.tensor([math.nan if r.reward is None else r.reward for r in results], dtype=torch.float64)
    records = [result.as_json() for result in results]
    yield StageOutput.of(
        batch, {Column.REWARD: Ragged.from_scalars(rewards), Column.VERDICT: Ragged.from_json(records)}
    )


def _rule_verdicts(context: ScoringContext, batch: Batch, attempts: list[Attempt]) -> list[Verdict]:
    if (pool := context.pool) is None:
        return [Verdict(0.0 if context.config.has_rewards else None)] * len(batch)
    groups = list(batch.members().values())
    with in_engine():
        verdicts = pool.score([[attempts[index] for index in indices] for indices in groups])
    by_index = {
        p: v
        for indices, found in zip(groups, verdicts, strict=True)
        for p, v in zip(indices, found, strict=True)
    }
    return [by_index[index] for index in range(len(batch))]


def _plus(verdict: Verdict, label: str, value: float, weight: float) -> Verdict:
    if not math.isfinite(value):
        failed = (*verdict.failed, label)
        if verdict.reward is None:  # it failed before, perhaps by a time-out, which must stay one
            return replace(verdict, failed=failed)
        return Verdict(None, verdict.parts, "error", f"the reward {label} is {value}", failed)
    reward = None if verdict.reward is None else verdict.reward + weight * value
    return replace(verdict, reward=reward, parts={**verdict.parts, label: value})
