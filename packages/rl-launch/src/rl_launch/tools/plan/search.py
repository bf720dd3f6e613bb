"""Finding overrides under which a run fits. Each backend proposes its own layouts."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import Any

from pydantic import ValidationError

from rl_core import InputError
from rl_core.config import LORA_LR_FACTOR
from rl_core.sizing import Footprint
from rl_launch.cluster.worker_groups import devices_needed, group_specs
from rl_launch.config import Config, Role
from rl_launch.preflight import with_encoder, with_media
from rl_launch.tools.plan.phases import phases
from rl_launch.tools.plan.plan import (
    MOST_DEVICES,
    Backend,
    RunPlan,
    backends,
    footprint,
    other_footprints,
    outline_models,
    plan_for,
    workload,
)

Reload = Callable[[Sequence[str]], Config]
"""The config with these further overrides."""

_SUGGESTIONS, _OPTIONS_PER_GROUP, _COMBINATIONS, _DOUBLINGS = 3, 6, 64, 8


@dataclass(frozen=True)
class Suggestion:
    overrides: list[str]
    plan: RunPlan


@dataclass(frozen=True)
class _Option:
    """Settings for roles that change together."""

    backends: Mapping[Role, Backend]
    footprints: Mapping[Role, Footprint | None]


def suggest(plan: RunPlan, reload: Reload) -> list[Suggestion]:
    """Other layouts on the same devices; failing that, with everything offloaded, or foreground saves.

    A run that does not fit also gets the first that does of LoRA and QLoRA and, if nothing else helps,
    layouts on more devices.
    """
    if plan.fits is None:
        return []
    if plan.fits:
        return _first_found(plan, [[]], reload, _SUGGESTIONS)
    offload = [
        f"cluster.offload.{part}=true" for part, moves in plan.config.cluster.offload if moves is False
    ]
    offload = [] if plan.machine.device == "cpu" else offload  # it adds nothing to a host's memory
    adapted = _first_found(plan, _adapters(plan.config, offload, reload), reload, 1)
    most = _SUGGESTIONS - len(adapted)
    attempts = [[], offload] if offload else [[]]
    if plan.config.run.save_in_background and plan.machine.host_bytes is not None:
        attempts += [[*first, "run.save_in_background=false"] for first in attempts]
    if found := _first_found(plan, attempts, reload, most):
        return found + adapted
    return adapted + _first_found(plan, _more_devices(plan, offload), reload, most)


def _first_found(plan: RunPlan, attempts: Iterable[list[str]], reload: Reload, most: int) -> list[Suggestion]:
    for first in attempts:
        try:
            config = with_encoder(reload(first), plan.specs[Role.ACTOR]) if first else plan.config
            config = with_media(config, plan.specs)
            same = all(own.model == plan.config.models[role].model for role, own in config.models.items())
            start = replace(
                plan, config=config, specs=plan.specs if same else outline_models(config, plan.machine)
            )
            if found := list(islice(_layouts(start, first, reload), most)):
                return found
        except InputError:
            continue
    return []


def _adapters(config: Config, first: list[str], reload: Reload) -> Iterator[list[str]]:
    """LoRA for every trained role, at a rate that suits it; then also on a 4-bit base."""
    trained = {role: own for role, own in config.models.items() if role.trains}
    lora = [f"{role.prefix}model.lora.rank=32" for role, own in trained.items() if not own.model.lora]
    if not config.model.lora and reload([*first, *lora]).trainer.lr == config.trainer.lr:
        lora.append(f"trainer.lr={config.trainer.lr * LORA_LR_FACTOR:.3g}")
    if lora:
        yield [*first, *lora]
    if not config.model.quantization:
        yield [*first, *lora, "model.quantization=nf4"]


def _more_devices(plan: RunPlan, offload: list[str]) -> Iterator[list[str]]:
    cluster = plan.config.cluster
    if plan.machine.device == "cpu":  # its workers share one host's memory
        return
    for factor in (2**power for power in range(1, _DOUBLINGS + 1)):
        if devices_needed(plan.config) * factor <= MOST_DEVICES:
            apart = {role: place.workers for role, place in cluster.placement.items() if place.workers}
            more = [f"cluster.placement.{role}.workers={count * factor}" for role, count in apart.items()]
            yield [*offload, f"cluster.workers={cluster.workers * factor}", *more]


def _layouts(start: RunPlan, first: list[str], reload: Reload) -> Iterator[Suggestion]:
    """Each group's settings that fit by themselves, and then those of them that fit together."""
    options = []
    for roles in _groups(start.config):
        options.append(list(enumerate(islice(_options(start, roles), _OPTIONS_PER_GROUP))))
        if not options[-1]:
            return
    combinations = sorted(product(*options), key=lambda chosen: sum(place for place, _ in chosen))
    others = other_footprints(start.config, start.specs[Role.ACTOR])
    for chosen in combinations[:_COMBINATIONS]:
        footprints = {role: found for _, option in chosen for role, found in option.footprints.items()}
        wanted = {role: backend for _, option in chosen for role, backend in option.backends.items()}
        if (first or wanted != backends(start.config)) and _fit(start, footprints | others):
            try:  # as the user would run it
                overrides, config = _overrides(wanted, start.config, first, reload)
                plan = plan_for(config, start.machine, start.specs)
            except InputError:
                continue
            if plan.fits:
                yield Suggestion(overrides, plan)


def _groups(config: Config) -> Iterator[list[Role]]:
    """The trainers of one backend in one process may have to share a layout."""
    for group_spec in group_specs(config):
        by_kind: dict[type, list[Role]] = {}
        for role, backend in backends(config).items():
            if role in group_spec.roles:
                by_kind.setdefault(type(backend), []).append(role)
        yield from by_kind.values()


def _options(start: RunPlan, roles: Sequence[Role]) -> Iterator[_Option]:
    """The present settings first."""
    present = {role: backends(start.config)[role] for role in roles}
    loads = {role: workload(start.config, start.machine, role) for role in roles}
    proposed = present[roles[0]].alternatives(start.specs[roles[0]], loads[roles[0]])
    for place, changes in enumerate(chain([{}], proposed)):
        try:
            changed = {role: type(b).model_validate({**dict(b), **changes}) for role, b in present.items()}
            if place and changed == present:
                continue
            footprints: dict[Role, Footprint | None] = {}
            for role, backend in changed.items():
                backend.check(start.specs[role], loads[role].workers, start.machine.device)
                footprints[role] = footprint(start.config, role, backend, start.specs[role], loads[role])
                if not _fit(start, footprints):
                    break
            else:
                yield _Option(changed, footprints)
        except (InputError, ValidationError):
            continue


def _fit(start: RunPlan, footprints: Mapping[Role, Footprint | None]) -> bool:
    found = phases(start.config, start.machine, footprints)
    return replace(start, footprints=footprints, phases=found).fits is not False


def _overrides(
    wanted: Mapping[Role, Backend], config: Config, first: list[str], reload: Reload
) -> tuple[list[str], Config]:
    """The actor's come first, since other roles inherit some of them, whether or not they should."""
    overrides = list(first)
    for roles in ([Role.ACTOR], list(wanted)):
        present = backends(config)
        changes = [
            f"{'rollout' if role == Role.ROLLOUT else f'{role.prefix}trainer'}.{key}={_as_yaml(value)}"
            for role in roles
            for key, value in wanted[role]
            if value != getattr(present[role], key)
        ]
        if changes:
            overrides += changes
            config = reload(overrides)
    return overrides, config


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
