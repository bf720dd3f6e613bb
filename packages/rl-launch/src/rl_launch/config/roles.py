"""The sections of the models beside the actor, and how a section finds its plugin's class."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, SerializeAsAny

from rl_core import InputError
from rl_core.config import (
    LORA_LR_FACTOR,
    MEDIA_KEYS,
    MEGATRON_KEYS,
    ModelConfig,
    RolloutConfig,
    Section,
    TrainerConfig,
)
from rl_core.registry import look_up
from rl_launch.config.algorithm import AlgorithmConfig
from rl_launch.config.cluster import Role

INHERITING = (Role.REFERENCE, Role.CRITIC, Role.REWARD_MODEL, Role.TEACHER)
DEFAULT_BACKEND = "transformers"


class PluginKind(NamedTuple):
    """A section whose class is an entry point, which one of its keys selects."""

    section: str
    selector: str
    default: str

    @property
    def group(self) -> str:
        return f"dockrl.{self.section}s"


PLUGINS: dict[type[Section], PluginKind] = {
    AlgorithmConfig: PluginKind("algorithm", "name", "grpo"),
    TrainerConfig: PluginKind("trainer", "backend", DEFAULT_BACKEND),
    RolloutConfig: PluginKind("rollout", "backend", DEFAULT_BACKEND),
}


def plugin_class(base: type[Section], name: object = None) -> type[Section]:
    """The registered subclass of that name; without one, the default."""
    kind = PLUGINS[base]
    noun = "algorithm" if base is AlgorithmConfig else "backend"
    return look_up(kind.group, kind.default if name is None else str(name), base, noun)


def _as_plugin(base: type[Section]) -> BeforeValidator:
    def validate(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        try:
            section = plugin_class(base, given.get(PLUGINS[base].selector))
        except InputError as error:
            raise ValueError(f"{PLUGINS[base].selector}: {error}") from None
        return section.model_validate(given)

    return BeforeValidator(validate)


AnyAlgorithm = Annotated[SerializeAsAny[AlgorithmConfig], _as_plugin(AlgorithmConfig)]
AnyTrainer = Annotated[SerializeAsAny[TrainerConfig], _as_plugin(TrainerConfig)]
AnyRollout = Annotated[SerializeAsAny[RolloutConfig], _as_plugin(RolloutConfig)]


class RoleConfig(Section):
    """A model and its trainer backend. Keys that are left out are inherited from the actor."""

    model: ModelConfig
    """Keys of `model` that differ from the actor's."""
    trainer: AnyTrainer
    """Keys of `trainer` that differ from the actor's."""


class CriticConfig(RoleConfig):
    """The value model of PPO. Keys that are left out are inherited from the actor."""

    warmup_steps: int = Field(0, ge=0)
    """The number of initial steps in which only the critic is trained. The actor's learning-rate schedule
    starts after them."""
    value_clip: float | None = Field(0.2, gt=0)
    """How far an update may move a value from its old value. With null, values are not clipped."""


class RewardModelConfig(RoleConfig):
    """A sequence classifier whose output is added to the reward."""

    weight: float = 1.0
    """The reward model's weight in the total reward. With 0, its score is only logged. A run with a reward
    model needs no other `rewards`."""
    label: str = Field("reward_model", min_length=1)
    """The reward model's name in metrics and samples."""


def inherit(
    role: Role, section: Mapping[str, Any], model: Mapping[str, Any], trainer: Mapping[str, Any]
) -> dict[str, Any]:
    """A role's section, filled in from the actor's `model` and `trainer` where those keys can apply."""
    own_model, own_trainer = section.get("model", {}), section.get("trainer", {})
    if not isinstance(own_model, dict) or not isinstance(own_trainer, dict):
        return dict(section)
    actor_adapted, adapted = model.get("lora") is not None, own_model.get("lora") is not None
    if "path" in own_model or role == Role.TEACHER:  # a teacher must name its model
        kept = ("dtype", *MEGATRON_KEYS, *(() if role == Role.REWARD_MODEL else MEDIA_KEYS))
        model = {key: value for key, value in model.items() if key in kept}
    elif role != Role.REFERENCE:  # an adapter is the actor's own, and so is the base that only it needs
        left = ("lora",) if adapted else ("lora", "quantization")
        model = {key: value for key, value in model.items() if key not in left}
    backend = trainer.get("backend", DEFAULT_BACKEND)
    if own_trainer.get("backend", backend) != backend:
        trainer = {key: value for key, value in trainer.items() if key in TrainerConfig.model_fields}
    if role.trains and adapted != actor_adapted:
        trainer = scaled_rates(trainer, LORA_LR_FACTOR if adapted else 1 / LORA_LR_FACTOR)
    return {**section, "model": {**model, **own_model}, "trainer": {**trainer, **own_trainer}}


def scaled_rates(trainer: Mapping[str, Any], factor: float) -> dict[str, Any]:
    """The section with its learning rates, given or default, multiplied. They stay round numbers."""
    scaled = {"lr": TrainerConfig.model_fields["lr"].default, **trainer}
    for key in scaled.keys() & {"lr", "min_lr"}:
        with suppress(TypeError, ValueError):  # the section's own validation words it
            scaled[key] = float(f"{float(scaled[key]) * factor:.12g}")
    return scaled
