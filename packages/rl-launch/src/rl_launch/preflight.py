"""All that is read and checked before a worker is started."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.config import CANNOT_TRAIN_FOUR_BITS, EncoderConfig, RolloutConfig, TrainerConfig
from rl_core.data import PreferenceSet, PromptSet, RowSet, SftSet
from rl_core.data.template import choose_template
from rl_core.device import Device
from rl_core.lora import adapter_of
from rl_core.model import ModelSpec, load_model_spec, position_limit
from rl_core.weights.four_bit import require_bitsandbytes
from rl_launch.config import Config, Role
from rl_launch.config.algorithm import RowKind
from rl_launch.run.adapters import check_base, check_no_dropout
from rl_launch.run.fingerprints import (
    adapter_fingerprint,
    description_fingerprint,
    model_fingerprint,
    text_fingerprint,
)
from rl_launch.run.folder import RunPins
from rl_launch.run.identity import differences, identity
from rl_launch.run.record import read_record
from rl_launch.sources.splits import Datasets
from rl_launch.stages import replay
from rl_launch.stages.plan import StagePlan
from rl_launch.stages.stage import ModelInfo

_SCANNED_ROWS = 100_000  # a larger set is taken to hold a prompt as long as it may be
_ROWS_FOR_END_TOKENS = 32
_SETS: Mapping[RowKind, type[PromptSet | SftSet | PreferenceSet]] = {
    "prompts": PromptSet,
    "sft": SftSet,
    "preference": PreferenceSet,
}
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

    @property
    def sets(self) -> list[RowSet[Any]]:
        """The training set, and the evaluation set if there is one."""
        return [rows for rows in (self.data.train, self.data.held_out) if rows is not None]


def read_inputs(config: Config, row_kind: RowKind | None = None) -> RunInputs:
    """The data's `row_kind` is by default the algorithm's."""
    inputs = open_inputs(config, row_kind)
    for held_out in dict.fromkeys(filter(None, (inputs.data.held_out, inputs.data.held_out_prompts))):
        _check_held_out(inputs.config, held_out)
    return inputs


def open_inputs(config: Config, row_kind: RowKind | None = None, *, quick: bool = False) -> RunInputs:
    """Without a pass over the evaluation set.

    If `quick`, a Hub model may come without its weights, and `run.epochs` takes every row to fit.
    """
    if {"runtime_resources", "working_dir_files"} <= set(Path(config.run.dir).absolute().parts):
        raise InputError("run.dir lies in a Ray job's copy of its working directory: give an absolute path")
    pins = RunPins(config)
    models = _read_models(pins.recorded(), weights=not quick)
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
    StagePlan(config)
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
    tokenizer = models[Role.ACTOR].tokenizer
    media = models[Role.ACTOR].spec.media.reader(config.data.media)
    set_class = _SETS[row_kind or config.algorithm.row_kind]
    sets = [set_class(config.data, "train", tokenizer, media)]
    sets += [set_class(config.data, "eval", tokenizer, media)] if config.data.eval else []
    fingerprints |= {f"data.{rows.split}": rows.fingerprint for rows in sets}
    fingerprints["data.chat_template"] = text_fingerprint(sets[0].chat_template or "")
    if isinstance(sets[0], SftSet):
        config = _with_end_of_turn(config, models[Role.ACTOR], sets[0])
    prompt_sets = [rows for rows in sets if isinstance(rows, PromptSet)]
    if config.has_rewards:
        prompt_sets += [rows.prompts() for rows in sets[1:] if not isinstance(rows, PromptSet)]
    _check_answers(config, prompt_sets)
    for role in models.keys() - {Role.REWARD_MODEL}:
        if role == Role.ACTOR or models[role] is not models[Role.ACTOR]:
            _check_positions(config, role, models[role], list(dict.fromkeys([*sets, *prompt_sets])))
    if config.run.replay:
        fingerprints["the files of data.train"] = sets[0].content_fingerprint
    if config.run.epochs is not None:
        run = config.run.in_steps(len(sets[0]) if quick else _fitting_rows(config, sets[0]))
        config = config.model_copy(update={"run": run})
    config.algorithm.build(config).check()
    check_observing(config, models, fingerprints)
    data = (
        Datasets(sets[0], sets[1], prompt_sets[-1] if prompt_sets else None)
        if sets[1:]
        else Datasets(sets[0])
    )
    return RunInputs(config, models, data, fingerprints, revisions)


def _with_end_of_turn(config: Config, actor: ModelInfo, rows: SftSet) -> Config:
    """A base model does not stop at the token with which its chat template ends a turn. Its export must."""
    whole = (row for row in islice(rows, _ROWS_FOR_END_TOKENS) if not row.unfit and not row.cut)
    replies = (response for row in whole for group in row.groups for response in group.responses)
    ends = {list(compress(reply.ids, reply.loss_mask))[-1] for reply in replies}
    special = {number for number, token in actor.tokenizer.added_tokens_decoder.items() if token.special}
    if not (new := sorted((ends & special) - actor.spec.stop_ids - set(config.rollout.stop_ids))):
        return config
    _log.info(
        "The model learns to end its turn with %s, which becomes a stop token", actor.tokenizer.decode(new)
    )
    rollout = config.rollout.model_copy(update={"stop_ids": [*config.rollout.stop_ids, *new]})
    return config.model_copy(update={"rollout": rollout})


def _fitting_rows(config: Config, rows: RowSet[Any]) -> int:
    _log.info("run.epochs: counting which of the %s rows of data.train fit", f"{len(rows):,}")
    if not (count := sum(not row.unfit for row in rows)):
        raise InputError(f"no row of data.train fits {_limits(config, rows)}")
    return count


def _check_answers(config: Config, sets: Sequence[PromptSet]) -> None:
    for prompts in sets:
        for reward in config.rewards:
            if reward.needs_answer and not prompts.has_answers:
                raise InputError(
                    f"the reward {reward.title} needs gold answers, but data.{prompts.split} has none."
                    " Name their column with data.answer_key"
                )


def with_encoder(config: Config, actor: ModelSpec) -> Config:
    """A multimodal model needs the role, and a text model has no use for it."""
    if actor.media.kinds:
        return config.model_copy(update={"encoder": config.encoder or EncoderConfig()})
    if config.encoder or Role.ENCODER in config.cluster.placement:
        key = "encoder" if config.encoder else "cluster.placement.encoder"
        raise InputError(f"{key} takes no effect: the model reads only text")
    return config


def with_correction(config: Config, actor: ModelSpec) -> Config:
    """An engine that merges part of an adapter rounds it, so it samples from a slightly different policy."""
    if not (merged := config.rollout.merged_targets(actor)):
        return config
    algorithm = config.algorithm.off_policy()
    _log.warning(
        "%s cannot take %d of the adapted matrices as an adapter, such as %s, and merges them instead.%s",
        config.rollout.backend,
        len(merged),
        merged[0],
        " So the off-policy correction is on."
        * (algorithm != config.algorithm and Role.ACTOR in config.roles),
    )
    return config.model_copy(update={"algorithm": algorithm})


def check_backends(config: Config, models: Mapping[Role, ModelInfo], device: str) -> None:
    check_layouts(config, {role: model.spec for role, model in models.items()}, device)


def check_layouts(config: Config, specs: Mapping[Role, ModelSpec], device: str) -> None:
    """Whether each role's layout fits its model, its workers and this kind of device."""
    for role, settings in config.models.items():
        with naming_role(role):
            _check_takes_model("trainer", settings.trainer, specs[role])
            _check_adapter(specs[role], role, device, trained=role.trains and role in config.roles)
            settings.trainer.check(specs[role], config.cluster.workers_of(role), device)
    check_profiler(config, device)
    if not config.has_engine:
        return
    _check_takes_model("rollout", config.rollout, specs[Role.ACTOR])
    config.rollout.check(specs[Role.ACTOR], config.cluster.workers_of(Role.ROLLOUT), device)


def _check_takes_model(key: str, backend: TrainerConfig | RolloutConfig, model: ModelSpec) -> None:
    if model.media.kinds and not backend.takes_media:
        raise InputError(f"{key}.backend: {backend.backend} runs only text models")
    if model.lora and not backend.takes_lora:
        raise InputError(f"{key}.backend: {backend.backend} does not support model.lora")
    if model.quantization and not backend.takes_quantization:
        raise InputError(
            f"{key}.backend: {backend.backend} cannot compute with 4-bit weights, and so would run"
            f" another policy. Set {key}.backend=transformers"
        )


def _check_adapter(model: ModelSpec, role: Role, device: str, *, trained: bool) -> None:
    adapter_of(model, role.head)
    if model.quantization and trained and not model.lora:
        raise InputError(CANNOT_TRAIN_FOUR_BITS)
    if model.quantization and device == "npu":
        raise InputError("model.quantization: bitsandbytes has no kernels for an npu")


def _read_models(config: Config, weights: bool) -> dict[Role, ModelInfo]:
    actor = ModelInfo(*load_model_spec(config.model, Device(), weights=weights))
    models = dict.fromkeys(config.models, actor)
    for role, settings in config.models.items():
        if settings.model == config.model:
            continue
        with naming_role(role):
            models[role] = model = ModelInfo(*load_model_spec(settings.model, Device(), weights=weights))
            if role == Role.REWARD_MODEL and not model.spec.media.kinds:
                continue  # it can be given text
            if model.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
                raise InputError("model.path: its tokenizer differs from the actor's, whose tokens it reads")
            if (rows := model.spec.vocab_size) < actor.spec.vocab_size:
                raise InputError(f"model.path: it has only {rows} of the actor's {actor.spec.vocab_size} ids")
            model.spec.media.check_reads(actor.spec.media)
    if any(model.spec.quantization for model in models.values()):
        require_bitsandbytes()
    if unknown := [token for token in config.rollout.stop_ids if token >= actor.spec.vocab_size]:
        raise InputError(f"rollout.stop_ids: {unknown} are past the tokenizer's {actor.spec.vocab_size} ids")
    return models


def _check_held_out(config: Config, prompts: RowSet[Any]) -> None:
    kept = dropped = 0
    for prompt in prompts:
        kept, dropped = kept + (not prompt.unfit), dropped + bool(prompt.unfit)
        if kept == config.data.max_eval_prompts:
            break
    noun, limits = "prompt" if isinstance(prompts, PromptSet) else "row", _limits(config, prompts)
    if not kept:
        raise InputError(f"no {noun} of data.eval fits {limits}")
    if dropped:
        _log.warning("%d %ss of data.eval are over %s, and are left out", dropped, noun, limits)


def _limits(config: Config, rows: RowSet[Any]) -> str:
    media = " or the limits on media" if config.encoder else ""
    return f"data.{rows.limit_key} ({getattr(config.data, rows.limit_key)}){media}"


def _check_positions(config: Config, role: Role, model: ModelInfo, sets: Sequence[RowSet[Any]]) -> None:
    """Learned positions end at the model's limit. Rotary ones go on, though no better than guesses."""
    described, data, new = (
        model.spec.hf_config().get_text_config(),
        config.data,
        config.rollout.max_new_tokens,
    )
    if not (limit := position_limit(described)):
        return

    def report(keys: str, advice: str, own: Sequence[RowSet[Any]], tokens: Callable[[Any], int]) -> None:
        shortage = f"{role.prefix}model has {limit} positions, fewer than {keys}"
        if getattr(described, "rope_parameters", None):
            _log.warning("%s", shortage)
        elif any(len(s) > _SCANNED_ROWS or any(not r.unfit and tokens(r) > limit for r in s) for s in own):
            raise InputError(f"{shortage}: {advice}")

    if (own := [s for s in sets if isinstance(s, PromptSet)]) and data.max_prompt_tokens + new > limit:
        keys = (
            f"data.max_prompt_tokens ({data.max_prompt_tokens}) and rollout.max_new_tokens ({new}) together"
        )
        report(keys, "lower one of them", own, lambda prompt: len(prompt.ids) + new)
    if (whole := [s for s in sets if not isinstance(s, PromptSet)]) and data.max_tokens > limit:
        report(f"data.max_tokens ({data.max_tokens})", "lower that", whole, lambda row: row.tokens)


@contextmanager
def naming_role(role: Role) -> Iterator[None]:
    """A backend's message names `trainer` or `model`; say whose."""
    try:
        yield
    except InputError as error:
        if role == Role.ACTOR:
            raise
        raise InputError(f"in the section {role}, which by default is as for the actor: {error}") from error


_DECIDE_ROLLOUTS = ("data.", "rollout.", "run.", "the content of data.", "the files of data.")


def check_observing(
    config: Config, models: Mapping[Role, ModelInfo], fingerprints: Mapping[str, str]
) -> None:
    plan, trace, probe = StagePlan(config), config.profile.trace, config.probe
    stages = [stage.name for stage in (*plan.encoding, *plan.training)]
    chores = ["sync"] * plan.has_engine + ["save", "export"]
    for key, window, known in (("profile.trace", trace, stages + chores), ("probe", probe, stages)):
        if window and window.first_step > config.run.steps:
            raise InputError(f"{key}.first_step is {window.first_step}, but run.steps is {config.run.steps}")
        for name in (window.stages or ()) if window else ():
            if name not in known:
                raise InputError(f"{key}.stages: {name!r} is none of this run's: {', '.join(known)}")
    ranks = max(config.cluster.workers_of(role) for role in Role)
    if trace and trace.ranks and max(trace.ranks) >= ranks:
        raise InputError(f"profile.trace.ranks: there is no rank {max(trace.ranks)}; the last is {ranks - 1}")
    if probe and isinstance(probe.layers, list):
        described = (model.spec.text_config() for model in models.values())
        if max(probe.layers) >= (layers := max(one.num_hidden_layers for one in described)):
            raise InputError(f"probe.layers: there is no layer {max(probe.layers)}; the last is {layers - 1}")
    if config.run.replay:
        _check_replay(config, Path(config.run.replay), identity(config, fingerprints))


def check_profiler(config: Config, device: str) -> None:
    if config.profile.trace and config.profile.trace.npu_level is not None and device != "npu":
        raise InputError(f"profile.trace.npu_level takes effect only on an NPU, and the device is {device}")


def _check_replay(config: Config, saved: Path, now: Mapping[str, Any]) -> None:
    if saved.resolve() == Path(config.run.dir).resolve():
        raise InputError("run.replay is run.dir itself: give the replay a folder of its own")
    if not (saved / replay.FOLDER).is_dir():
        raise InputError(f"run.replay: {saved} has no rollouts. A run saves them with run.save_rollouts=true")
    try:
        before = read_record(saved).identity
    except InputError as error:
        raise InputError(f"run.replay: {error}") from None
    sides = ({k: v for k, v in side.items() if k.startswith(_DECIDE_ROLLOUTS)} for side in (before, now))
    if changes := differences(*sides):
        raise InputError(f"run.replay: {saved} has another run's rollouts:\n  " + "\n  ".join(changes))
