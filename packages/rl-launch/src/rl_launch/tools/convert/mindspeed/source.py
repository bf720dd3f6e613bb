"""Reads a MindSpeed-RL config as MindSpeed-RL does: composed by Hydra's rules, in layers, with defaults."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl_core import InputError
from rl_launch.config.limits import check_interpolations
from rl_launch.tools.convert.hydra import Tree, compose
from rl_launch.tools.convert.keys import KeyScope, SourceConfig, Unresolved
from rl_launch.tools.convert.mindspeed import keys

_STAGES = ("ray_grpo", "ray_dapo", "ray_ppo", "dpo")


def has_experts(role: KeyScope) -> bool:
    return bool(role["num_experts"] or role["expert_model_parallel_size"] > 1 or role["moe_tp_extend_ep"])


class MindSpeedConfig(SourceConfig):
    def role(self, section: str) -> KeyScope:
        """A role's section overrides `megatron_training`, which overrides the model that either names."""
        own = tuple(dict.fromkeys((section, "megatron_training")))
        model = KeyScope(self.values, own, keys.MEGATRON)["model"]
        return self.scope(keys.MEGATRON, *own, *([f"model.{model}"] if model else []))


class MindSpeedRun:
    """The scopes that every run has, and the facts that several parts of the conversion need."""

    def __init__(self, source: MindSpeedConfig) -> None:
        self.source = source
        # Offline DPO has a script of its own, which reads no role's section.
        is_offline = source.values.get("megatron_training.stage") == "dpo"
        self.actor = source.role("megatron_training" if is_offline else "actor_config")
        self.rl = source.scope(keys.RL, "rl_config")
        self.stage: str = self.actor.required("stage")
        if self.stage not in _STAGES:
            title, known = self.actor.label("stage"), ", ".join(_STAGES)
            raise InputError(f"{title}: {self.stage!r:.80} cannot be converted; {known} can")

    @cached_property
    def generate(self) -> KeyScope:
        return self.source.scope(keys.GENERATE, "generate_config")

    @property
    def is_offline(self) -> bool:
        return self.stage == "dpo"

    @property
    def reads_checkpoints(self) -> bool:
        """Whether the converted run starts from `load`. MindSpeed-MM's checkpoints are not read."""
        return bool(self.actor["load"]) and (self.is_offline or not self.rl["is_multimodal"])

    @property
    def has_critic(self) -> bool:
        return self.stage == "ray_ppo" and self.rl["adv_estimator"] == "gae"

    @property
    def has_reference(self) -> bool:
        """In MindSpeed-RL, DAPO has no KL term, and PPO has one only in the reward."""
        applies = self.stage == "ray_grpo" or (self.has_critic and self.rl["use_kl_in_reward"])
        return self.is_offline or bool(applies and self.rl["init_kl_coef"])

    @property
    def filters(self) -> bool:
        return self.stage == "ray_dapo" and self.rl["filter_groups_enable"]

    @property
    def trained_prompts(self) -> int:
        drawn = self.actor.required("global_batch_size")
        return int(self.rl["filter_groups_train_batch_size"] if self.filters else drawn)

    @property
    def has_old_logprobs(self) -> bool:
        """Whether the converted run needs a forward pass for the old log-probs."""
        updates = self.rl["epochs"] > 1 or self.rl["mini_batch_size"] < self.trained_prompts
        return not self.is_offline and bool(updates or (self.has_critic and self.has_reference))

    @property
    def sample_tokens(self) -> int:
        """The length of the longest possible sample."""
        if self.rl["multi_turn_enable"]:
            return int(self.rl["max_prompt_length"] + self.rl.required("max_total_response_length"))
        return int(self.rl["max_prompt_length"] + self.generate["sampling_config.max_tokens"])


_NEEDS_HYDRA = re.compile(r"(?<!\\)\$\{\s*(?!oc\.env\s*:)[\w.]+\s*:")


def read_source(path: Path) -> tuple[MindSpeedConfig, list[Path]]:
    """Compose and interpolate a Hydra config. Also returns the missing model files that it names."""
    missing: list[Path] = []

    def without_model(file: Path, package: list[str]) -> Tree | None:
        if package != ["model"]:
            return None
        missing.append(file)
        return {}

    tree = compose(path, without_model)
    if not tree.keys() & {"megatron_training", "actor_config", "rl_config"}:
        raise InputError(
            f"{path} is no MindSpeed-RL training config, which has megatron_training, actor_config or"
            " rl_config. Nor is it one of verl's, which has actor_rollout_ref or, for SFT, optim"
        )
    # A value that cannot be resolved here is an error only if the conversion reads it.
    unresolved = dict(_take_unresolvable(tree, "", bool(missing)))
    check_interpolations(tree)
    return MindSpeedConfig(path, dict(_leaves(OmegaConf.create(tree), "")) | unresolved), missing


def _unresolved(written: str, cause: str) -> Unresolved:
    return Unresolved(written, cause, f"cannot resolve {written}: {cause}")


def _take_unresolvable(tree: Tree, prefix: str, lacks_model: bool) -> Iterator[tuple[str, Unresolved]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _take_unresolvable(value, f"{prefix}{key}.", lacks_model)
        elif (hydra := _NEEDS_HYDRA.search(str(value))) or (lacks_model and "${model." in str(value)):
            tree[key] = "???"
            cause = "only ${KEY} and ${oc.env:NAME} are known" if hydra else "the model file is missing"
            yield f"{prefix}{key}", _unresolved(str(value), cause)


def _leaves(node: DictConfig, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, written in cast(Tree, OmegaConf.to_container(node)).items():
        name = f"{prefix}{key}"
        try:
            value = node[key]
            if isinstance(value, DictConfig) and value:
                yield from _leaves(value, f"{name}.")
                continue
            yield name, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            yield name, _unresolved(str(written), str(error).strip().partition("\n")[0])
