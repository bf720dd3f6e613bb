"""The generate stage of a run with an `agent`: each sample is an episode of several turns."""

from __future__ import annotations

import copy
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_core.agents.agent import Agent, Outcome
from rl_core.agents.chat_format import ChatFormat
from rl_core.agents.conversation import Conversation
from rl_core.agents.episode import Budget, Episode, Record
from rl_core.agents.media import GroupMedia, pack_attachments, unpack_attachments
from rl_core.agents.records import Message
from rl_core.agents.rows import episode_cells, episode_columns
from rl_core.agents.service import GenerationService, Pass, PassClock, advance
from rl_core.interfaces import Rollout
from rl_core.media import Encoder
from rl_core.records import Batch, Column, Finish, Ragged, Request, Sampling
from rl_core.stats import Stat, Stats
from rl_core.stop_strings import StopMatcher
from rl_launch.config import Config
from rl_launch.results import EpisodeResult
from rl_launch.stages.generate import draft_stats, sampling_for, should_pause, token_stats
from rl_launch.stages.stage import Channel, GenerationLimits, Job, ModelInfo, StageOutput
from rl_launch.timeline import in_engine


def chat_format_of(config: Config, actor: ModelInfo) -> ChatFormat:
    assert config.agent is not None
    stop_ids = actor.spec.stop_ids.union(config.rollout.stop_ids)
    reader = actor.spec.media.reader(config.data.media)
    return ChatFormat(config.data, actor.tokenizer, reader, stop_ids, config.agent.tool_format)


@dataclass
class _Sample:
    """An episode in this worker, with what it takes to start it again."""

    group: int
    prompt: tuple[int, ...]
    source: Mapping[str, Any]
    new_episode: Callable[[Record], Episode]
    episode: Episode


class EpisodeRunner:
    """Each rank of an engine has one. A replica's first rank runs the episodes, and the others follow."""

    def __init__(
        self,
        config: Config,
        actor: ModelInfo,
        engine: Rollout,
        channel: Channel,
        encoder: Callable[[], Encoder],
    ) -> None:
        assert config.agent is not None
        self._config, self._settings, self._spec = config, config.agent, actor.spec
        self._engine, self._channel, self._encoder = engine, channel, encoder
        self._tokenizer = copy.deepcopy(actor.tokenizer)  # one is not safe to use from two threads
        self._format = chat_format_of(config, ModelInfo(actor.spec, self._tokenizer))
        self._reader, self._stop_matcher = self._format.media, StopMatcher(lambda: self._tokenizer)
        self._samples: dict[int, _Sample] = {}
        if channel.leads:
            self._service = GenerationService[Outcome]()
            self._agent = Agent(config.agent, self._sampling(GenerationLimits()))
            self._service.call(self._agent.start())

    def close(self) -> None:
        if self._channel.leads:
            self._drop(list(self._samples))
            self._service.call(self._agent.close())
            self._service.close()

    def generate(self, batch: Batch, job: Job, clock: PassClock) -> Iterator[StageOutput]:
        if not batch:
            return
        if not self._channel.leads:
            self._follow(self._sampling(job.limits))
            return
        if batch.groups[0] >= 0:  # a pass for training has every group that the driver has not dropped
            kept = set(job.groups)
            self._drop([row for row, sample in self._samples.items() if sample.group not in kept])
        self._start(batch, job.limits)
        unfinished = Counter(batch.groups)
        state = Pass(
            math.inf if self._config.cluster.deterministic else self._settings.patience_seconds,
            job.limits.pause_after_tokens,
            partial(should_pause, job.limits, unfinished),
            self._announce,
            clock,
        )
        take_stats = partial(_take_stats, state, self._engine.topology.data_size)
        try:
            finished = self._service.serve(self._engine, batch.ids, state)
            while True:
                with in_engine():
                    outcomes = next(finished, None)
                if outcomes is None:
                    break
                unfinished.subtract(self._samples[row].group for row in outcomes)
                calls = Stat("mean", sum(each.call_seconds for each in outcomes.values()), len(outcomes))
                yield StageOutput(self._finished(outcomes), {**take_stats(), "time/calls_mean": calls})
        except BaseException:
            self._drop(list(self._samples))
            raise
        if paused := [row for row in batch.ids if row in self._samples]:
            yield StageOutput(self._service.call(self._records(paused)), take_stats(), complete=False)

    def _sampling(self, limits: GenerationLimits) -> Sampling:
        return sampling_for(self._config, limits, self._format.stop_ids, self._spec.media.placeholder_ids)

    def _drop(self, rows: Sequence[int]) -> None:
        self._service.cancel(rows)
        for row in rows:
            del self._samples[row]

    def _start(self, batch: Batch, limits: GenerationLimits) -> None:
        """Start the episodes that this worker does not have yet. One with a record replays it first."""
        config, has_prompt = self._config, self._settings.program is None
        budget = Budget(
            self._settings.max_turns, config.rollout.max_new_tokens, config.data.max_prompt_tokens, has_prompt
        )
        started = {}
        for members in batch.members().values():
            if not (places := [place for place in members if batch.ids[place] not in self._samples]):
                continue
            first = batch.take(places[:1])
            (source,), prompt = first[Column.SOURCE].to_json(), tuple(first[Column.PROMPT][0].tolist())
            cells = {str(n): first[n][0] for n in (Column.MEDIA, Column.EMBEDS) if n in first and has_prompt}
            media = GroupMedia(self._reader, self._embed, prompt, cells)
            for place in places:
                row, lines = batch.ids[place], batch[Column.RECORD][place]
                seed = int(batch[Column.SEED][place])
                new = partial(self._episode, row, source, media, self._sampling(limits), budget, seed)
                saved = json.loads(lines.numpy().tobytes().splitlines()[-1]) if len(lines) else None
                episode = new(Record.from_json(saved) if saved else Record())
                self._samples[row] = _Sample(batch.groups[place], prompt, source, new, episode)
                started[row] = self._play(self._samples[row])
        self._service.start(started)

    def _episode(
        self,
        row: int,
        source: Mapping[str, Any],
        media: GroupMedia,
        sampling: Sampling,
        budget: Budget,
        seed: int,
        record: Record,
    ) -> Episode:
        prompt = () if self._settings.program else self._messages(source)
        conversation = Conversation(self._format, source.get("variables", {}), prompt)
        generate = partial(self._service.generate, row)
        stop = self._config.rollout.stop
        return Episode(
            generate, conversation, self._stop_matcher, media, sampling, budget, seed, record, stop
        )

    def _messages(self, source: Mapping[str, Any]) -> list[Message]:
        """The row's messages, with a part for each medium."""
        return [{**m, "content": self._reader.content(m["content"], typed=True)} for m in source["messages"]]

    async def _play(self, sample: _Sample) -> Outcome:
        messages = self._messages(sample.source)
        while True:
            row = copy.deepcopy(sample.source["fields"])
            outcome = await self._agent.play(sample.episode, messages, row)
            if not sample.episode.diverged:
                return outcome
            sample.episode = sample.new_episode(Record(restarts=sample.episode.record.restarts + 1))

    def _embed(self, media: Tensor) -> Tensor:
        return self._encoder().encode([media])[0][0]

    def _finished(self, outcomes: Mapping[int, Outcome]) -> Batch:
        samples, cells, results = [self._samples.pop(row) for row in outcomes], [], []
        for sample, outcome in zip(samples, outcomes.values(), strict=True):
            episode = sample.episode
            own, forks = episode_cells(sample.prompt, episode.turns, episode.routes())
            finish = Finish.STOP if episode.finish == "stop" else Finish.LENGTH
            cells.append(own | {Column.FINISH: torch.tensor([finish], dtype=torch.int8)})
            counts = {"turns": len(episode.turns), "forks": forks, "restarts": episode.record.restarts}
            counts["failed"] = int(outcome.failure is not None)
            result = EpisodeResult(
                messages=episode.messages,
                prompt_messages=episode.prompt_messages,
                finish_reason=episode.finish,
                counts={name: n for name, n in sorted({**episode.counts, **counts}.items()) if n},
                last_turn_tokens=len(episode.turns[-1].sampled.tokens) if episode.turns else 0,
                spent_tokens=episode.spent_tokens,
                reward=outcome.reward,
                failure=outcome.failure,
                environment=outcome.environment,
                tool_rewards=outcome.tool_rewards,
            )
            results.append(vars(result))
        columns = episode_columns(cells)
        columns[Column.EPISODE] = Ragged.from_json(results)
        columns[Column.RECORD] = Ragged.from_lists([[]] * len(samples), torch.uint8)
        return Batch(list(outcomes), [sample.group for sample in samples], columns)

    async def _records(self, rows: Sequence[int]) -> Batch:
        """The dock can only append, so each pause adds a line with the whole record, and the last counts."""
        lines = (json.dumps(self._samples[row].episode.record.as_json()) + "\n" for row in rows)
        cells = Ragged.from_rows(
            torch.frombuffer(bytearray(line, "ascii"), dtype=torch.uint8) for line in lines
        )
        return Batch(rows, [self._samples[row].group for row in rows], {Column.RECORD: cells})

    def _announce(self, requests: Sequence[Request] | None) -> None:
        if len(self._engine.topology.model_ranks) > 1:
            self._channel.share(None if requests is None else _as_batch(requests))

    def _follow(self, sampling: Sampling) -> None:
        with in_engine():
            while (batch := self._channel.share(None)) is not None:
                list(advance(self._engine, _as_requests(batch, sampling)))
            self._engine.abort()


def _take_stats(state: Pass, replicas: int) -> Stats:
    """Of the pass since this was last called."""
    stats = {
        **token_stats(torch.tensor([logprob for each in state.completions for logprob in each.logprobs])),
        **draft_stats(state.completions),
        "time/waiting": Stat("sum", state.waited_seconds / replicas),
        "perf/turns_out_of_order": Stat("max", int(not state.in_order)),
    }
    state.completions, state.waited_seconds = [], 0.0
    return stats


def _as_batch(requests: Sequence[Request]) -> Batch:
    ids = [request.id for request in requests]
    columns = {
        "prompt": Ragged.from_lists([r.prompt for r in requests], torch.int64),
        "numbers": Ragged.from_lists(
            [(r.max_new_tokens, r.seed, r.continues, r.resumed_tokens) for r in requests], torch.int64
        ),
        "stop": Ragged.from_json(r.stop for r in requests),
        "media": Ragged.from_rows(pack_attachments([r.attachment] if r.attachment else []) for r in requests),
    }
    return Batch(ids, ids, columns if requests else {})


def _as_requests(batch: Batch, sampling: Sampling) -> list[Request]:
    requests = []
    for place, request_id in enumerate(batch.ids):
        tokens, seed, continues, resumed = batch["numbers"][place].tolist()
        attachment = next(iter(unpack_attachments(batch["media"][place])), None)
        prompt = tuple(batch["prompt"][place].tolist())
        (stop,) = map(tuple, batch["stop"].take([place]).to_json())
        requests.append(
            Request(request_id, prompt, tokens, seed, sampling, attachment, bool(continues), stop, resumed)
        )
    return requests
