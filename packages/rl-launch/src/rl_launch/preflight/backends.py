"""Checking that each role's backend and layout suit its model and the device."""

from __future__ import annotations

from collections.abc import Mapping

from rl_core import InputError
from rl_core.config import CANNOT_TRAIN_FOUR_BITS, RolloutConfig, TrainerConfig
from rl_core.errors import warn_once
from rl_core.lora import adapter_of
from rl_core.model import ModelSpec
from rl_core.routing import expert_shape
from rl_launch.config import Config, Role
from rl_launch.preflight.models import naming_role
from rl_launch.preflight.observing import check_profiler
from rl_launch.stages.routes import routes_obstacle
from rl_launch.stages.stage import ModelInfo


def check_backends(config: Config, models: Mapping[Role, ModelInfo], device: str) -> None:
    check_layouts(config, {role: model.spec for role, model in models.items()}, device)
    actor, trains = models[Role.ACTOR].spec, config.algorithm.generates and Role.ACTOR in config.roles
    is_auto = trains and config.rollout.routing_replay == "auto"
    if (
        is_auto
        and expert_shape(actor.text_config().get_text_config())
        and (why := routes_obstacle(config, actor))
    ):
        warn_once(
            f"Routing replay is off, so the trainer may choose other experts than the engine did: {why}"
        )


def check_layouts(config: Config, specs: Mapping[Role, ModelSpec], device: str) -> None:
    """Whether each role's layout fits its model, its workers and this kind of device."""
    for role, settings in config.models.items():
        with naming_role(role):
            _check_takes_model("trainer", settings.trainer, specs[role])
            _check_adapter(specs[role], role, device, trained=role.trains and role in config.roles)
            settings.trainer.check(specs[role], config.cluster.workers_of(role), device)
    check_profiler(config, device)
    is_asked_for = config.rollout.routing_replay is True and Role.ACTOR in config.roles
    if is_asked_for and (why := routes_obstacle(config, specs[Role.ACTOR])):
        raise InputError(f"rollout.routing_replay cannot take effect: {why}")
    if not config.has_engine:
        return
    _check_takes_model("rollout", config.rollout, specs[Role.ACTOR])
    if config.rollout.stop and not config.rollout.takes_stop_strings:
        raise InputError(
            f"rollout.stop: the backend {config.rollout.backend} has no stop strings."
            " Use rollout.stop_ids, or rollout.backend=transformers"
        )
    if config.rollout.draft_tokens and not config.rollout.takes_drafts:
        raise InputError(
            f"rollout.draft_tokens: the backend {config.rollout.backend} has no speculative decoding."
            " Set it to 0"
        )
    config.rollout.check(specs[Role.ACTOR], config.cluster.workers_of(Role.ROLLOUT), device)


def _check_takes_model(key: str, backend: TrainerConfig | RolloutConfig, model: ModelSpec) -> None:
    if model.media.kinds and not backend.takes_media:
        raise InputError(f"{key}.backend: {backend.backend} runs only text models")
    entry = model.media.entry
    for needed, taken, what in [
        (entry.layers, backend.takes_media_layers, "add image features after the model's first layers"),
        (entry.two_way, backend.takes_two_way_media, "let an image's tokens attend to one another"),
    ]:
        if needed and not taken:
            raise InputError(
                f"{key}.backend: {backend.backend} cannot {what}, as this model needs. Set"
                f" {key}.backend=transformers, or train on text alone"
            )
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
