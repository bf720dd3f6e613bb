"""Routing replay in a run: whether it is on, and the routes' way through the dock.

Stages write and read each sample's whole ROUTES. The dock holds them as a `RouteChain` that begins at the
group's PROMPT_ROUTES. So a prompt's are stored once for all the samples in which the engine routed it alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rl_core.errors import InputError, warn_once
from rl_core.model import ModelSpec
from rl_core.records import Batch, Column, Ragged
from rl_core.routing import ExpertShape, RouteChain, expert_shape, family_obstacle
from rl_launch.config import Config, Role
from rl_launch.stages.stage import TOKEN_COLUMNS, Job, Stage, StageContext, StageOutput

PROMPT_ROUTES = "prompt_routes"  # one cell per group: those of one of its samples
FURTHER_ROUTES = "further_routes"  # what each of a sample's rows adds
ROUTE_COUNTS = "route_counts"  # int64 [rows, 2]: how many each row keeps of the one before it, and adds
_STORED = (PROMPT_ROUTES, FURTHER_ROUTES, ROUTE_COUNTS)
_WHOLE = (Column.ROUTES, Column.ROW_ROUTES)


def routes_obstacle(config: Config, actor: ModelSpec) -> str | None:
    """Why this run cannot replay routes."""
    if not config.algorithm.generates:
        return f"{config.algorithm.name} trains on no generated responses"
    return (
        family_obstacle(actor.text_config().get_text_config())
        or config.trainer.routes_obstacle(actor)
        or (config.rollout.routes_obstacle(actor) if config.has_engine else None)
    )


def replayed_experts(config: Config, actor: ModelSpec) -> ExpertShape | None:
    """The actor's experts, if this run replays their routes."""
    if not config.rollout.routing_replay or Role.ACTOR not in config.roles or routes_obstacle(config, actor):
        return None
    return expert_shape(actor.text_config().get_text_config())


def with_route_columns(stage: Stage[StageContext]) -> Stage[StageContext]:
    """No stage waits for them, since a sample may have none. They are written with its last tokens."""
    if stage.role == Role.ROLLOUT:
        return replace(stage, writes=(*stage.writes, *_STORED), resumes=(*stage.resumes, PROMPT_ROUTES))
    if stage.role == Role.ACTOR and stage.phase is not None and set(TOKEN_COLUMNS) <= set(stage.reads):
        return replace(stage, resumes=(*stage.resumes, *_STORED))
    return stage


def with_whole_routes(
    stage: Stage[StageContext], shape: ExpertShape | None, first_rows: Sequence[int]
) -> Stage[StageContext]:
    """Convert between a stage's routes and the dock's. Without a `shape`, both are left out.

    `first_rows` are the ids of the groups' first samples.
    """
    if ROUTE_COUNTS in stage.writes:
        return replace(stage, work=partial(_writing, stage, shape, first_rows))
    return replace(stage, work=partial(_reading, stage, shape)) if ROUTE_COUNTS in stage.resumes else stage


def _without(batch: Batch, names: Sequence[str]) -> Batch:
    columns = {name: column for name, column in batch.columns.items() if name not in names}
    return Batch(batch.ids, batch.groups, columns, batch.shared.difference(names))


def _writing(
    stage: Stage[StageContext],
    shape: ExpertShape | None,
    first_rows: Sequence[int],
    context: StageContext,
    batch: Batch,
    job: Job,
) -> Iterator[StageOutput]:
    writer = _Writer(batch, first_rows)
    for output in stage.work(context, _without(batch, _STORED), job):
        if not output.complete:
            writer.release(output.batch.ids)
        if Column.ROUTES not in output.batch or shape is None or job.limits.greedy:
            yield replace(output, batch=_without(output.batch, _WHOLE))
            continue
        _check(output.batch[Column.ROUTES].values, shape, context.config)
        first, *others = writer.stored(output.batch)
        yield replace(output, batch=first)
        yield from map(StageOutput, others)


class _Writer:
    """Replicas may share a group, so only the one that holds its first sample may write its PROMPT_ROUTES."""

    def __init__(self, claimed: Batch, first_rows: Sequence[int]) -> None:
        firsts = set(first_rows)
        self._owned = {
            row: group for row, group in zip(claimed.ids, claimed.groups, strict=True) if row in firsts
        }
        self._prompt_tokens = dict(zip(claimed.groups, claimed[Column.PROMPT].lengths, strict=True))
        stored = zip(claimed.groups, claimed[PROMPT_ROUTES], strict=True)
        self._prompts: dict[int, Tensor] = {group: routes for group, routes in stored if len(routes)}

    def release(self, rows: Sequence[int]) -> None:
        """These samples have paused, so another replica may claim them."""
        for row in rows:
            self._owned.pop(row, None)

    def stored(self, finished: Batch) -> list[Batch]:
        """The samples that bring their group's PROMPT_ROUTES, and then the others."""
        chains, bringing, lacking = [], [], set(self._owned.values()) - self._prompts.keys()
        for place, (group, routes) in enumerate(zip(finished.groups, finished[Column.ROUTES], strict=True)):
            if group in lacking and len(prompt := routes[: self._prompt_tokens[group]]):
                lacking.remove(group)
                self._prompts[group] = prompt.clone()
                bringing.append(place)
            chains.append(chain := RouteChain(self._prompts.get(group)))
            sizes = finished[Column.ROW_ROUTES][place].tolist() if Column.ROW_ROUTES in finished else []
            for row in routes.split_with_sizes(sizes or [len(routes)]):
                chain.add(row)
        columns = {
            FURTHER_ROUTES: Ragged.from_rows(torch.cat([own for _, own in c.links]) for c in chains),
            ROUTE_COUNTS: Ragged.from_rows(
                torch.tensor([(n, len(own)) for n, own in c.links]) for c in chains
            ),
        }
        batch = _without(finished, _WHOLE).with_columns(columns)
        first = batch.take(bringing)
        prompts = {PROMPT_ROUTES: Ragged.from_rows(self._prompts[group] for group in first.groups)}
        first = replace(first.with_columns(prompts), shared=frozenset(prompts))
        return [part for part in (first, batch.take(sorted({*range(len(batch))} - {*bringing}))) if len(part)]


def _check(routes: Tensor, shape: ExpertShape, config: Config) -> None:
    fits = (routes.shape[1:], routes.dtype) == ((len(shape.layers), shape.per_token), shape.dtype)
    if not fits or (len(routes) and int(routes.max()) >= shape.experts):
        raise InputError(
            f"{'run.replay' if config.run.replay else 'rollout.backend'}: its routes are not those of a model"
            f" that picks {shape.per_token} of {shape.experts} experts in {len(shape.layers)} layers."
            " Set rollout.routing_replay=false"
        )


def _reading(
    stage: Stage[StageContext], shape: ExpertShape | None, context: StageContext, batch: Batch, job: Job
) -> Iterator[StageOutput]:
    columns = _whole_routes(batch) if shape else {}
    return stage.work(context, _without(batch, _STORED).with_columns(columns), job)


def _whole_routes(batch: Batch) -> dict[str, Ragged]:
    routed = [bool(counts.any()) for counts in batch[ROUTE_COUNTS]]
    if any(tokens and not own for tokens, own in zip(batch[Column.RESPONSE].lengths, routed, strict=True)):
        warn_once("Some samples were generated without routing replay, so the trainer chooses their experts")
    if not any(routed):
        return {}
    whole = []
    for prompt, further, counts in zip(*(batch[name] for name in _STORED), strict=True):
        kept, added = counts.T.tolist()
        chain = RouteChain(links=list(zip(kept, further.split_with_sizes(added), strict=True)))
        whole.append(torch.cat([further[:0], *chain.whole(prompt)]))
    columns: dict[str, Ragged] = {Column.ROUTES: Ragged.from_rows(whole)}
    if Column.ROWS in batch:
        columns[Column.ROW_ROUTES] = batch[ROUTE_COUNTS].like(batch[ROUTE_COUNTS].values.sum(1))
    return columns
