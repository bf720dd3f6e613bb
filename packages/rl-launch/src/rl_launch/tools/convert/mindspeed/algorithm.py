"""Converts the data, the algorithm, the rewards and the run's length."""

import math
from dataclasses import dataclass
from typing import Any

from rl_core import InputError
from rl_launch.tools.convert.equivalents import KL_ESTIMATORS, VISION_REWARDS, put_filter_rounds
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.mindspeed.source import MindSpeedRun, has_experts
from rl_launch.tools.convert.output import ConvertedConfig

_DPO_BETA = 0.1  # MindSpeed-LLM's default, for which MindSpeed-RL has no key


def translate_algorithm(run: MindSpeedRun, target: ConvertedConfig) -> None:
    _data(run, target)
    _objective(run, target)
    _average(run, target)
    _kl(run, target)
    _batches(run, target)
    _rewards(run, target)
    _claims(run, target)


def translate_offline_dpo(run: MindSpeedRun, target: ConvertedConfig) -> None:
    actor = run.actor
    _inputs(run, target)
    target.copy(actor, seq_length="data.max_tokens")
    target.put("data.text_as_messages", True, *actor.origin("stage"))  # its preprocessing always does so
    target.put("algorithm.name", "offline_dpo", *actor.origin("stage"))
    target.put("algorithm.beta", _DPO_BETA, *actor.origin("stage"))
    target.copy(actor, dpo_loss_type="algorithm.loss")
    target.copy(actor, train_iters="run.steps", global_batch_size="run.prompts_per_step")
    target.copy(actor, seed="run.seed", save_interval="run.save_every")


def _model(run: MindSpeedRun, target: ConvertedConfig) -> None:
    actor = run.actor
    if run.reads_checkpoints:
        target.copy(actor, load="model.path", tokenizer_name_or_path="model.megatron_hf_config")
        target.note_path(
            "model.path", f"name the Megatron checkpoint, or a Hugging Face folder: {actor['load']}"
        )
        target.note_path(
            "model.megatron_hf_config", "name a folder with the model's config.json and tokenizer"
        )
        if has_experts(actor):
            target.copy(actor, moe_tp_extend_ep="model.megatron_tp_extend_ep")
        return
    target.copy(actor, tokenizer_name_or_path="model.path")
    checkpoint = f", not the Megatron checkpoint {actor['load']}" if actor["load"] else ""
    target.note_path("model.path", f"name a Hugging Face folder with the weights to start from{checkpoint}")


def _inputs(run: MindSpeedRun, target: ConvertedConfig) -> None:
    actor = run.actor
    _model(run, target)
    target.copy(actor, data_path="data.train")
    target.put("model.dtype", "bfloat16" if actor["bf16"] else "float32", *actor.origin("bf16"))
    target.put("data.shuffle", not actor["no_shuffle"], *actor.origin("no_shuffle"))
    if run.rl["is_multimodal"] and not run.is_offline:
        target.note_path("data.train", "name the Parquet file with the training rows")
        return
    target.note_path(
        "data.train",
        "name the file that was preprocessed, not the .bin and .idx files made from it. An instruction"
        " that its prompt_type added goes in data.system_prompt or data.suffix",
    )
    if any(actor["split"][1:]):
        target.skip(actor, "split", Heading.CHANGES, "all rows are trained on; hold some out in data.eval")


def _data(run: MindSpeedRun, target: ConvertedConfig) -> None:
    actor, rl = run.actor, run.rl
    _inputs(run, target)
    target.copy(rl, max_prompt_length="data.max_prompt_tokens")
    if not rl["is_multimodal"]:
        cut = actor["seq_length"] or rl["max_prompt_length"]
        if cut < rl["max_prompt_length"] or (run.stage == "ray_ppo" and cut > rl["max_prompt_length"]):
            reason = "prompts were cut to this; here those over data.max_prompt_tokens are dropped"
            target.skip(actor, "seq_length", Heading.CHANGES, reason)


def _objective(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    if rl["adv_estimator"] == "gae" and not run.has_critic:
        raise InputError(f"{rl.label('adv_estimator')}: gae needs a critic, which only stage ray_ppo has")
    name = "ppo" if run.has_critic else "dapo" if run.stage == "ray_dapo" else "grpo"
    target.put("algorithm.name", name, *run.actor.origin("stage"), *rl.origin("adv_estimator"))
    target.copy(
        rl, n_samples_per_prompt="algorithm.samples_per_prompt", entropy_coeff="algorithm.entropy_coef"
    )
    higher = name == "dapo" and rl["clip_higher_enable"]
    for side in ("low", "high"):
        key = f"clip_ratio_{side}" if higher else "clip_ratio"
        target.put(
            f"algorithm.clip_{side}", rl[key], *rl.origin(key, *["clip_higher_enable"] * (name == "dapo"))
        )
    if run.has_critic:
        target.copy(
            rl, gamma="algorithm.gamma", lam="algorithm.gae_lambda", cliprange_value="critic.value_clip"
        )


def _average(run: MindSpeedRun, target: ConvertedConfig) -> None:
    """MindSpeed-RL's loss is a mean over each micro-batch's tokens, and then over the micro-batches."""
    rl = run.rl
    one_sample = run.actor["micro_batch_size"] == 1 and not rl["use_dynamic_bsz"]
    if run.stage == "ray_dapo":
        by_token, origins = rl["token_level_loss"], rl.origin("token_level_loss")
    else:
        by_token, origins = (
            not one_sample,
            [*run.actor.origin("micro_batch_size"), *rl.origin("use_dynamic_bsz")],
        )
    target.put("algorithm.average", "token" if by_token else "sequence", *origins)
    if by_token:
        target.note_difference(
            "algorithm.average: token is the mean over all tokens of an update. MindSpeed-RL takes it within"
            " each micro-batch" + ", which at micro_batch_size 1 amounts to average: sequence" * one_sample
        )


def _kl(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    switch = rl.origin("use_kl_in_reward") if run.has_critic else []
    if not run.has_reference:
        cause = rl.origin("init_kl_coef") if run.stage == "ray_grpo" else run.actor.origin("stage")
        target.put("algorithm.kl_coef", 0.0, *(switch or cause))
        return
    target.put("algorithm.kl_coef", rl["init_kl_coef"], *rl.origin("init_kl_coef"), *switch)
    target.put("algorithm.kl_estimator", KL_ESTIMATORS[rl["kl_penalty"]], *rl.origin("kl_penalty"))
    if run.has_critic and rl["kl_ctrl_type"] == "adaptive":
        target.put("algorithm.kl_target", rl["kl_target"], *rl.origin("kl_ctrl_type", "kl_target"))
        target.copy(rl, kl_horizon="algorithm.kl_horizon_samples")
    elif rl["kl_ctrl_type"] == "adaptive":
        target.skip(rl, "kl_ctrl_type", Heading.NEEDLESS, "only PPO adapts the coefficient there")


def _batches(run: MindSpeedRun, target: ConvertedConfig) -> None:
    actor, rl = run.actor, run.rl
    target.copy(actor, train_iters="run.steps")
    if run.filters:
        target.copy(rl, filter_groups_train_batch_size="run.prompts_per_step")
        target.copy(actor, global_batch_size="algorithm.filter.prompts_per_round")
        origins = rl.origin("filter_groups_enable", "filter_groups_max_batches")
        put_filter_rounds(target, rl["filter_groups_max_batches"], origins)
    else:
        target.copy(actor, global_batch_size="run.prompts_per_step")
        if run.stage == "ray_dapo":
            target.put("algorithm.filter", None, *rl.origin("filter_groups_enable"))
    target.copy(actor, seed="run.seed", save_interval="run.save_every")
    if rl["mini_batch_size"] < run.trained_prompts:
        target.copy(rl, mini_batch_size="algorithm.prompts_per_update")
    target.copy(rl, epochs="algorithm.epochs", shuffle_mini_batch="algorithm.shuffle")


def _claims(run: MindSpeedRun, target: ConvertedConfig) -> None:
    """MindSpeed-RL's dispatch sizes count samples, and `cluster.claim_prompts` counts prompts."""
    rl = run.rl
    for name, stage, exists in (
        ("reward_dispatch_size", "score", True),
        ("ref_dispatch_size", "reference", run.has_reference),
        ("critic_value_dispatch_size", "values", run.has_critic),
        ("actor_logprob_dispatch_size", "old_logprobs", run.has_old_logprobs),
    ):
        if exists and rl[name]:
            prompts = math.ceil(rl[name] / rl["n_samples_per_prompt"])
            target.put(f"cluster.claim_prompts.{stage}", prompts, *rl.origin(name))


@dataclass(frozen=True)
class _Verifier:
    name: str
    span: float
    """Its highest score minus its lowest. Ours give 0 or 1, so the weight is multiplied by this."""
    difference: str


_BOXED = "it read only a \\boxed{} answer, and math reads any stated answer"
_GATED = (
    "it gave 0 to a right answer outside <think></think><answer>\\boxed{}</answer>, and math does not."
    " To reward that layout, add {name: format}"
)
_SIGNED = "it gave -1 or 1, and math gives 0 or 1 at twice the weight"
_VERIFIERS = {
    "math_17k_acc": _Verifier("math", 1, _BOXED),
    "acc_for_ppo": _Verifier("math", 1, _BOXED),
    "base_acc": _Verifier("math", 1, _GATED),
    "math_verify_reward": _Verifier("math", 1, _GATED),
    "acc_for_dapo": _Verifier("math", 2, _SIGNED),
    "retool_reward": _Verifier("math", 2, f"{_SIGNED}, with no bonus for calling tools"),
    "acc": _Verifier(
        "math", 1.5, "it gave 1, -0.5, or -1 without a box; math gives 1 or 0 at 1.5 the weight"
    ),
    "format": _Verifier("format", 1, "ours also refuses empty or repeated parts"),
    "strict_format": _Verifier("format", 1.5, "it gave -0.5 or 1 and wanted a box; format gives 0 or 1"),
}


def _rewards(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    if not rl["rule_reward"]:
        target.put("rewards", [], *rl.origin("rule_reward"))
    elif rl["is_multimodal"]:
        target.put("rewards", VISION_REWARDS, *rl.origin("is_multimodal"))
        target.note_difference(
            "rewards: for a vision-language model MindSpeed-RL ignores verifier_function and the overlong"
            f" penalty, and scores 0.9 for the answer and 0.1 for the layout; {_BOXED}"
        )
    else:
        target.put("rewards", _verifiers(run, target), *rl.origin("verifier_function", "verifier_weight"))
    for name, key in (("verifier_parallel", "processes"), ("verifier_timeout", "timeout_seconds")):
        if rl.has(name):
            target.copy(rl, **{name: f"scoring.{key}"})
    if run.filters:
        label = "math" if rl["is_multimodal"] else rl["filter_groups_metric"]
        target.put("algorithm.filter.metric", label, *rl.origin("filter_groups_metric"))
    _overlong(run, target)


def _verifiers(run: MindSpeedRun, target: ConvertedConfig) -> list[dict[str, Any]]:
    names, weights = run.rl["verifier_function"], run.rl["verifier_weight"]
    if len(names) != len(weights):
        raise InputError(
            f"rl_config.verifier_weight has {len(weights)} weight(s) for {len(names)} verifier_function(s)"
        )
    rewards = []
    for name, weight in zip(names, weights, strict=True):
        if verifier := _VERIFIERS.get(name):
            rewards.append({"name": verifier.name, "weight": weight * verifier.span, "label": name})
            target.note_difference(f"the verifier {name} becomes {verifier.name}: {verifier.difference}")
        else:
            target.note_path(
                f"rewards.{len(rewards)}.path", f"no built-in verifier is {name}; write your own"
            )
            rewards.append({"path": "rewards.py", "function": name, "weight": weight})
    return rewards


def _overlong(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    applies = rl["overlong_buffer_enable"] and rl["rule_reward"] and not rl["is_multimodal"]
    if applies and rl["overlong_buffer_penalty_factor"]:
        origins = rl.origin("overlong_buffer_enable", "overlong_buffer")
        target.put("algorithm.overlong.buffer_tokens", rl["overlong_buffer"], *origins)
        target.copy(rl, overlong_buffer_penalty_factor="algorithm.overlong.penalty")
    elif run.stage == "ray_dapo":
        target.put("algorithm.overlong", None, *rl.origin("overlong_buffer_enable"))
