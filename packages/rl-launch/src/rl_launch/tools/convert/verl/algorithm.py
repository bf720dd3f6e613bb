"""Converts the advantage, the loss, the KL term, the batch sizes and the off-policy correction."""

import re
from typing import Any

from rl_core import InputError
from rl_launch.algorithms.presets import PRESETS, PolicyGradientConfig
from rl_launch.tools.convert.equivalents import KL_ESTIMATORS, put_filter_rounds
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import keys
from rl_launch.tools.convert.verl.run import VerlRun

# By `adv_estimator`: the algorithm's name, its advantage, and whether that is whitened.
_ADVANTAGES = {
    "gae": ("ppo", "gae", True),
    "grpo": ("grpo", "group", False),
    "grpo_vectorized": ("grpo", "group", False),
    "rloo": ("rloo", "leave_one_out", False),
    "rloo_vectorized": ("rloo", "leave_one_out", False),
    "reinforce_plus_plus": ("reinforce_pp", "return", True),
    "reinforce_plus_plus_baseline": ("reinforce_pp", "group_mean", True),
}
_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_AVERAGES = {
    "token-mean": "token",
    "seq-mean-token-mean": "sequence",
    "seq-mean-token-sum": "sum",
    "seq-mean-token-sum-norm": "budget",
    "token-sum": "sum",
}


def translate_algorithm(run: VerlRun, target: ConvertedConfig) -> None:
    _objective(run, target)
    _clipping(run, target)
    _kl(run, target)
    _batches(run, target)
    _correction(run, target)
    _distillation(run, target)


def _chosen(scope: KeyScope, name: str, known: dict[str, Any], own: str) -> Any:
    if scope[name] not in known:
        raise InputError(
            f"{scope.label(name)}: {scope[name]!r:.80} cannot be converted; {', '.join(known)} can. Convert"
            f" with one of those after the file's name, and then give {own} a function of your own"
        )
    return known[scope[name]]


def _objective(run: VerlRun, target: ConvertedConfig) -> None:
    algorithm, actor = run.algorithm, run.actor.own
    name, advantage, whiten = _chosen(algorithm, "adv_estimator", _ADVANTAGES, "algorithm.advantage")
    loss = _chosen(actor, "policy_loss.loss_mode", _LOSSES, "algorithm.loss")
    origins = algorithm.origin("adv_estimator")
    if advantage == "group" and not algorithm["norm_adv_by_std_in_grpo"]:
        advantage, origins = "group_mean", algorithm.origin("adv_estimator", "norm_adv_by_std_in_grpo")
    if run.rollout["n"] == 1 and run.has_rewards and advantage not in ("gae", "return"):
        advantage, origins = "return", [*origins, *run.rollout.origin("n")]
        target.note_difference(
            "algorithm.advantage: with one sample a prompt, verl takes the reward itself as the advantage,"
            " and so does this config. To compare samples, set rollout.n to 2 or more and convert again"
        )
    if name == "grpo" and loss != "clipped":
        name = loss
    elif name == "grpo" and (algorithm["filter_groups.enable"] or "dapo" in run.source.program):
        name = "dapo"
    target.put("algorithm.name", name, *origins, *filter(None, [actor.key_of("policy_loss.loss_mode")]))
    preset = PRESETS[name]
    for key, value in (("advantage", advantage), ("whiten", whiten), ("loss", loss)):
        if value != preset.get(key, PolicyGradientConfig.model_fields[key].default):
            target.put(f"algorithm.{key}", value, *origins)
    target.copy(run.rollout, n="algorithm.samples_per_prompt")
    if run.has_critic:
        target.copy(algorithm, gamma="algorithm.gamma", lam="algorithm.gae_lambda")
    elif algorithm["adv_estimator"] == "reinforce_plus_plus":
        target.copy(algorithm, gamma="algorithm.gamma")
    _average(run, target, loss)
    target.copy(actor, entropy_coeff="algorithm.entropy_coef")


def _average(run: VerlRun, target: ConvertedConfig, loss: str) -> None:
    actor = run.actor.own
    mode = actor["loss_agg_mode"]
    if loss == "gspo":
        target.put("algorithm.average", "sequence", *actor.origin("policy_loss.loss_mode"))
        target.skip(actor, "loss_agg_mode", Heading.NEEDLESS, "verl's GSPO always averages over samples")
        return
    target.put("algorithm.average", _AVERAGES[mode], *actor.origin("loss_agg_mode"))
    if mode == "token-sum":
        target.note_difference("algorithm.average: sum is verl's token-sum divided by the number of samples")
    scale = actor["loss_scale_factor"]
    if _AVERAGES[mode] == "budget" and scale not in (None, run.converted("rollout.max_new_tokens")):
        target.skip(
            actor, "loss_scale_factor", Heading.CHANGES, "the sum is divided by rollout.max_new_tokens"
        )


def _clipping(run: VerlRun, target: ConvertedConfig) -> None:
    actor = run.actor.own
    for side in ("low", "high"):
        name = f"clip_ratio_{side}"
        name = "clip_ratio" if actor.label(name) in run.source.nulls else name
        # A ratio is never below 0, so a wider lower clip is none.
        value = min(actor[name], 1.0) if side == "low" else actor[name]
        target.put(f"algorithm.clip_{side}", value, *actor.origin(name))
    used = target.settings["algorithm.clip_low"].origins, target.settings["algorithm.clip_high"].origins
    if actor["clip_ratio"] != 0.2 and all(origins[0].startswith("default") for origins in used):
        reason = (
            "since 0.4, verl reads clip_ratio_low and clip_ratio_high in its place, and so was it converted"
        )
        target.skip(actor, "clip_ratio", Heading.CHANGES, reason)
    if actor["policy_loss.loss_mode"] == "vanilla":
        target.copy(actor, clip_ratio_c="algorithm.dual_clip")


def _kl(run: VerlRun, target: ConvertedConfig) -> None:
    algorithm, actor = run.algorithm, run.actor.own
    in_loss = actor["use_kl_loss"] and actor["kl_loss_coef"]
    in_reward = algorithm["use_kl_in_reward"] and algorithm["kl_ctrl.kl_coef"]
    switches = [*actor.origin("use_kl_loss"), *algorithm.origin("use_kl_in_reward")]
    if not (in_loss or in_reward):
        target.put("algorithm.kl_coef", 0.0, *switches)
        is_meant = algorithm.has("kl_ctrl.kl_coef") and algorithm["kl_ctrl.kl_coef"]
        if is_meant and not algorithm.has("use_kl_in_reward") and not actor["use_kl_loss"]:
            reason = (
                "since 0.4, verl reads it only with algorithm.use_kl_in_reward=True; add that for a KL term"
            )
            target.skip(algorithm, "kl_ctrl.kl_coef", Heading.CHANGES, reason)
        return
    scope, coef, kind = (
        (actor, "kl_loss_coef", "kl_loss_type") if in_loss else (algorithm, "kl_ctrl.kl_coef", "kl_penalty")
    )
    target.copy(scope, **{coef: "algorithm.kl_coef"})
    target.put("algorithm.kl_in", "loss" if in_loss else "reward", switches[0 if in_loss else 1])
    # With a +, an estimator keeps its value and takes the gradient of k2.
    estimator = "mse" if in_loss and scope[kind].endswith("+") else KL_ESTIMATORS[scope[kind].rstrip("+")]
    target.put("algorithm.kl_estimator", estimator, *scope.origin(kind))
    if in_loss and in_reward:
        reason = "the KL term is in the loss or in the reward, and this config keeps the one in the loss"
        target.skip(algorithm, "use_kl_in_reward", Heading.CHANGES, reason)
    elif in_reward and algorithm["kl_ctrl.type"] == "adaptive":
        origins = algorithm.origin("kl_ctrl.type", "kl_ctrl.target_kl")
        target.put("algorithm.kl_target", algorithm["kl_ctrl.target_kl"], *origins)
        target.copy(algorithm, **{"kl_ctrl.horizon": "algorithm.kl_horizon_samples"})


def _batches(run: VerlRun, target: ConvertedConfig) -> None:
    algorithm, actor, data = run.algorithm, run.actor.own, run.data
    if actor["ppo_mini_batch_size"] < run.converted("run.prompts_per_step"):
        target.copy(actor, ppo_mini_batch_size="algorithm.prompts_per_update")
    target.copy(actor, ppo_epochs="algorithm.epochs")
    if actor.has("shuffle"):
        target.copy(actor, shuffle="algorithm.shuffle")
    if algorithm["filter_groups.enable"]:
        rounds = "filter_groups.max_num_gen_batches"
        put_filter_rounds(target, algorithm[rounds], algorithm.origin("filter_groups.enable", rounds))
        if data.has("gen_batch_size") and not run.converted("rollout.asynchronous"):
            target.copy(data, gen_batch_size="algorithm.filter.prompts_per_round")
        if run.converted("run.epochs"):
            target.note_difference(
                "run.epochs counts the prompts that are trained on. verl also counts those that the filter"
                " drops, and so ends sooner; set run.steps for the same length"
            )
    elif run.converted("algorithm.name") == "dapo":
        target.put("algorithm.filter", None, *algorithm.origin("filter_groups.enable"))


_LEVELS = {"token": "token", "seq_sum": "sequence", "seq_mean": "mean", "seq_max": "worst"}
_OLD_LEVELS = {"token": "token", "sequence": "sequence", "geometric": "mean"}  # up to verl 0.7.0
_MEASURES = {"k1": "weight", "k2": "mse", "k3": "k3"}


def _correction(run: VerlRun, target: ConvertedConfig) -> None:
    actor, scope = run.actor.own, run.source.scope(keys.CORRECTION, "algorithm.rollout_correction")
    if scope["rollout_is"]:
        *low, high = _bounds(scope, "rollout_is_threshold", scope["rollout_is_threshold"])
        target.put("algorithm.correction", "mask" if low else "truncate", *scope.origin("rollout_is"))
        target.copy(scope, rollout_is="algorithm.weight_level")
        target.put("algorithm.max_weight", high, *scope.origin("rollout_is_threshold"))
        if low:
            target.put("algorithm.min_weight", low[0], *scope.origin("rollout_is_threshold"))
    elif actor["tis_imp_ratio_cap"] > 0:
        target.put("algorithm.correction", "truncate", *actor.origin("tis_imp_ratio_cap"))
        target.copy(actor, tis_imp_ratio_cap="algorithm.max_weight")
    elif run.converted("rollout.max_staleness") or run.converted("rollout.quantization"):
        target.note_difference(
            "algorithm.correction: where the engine's policy differs, tokens get importance weights"
        )
    if scope["rollout_rs"]:
        names = filter(scope.has, ("rollout_rs", "rollout_rs_threshold", "rollout_rs_threshold_lower"))
        target.put("algorithm.reject", _rejection_rules(scope), *scope.origin(*names))


def _rejection_rules(scope: KeyScope) -> list[dict[str, Any]]:
    if level := _OLD_LEVELS.get(scope["rollout_rs"]):
        names = {
            "max": scope.given("rollout_rs_threshold", "rollout_is_threshold"),
            "min": "rollout_rs_threshold_lower",
        }
        return [
            {"level": level} | {key: _bounds(scope, n, scope[n])[-1] for key, n in names.items() if scope[n]}
        ]
    options, thresholds = (scope.required(name).split(",") for name in ("rollout_rs", "rollout_rs_threshold"))
    if len(thresholds) not in (1, len(options)):
        raise InputError(
            f"{scope.label('rollout_rs_threshold')} needs one entry, or one for each of rollout_rs"
        )
    rules = []
    for option, threshold in zip(options, thresholds * len(options), strict=False):
        level, _, measure = option.strip().rpartition("_")
        if level not in _LEVELS or measure not in _MEASURES:
            raise InputError(f"{scope.label('rollout_rs')}: {option!r:.80} is no rule such as seq_mean_k1")
        *low, high = _bounds(scope, "rollout_rs_threshold", threshold)
        # verl bounds the inverse of the weight.
        bounds = {"min": 1 / high, "max": 1 / low[0]} if low and measure == "k1" else {"max": high}
        rules.append({"level": _LEVELS[level], "measure": _MEASURES[measure], **bounds})
    return rules


def _bounds(scope: KeyScope, name: str, text: str) -> list[float]:
    """`HIGH` or `LOW_HIGH`."""
    parts = text.strip().split("_")
    if len(parts) > 2 or not all(re.fullmatch(r"\d*\.?\d+(e-?\d\d?)?", p) and float(p) for p in parts):
        raise InputError(f"{scope.label(name)}: should be a bound above 0, or LOW_HIGH, but is {text!r:.80}")
    return list(map(float, parts))


def _distillation(run: VerlRun, target: ConvertedConfig) -> None:
    scope, teacher = run.distillation, "teacher_models.teacher_model.model_path"
    if not scope["enabled"]:
        return
    if not scope.has(teacher) or run.converted("algorithm.name") != "grpo":
        raise InputError(
            f"distillation can be converted only for GRPO with one teacher, in {scope.label(teacher)}"
        )
    target.put("algorithm.name", "distill", *scope.origin("enabled"), *run.algorithm.origin("adv_estimator"))
    run.put_path("teacher.model.path", scope, teacher)
    target.note_difference(
        "distill's loss is the policy gradient of the reverse KL, whatever distillation_loss says"
    )
    if run.has_rewards:
        target.copy(scope, **{"distillation_loss.distillation_loss_coef": "algorithm.teacher_coef"})
    else:
        target.put("rewards", [], *scope.origin("distillation_loss.use_task_rewards"))

    if workers := scope["nnodes"] * scope["n_gpus_per_node"]:
        target.put("cluster.placement.teacher.workers", workers, *scope.origin("nnodes", "n_gpus_per_node"))
