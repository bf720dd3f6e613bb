"""Converts the reward: a function of your own, verl's scorers by `data_source`, or a reward model."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from rl_launch.tools.convert.equivalents import VISION_REWARDS
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import keys
from rl_launch.tools.convert.verl.data import files_of, read_contents
from rl_launch.tools.convert.verl.run import VerlRun, as_mapping, entries_of
from rl_launch.tools.convert.verl.trainers import put_token_budget

_MAX_PROCESSES = 1024


@dataclass(frozen=True)
class _Scorer:
    """One of verl's built-in scorers."""

    name: str
    sources: str
    """A pattern for the values of `data_source` that verl gives to it."""
    files: str
    """A pattern for the names under which such data is usually kept."""
    rewards: list[dict[str, Any]]
    difference: str


_SCORERS = [
    _Scorer(
        "geo3k",
        "hiyouga/geometry3k",
        "geo3k|geometry3k",
        VISION_REWARDS,
        "it read only a \\boxed{} answer, and math reads any stated answer",
    ),
    _Scorer(
        "math_dapo",
        "math_dapo|math|math_dapo_reasoning|aime.*",
        "dapo|aime",
        [{"name": "math", "weight": 2}],
        "it gave -1 or 1, and math gives 0 or 1 at twice the weight",
    ),
    _Scorer(
        "search",
        "searchR1_.*",
        "search_?r1",
        [{"name": "regex", "pattern": r"(?s)<answer>\s*(?P<answer>.*?)\s*</answer>"}],
        "it took any of several gold answers, in any letter case. For that, name its file as a reward",
    ),
    _Scorer(
        "code",
        "codecontests|apps|codeforces|taco",
        r"code_?contests|codeforces|\b(apps|taco)\b",
        [{"name": "code", "partial_credit": True}],
        "the tests run in DockRL's local sandbox",
    ),
    _Scorer(
        "math",
        "openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500|numina_.*",
        "",
        [{"name": "math"}],
        "it read only `#### N` for GSM8K and a \\boxed{} answer otherwise, and math reads any stated answer",
    ),
]


def translate_rewards(run: VerlRun, target: ConvertedConfig) -> None:
    # verl 0.8 moved these under `reward`. Where an old key is set too, that one holds.
    scope = run.source.scope(keys.REWARD, "reward_model", "reward")
    custom = run.source.scope(keys.CUSTOM_REWARD, "custom_reward_function", "reward.custom_reward_function")
    model = run.source.scope(keys.REWARD_MODEL, "reward_model", "reward.reward_model")
    if not run.has_rewards:
        return
    if custom.has("path"):
        _own_function(run, custom, target)
        if model["enable"]:
            reason = (
                "the reward is the function's alone. To add a classifier's score, set reward_model.model.path"
            )
            target.skip(model, "enable", Heading.CHANGES, reason)
    elif model["enable"]:
        _reward_model(run, model, target)
    else:
        _built_in(run, target)
    if scope.has("num_workers") and "rewards" in target.settings:
        target.put(
            "scoring.processes", min(scope["num_workers"], _MAX_PROCESSES), *scope.origin("num_workers")
        )
    manager = scope.given("reward_manager", "reward_manager.name")
    if scope[manager] not in ("naive", "batch", "prime", "dapo", "remote"):
        target.skip(scope, manager, Heading.CHANGES, "write this reward manager as a function under rewards")
    _overlong(run, scope, target, is_read=scope[manager] == "dapo" or "dapo" in run.source.program)
    _filter_metric(run, custom, target)


def _own_function(run: VerlRun, custom: KeyScope, target: ConvertedConfig) -> None:
    path = run.path("rewards.0.path", custom, "path")
    if path.startswith("pkg://"):
        path = path.removeprefix("pkg://").replace("/", ".")
    reward = {"path": path.removeprefix("file://"), "function": custom["name"]}
    if arguments := entries_of(custom, "reward_kwargs"):
        reward["kwargs"] = as_mapping(arguments, "reward_kwargs")
    target.put("rewards", [reward], *custom.origin("path", "name"), *arguments)


def _built_in(run: VerlRun, target: ConvertedConfig) -> None:
    """A config may name only sources that its data has, so they are read from the files if they can be."""
    train = files_of(run, "data.train")
    contents = read_contents(run, [*train, *files_of(run, "data.eval")])
    chosen: dict[str, list[str]] = {}
    if contents and contents.sources:
        for source in contents.sources:
            name = next((s.name for s in _SCORERS if re.fullmatch(s.sources, source)), "")
            chosen.setdefault(name, []).append(source)
        if strangers := chosen.pop("", None):
            chosen.setdefault("math", []).extend(strangers)
            target.assumptions.append(f"verl has no scorer for {', '.join(strangers):.200}; math was chosen")
        origin = "the column data_source"
    else:
        names = " ".join("/".join(PurePath(path).parts[-3:]) for path in train)
        name = next(s.name for s in _SCORERS if re.search(s.files, names, re.IGNORECASE))
        chosen, origin = {name: []}, "the names of data.train_files"
        target.assumptions.append(
            f"verl chooses a scorer by each row's data_source, and the data could not be read here. By the"
            f" files' names it was taken to be {name}; check rewards, or convert where the data is"
        )
    rewards = []
    for scorer in (scorer for scorer in _SCORERS if scorer.name in chosen):
        target.note_difference(
            f"verl's scorer {scorer.name} becomes {scorer.rewards[0]['name']}: {scorer.difference}"
        )
        for reward in scorer.rewards:
            apart = {"label": reward.get("label", scorer.name), "sources": chosen[scorer.name]}
            rewards.append(reward | apart if len(chosen) > 1 else reward)
    target.put("rewards", rewards, origin)


def _reward_model(run: VerlRun, model: KeyScope, target: ConvertedConfig) -> None:
    run.put_path("reward_model.model.path", model, model.given("model.path", "model_path"))
    target.skip(model, "enable", Heading.NEEDLESS, "the section reward_model says it")
    if model["model.trust_remote_code"]:
        target.copy(model, **{"model.trust_remote_code": "reward_model.model.trust_remote_code"})
    run.engine_of("reward_model")
    names = ("use_dynamic_bsz", "forward_max_token_len_per_gpu", "micro_batch_size")
    put_token_budget(run, target, "reward_model.trainer.forward_batch_tokens", model, *names)
    if model["enable_resource_pool"] and (workers := model["nnodes"] * model["n_gpus_per_node"]):
        origins = model.origin("enable_resource_pool", "nnodes", "n_gpus_per_node")
        target.put("cluster.placement.reward_model.workers", workers, *origins)


def _overlong(run: VerlRun, scope: KeyScope, target: ConvertedConfig, *, is_read: bool) -> None:
    switch = scope.given("reward_kwargs.overlong_buffer_cfg.enable", "overlong_buffer.enable")
    tokens, penalty = (switch.replace("enable", name) for name in ("len", "penalty_factor"))
    if scope[switch] and scope[tokens] and scope[penalty] and is_read:
        target.put("algorithm.overlong.buffer_tokens", scope[tokens], *scope.origin(switch, tokens))
        target.copy(scope, **{penalty: "algorithm.overlong.penalty"})
        if scope[end := "reward_kwargs.max_resp_len"] not in (None, run.converted("rollout.max_new_tokens")):
            target.skip(scope, end, Heading.CHANGES, "the overlong penalty ends at rollout.max_new_tokens")
        return
    if scope[switch] and not is_read:
        target.skip(scope, switch, Heading.NEEDLESS, "verl reads it only with the reward manager dapo")
    if run.converted("algorithm.name") == "dapo":
        target.put("algorithm.overlong", None, *scope.origin(switch))


def _filter_metric(run: VerlRun, custom: KeyScope, target: ConvertedConfig) -> None:
    algorithm, name = run.algorithm, "filter_groups.metric"
    if not algorithm["filter_groups.enable"]:
        return
    metric, rewards = algorithm[name], run.converted("rewards") or []
    ours = "reward"
    if metric in ("seq_reward", "seq_final_reward"):
        if run.converted("algorithm.overlong.penalty") or run.converted("algorithm.kl_in") == "reward":
            target.note_difference(
                f"algorithm.filter compares rewards before any penalty, unlike verl's {metric}"
            )
    elif custom.has("path") and metric != "score":
        ours = f"{rewards[0]['function']}/{metric}"
    target.put("algorithm.filter.metric", ours, *algorithm.origin(name))
