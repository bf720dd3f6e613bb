"""Scoring: the rules, the reward model's score and the length penalty, summed into each sample's reward."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import torch

from rl_core.algorithms import overlong_penalty
from rl_core.records import NOT_SAMPLED, Batch, Column, Finish, Ragged
from rl_core.rewards import Attempt, ScoringPool, Verdict
from rl_core.rewards.extraction import TagDecoder, with_opening_tag
from rl_core.rewards.records import TrainerState
from rl_launch.config import Config
from rl_launch.config.schema import OVERLONG_LABEL
from rl_launch.results import EpisodeResult, SampleResult, loss_mask_spans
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
    reads = [Column.SOURCE, Column.SEED, Column.RESPONSE, Column.FINISH, Column.VERSIONS]
    reads += [Column.SCORE] if config.reward_model else []
    reads += [Column.EPISODE, Column.ROWS] if config.agent else []
    return Stage("score", score, tuple(reads), writes=(Column.REWARD, Column.VERDICT), split="groups")


@dataclass(frozen=True)
class _Sample:
    source: Mapping[str, Any]
    ids: list[int]
    versions: list[int]
    """Of the model's own tokens. An episode that failed at its start has none."""
    episode: EpisodeResult | None
    spans: list[dict[str, Any]]
    """Of an episode, for its sample record."""

    @property
    def last_turn(self) -> list[int]:
        return self.ids[len(self.ids) - self.episode.last_turn_tokens :] if self.episode else self.ids

    @property
    def has_failed(self) -> bool:
        return self.episode is not None and self.episode.failure is not None


@dataclass(frozen=True)
class PendingScores:
    """A batch whose rewards are being computed."""

    batch: Batch
    samples: list[_Sample]
    responses: list[str]
    asked: list[int]
    """The samples that went to the scoring pool, in the order of `verdicts`."""
    verdicts: Future[list[list[Verdict]]]


def score(context: ScoringContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    pending = start_scoring(context, batch)
    with in_engine():
        pending.verdicts.result()
    yield finish_scoring(context.config, pending)


def start_scoring(context: ScoringContext, batch: Batch) -> PendingScores:
    """Hand the batch to the scoring pool, without waiting for it."""
    samples = _samples(batch, context.tokenizer)
    # Users' functions get the text that verl and TRL would give them.
    texts = context.tokenizer.batch_decode([sample.last_turn for sample in samples], skip_special_tokens=True)
    tagged = [context.tags.decode(s.last_turn) or text for s, text in zip(samples, texts, strict=True)]
    attempts = {
        index: _attempt(context, batch, index, sample, texts[index], tagged[index])
        for index, sample in enumerate(samples)
        if context.pool and not sample.has_failed
    }
    groups = [own for members in batch.members().values() if (own := [i for i in members if i in attempts])]
    if context.pool is None:
        verdicts: Future[list[list[Verdict]]] = Future()
        verdicts.set_result([])
    else:
        verdicts = context.pool.submit([[attempts[index] for index in group] for group in groups])
    return PendingScores(batch, samples, tagged, list(chain(*groups)), verdicts)


def finish_scoring(config: Config, pending: PendingScores) -> StageOutput:
    batch, results = pending.batch, []
    verdicts = dict(zip(pending.asked, chain(*pending.verdicts.result()), strict=True))
    for index, sample in enumerate(pending.samples):
        source, episode = sample.source, sample.episode
        if sample.has_failed:
            verdict = _failed_episode(config, sample)
        else:
            verdict = verdicts.get(index, Verdict(None))
            if (
                config.agent
                and (label := config.agent.reward_label)
                and episode
                and episode.reward is not None
            ):
                verdict = _plus(_or_zero(config, verdict), label, episode.reward, 1.0)
            if model := config.reward_model:
                value = batch[Column.SCORE][index].item()
                verdict = _plus(_or_zero(config, verdict), model.label, value, model.weight)
        if (overlong := config.algorithm.overlong) and source["split"] == "train":
            spent = episode.spent_tokens if episode else len(sample.ids)
            penalty = overlong_penalty(spent, config.rollout.max_new_tokens, config.overlong_tokens)
            verdict = _plus(verdict, OVERLONG_LABEL, penalty, overlong.penalty)
        finish = Finish(int(batch[Column.FINISH][index])).name.lower()
        results.append(
            SampleResult(
                prompt=source["text"],
                response=pending.responses[index],
                finish_reason=episode.finish_reason if episode else finish,
                reward=verdict.reward,
                rewards=verdict.parts,
                extras={k: redact(v) if isinstance(v, str) else v for k, v in verdict.notes.items()},
                answer=source["answer"],
                data_source=source["data_source"],
                tokens=len(sample.versions),
                version=sample.versions[0] if sample.versions else NOT_SAMPLED,
                media=source.get("media", ()),
                failure=verdict.failure,
                message=redact(verdict.message or ""),  # a reward's error may quote its key
                failed=verdict.failed,
                messages=episode.messages if episode else None,
                episode=episode.counts if episode else None,
                spans=sample.spans,
            )
        )
    rewards = torch.tensor([math.nan if r.reward is None else r.reward for r in results], dtype=torch.float64)
    records = [result.as_json() for result in results]
    return StageOutput.of(
        batch, {Column.REWARD: Ragged.from_scalars(rewards), Column.VERDICT: Ragged.from_json(records)}
    )


def _samples(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> list[_Sample]:
    episodes = batch[Column.EPISODE].to_json() if Column.EPISODE in batch else [None] * len(batch)
    columns = (
        batch[Column.SOURCE].to_json(),
        batch[Column.RESPONSE].to_lists(),
        batch[Column.VERSIONS],
        episodes,
    )
    return [
        _Sample(
            source,
            ids,
            versions[versions != NOT_SAMPLED].tolist(),
            episode and EpisodeResult(**episode),
            _episode_spans(batch, index, tokenizer) if episode else [],
        )
        for index, (source, ids, versions, episode) in enumerate(zip(*columns, strict=True))
    ]


def _episode_spans(batch: Batch, index: int, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    # A row is a fork if it keeps less than all of the row before it.
    forks = {
        start
        for (earlier_start, earlier_kept, _), (start, kept, _) in pairwise(batch[Column.ROWS][index].tolist())
        if kept < earlier_kept + start - earlier_start
    }
    sampled = (batch[Column.VERSIONS][index] != NOT_SAMPLED).tolist()
    return loss_mask_spans(batch[Column.RESPONSE][index].tolist(), sampled, tokenizer.decode, forks)


def _attempt(
    context: ScoringContext, batch: Batch, index: int, sample: _Sample, text: str, tagged: str
) -> Attempt:
    source = sample.source
    attempt = Attempt(
        source["prompt"],
        text,
        sample.ids,
        source["answer"],
        source["fields"],
        source["data_source"],
        seed=int(batch[Column.SEED][index]),
        # By the weights, since the step at which a scorer comes to a sample depends on timing.
        trainer_state=TrainerState(max(sample.versions, default=0), context.config.run.steps),
        tagged_response=with_opening_tag(source["text"], tagged),
    )
    if (episode := sample.episode) is None:
        return attempt
    sampled = batch[Column.VERSIONS][index] != NOT_SAMPLED
    ids = batch[Column.RESPONSE][index][sampled.cumsum(0) > 0].tolist()  # from the model's first token on
    return replace(
        attempt,
        response_ids=ids,
        messages=episode.messages,
        prompt_messages=episode.prompt_messages,
        transcript=str(context.tokenizer.decode(ids, skip_special_tokens=True)),
        environment=episode.environment,
        tool_rewards=episode.tool_rewards,
    )


def _or_zero(config: Config, verdict: Verdict) -> Verdict:
    """Where none of `rewards` applies, the episode's own reward or a reward model's still counts."""
    applied = verdict.failed or any(reward.label in verdict.parts for reward in config.rewards)
    if verdict.reward is None and not applied:
        return replace(verdict, reward=0.0, failure=None, message="")
    return verdict


def _failed_episode(config: Config, sample: _Sample) -> Verdict:
    """A failure of the environment or the program is not a wrong answer, and no reward is asked about it."""
    assert config.agent and sample.episode
    label, value = config.agent.reward_label or "agent", config.agent.on_failure
    failed = (label, *(r.label for r in config.rewards if r.applies_to(sample.source["data_source"])))
    return Verdict(
        value, {} if value is None else {label: value}, "error", str(sample.episode.failure), failed
    )


def _plus(verdict: Verdict, label: str, value: float, weight: float) -> Verdict:
    if not math.isfinite(value):
        failed = (*verdict.failed, label)
        if verdict.reward is None:  # it failed before, perhaps by a time-out, which must stay one
            return replace(verdict, failed=failed)
        message = f"the reward {label} is {value}"
        return replace(verdict, reward=None, failure="error", message=message, failed=failed)
    reward = None if verdict.reward is None else verdict.reward + weight * value
    return replace(verdict, reward=reward, parts={**verdict.parts, label: value})
