"""Everything that can be found wrong with a run before a weight is loaded or a worker is started."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from rl_core import InputError
from rl_core.data import Prompt, PromptSet
from rl_core.device import Device
from rl_core.model import load_model_spec
from rl_launch.config import Config, Role
from rl_launch.config.algorithm import Function
from rl_launch.run.identity import model_fingerprint
from rl_launch.stages.objective import user_function
from rl_launch.stages.recipe import Recipe
from rl_launch.stages.stage import Model

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    models: Mapping[Role, Model]
    train: PromptSet
    held_out: list[Prompt]
    fingerprints: Mapping[str, str]


def read_inputs(config: Config) -> Inputs:
    Recipe(config)
    for named in (config.algorithm.advantage, config.algorithm.loss):
        if isinstance(named, Function):
            user_function(named)
    models = _read_models(config)
    fingerprints = {f"{_prefix(role)}model": model_fingerprint(m.spec.folder) for role, m in models.items()}
    tokenizer = models[Role.ACTOR].tokenizer
    sets = [PromptSet(config.data, "train", tokenizer)]
    sets += [PromptSet(config.data, "eval", tokenizer)] if config.data.eval else []
    for prompts in sets:
        fingerprints[f"data.{prompts.split}"] = prompts.fingerprint
        for reward in config.rewards:
            if reward.needs_answer and not prompts.has_answers:
                raise InputError(
                    f"the reward {reward.title} needs gold answers, but data.{prompts.split} has none."
                    " Name their column with data.answer_key"
                )
    return Inputs(models, sets[0], _held_out(config, sets[1]) if config.data.eval else [], fingerprints)


def check_backends(config: Config, models: Mapping[Role, Model], device: str) -> None:
    """Whether each role's layout fits its model, its workers and this kind of device."""
    for role, settings in config.models.items():
        with _about(role):
            settings.trainer.check(models[role].spec, config.cluster.workers_of(role), device)
    config.rollout.check(models[Role.ACTOR].spec, config.cluster.workers_of(Role.ROLLOUT), device)


def _read_models(config: Config) -> dict[Role, Model]:
    actor = Model(*load_model_spec(config.model, Device()))
    models = dict.fromkeys(config.models, actor)
    for role, settings in config.models.items():
        if settings.model == config.model:
            continue
        with _about(role):
            models[role] = model = Model(*load_model_spec(settings.model, Device()))
            if role != Role.REWARD_MODEL and model.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
                raise InputError("model.path: its tokenizer differs from the actor's, whose tokens it reads")
    if unknown := [token for token in config.rollout.stop_ids if token >= actor.spec.vocab_size]:
        raise InputError(f"rollout.stop_ids: {unknown} are past the tokenizer's {actor.spec.vocab_size} ids")
    return models


def _held_out(config: Config, prompts: PromptSet) -> list[Prompt]:
    kept, dropped = prompts.fitting(config.data.max_eval_prompts)
    if not kept:
        raise InputError(
            f"no prompt of data.eval fits data.max_prompt_tokens ({config.data.max_prompt_tokens})"
        )
    if dropped:
        _log.warning("%d prompts of data.eval are over data.max_prompt_tokens, and are left out", dropped)
    return kept


def _prefix(role: Role) -> str:
    return "" if role == Role.ACTOR else f"{role}."


@contextmanager
def _about(role: Role) -> Iterator[None]:
    """A backend's message names `trainer` or `model`; say whose."""
    try:
        yield
    except InputError as error:
        if role == Role.ACTOR:
            raise
        raise InputError(f"in the section {role}, which by default is as for the actor: {error}") from error
