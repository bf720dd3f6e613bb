"""Reading each role's model, and the settings that follow from the models."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

from rl_core import InputError
from rl_core.config import EncoderConfig
from rl_core.data.media_rows import holds_media
from rl_core.device import Device
from rl_core.language_part import TEXT_CONFIGS
from rl_core.model import ModelSpec, load_model_spec
from rl_core.weights.four_bit import require_bitsandbytes
from rl_launch.config import Config, Role
from rl_launch.stages.stage import ModelInfo

_log = logging.getLogger(__name__)


def read_models(config: Config, weights: bool) -> dict[Role, ModelInfo]:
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


@contextmanager
def naming_role(role: Role) -> Iterator[None]:
    """A backend's message names `trainer` or `model`; say whose."""
    try:
        yield
    except InputError as error:
        if role == Role.ACTOR:
            raise
        raise InputError(f"in the section {role}, which by default is as for the actor: {error}") from error


def with_media(config: Config, specs: Mapping[Role, ModelSpec]) -> Config:
    """Set `model.media` for the models that can do without media, if this run has some."""
    actor = specs[Role.ACTOR]

    def is_open(role: Role) -> bool:
        model = config.models[role].model
        return (
            model.media is None
            and specs[role].hf_config().model_type in TEXT_CONFIGS
            and not model.media_settings
        )

    if not actor.media.kinds and not (is_open(Role.ACTOR) and _has_media(config)):
        return config
    changes: dict[str, Any] = {}
    for role, settings in config.models.items():
        # A reward model of another family is given the text.
        reads = (
            role != Role.REWARD_MODEL or specs[role].hf_config().model_type == actor.hf_config().model_type
        )
        if is_open(role) and reads:
            model = settings.model.model_copy(update={"media": True})
            if role == Role.ACTOR:
                changes["model"] = model
            elif getattr(config, role):
                changes[role] = settings.model_copy(update={"model": model})
    return config.model_copy(update=changes) if changes else config


def _has_media(config: Config) -> bool:
    placed = config.encoder is not None or Role.ENCODER in config.cluster.placement
    return placed or bool(config.data.media.model_dump(exclude_defaults=True)) or holds_media(config.data)


def with_encoder(config: Config, actor: ModelSpec) -> Config:
    """A multimodal model needs the role, and a text model has no use for it."""
    if actor.media.kinds:
        return config.model_copy(update={"encoder": config.encoder or EncoderConfig()})
    if config.encoder or Role.ENCODER in config.cluster.placement:
        key = "encoder" if config.encoder else "cluster.placement.encoder"
        raise InputError(f"{key} takes no effect: the model reads only text")
    return config


def with_correction(config: Config, actor: ModelSpec) -> Config:
    """An engine that rounds its weights, or a merged adapter, samples from a slightly different policy."""
    rollout, merged = config.rollout, config.rollout.merged_targets(actor)
    if not (merged or rollout.quantization):
        return config
    algorithm = config.algorithm.off_policy()
    trains = algorithm.generates and Role.ACTOR in config.roles
    turned_on = " So the off-policy correction is on." * (trains and algorithm != config.algorithm)
    if merged:
        _log.warning(
            "%s cannot take %d of the adapted matrices as an adapter, such as %s, and merges them instead.%s",
            rollout.backend,
            len(merged),
            merged[0],
            turned_on,
        )
    if rollout.quantization and turned_on:
        _log.info("The engine samples with %s weights.%s", rollout.quantization, turned_on)
    elif rollout.quantization and trains and not algorithm.is_corrected:
        _log.warning(
            "The engine samples with %s weights, and this algorithm's settings have no off-policy correction."
            " So the samples are trained on as if the exact weights had made them",
            rollout.quantization,
        )
    return config.model_copy(update={"algorithm": algorithm})


def with_stop_ids(config: Config, actor: ModelInfo, ids: Set[int], source: str) -> Config:
    """The model learns from `source` to end its turn with these, so sampling and the export stop at them."""
    known = actor.spec.stop_ids.union(config.rollout.stop_ids)
    if not (new := sorted(token for token in ids - known if token < actor.spec.vocab_size)):
        return config
    tokens = " or ".join(str(actor.tokenizer.decode([token])) for token in new)
    _log.info("%s ends a turn with %s, so the model will stop there too", source, tokens)
    rollout = config.rollout.model_copy(update={"stop_ids": [*config.rollout.stop_ids, *new]})
    return config.model_copy(update={"rollout": rollout})
