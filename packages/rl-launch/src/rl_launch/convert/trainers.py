"""Each role's `trainer`, and where the role runs."""

from typing import Any

from rl_launch.convert import layout
from rl_launch.convert.draft import ONE_WORKER, Draft
from rl_launch.convert.keys import Heading
from rl_launch.convert.source import Run, Scope

_LAYOUT = {**ONE_WORKER, "rank_order": "tp-cp-ep-dp-pp"}
# A role inherits the actor's keys, so it has to undo those that it lacks.
_UNSET: dict[str, Any] = {
    **_LAYOUT,
    "warmup_steps": 0,
    "decay_steps": None,
    "min_lr": 0.0,
    "recompute": "none",
    "megatron": {},
    "ascend": {},
}
_KERNELS = {
    "use_fused_rmsnorm": "fused_rmsnorm",
    "use_fused_swiglu": "fused_swiglu",
    "use_fused_rotary_pos_emb": "fused_rotary",
}
SHARE = 0.3  # what MindSpeed-RL reserves for a second process on the actor's device


def translate(run: Run, draft: Draft) -> None:
    rl, source = run.rl, run.source
    draft.carry(rl, **{"actor_resource.num_npus": "cluster.workers"})
    if draft.npu:
        draft.put("cluster.device", "npu")
    size = str(rl["hccl_buffersize"])
    draft.put_for_npu("cluster.env.HCCL_BUFFSIZE", size, rl, "hccl_buffersize")
    draft.carry(run.actor, npu_deterministic="cluster.deterministic")

    draft.put("trainer.backend", "megatron")
    _trained(run, run.actor, draft)
    _budget(run, run.actor, draft, "micro_batch_tokens", "update_max_packing_token_size")
    _budget(run, run.actor, draft, "forward_batch_tokens", "actor_max_packing_token_size", "actor")
    if run.has_critic:
        critic, own = source.role("critic_config"), Draft(draft.npu)
        _trained(run, critic, own)
        for key in ("micro_batch_tokens", "forward_batch_tokens"):
            _budget(run, critic, own, key, "max_packing_token_size")
        _add_role(run, draft, "critic", critic, own, "critic_resource.num_npus")
    if run.has_reference:
        _reference(run, draft)
    if rl["reward_resource.num_npus"]:
        judge, own = source.role("reward_config"), Draft(draft.npu)
        layout.translate(judge, own)
        _budget(run, judge, own, "forward_batch_tokens", "ref_max_packing_token_size")
        draft.carry(judge, load="reward_model.model.path")
        draft.repoint("reward_model.model.path", "name a Hugging Face sequence classifier")
        _add_role(run, draft, "reward_model", judge, own, "reward_resource.num_npus")


def _trained(run: Run, role: Scope, draft: Draft) -> None:
    layout.translate(role, draft)
    draft.carry(role, lr="trainer.lr", weight_decay="trainer.weight_decay")
    betas = ("adam_beta1", "adam_beta2")
    draft.put("trainer.betas", [role[name] for name in betas], *role.origin(*betas))
    draft.put("trainer.max_grad_norm", role["clip_grad"] or None, *role.origin("clip_grad"))
    _schedule(run, role, draft)
    _memory(role, draft)
    for name, option in {**_KERNELS, "swap_optimizer": "swap_optimizer"}.items():
        if role[name]:
            draft.put_for_npu(f"trainer.ascend.{option}", True, role, name)
    for name in ("attention_dropout", "hidden_dropout"):
        if role[name]:
            draft.leave(role, name, Heading.CHANGES, "dropout is always off")
    if layout.has_experts(role) and role["moe_aux_loss_coeff"]:
        kind = role["moe_router_load_balancing_type"]
        reason = "the MoE auxiliary loss is not supported: it would make the gradient depend on batching"
        if "aux_loss" in kind:
            draft.leave(role, "moe_aux_loss_coeff", Heading.CHANGES, reason)
            draft.leave(role, "moe_router_load_balancing_type", Heading.NEEDLESS, "it names that loss")
        elif kind != "none":
            draft.leave(role, "moe_router_load_balancing_type", Heading.CHANGES, "routing is never balanced")


def _schedule(run: Run, role: Scope, draft: Draft) -> None:
    """Megatron's schedule spans `train_iters` drawn batches, and advances by the samples of each update."""
    steps = run.actor.required("train_iters")
    span = steps * run.actor.required("global_batch_size") / (run.trained_prompts * run.rl["epochs"])
    warmup = round(role["lr_warmup_fraction"] * span)
    if warmup:
        draft.put("trainer.warmup_steps", warmup, *role.origin("lr_warmup_fraction"))
    style = role["lr_decay_style"]
    decays = style in ("linear", "cosine")
    if decays or style == "constant":
        draft.put("trainer.decay", style if decays else "none", *role.origin("lr_decay_style"))
    else:
        draft.put("trainer.decay", "none")
        draft.leave(role, "lr_decay_style", Heading.CHANGES, "the rate stays constant; see trainer.decay")
    if decays:
        draft.carry(role, min_lr="trainer.min_lr")
        draft.put("trainer.decay_steps", max(round(span), warmup + 1), *run.actor.origin("train_iters"))


def _memory(role: Scope, draft: Draft) -> None:
    draft.carry(
        role,
        use_distributed_optimizer="trainer.distributed_optimizer",
        overlap_grad_reduce="trainer.overlap_grad_reduce",
    )
    options = {}
    if role["recompute_granularity"]:
        draft.carry(role, recompute_granularity="trainer.recompute")
    if role["recompute_granularity"] == "full":
        options = {name: name for name in ("recompute_method", "recompute_num_layers") if role.has(name)}
    if role["overlap_grad_reduce"] and role["ddp_bucket_size"]:
        options["ddp_bucket_size"] = "bucket_size"
    draft.carry(role, **{name: f"trainer.megatron.{option}" for name, option in options.items()})


def _budget(run: Run, role: Scope, draft: Draft, key: str, tokens: str, forward: str | None = None) -> None:
    """A micro-batch of so many samples becomes the tokens that they have at most."""
    rl, samples = run.rl, f"{forward}_forward_micro_batch_size"
    if rl["use_dynamic_bsz"]:
        draft.put(f"trainer.{key}", rl[tokens], *rl.origin("use_dynamic_bsz", tokens))
    else:
        scope, name = (rl, samples) if forward and rl[samples] else (role, "micro_batch_size")
        draft.put(f"trainer.{key}", scope[name] * run.sample_tokens, *scope.origin(name))


def _reference(run: Run, draft: Draft) -> None:
    rl, own = run.rl, Draft(draft.npu)
    integrated = rl["use_integrated_worker"]
    role = run.actor if integrated else run.source.role("ref_config")
    layout.translate(role, own)
    _budget(run, role, own, "forward_batch_tokens", "ref_max_packing_token_size", "ref")
    if integrated and rl[name := "integrated_mode_config.ref_model_load_path"]:
        draft.carry(rl, **{name: "reference.model.path"})
        draft.repoint("reference.model.path", "name a Hugging Face folder, not a Megatron checkpoint")
    _add_role(run, draft, "reference", role, own, None if integrated else "reference_resource.num_npus")


def _add_role(run: Run, draft: Draft, name: str, role: Scope, own: Draft, resource: str | None) -> None:
    """Only what differs from the actor is written, so that an override of `trainer` reaches every role."""
    rl, actor = run.rl, {key: s.value for key, s in draft.settings.items() if key.startswith("trainer.")}
    for text in own.changes:
        draft.change(text)
    draft.listed = {**own.listed, **draft.listed}
    whole: list[str] = []  # a mapping is inherited whole or not at all
    for option, unset in _UNSET.items():
        if name == "critic" or option in _LAYOUT:
            mine, theirs = (_part(d, f"trainer.{option}") for d in (own, draft))
            if theirs and not mine:
                own.put(f"trainer.{option}", unset)
            if isinstance(unset, dict) and mine != theirs:
                whole += _part(own, f"trainer.{option}")
    for key, setting in own.settings.items():
        if key in whole or setting.value != actor.get(key, _UNSET.get(key.removeprefix("trainer."))):
            draft.put(f"{name}.{key}", setting.value, *setting.origins)
        for origin in set(setting.origins) & role.values.keys():
            entry = (Heading.NEEDLESS, f"the {name} inherits it from the actor", role.values[origin])
            draft.listed.setdefault(origin, entry)

    if name != "reward_model" and role["model"] != run.actor["model"]:
        draft.carry(role, load=f"{name}.model.path")
        draft.repoint(f"{name}.model.path", "name a Hugging Face folder, not a Megatron checkpoint")
    elif name != "reward_model" and role["load"] != run.actor["load"]:
        draft.leave(
            role, "load", Heading.CHANGES, f"the {name} starts from model.path; see {name}.model.path"
        )

    if resource and not rl["use_integrated_worker"]:
        draft.carry(rl, **{resource: f"cluster.placement.{name}.workers"})
    elif resource and any(f"{name}.trainer.{option}" in draft.settings for option in _LAYOUT):
        draft.put(f"cluster.placement.{name}.share", SHARE, *rl.origin("use_integrated_worker", resource))
    elif resource:
        draft.leave(rl, resource, Heading.NEEDLESS, f"the {name} takes turns on the actor's workers")


def _part(draft: Draft, key: str) -> dict[str, Any]:
    return {name: s.value for name, s in draft.settings.items() if f"{name}.".startswith(f"{key}.")}
