"""The stages that encode a prompt's media and generate its responses.

Media are encoded once for all later passes. A response is written when it ends, or appended to if it pauses.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rl_core.records import Attachment, Batch, Column, Completion, Finish, Ragged, Request, Sampling
from rl_core.seeds import derive_seed
from rl_core.stats import Stat
from rl_launch.config import Config, Role
from rl_launch.stages.stage import GenerationLimits, Job, Phase, Stage, StageContext, StageOutput
from rl_launch.timeline import in_engine

MEDIA_COLUMNS = (Column.EMBEDS, Column.EMBED_SLOTS, Column.POSITIONS)
"""What a pass through a multimodal model reads beside the prompt's ids."""


def encode(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    members = batch.members()
    media = [batch[Column.MEDIA][own[0]] for own in members.values()]
    with in_engine():
        cells, stats = context.encoders[Role.ENCODER].encode(media)
    by_group = dict(zip(members, cells, strict=True))
    embeds = Ragged.from_rows(by_group[group] for group in batch.groups)
    yield StageOutput(
        Batch(batch.ids, batch.groups, {Column.EMBEDS: embeds}, frozenset({Column.EMBEDS})), stats
    )


def affinity_key(media: Tensor) -> int:
    """A hash of a prompt's MEDIA, which routes them to the worker whose cache has them."""
    return zlib.crc32(media.numpy().data)


ENCODE = Stage(
    "encode", encode, (Column.MEDIA,), (Column.EMBEDS,), role=Role.ENCODER, phase=Phase.ENCODE, split="groups"
)


def generate(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    if not batch:
        return
    engine = context.rollouts[Role.ROLLOUT]
    group_of = dict(zip(batch.ids, batch.groups, strict=True))
    limit = job.limits.max_new_tokens or context.config.rollout.max_new_tokens
    room = {
        row: limit - length for row, length in zip(batch.ids, batch[Column.RESPONSE].lengths, strict=True)
    }
    unfinished = Counter(batch.groups)

    def outputs(completions: Sequence[Completion]) -> Iterator[StageOutput]:
        ended = [c for c in completions if c.finish == Finish.STOP or len(c.tokens) == room[c.id]]
        unfinished.subtract(group_of[c.id] for c in ended)
        if ended:
            yield output_of(ended, group_of, complete=True)
        if paused := [c for c in completions if c.finish != Finish.STOP and len(c.tokens) < room[c.id]]:
            yield output_of(paused, group_of, complete=False)

    requests = _requests(context, batch, job.limits, room)
    with in_engine():
        engine.add(requests)
    while engine.pending and (context.interrupts is None or context.interrupts.next_round()):
        with in_engine():
            completions = engine.step()
        if completions:
            yield from outputs(completions)
            # The ranks of a replica see the same completions, so all of them stop at this engine step.
            if should_pause(job.limits, unfinished):
                break
    if engine.pending:
        with in_engine():
            completions = engine.abort()
        yield from outputs(completions)


def _requests(
    context: StageContext, batch: Batch, limits: GenerationLimits, room: Mapping[int, int]
) -> list[Request]:
    config, spec = context.config, context.models[Role.ACTOR].spec
    stop_ids = spec.stop_ids.union(config.rollout.stop_ids)
    sampling = sampling_for(config, limits, stop_ids, spec.media.placeholder_ids)
    attachments = _attachments(batch)
    prompts, responses, seeds = (
        batch[name].to_lists() for name in (Column.PROMPT, Column.RESPONSE, Column.SEED)
    )
    return [
        Request(
            id=row,
            prompt=(*prompt, *response),
            max_new_tokens=min(room[row], limits.pause_after_tokens or room[row]),
            seed=derive_seed(seed, len(response)),
            sampling=sampling,
            attachment=attachments.get(row),
            stop=tuple(config.rollout.stop),
            resumed_tokens=len(response),
        )
        for row, prompt, response, (seed,) in zip(batch.ids, prompts, responses, seeds, strict=True)
    ]


def sampling_for(
    config: Config, limits: GenerationLimits, stop_ids: frozenset[int], banned_ids: frozenset[int]
) -> Sampling:
    own = config.rollout
    if limits.greedy or limits.whole_vocabulary:
        return Sampling(0 if limits.greedy else own.temperature, None, 1.0, 0.0, stop_ids, banned_ids)
    return Sampling(own.temperature, own.top_k, own.top_p, own.min_p, stop_ids, banned_ids)


def _attachments(batch: Batch) -> dict[int, Attachment]:
    """By sample, for those whose prompt has embeddings."""
    found: dict[int, Attachment] = {}
    for places in batch.members().values() if Column.EMBEDS in batch else ():
        attachment = Attachment(*(batch[name][places[0]] for name in MEDIA_COLUMNS))
        if len(attachment.slots):
            found |= {batch.ids[place]: attachment for place in places}
    return found


def should_pause(limits: GenerationLimits, unfinished: Mapping[int, int]) -> bool:
    if limits.quotas:
        finished = [group for group, count in unfinished.items() if count == 0]
        return all(quota.is_met_by(finished) for quota in limits.quotas)
    whole = sum(count == 0 for count in unfinished.values())
    enough = max(1, math.ceil(limits.pause_at_share * len(unfinished) - 1e-9))
    return whole >= enough and not any(unfinished.get(group) for group in limits.required_groups)


def output_of(
    completions: Sequence[Completion], group_of: Mapping[int, int], *, complete: bool
) -> StageOutput:
    response = Ragged.from_lists([c.tokens for c in completions], torch.int64)
    logprobs = Ragged.from_lists([c.logprobs for c in completions], torch.float32)
    versions = torch.tensor([c.version for c in completions], dtype=torch.int32)
    columns: dict[str, Ragged] = {
        Column.RESPONSE: response,
        Column.SAMPLING_LOGPROBS: logprobs,
        Column.VERSIONS: response.like(response.spread(versions)),
        Column.LOSS_MASK: response.like(torch.ones(len(response.values), dtype=torch.bool)),
    }
    if complete:
        reasons = [Finish.STOP if c.finish == Finish.STOP else Finish.LENGTH for c in completions]
        columns[Column.FINISH] = Ragged.from_scalars(torch.tensor(reasons, dtype=torch.int8))
        # The last pass has run all of a response's tokens under the newest weights, so its routes count.
        if known := [c.routes for c in completions if c.routes is not None]:
            routes = (known[0][:0] if c.routes is None else c.routes for c in completions)
            columns[Column.ROUTES] = Ragged.from_rows(routes)
    ids = [c.id for c in completions]
    stats = token_stats(logprobs.values) | draft_stats(completions)
    return StageOutput(Batch(ids, [group_of[row] for row in ids], columns), stats, complete)


def token_stats(logprobs: Tensor) -> dict[str, Stat]:
    """Of the sampled tokens that have these log-probs."""
    return {
        "rollout/tokens": Stat("sum", len(logprobs)),
        "rollout/entropy": Stat("mean", -logprobs.double().sum().item(), len(logprobs)),
    }


def draft_stats(completions: Sequence[Completion]) -> dict[str, Stat]:
    """Nothing, if the engine guessed no tokens."""
    if not (drafted := sum(completion.drafted for completion in completions)):
        return {}
    return {
        "perf/drafted_tokens": Stat("sum", drafted),
        "perf/accepted_tokens": Stat("sum", sum(completion.accepted for completion in completions)),
    }


def _run_episodes(context: StageContext, batch: Batch, job: Job) -> Iterator[StageOutput]:
    assert context.episodes and context.interrupts
    return context.episodes.generate(batch, job, context.interrupts.clock)


_PER_TOKEN = (Column.RESPONSE, Column.SAMPLING_LOGPROBS, Column.VERSIONS, Column.LOSS_MASK)

GENERATE = Stage(
    "generate",
    generate,
    reads=(Column.PROMPT, Column.SEED),
    writes=(*_PER_TOKEN, Column.FINISH),
    resumes=(Column.RESPONSE,),
    role=Role.ROLLOUT,
    phase=Phase.GENERATE,
)

EPISODE_COLUMNS = (Column.ROWS, Column.ROW_MEDIA, Column.VERSIONS)
"""What a pass over episodes reads beside their tokens."""

GENERATE_EPISODES = replace(
    GENERATE,
    work=_run_episodes,
    reads=(*GENERATE.reads, Column.SOURCE),
    writes=(*GENERATE.writes, Column.ROWS, Column.ROW_MEDIA, Column.EPISODE, Column.RECORD),
    resumes=(Column.RECORD,),
)
