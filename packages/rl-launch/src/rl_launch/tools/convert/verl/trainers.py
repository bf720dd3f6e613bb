"""Converts the actor, the critic and the reference: their models, adapters, optimisers and layouts."""

import re

from rl_launch.tools.convert.equivalents import add_role, linear_layers, put_lora_targets
from rl_launch.tools.convert.keys import Heading, KeyScope
from rl_launch.tools.convert.output import ConvertedConfig
from rl_launch.tools.convert.verl import keys
from rl_launch.tools.convert.verl.data import files_of
from rl_launch.tools.convert.verl.run import TrainedRole, VerlRun, as_mapping, entries_of

_VISION_MODEL = re.compile(r"[-_]VL([-_]|$)|GLM-[\d.]+V|MiniCPM-[oV]", re.IGNORECASE)
_VISION_DATA = re.compile(r"geo3k|geometry3k", re.IGNORECASE)
_TRANSFORMER = "override_transformer_config."
_KERNELS = {
    "use_fused_rmsnorm": "rmsnorm",
    "use_fused_swiglu": "swiglu",
    "use_fused_rotary_pos_emb": "rotary",
}
# Megatron-Bridge's names for the parts of a fused layer, and for latent attention.
_SEPARATE_LAYERS = {
    "linear_q": ["q_proj"],
    "linear_k": ["k_proj"],
    "linear_v": ["v_proj"],
    "linear_fc1_up": ["up_proj"],
    "linear_fc1_gate": ["gate_proj"],
    "linear_q_proj": ["q_proj"],
    "linear_q_down_proj": ["q_a_proj"],
    "linear_q_up_proj": ["q_b_proj"],
    "linear_kv_down_proj": ["kv_a_proj_with_mqa"],
    "linear_kv_up_proj": ["kv_b_proj"],
}


def translate_actor(run: VerlRun, target: ConvertedConfig) -> None:
    actor = run.actor
    _model(run, target)
    target.put("trainer.backend", "megatron" if run.is_megatron else "transformers", *run.backend_origins)
    if run.is_megatron:
        _layout(actor.engine, target)
        target.without_backends += ["engine=fsdp" if run.is_sft else "actor_rollout_ref.actor.strategy=fsdp"]
    elif run.backend not in ("fsdp", "fsdp2", "dp"):
        target.note_difference(
            f"verl's engine {run.backend:.40} becomes the built-in trainer, which uses FSDP"
        )
    _trained_role(run, actor, target)
    _vision(run, target)


def _model(run: VerlRun, target: ConvertedConfig) -> None:
    model, engine = run.actor.model, run.actor.engine
    path = model.given("partial_pretrain", "path")
    run.put_path("model.path", model, path)
    for name in ("tokenizer_path", "hf_config_path"):
        if model.has(name) and model.values[model.label(name)] != model.values.get(model.label(path)):
            target.skip(model, name, Heading.CHANGES, "the tokenizer and config.json come from model.path")
    if model["trust_remote_code"] and not run.is_megatron:
        target.copy(model, trust_remote_code="model.trust_remote_code")
    if model.has("external_lib"):
        target.copy(model, external_lib="model.imports")
    if engine["dtype"] in ("float32", "fp32"):
        target.put("model.dtype", "float32", *engine.origin("dtype"))
    elif engine["dtype"] in ("float16", "fp16"):
        target.skip(
            engine, "dtype", Heading.CHANGES, "the model computes in bfloat16 where the hardware has it"
        )
    fields = {}
    for key, value in entries_of(model, "override_config").items():
        name = key.partition(".override_config.")[2]
        if re.search("dropout|pdrop|attn_implementation", name) or (
            name.endswith("freeze_moe_router") and not value
        ):
            target.listed[key] = (
                Heading.NEEDLESS,
                "there is no dropout, and the backend picks its attention",
                value,
            )
        elif name.startswith("moe_config."):
            target.listed[key] = (Heading.CHANGES, "the routers are trained", value)
            target.note_difference(f"{key}: the routers are trained")
        else:
            fields[key] = value
    if fields:
        # On Megatron, older releases have the model's fields one level down.
        lifted = {key.replace(".model_config.", "."): value for key, value in fields.items()}
        target.put("model.overrides", as_mapping(lifted, "override_config"), *fields)


def _vision(run: VerlRun, target: ConvertedConfig) -> None:
    """verl trains a model's vision tower by default, and DockRL does not. Only names tell that it has one."""
    own, model = run.actor.own, run.actor.model
    frozen = not run.is_sft and own["freeze_vision_tower"]
    # A script names a column of media only if its data has one. A copy of verl's whole config always does.
    names_media = any(map(run.data.has, ("image_key", "video_key"))) and not run.data.has(
        "return_raw_input_ids"
    )
    is_vision = (
        _VISION_MODEL.search(run.converted("model.path"))
        or _VISION_DATA.search(" ".join(files_of(run, "data.train")))
        or frozen
        or names_media
    )
    if not is_vision:
        return
    target.assumptions.append("by its name or its data, the model was taken to read images; see model.freeze")
    origins = [] if run.is_sft else own.origin("freeze_vision_tower")
    parts = ["tower"] if frozen else []
    excluded = target.settings.get("model.lora.exclude")
    if excluded and re.fullmatch(r"\W*(visual|vision\w*)\W*", str(excluded.value)):
        del target.settings["model.lora.exclude"]
        parts, origins = ["tower", "projector"], model.origin("exclude_modules")
    elif run.converted("model.lora.targets") not in (None, "all-linear") or (
        run.is_megatron and _has_lora(target)
    ):
        parts = ["tower", "projector"]
    target.put("model.freeze", parts, *origins)
    if not run.is_sft and (options := entries_of(run.data, "mm_processor_kwargs")):
        target.put("model.processor", as_mapping(options, "mm_processor_kwargs"), *options)


def _has_lora(target: ConvertedConfig) -> bool:
    return any(key.startswith("model.lora.") for key in target.settings)


def _trained_role(run: VerlRun, role: TrainedRole, target: ConvertedConfig) -> None:
    (_megatron_lora if run.is_megatron else _peft_lora)(run, role.model, target)
    _optimizer(run, role, target)
    _schedule(run, role.optim, target)
    if run.is_megatron:
        _megatron_memory(role, target)
    else:
        recompute = "full" if role.model["enable_gradient_checkpointing"] else "none"
        target.put("trainer.recompute", recompute, *role.model.origin("enable_gradient_checkpointing"))
        if role.engine[on_host := role.engine.given("cpu_offload", "offload_policy")]:
            target.copy(role.engine, **{on_host: "trainer.optimizer_on_host"})
    prefix = "" if run.is_sft else "ppo_"
    names = ("use_dynamic_bsz", f"{prefix}max_token_len_per_gpu", f"{prefix}micro_batch_size")
    put_token_budget(run, target, "trainer.micro_batch_tokens", role.own, *names)


def _peft_lora(run: VerlRun, model: KeyScope, target: ConvertedConfig) -> None:
    if model.has("lora_adapter_path"):
        target.put(
            "model.lora.path",
            run.path("model.lora.path", model, "lora_adapter_path"),
            *model.origin("lora_adapter_path"),
        )
        for name in ("lora_rank", "lora_alpha", "target_modules", "exclude_modules"):
            target.skip(model, name, Heading.NEEDLESS, "the adapter's own config says this")
    elif model["lora_rank"]:
        target.copy(
            model,
            lora_rank="model.lora.rank",
            lora_alpha="model.lora.alpha",
            target_modules="model.lora.targets",
        )
        if model["exclude_modules"]:
            target.copy(model, exclude_modules="model.lora.exclude")
    elif model["lora.rank"]:
        reason = "on FSDP, verl reads only lora_rank, and so all weights are trained"
        target.skip(model, "lora.rank", Heading.CHANGES, reason)


def _megatron_lora(run: VerlRun, model: KeyScope, target: ConvertedConfig) -> None:
    if not model["lora.rank"]:
        if model["lora_rank"]:
            reason = "on Megatron, verl reads only lora.rank, and so all weights are trained"
            target.skip(model, "lora_rank", Heading.CHANGES, reason)
        return
    target.copy(model, **{"lora.rank": "model.lora.rank", "lora.alpha": "model.lora.alpha"})
    named = model["lora.target_modules"]
    layers = linear_layers() | {name: _SEPARATE_LAYERS[name] for name in named if name in _SEPARATE_LAYERS}
    put_lora_targets(target, model, "lora.target_modules", named, layers)
    if model["lora.type"] not in ("lora", "canonical_lora") or model.has("lora.adapter_path"):
        name = model.given("lora.adapter_path", "lora.type")
        reason = "a new adapter is trained on the language model; model.lora.path takes a PEFT folder"
        target.skip(model, name, Heading.CHANGES, reason)


def _optimizer(run: VerlRun, role: TrainedRole, target: ConvertedConfig) -> None:
    optim, passed = role.optim, "override_optimizer_config."
    target.copy(optim, lr="trainer.lr", weight_decay="trainer.weight_decay")
    if run.is_megatron:
        names = (f"{passed}adam_beta1", f"{passed}adam_beta2")
        if given := list(filter(optim.has, names)):
            target.put(
                "trainer.betas", [optim[names[0]] or 0.9, optim[names[1]] or 0.999], *optim.origin(*given)
            )
        target.skip(optim, "betas", Heading.NEEDLESS, "verl does not hand it to Megatron's Adam")
    else:
        target.copy(optim, betas="trainer.betas")
    if optim.has(eps := optim.given(f"{passed}eps", f"{passed}adam_eps", "eps")):
        target.copy(optim, **{eps: "trainer.eps"})
    # verl's FSDP workers read `grad_clip` up to 0.7, and its other trainers read the optimiser's key.
    scope, name = optim, optim.given("grad_clip", "clip_grad")
    if not (run.is_sft or run.is_megatron) and role.own.has("grad_clip") and optim[name] == 1:
        scope, name = role.own, "grad_clip"
    target.put("trainer.max_grad_norm", scope[name] or None, *scope.origin(name))


def _schedule(run: VerlRun, optim: KeyScope, target: ConvertedConfig) -> None:
    """verl's schedule advances once a step, as ours does."""
    styles = ("lr_decay_style",) if run.is_megatron else ("warmup_style", "lr_scheduler", "lr_scheduler_type")
    style = optim.given(*styles)
    decays = optim[style] in ("linear", "cosine")
    if decays or optim[style] == "constant":
        target.put("trainer.decay", optim[style] if decays else "none", *optim.origin(style))
    else:
        target.put("trainer.decay", "none")
        target.skip(optim, style, Heading.CHANGES, "the rate stays constant; see trainer.decay")
    span = optim["lr_decay_steps"] if run.is_megatron else None
    ratio = optim.given("warmup_steps_ratio", "lr_warmup_steps_ratio")
    if optim["lr_warmup_steps"] > 0:
        target.copy(optim, lr_warmup_steps="trainer.warmup_steps")
    elif optim[ratio] and (steps := span or run.steps):
        target.put("trainer.warmup_steps", int(optim[ratio] * steps), *optim.origin(ratio))
    elif optim[ratio]:
        reason = (
            "there is no warm-up, since the number of steps depends on data that could not be read here."
            " Convert where the data is, or set trainer.warmup_steps to this share of the steps"
        )
        target.skip(optim, ratio, Heading.CHANGES, reason)
    if not decays:
        return
    if span:
        target.copy(optim, lr_decay_steps="trainer.decay_steps")
    floor = "min_lr" if run.is_megatron else optim.given("lr_min", "min_lr_ratio")
    if optim[floor]:
        lowest = optim[floor] * (optim["lr"] if floor == "min_lr_ratio" else 1)
        target.put("trainer.min_lr", float(f"{lowest:.12g}"), *optim.origin(floor))


def _layout(engine: KeyScope, target: ConvertedConfig) -> None:
    tensor = engine.given("tp", "tensor_model_parallel_size")
    pipeline = engine.given("pp", "pipeline_model_parallel_size")
    virtual = engine.given("vpp", "virtual_pipeline_model_parallel_size")
    context, experts = (
        engine.given("cp", "context_parallel_size"),
        engine.given("ep", "expert_model_parallel_size"),
    )
    target.copy(engine, **{tensor: "trainer.tensor_parallel", pipeline: "trainer.pipeline_parallel"})
    if engine[pipeline] > 1 and engine.has(virtual):
        target.copy(engine, **{virtual: "trainer.virtual_stages"})
    for name, key in ((context, "context_parallel"), (experts, "expert_parallel")):
        if engine.has(name):
            target.copy(engine, **{name: f"trainer.{key}"})
    # Megatron splits each expert like the other matrices, unless it is told otherwise.
    within = engine.given("etp", "expert_tensor_parallel_size", tensor)
    if engine[experts] > 1:
        target.copy(engine, **{within: "trainer.expert_tensor_parallel"})
    if engine.has("use_distributed_optimizer"):
        target.copy(engine, use_distributed_optimizer="trainer.distributed_optimizer")


def _megatron_memory(role: TrainedRole, target: ConvertedConfig) -> None:
    engine, granularity = role.engine, f"{_TRANSFORMER}recompute_granularity"
    if engine.has(granularity):
        target.copy(engine, **{granularity: "trainer.recompute"})
    elif role.model.has(switch := "enable_gradient_checkpointing") and role.model[switch]:
        target.put("trainer.recompute", "full", *role.model.origin(switch))
    for name in ("recompute_method", "recompute_num_layers") if engine[granularity] == "full" else ():
        if engine.has(_TRANSFORMER + name):
            target.copy(engine, **{_TRANSFORMER + name: f"trainer.megatron.{name}"})
    for name, kernel in _KERNELS.items():
        if engine[_TRANSFORMER + name]:
            target.put_for_npu(f"trainer.ascend.fused_{kernel}", True, engine, _TRANSFORMER + name)


def put_token_budget(
    run: VerlRun, target: ConvertedConfig, key: str, scope: KeyScope, switch: str, tokens: str, samples: str
) -> None:
    """A micro-batch's size in tokens for each replica. One in samples assumes the longest sample.

    `switch` names the key that chooses between `tokens`, which are per GPU, and `samples`.
    """
    if run.is_fsdp_sft:
        is_dynamic = False
    else:
        is_dynamic = (scope if scope.has(switch) else run.actor.own)[
            switch if scope.has(switch) else "use_dynamic_bsz"
        ]
    if is_dynamic and scope[tokens]:
        ranks = run.converted("trainer.context_parallel") or 1
        target.put(key, scope[tokens] * ranks, *scope.origin(*filter(scope.has, [switch]), tokens))
    elif not is_dynamic and scope[name := scope.given(f"{samples}_per_gpu", samples, f"{samples}_per_gpu")]:
        each = scope[name] if name != samples else max(1, scope[name] // _replicas(run))
        target.put(key, each * run.sample_tokens, *scope.origin(name))


def _replicas(run: VerlRun) -> int:
    workers = int(run.converted("cluster.workers"))
    for axis in ("tensor", "pipeline", "context"):
        workers //= run.converted(f"trainer.{axis}_parallel") or 1
    return max(1, workers)


def translate_other_roles(run: VerlRun, target: ConvertedConfig) -> None:
    names = ("log_prob_use_dynamic_bsz", "log_prob_max_token_len_per_gpu", "log_prob_micro_batch_size")
    put_token_budget(run, target, "trainer.forward_batch_tokens", run.rollout, *names)
    if run.has_critic:
        _critic(run, target)
    if not run.has_reference:
        return
    scope, own = run.source.scope(keys.REFERENCE, "actor_rollout_ref.ref"), ConvertedConfig(target.npu)
    run.engine_of("actor_rollout_ref.ref")
    if "model.lora.path" in target.settings:  # ours would be the adapter as it was loaded
        target.put("reference.model.lora", None, *run.actor.model.origin("lora_adapter_path"))
    elif _has_lora(target):  # any setting of its own would make the reference a second model
        return
    elif scope.has("model.path"):
        run.put_path("reference.model.path", scope, "model.path")
    put_token_budget(run, own, "trainer.forward_batch_tokens", scope, *names)
    _inherit_layout(target, own)
    add_role(target, "reference", own, scope.values)


def _inherit_layout(target: ConvertedConfig, own: ConvertedConfig) -> None:
    """Roles that take turns on the same workers share one layout."""
    for key, setting in target.settings.items():
        if re.fullmatch(r"trainer\.(\w+_parallel|virtual_stages)", key):
            own.put(key, setting.value)


def _critic(run: VerlRun, target: ConvertedConfig) -> None:
    critic, actor, own = run.critic, run.actor, ConvertedConfig(target.npu)
    _inherit_layout(target, own)
    _trained_role(run, critic, own)
    names = ("use_dynamic_bsz", "forward_max_token_len_per_gpu", "forward_micro_batch_size")
    put_token_budget(run, own, "trainer.forward_batch_tokens", critic.own, *names)
    add_role(target, "critic", own, critic.own.values)
    if not critic.model.has("path"):
        target.assumptions.append("critic.model.path is not set, so the critic starts from the actor's model")
    elif critic.model.values["critic.model.path"] == actor.model.values.get(actor.model.label("path")):
        target.skip(critic.model, "path", Heading.NEEDLESS, "the critic inherits it from the actor")
    else:
        run.put_path("critic.model.path", critic.model, "path")
    target.copy(critic.own, cliprange_value="critic.value_clip")
    if run.trainer["critic_warmup"] > 1:  # verl updates the actor from that step on
        target.put(
            "critic.warmup_steps", run.trainer["critic_warmup"] - 1, *run.trainer.origin("critic_warmup")
        )
    else:
        target.skip(run.trainer, "critic_warmup", Heading.NEEDLESS, "the actor learns from the first step")
    for name in ("ppo_mini_batch_size", "ppo_epochs", "shuffle", "loss_agg_mode"):
        differs = critic.own.has(name) and critic.own[name] != actor.own[name]
        target.skip(
            critic.own,
            name,
            Heading.CHANGES if differs else Heading.NEEDLESS,
            "the critic shares the actor's",
        )
    if critic.own["enable"] is False:
        target.skip(critic.own, "enable", Heading.CHANGES, "GAE needs a critic, so there is one")
