"""A run's models and data, read and checked, with their fingerprints."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.data import PromptSet, RowSet
from rl_core.data.template import choose_template
from rl_launch.config import AlgorithmConfig, Config, Role
from rl_launch.preflight.agent import read_agent
from rl_launch.preflight.data import check_answers, check_held_out, check_positions, fitting_rows, open_sets
from rl_launch.preflight.models import (
    naming_role,
    read_models,
    with_correction,
    with_encoder,
    with_media,
    with_stop_ids,
)
from rl_launch.preflight.observing import check_observing
from rl_launch.run.adapters import check_base, check_no_dropout
from rl_launch.run.export import trained_template
from rl_launch.run.fingerprints import (
    adapter_fingerprint,
    description_fingerprint,
    model_fingerprint,
    text_fingerprint,
)
from rl_launch.run.parent import ParentCheckpoint, find_origin, why_weights_only, with_start
from rl_launch.run.pins import RunPins
from rl_launch.run.record import Parent
from rl_launch.sources.splits import Datasets
from rl_launch.stages.plan import StagePlan
from rl_launch.stages.stage import ModelInfo

_EVALUATED_EPISODES = (
    512  # at once on each worker, since an episode may hold a thread, sockets or a container
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInputs:
    config: Config
    """With the roles that the model implies, the Hub models' commits, the template's date and `run.steps`."""
    models: Mapping[Role, ModelInfo]
    data: Datasets
    fingerprints: Mapping[str, str]
    revisions: Mapping[str, str]
    """The commit that each Hub model's `NAME@REVISION` stands for."""
    origin: Parent | ParentCheckpoint | None
    """The record of a branch that has begun, or the checkpoint that a new one starts from."""

    @property
    def sets(self) -> list[RowSet[Any]]:
        """The training set, and the evaluation set if there is one."""
        return [rows for rows in (self.data.train, self.data.held_out) if rows is not None]


def read_inputs(config: Config, read_as: AlgorithmConfig | None = None) -> RunInputs:
    """The data is read as the algorithm `read_as` reads it, by default the config's own."""
    inputs = open_inputs(config, read_as)
    for held_out in dict.fromkeys(filter(None, (inputs.data.held_out, inputs.data.held_out_prompts))):
        check_held_out(inputs.config, held_out)
    return inputs


def open_inputs(config: Config, read_as: AlgorithmConfig | None = None, *, quick: bool = False) -> RunInputs:
    """Without a pass over the evaluation set.

    If `quick`, a Hub model may come without its weights, and `run.epochs` takes every row to fit.
    """
    if {"runtime_resources", "working_dir_files"} <= set(Path(config.run.dir).absolute().parts):
        raise InputError("run.dir lies in a Ray job's copy of its working directory: give an absolute path")
    origin = find_origin(config)
    config = with_start(config, origin, RunPins(config).recorded().model)
    pins = RunPins(config)
    models = read_models(pins.recorded(), weights=not quick)
    if (chosen := with_media(config, {role: model.spec for role, model in models.items()})) is not config:
        config, pins = chosen, RunPins(chosen)
        models = read_models(pins.recorded(), weights=not quick)
    if isinstance(origin, ParentCheckpoint) and why_weights_only(origin.record.identity, config):
        tokenizer = models[Role.ACTOR].tokenizer  # the weights will come with their run's chat template
        with suppress(InputError):  # taking them says what is wrong
            tokenizer.chat_template = trained_template(origin.run, tokenizer) or tokenizer.chat_template
    templates = [choose_template(config.data, models[Role.ACTOR].tokenizer)]
    templates += [str(models[Role.REWARD_MODEL].tokenizer.chat_template)] if config.reward_model else []
    if config.teacher and choose_template(config.data, models[Role.TEACHER].tokenizer) != templates[0]:
        _log.warning(
            "The teacher's chat template is not the actor's, and it is given the actor's tokens. If the two"
            " write a prompt differently, it judges responses in a format that it does not know"
        )
    config, revisions = pins.settled({role: model.spec.folder for role, model in models.items()}, templates)
    config = with_encoder(config, models[Role.ACTOR].spec)
    config = with_correction(config, models[Role.ACTOR].spec)
    algorithm = StagePlan(config).algorithm
    if config.run.epochs is None:  # or else the check waits for the number of steps, which takes the data
        algorithm.check()
    fingerprints = {f"{role.prefix}model": model_fingerprint(m.spec.folder) for role, m in models.items()}
    for role, settings in config.models.items():
        with naming_role(role):
            if adapter := adapter_fingerprint(settings.model):
                fingerprints[f"{role.prefix}model.lora"] = adapter
            if not quick:
                check_base(settings.model, models[role].spec.folder)
            if role.trains and role in config.roles:
                check_no_dropout(settings.model)
    stop_ids, vocabulary = models[Role.ACTOR].spec.stop_ids, models[Role.ACTOR].tokenizer.get_vocab()
    fingerprints["tokenizer"] = text_fingerprint(json.dumps([sorted(stop_ids), vocabulary], sort_keys=True))
    if described := description_fingerprint(config.model):
        fingerprints["model.description"] = described
    actor = models[Role.ACTOR]
    sets = open_sets(config, read_as or config.algorithm, actor, read_agent(config, actor))
    fingerprints |= {f"data.{rows.split}": rows.fingerprint for rows in sets}
    fingerprints["data.chat_template"] = text_fingerprint(sets[0].chat_template or "")
    # A base model does not stop at the token with which its chat template ends a turn. Its export must.
    if not isinstance(sets[0], PromptSet):
        config = with_stop_ids(config, models[Role.ACTOR], sets[0].end_of_turn_ids(), "The chat template")
    if Role.TEACHER in models:
        config = with_stop_ids(config, models[Role.ACTOR], models[Role.TEACHER].spec.stop_ids, "The teacher")
    prompt_sets = [rows for rows in sets if isinstance(rows, PromptSet)]
    if config.has_rewards:
        prompt_sets += [rows.prompts() for rows in sets[1:] if not isinstance(rows, PromptSet)]
    check_answers(config, prompt_sets)
    for role in models.keys() - {Role.REWARD_MODEL}:
        if role == Role.ACTOR or models[role] is not models[Role.ACTOR]:
            check_positions(config, role, models[role], list(dict.fromkeys([*sets, *prompt_sets])))
    if config.run.replay:
        fingerprints["the files of data.train"] = sets[0].content_fingerprint
    if config.run.epochs is not None:
        run = config.run.in_steps(len(sets[0]) if quick else fitting_rows(config, sets[0]))
        run = run.after(origin.first_step, origin.rows_done) if isinstance(origin, Parent) else run
        config = config.model_copy(update={"run": run})
        config.algorithm.build(config).check()
    check_observing(config, models, fingerprints)
    at_once = _EVALUATED_EPISODES * config.cluster.workers_of(Role.ROLLOUT) if config.agent else None
    data = (
        Datasets(sets[0], sets[1], prompt_sets[-1] if prompt_sets else None, at_once)
        if sets[1:]
        else Datasets(sets[0])
    )
    return RunInputs(config, models, data, fingerprints, revisions, origin)
