"""Look up backends by name. Each, built-in or not, is an entry point that names its config class."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any, TypeVar

from rl_core.config import RolloutConfig, Section, TrainerConfig
from rl_core.errors import InputError, how_to_install

_Config = TypeVar("_Config", bound=Section)

_PACKAGES = {("dockrl.trainers", "megatron"): "rl-megatron", ("dockrl.rollouts", "vllm"): "rl-vllm"}
_MULTIMODAL_TYPES = (
    *("gemma3", "idefics3", "qwen2_5_vl", "qwen2_audio", "qwen2_vl"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)


def trainer_config(backend: str) -> type[TrainerConfig]:
    return look_up("dockrl.trainers", backend, TrainerConfig)  # type: ignore[type-abstract]


def rollout_config(backend: str) -> type[RolloutConfig]:
    return look_up("dockrl.rollouts", backend, RolloutConfig)  # type: ignore[type-abstract]


def media_family(model_type: str) -> Any:
    """The class whose `open` returns this model type's `Media`. None for a text model."""
    installed = entry_points(group="dockrl.media")
    if model_type in installed.names:
        try:
            return installed[model_type].load()
        except (ImportError, AttributeError) as error:
            raise InputError(f"model.path: the adapter for {model_type} does not load: {error}") from error
    if model_type in _MULTIMODAL_TYPES:
        advice = how_to_install("rl-multimodal")
        raise InputError(f"model.path: to read media, {model_type} models need rl-multimodal. {advice}")
    return None


@lru_cache(maxsize=16)
def _installed(group: str, *search_path: str) -> EntryPoints:
    """A scan reads a file of every installed package, and loading one config asks many times."""
    return entry_points(group=group)


def installed_in(group: str, wanted: str) -> EntryPoints:
    """The group's entry points, scanned again if the `wanted` one is not among those known."""
    if wanted not in _installed(group, *sys.path).names:
        _installed.cache_clear()  # its package may have been installed since
    return _installed(group, *sys.path)


def look_up(group: str, name: str, base: type[_Config], noun: str = "backend") -> type[_Config]:
    """The subclass of `base` that is registered under this name."""
    installed = installed_in(group, name)
    if name not in installed.names:
        if package := _PACKAGES.get((group, name)):
            raise InputError(f"the {name} {noun} is not installed. {how_to_install(package)}")
        raise InputError(f"there is no {noun} {name!r}. Installed: {', '.join(sorted(installed.names))}")
    try:
        config = installed[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"the {name} {noun} does not load: {error}") from error
    if not (isinstance(config, type) and issubclass(config, base)):
        raise InputError(f"entry point {name!r} of {group} must name a subclass of {base.__name__}")
    return config
