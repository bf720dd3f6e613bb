"""What verl and MindSpeed-RL do in the same way, and what it becomes here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_core.agents.tools.verl import read_entries
from rl_launch.config.loading import read_yaml
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.output import ONE_WORKER, ConvertedConfig
from rl_launch.tools.convert.placeholders import PLACEHOLDER

KL_ESTIMATORS = {
    "kl": "k1",
    "k1": "k1",
    "abs": "abs",
    "mse": "mse",
    "k2": "mse",
    "low_var_kl": "k3",
    "k3": "k3",
}
VISION_REWARDS: list[dict[str, Any]] = [
    {"name": "math", "weight": 0.9},
    {"name": "regex", "pattern": r"(?s)\A<think>.*</think>.*\\boxed\{.*\}", "weight": 0.1, "label": "layout"},
]
"""Their reward for Geometry3K."""
MIN_RESULT_CHARACTERS = 64
_MANY_ROUNDS = 1000


def put_filter_rounds(target: ConvertedConfig, rounds: int, origins: Sequence[str]) -> None:
    target.put("algorithm.filter.max_rounds", rounds if rounds > 0 else _MANY_ROUNDS, *origins)
    if rounds <= 0:
        target.note_difference(f"algorithm.filter.max_rounds: {_MANY_ROUNDS} stands for no limit")


def linear_layers(*, latent: bool = False, latent_query: bool = False) -> dict[str, list[str]]:
    """Megatron's linear layers, each with the Hugging Face modules that it holds."""
    layers = {
        "linear_qkv": ["q_proj", "k_proj", "v_proj"],
        "linear_proj": ["o_proj"],
        "linear_fc1": ["gate_proj", "up_proj"],
        "linear_fc2": ["down_proj"],
    }
    if latent:
        layers["linear_qkv"] = ["q_a_proj" if latent_query else "q_proj", "kv_a_proj_with_mqa"]
        layers |= {"linear_q_up_proj": ["q_b_proj"]} if latent_query else {}
        layers |= {"linear_kv_up_proj": ["kv_b_proj"]}
    return layers


def put_lora_targets(
    target: ConvertedConfig, scope: KeyScope, key: str, named: Sequence[str], layers: Mapping[str, list[str]]
) -> None:
    """`named` are the Megatron layers in `key` of `scope`. If they cover all `layers`, that is all-linear."""
    for name in named:
        if name not in layers:
            raise InputError(f"{scope.label(key)}: {name!r:.80} is none of {', '.join(layers)}")
        if len(layers[name]) > 1:
            target.note_difference(
                f"{key}: the fused {name} has one LoRA matrix A there. Here, as in PEFT, each of"
                f" {', '.join(layers[name])} has its own"
            )
    modules = list(dict.fromkeys(module for name in named for module in layers[name]))
    covers_all = all(module in modules for parts in layers.values() for module in parts)
    target.put("model.lora.targets", "all-linear" if covers_all else modules, *scope.origin(key))


LAYOUT = {**ONE_WORKER, "rank_order": "tp-cp-ep-dp-pp"}
# A role inherits the actor's keys, so it must reset those that its own section does not set.
_UNSET: dict[str, Any] = {
    **LAYOUT,
    "warmup_steps": 0,
    "decay_steps": None,
    "min_lr": 0.0,
    "overlap_param_gather": False,
    "tp_comm_overlap": False,
    "recompute": "none",
    "megatron": {},
    "ascend": {},
}


def add_role(target: ConvertedConfig, name: str, own: ConvertedConfig, values: Mapping[str, Any]) -> None:
    """Add the role `name`, which `own` has as if it were the actor. `values` are the source's.

    Only what differs from the actor is written, so that an override of `trainer` reaches every role.
    """
    actor = _settings_under(target, "trainer")
    for text in own.changes:
        target.note_difference(text)
    target.listed = {**own.listed, **target.listed}
    written: list[str] = []  # even where they equal the actor's
    own_adapter, actor_adapter = (bool(_settings_under(role, "model.lora")) for role in (own, target))
    if name == "critic" and own_adapter != actor_adapter:
        written += ["trainer.lr", "trainer.min_lr"]  # inherited, they would be scaled
    for option, unset in _UNSET.items():
        if name == "critic" or option in (*LAYOUT, "tp_comm_overlap"):  # which needs tensor parallelism
            mine, theirs = (_settings_under(role, f"trainer.{option}") for role in (own, target))
            if theirs and not mine:
                own.put(f"trainer.{option}", unset)
            if isinstance(unset, dict) and mine != theirs:  # a mapping is inherited whole or not at all
                written += _settings_under(own, f"trainer.{option}")
    for key, setting in own.settings.items():
        if key in written or setting.value != actor.get(key, _UNSET.get(key.removeprefix("trainer."))):
            target.put(f"{name}.{key}", setting.value, *setting.origins)
        for origin in filter(values.__contains__, setting.origins):
            entry = (Heading.NEEDLESS, f"the {name} inherits it from the actor", values[origin])
            target.listed.setdefault(origin, entry)


def _settings_under(target: ConvertedConfig, key: str) -> dict[str, Any]:
    return {name: s.value for name, s in target.settings.items() if f"{name}.".startswith(f"{key}.")}


def find_file(written: str, source: Path) -> Path | None:
    """Both frameworks run from a project's root: some folder above the source, or the working directory."""
    if PLACEHOLDER.search(written):
        return None
    path = os.path.expanduser(written)  # noqa: PTH111 - pathlib raises for a user or a name that cannot exist
    places = (folder / path for folder in (*source.absolute().parents, Path.cwd()))
    return next(filter(os.path.isfile, places), None)


_CODE_TOOLS = (
    "mindspeed_rl.tools.retool.ReTool",
    "mindspeed_rl.tools.sandbox_fusion_tool.SandboxFusionTool",
    "verl.tools.sandbox_fusion_tools.SandboxFusionTool",
)


def tools_of(target: ConvertedConfig, written: str, source: Path) -> list[dict[str, Any]]:
    """The entries of `agent.tools` for the tool file at `written`."""
    if not (file := find_file(written, source)) or not (entries := _tool_entries(file)):
        advice = "for ReTool or SandboxFusion, write {name: python}"
        target.note_path("agent.tools.0.path", f"{written} could not be read; {advice}")
        return [{"path": written}]
    classes = [str(entry["class_name"]) for entry in entries]
    if len(classes) == 1 and classes[0] in _CODE_TOOLS:
        settings = entries[0].get("config") or {}
        seconds, memory = settings.get("default_timeout", 30), settings.get("memory_limit_mb", 1024)
        target.note_difference(
            f"{classes[0].rpartition('.')[2]} becomes the built-in tool python, in a local sandbox."
            " Prompts that name the tool must use that name, and the code must print its result"
        )
        sandbox = {"timeout_seconds": seconds, "memory_mib": memory}
        return [{"name": "python", "timeout_seconds": seconds, "sandbox": sandbox}]
    for name in classes:
        if name.startswith("mindspeed_rl."):
            target.note_path(
                "agent.tools.0.path", f"{name} is part of MindSpeed-RL; write a tool in its place"
            )
        elif name.startswith("verl."):
            target.note_path("agent.tools.0.path", f"{name} is part of verl; install that, or write your own")
    return [{"path": str(file)}]


def _tool_entries(file: Path) -> list[dict[str, Any]]:
    try:
        read_yaml(file)  # for its limits
        return read_entries(str(file))
    except InputError:
        return []
