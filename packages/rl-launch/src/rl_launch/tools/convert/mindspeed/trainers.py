"""Converts the roles that run on a trainer: their optimisers, adapters, weights and placement."""

import math
from pathlib import Path

from rl_launch.tools.convert.equivalents import LAYOUT, add_role, linear_layers, put_lora_targets
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.mindspeed.layout import DEVICE_SHARE, translate_layout
from rl_launch.tools.convert.mindspeed.source import MindSpeedRun, has_experts
from rl_launch.tools.convert.output import ConvertedConfig

_KERNELS = {
    "use_fused_rmsnorm": "fused_rmsnorm",
    "use_fused_swiglu": "fused_swiglu",
    "use_fused_rotary_pos_emb": "fused_rotary",
}


def translate_trainers(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl, source = run.rl, run.source
    target.copy(rl, **{"actor_resource.num_npus": "cluster.workers"})
    size = str(rl["hccl_buffersize"])
    target.put_for_npu("cluster.env.HCCL_BUFFSIZE", size, rl, "hccl_buffersize")
    _actor(run, target)
    _budget(run, run.actor, target, "micro_batch_tokens", "update_max_packing_token_size")
    _budget(run, run.actor, target, "forward_batch_tokens", "actor_max_packing_token_size", "actor")
    if run.has_critic:
        critic, own = source.role("critic_config"), ConvertedConfig(target.npu)
        _trained_role(run, critic, own)
        for key in ("micro_batch_tokens", "forward_batch_tokens"):
            _budget(run, critic, own, key, "max_packing_token_size")
        _add_role(run, target, "critic", critic, own, "critic_resource.num_npus")
    if run.has_reference:
        _reference(run, target)
    if rl["reward_resource.num_npus"]:
        reward_model, own = source.role("reward_config"), ConvertedConfig(target.npu)
        translate_layout(reward_model, own)
        _budget(run, reward_model, own, "forward_batch_tokens", "ref_max_packing_token_size")
        _own_weights(run, target, "reward_model", reward_model, reward_model, "load")
        _add_role(run, target, "reward_model", reward_model, own, "reward_resource.num_npus")


def translate_dpo_trainer(run: MindSpeedRun, target: ConvertedConfig) -> None:
    actor = run.actor
    _actor(run, target)
    tokens = 2 * actor["micro_batch_size"] * actor["seq_length"]  # a micro-batch counts pairs
    target.put("trainer.micro_batch_tokens", tokens, *actor.origin("micro_batch_size", "seq_length"))
    if actor["ref_model"] and Path(actor["ref_model"]) != Path(actor["load"] or ""):
        _own_weights(run, target, "reference", actor, actor, "ref_model")

    def ranks(*kinds: str) -> int:
        sizes = (target.settings.get(f"trainer.{kind}_parallel") for kind in kinds)
        return math.prod(size.value for size in sizes if size)

    workers = ranks("pipeline") * math.lcm(ranks("tensor", "context"), ranks("expert", "expert_tensor"))
    target.put("cluster.workers", workers)
    target.note_difference(
        f"cluster.workers: {workers} is the fewest for this layout. Set it to the number of processes that"
        " torchrun started, which the file does not say"
    )


def _actor(run: MindSpeedRun, target: ConvertedConfig) -> None:
    if target.npu:
        target.put("cluster.device", "npu")
    target.copy(run.actor, npu_deterministic="cluster.deterministic")
    target.put("trainer.backend", "megatron")
    _trained_role(run, run.actor, target)


def _trained_role(run: MindSpeedRun, role: KeyScope, target: ConvertedConfig) -> None:
    translate_layout(role, target)
    _lora(role, target)
    target.copy(role, lr="trainer.lr", weight_decay="trainer.weight_decay")
    betas = ("adam_beta1", "adam_beta2")
    target.put("trainer.betas", [role[name] for name in betas], *role.origin(*betas))
    target.put("trainer.max_grad_norm", role["clip_grad"] or None, *role.origin("clip_grad"))
    _schedule(run, role, target)
    _memory(role, target)
    _overlap(role, target)
    for name, option in {**_KERNELS, "swap_optimizer": "swap_optimizer"}.items():
        if role[name]:
            target.put_for_npu(f"trainer.ascend.{option}", True, role, name)
    for name in ("attention_dropout", "hidden_dropout"):
        if role[name]:
            target.skip(role, name, Heading.CHANGES, "dropout is always off")
    if has_experts(role) and role["moe_aux_loss_coeff"]:
        kind = role["moe_router_load_balancing_type"]
        reason = "the MoE auxiliary loss is not supported: it would make the gradient depend on batching"
        if "aux_loss" in kind:
            target.skip(role, "moe_aux_loss_coeff", Heading.CHANGES, reason)
            target.skip(role, "moe_router_load_balancing_type", Heading.NEEDLESS, "it names that loss")
        elif kind != "none":
            target.skip(role, "moe_router_load_balancing_type", Heading.CHANGES, "routing is never balanced")


def _lora(role: KeyScope, target: ConvertedConfig) -> None:
    if not (named := list(dict.fromkeys(role["lora_target_modules"]))):
        return
    # Latent attention's ranks have nothing to do with adapters.
    layers = linear_layers(latent=bool(role["kv_lora_rank"]), latent_query=bool(role["q_lora_rank"]))
    target.copy(role, lora_r="model.lora.rank", lora_alpha="model.lora.alpha")
    put_lora_targets(target, role, "lora_target_modules", named, layers)


def _schedule(run: MindSpeedRun, role: KeyScope, target: ConvertedConfig) -> None:
    """Megatron's schedule spans `train_iters` drawn batches, and advances by the samples of each update."""
    steps = run.actor.required("train_iters")
    epochs = 1 if run.is_offline else run.rl["epochs"]
    span = steps * run.actor.required("global_batch_size") / (run.trained_prompts * epochs)
    warmup = round(role["lr_warmup_fraction"] * span)
    if warmup:
        target.put("trainer.warmup_steps", warmup, *role.origin("lr_warmup_fraction"))
    style = role["lr_decay_style"]
    decays = style in ("linear", "cosine")
    if decays or style == "constant":
        target.put("trainer.decay", style if decays else "none", *role.origin("lr_decay_style"))
    else:
        target.put("trainer.decay", "none")
        target.skip(role, "lr_decay_style", Heading.CHANGES, "the rate stays constant; see trainer.decay")
    if decays:
        target.copy(role, min_lr="trainer.min_lr")
        target.put("trainer.decay_steps", max(round(span), warmup + 1), *run.actor.origin("train_iters"))


def _memory(role: KeyScope, target: ConvertedConfig) -> None:
    target.copy(
        role,
        use_distributed_optimizer="trainer.distributed_optimizer",
        overlap_grad_reduce="trainer.overlap_grad_reduce",
    )
    options = {}
    if role["recompute_granularity"]:
        target.copy(role, recompute_granularity="trainer.recompute")
    if role["recompute_granularity"] == "full":
        options = {name: name for name in ("recompute_method", "recompute_num_layers") if role.has(name)}
    if role["overlap_grad_reduce"] and role["ddp_bucket_size"]:
        options["ddp_bucket_size"] = "bucket_size"
    target.copy(role, **{name: f"trainer.megatron.{option}" for name, option in options.items()})


def _overlap(role: KeyScope, target: ConvertedConfig) -> None:
    if role["overlap_param_gather"] and role["use_distributed_optimizer"] and role["overlap_grad_reduce"]:
        target.copy(role, overlap_param_gather="trainer.overlap_param_gather")
    if not (role["tp_comm_overlap"] and role["tensor_model_parallel_size"] > 1):
        return
    if target.npu or not role["bf16"]:
        target.skip(role, "tp_comm_overlap", Heading.LACKING, "it needs Transformer Engine on CUDA, and bf16")
    else:
        target.copy(role, tp_comm_overlap="trainer.tp_comm_overlap")


def _budget(
    run: MindSpeedRun,
    role: KeyScope,
    target: ConvertedConfig,
    key: str,
    tokens: str,
    forward: str | None = None,
) -> None:
    """Convert a micro-batch size in samples to a token budget, assuming the longest sample."""
    rl, samples = run.rl, f"{forward}_forward_micro_batch_size"
    if rl["use_dynamic_bsz"]:
        target.put(f"trainer.{key}", rl[tokens], *rl.origin("use_dynamic_bsz", tokens))
    else:
        scope, name = (rl, samples) if forward and rl[samples] else (role, "micro_batch_size")
        target.put(f"trainer.{key}", scope[name] * run.sample_tokens, *scope.origin(name))


def _reference(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl, own = run.rl, ConvertedConfig(target.npu)
    integrated, path = rl["use_integrated_worker"], "integrated_mode_config.ref_model_load_path"
    if integrated and run.actor["lora_target_modules"] and (rl["share_backbone"] or not rl[path]):
        target.skip(rl, path, Heading.NEEDLESS, "the reference is the actor with its adapter off")
        return
    role = run.actor if integrated else run.source.role("ref_config")
    translate_layout(role, own)
    _budget(run, role, own, "forward_batch_tokens", "ref_max_packing_token_size", "ref")
    if integrated and rl[path]:
        _own_weights(run, target, "reference", role, rl, path)
    _add_role(run, target, "reference", role, own, None if integrated else "reference_resource.num_npus")


def _add_role(
    run: MindSpeedRun,
    target: ConvertedConfig,
    name: str,
    role: KeyScope,
    own: ConvertedConfig,
    resource: str | None,
) -> None:
    rl = run.rl
    add_role(target, name, own, role.values)
    loads_another = role["load"] and Path(role["load"]) != Path(run.actor["load"] or "")
    if name != "reward_model" and (loads_another or role["model"] != run.actor["model"]):
        _own_weights(run, target, name, role, role, "load")

    if resource and not rl["use_integrated_worker"]:
        target.copy(rl, **{resource: f"cluster.placement.{name}.workers"})
    elif resource and any(f"{name}.trainer.{option}" in target.settings for option in LAYOUT):
        target.put(
            f"cluster.placement.{name}.share", DEVICE_SHARE, *rl.origin("use_integrated_worker", resource)
        )
    elif resource:
        target.skip(rl, resource, Heading.NEEDLESS, f"the {name} takes turns on the actor's workers")


def _own_weights(
    run: MindSpeedRun, target: ConvertedConfig, name: str, role: KeyScope, scope: KeyScope, key: str
) -> None:
    """The role `name` starts from the checkpoint in this `key` of `scope`, and not from the actor's."""
    model = f"{name}.model"
    target.copy(scope, **{key: f"{model}.path"})
    if run.rl["is_multimodal"] and not run.is_offline:
        target.note_path(f"{model}.path", "name a Hugging Face folder, not a Megatron checkpoint")
        return
    target.note_path(f"{model}.path", "name the Megatron checkpoint, or a Hugging Face folder")
    if not run.reads_checkpoints or role["tokenizer_name_or_path"] != run.actor["tokenizer_name_or_path"]:
        target.copy(role, tokenizer_name_or_path=f"{model}.megatron_hf_config")
    if role["model"] != run.actor["model"]:
        target.note_path(
            f"{model}.megatron_hf_config", f"name a folder with the config.json of {role['model']}"
        )
    inherited = target.settings.get("model.megatron_tp_extend_ep")
    if has_experts(role) and not (inherited and inherited.value == role["moe_tp_extend_ep"]):
        target.copy(role, moe_tp_extend_ep=f"{model}.megatron_tp_extend_ep")
