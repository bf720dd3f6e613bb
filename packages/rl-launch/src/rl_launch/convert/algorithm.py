"""What is learnt: the sections `data`, `algorithm` and `run`."""

import math

from rl_core import InputError
from rl_launch.convert import rewards
from rl_launch.convert.draft import Draft
from rl_launch.convert.keys import Heading
from rl_launch.convert.source import Run

_ESTIMATORS = {"kl": "k1", "abs": "abs", "mse": "mse", "low_var_kl": "k3"}
_MANY_ROUNDS = 1000


def translate(run: Run, draft: Draft) -> None:
    _data(run, draft)
    _objective(run, draft)
    _average(run, draft)
    _kl(run, draft)
    _batches(run, draft)
    rewards.translate(run, draft)
    _claims(run, draft)


def _data(run: Run, draft: Draft) -> None:
    actor, rl = run.actor, run.rl
    draft.carry(actor, tokenizer_name_or_path="model.path", data_path="data.train")
    draft.put("model.dtype", "bfloat16" if actor["bf16"] else "float32", *actor.origin("bf16"))
    draft.carry(rl, max_prompt_length="data.max_prompt_tokens")
    draft.put("data.shuffle", not actor["no_shuffle"], *actor.origin("no_shuffle"))
    checkpoint = f", not the Megatron checkpoint {actor['load']}" if actor["load"] else ""
    draft.repoint("model.path", f"name a Hugging Face folder with the weights to start from{checkpoint}")
    if rl["is_multimodal"]:
        draft.repoint("data.train", "name the Parquet file with the training rows")
    else:
        draft.repoint(
            "data.train",
            "name the file that was preprocessed, not the .bin and .idx files made from it. An instruction"
            " that its prompt_type added goes in data.system_prompt or data.suffix",
        )
        cut = actor["seq_length"] or rl["max_prompt_length"]
        if cut < rl["max_prompt_length"] or (run.stage == "ray_ppo" and cut > rl["max_prompt_length"]):
            reason = "prompts were cut to this; here those over data.max_prompt_tokens are dropped"
            draft.leave(actor, "seq_length", Heading.CHANGES, reason)
        if any(actor["split"][1:]):
            draft.leave(
                actor, "split", Heading.CHANGES, "all rows are trained on; hold some out in data.eval"
            )


def _objective(run: Run, draft: Draft) -> None:
    rl = run.rl
    if rl["adv_estimator"] == "gae" and not run.has_critic:
        raise InputError(f"{rl.title('adv_estimator')}: gae needs a critic, which only stage ray_ppo has")
    name = "ppo" if run.has_critic else "dapo" if run.stage == "ray_dapo" else "grpo"
    draft.put("algorithm.name", name, *run.actor.origin("stage"), *rl.origin("adv_estimator"))
    draft.carry(
        rl, n_samples_per_prompt="algorithm.samples_per_prompt", entropy_coeff="algorithm.entropy_coef"
    )
    higher = name == "dapo" and rl["clip_higher_enable"]
    for side in ("low", "high"):
        key = f"clip_ratio_{side}" if higher else "clip_ratio"
        draft.put(
            f"algorithm.clip_{side}", rl[key], *rl.origin(key, *["clip_higher_enable"] * (name == "dapo"))
        )
    if run.has_critic:
        draft.carry(
            rl, gamma="algorithm.gamma", lam="algorithm.gae_lambda", cliprange_value="critic.value_clip"
        )


def _average(run: Run, draft: Draft) -> None:
    """There, the loss is a mean over each micro-batch's tokens, and then over the micro-batches."""
    rl = run.rl
    singly = run.actor["micro_batch_size"] == 1 and not rl["use_dynamic_bsz"]
    if run.stage == "ray_dapo":
        by_token, origins = rl["token_level_loss"], rl.origin("token_level_loss")
    else:
        by_token, origins = not singly, [*run.actor.origin("micro_batch_size"), *rl.origin("use_dynamic_bsz")]
    draft.put("algorithm.average", "token" if by_token else "sequence", *origins)
    if by_token:
        draft.change(
            "algorithm.average: token is the mean over all tokens of an update. MindSpeed-RL takes it within"
            " each micro-batch" + ", which at micro_batch_size 1 amounts to average: sequence" * singly
        )


def _kl(run: Run, draft: Draft) -> None:
    rl = run.rl
    switch = rl.origin("use_kl_in_reward") if run.has_critic else []
    if not run.has_reference:
        cause = rl.origin("init_kl_coef") if run.stage == "ray_grpo" else run.actor.origin("stage")
        draft.put("algorithm.kl_coef", 0.0, *(switch or cause))
        return
    draft.put("algorithm.kl_coef", rl["init_kl_coef"], *rl.origin("init_kl_coef"), *switch)
    draft.put("algorithm.kl_estimator", _ESTIMATORS[rl["kl_penalty"]], *rl.origin("kl_penalty"))
    if run.has_critic and rl["kl_ctrl_type"] == "adaptive":
        draft.put("algorithm.kl_target", rl["kl_target"], *rl.origin("kl_ctrl_type", "kl_target"))
        draft.carry(rl, kl_horizon="algorithm.kl_horizon_samples")
    elif rl["kl_ctrl_type"] == "adaptive":
        draft.leave(rl, "kl_ctrl_type", Heading.NEEDLESS, "only PPO adapts the coefficient there")


def _batches(run: Run, draft: Draft) -> None:
    actor, rl = run.actor, run.rl
    draft.carry(actor, train_iters="run.steps")
    if run.filters:
        draft.carry(rl, filter_groups_train_batch_size="run.prompts_per_step")
        draft.carry(actor, global_batch_size="algorithm.filter.prompts_per_round")
        rounds = rl["filter_groups_max_batches"]
        origins = rl.origin("filter_groups_enable", "filter_groups_max_batches")
        draft.put("algorithm.filter.max_rounds", rounds if rounds > 0 else _MANY_ROUNDS, *origins)
        if rounds <= 0:
            draft.change(f"algorithm.filter.max_rounds: {_MANY_ROUNDS} stands for no limit")
    else:
        draft.carry(actor, global_batch_size="run.prompts_per_step")
        if run.stage == "ray_dapo":
            draft.put("algorithm.filter", None, *rl.origin("filter_groups_enable"))
    draft.carry(actor, seed="run.seed", save_interval="run.save_every")
    if rl["mini_batch_size"] < run.trained_prompts:
        draft.carry(rl, mini_batch_size="algorithm.prompts_per_update")
    draft.carry(rl, epochs="algorithm.epochs", shuffle_mini_batch="algorithm.shuffle")


def _claims(run: Run, draft: Draft) -> None:
    """Dispatch sizes count samples, and claims count prompts."""
    rl = run.rl
    for name, stage, exists in (
        ("reward_dispatch_size", "score", True),
        ("ref_dispatch_size", "reference", run.has_reference),
        ("critic_value_dispatch_size", "values", run.has_critic),
        ("actor_logprob_dispatch_size", "old_logprobs", run.has_old_logprobs),
    ):
        if exists and rl[name]:
            prompts = math.ceil(rl[name] / rl["n_samples_per_prompt"])
            draft.put(f"cluster.claim_prompts.{stage}", prompts, *rl.origin(name))
