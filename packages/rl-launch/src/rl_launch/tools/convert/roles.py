"""Converts each role's backend settings and placement: trainers, the rollout engine and the vision tower."""

import json
import math
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rl_core import InputError
from rl_launch.config.limits import MAX_BYTES
from rl_launch.tools.convert.keys import Heading
from rl_launch.tools.convert.output import ONE_WORKER, ConvertedConfig
from rl_launch.tools.convert.source import KeyScope, MindSpeedRun, has_experts

_LAYOUT = {**ONE_WORKER, "rank_order": "tp-cp-ep-dp-pp"}
# A role inherits the actor's keys, so it must reset those that its own section does not set.
_UNSET: dict[str, Any] = {
    **_LAYOUT,
    "warmup_steps": 0,
    "decay_steps": None,
    "min_lr": 0.0,
    "overlap_param_gather": False,
    "tp_comm_overlap": False,
    "recompute": "none",
    "megatron": {},
    "ascend": {},
}
_KERNELS = {
    "use_fused_rmsnorm": "fused_rmsnorm",
    "use_fused_swiglu": "fused_swiglu",
    "use_fused_rotary_pos_emb": "fused_rotary",
}
_DEVICE_SHARE = 0.3  # what MindSpeed-RL reserves for a second process on the actor's device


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
        _layout(reward_model, own)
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
    _layout(role, target)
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
    layers = _linear_layers(role)
    for name in named:
        if name not in layers:
            known = ", ".join(layers)
            raise InputError(f"{role.label('lora_target_modules')}: {name!r:.80} is none of {known}")
    modules = list(dict.fromkeys(module for name in named for module in layers[name]))
    covers_all = all(module in modules for parts in layers.values() for module in parts)
    target.copy(role, lora_r="model.lora.rank", lora_alpha="model.lora.alpha")
    target.put(
        "model.lora.targets", "all-linear" if covers_all else modules, *role.origin("lora_target_modules")
    )
    for name in named:
        if len(layers[name]) > 1:
            target.note_difference(
                f"lora_target_modules: the fused {name} has one LoRA matrix A there. Here, as in PEFT, each"
                f" of {', '.join(layers[name])} has its own"
            )


def _linear_layers(role: KeyScope) -> dict[str, list[str]]:
    """Megatron's linear layers, each with the Hugging Face modules that it holds."""
    layers = {
        "linear_qkv": ["q_proj", "k_proj", "v_proj"],
        "linear_proj": ["o_proj"],
        "linear_fc1": ["gate_proj", "up_proj"],
        "linear_fc2": ["down_proj"],
    }
    if role["kv_lora_rank"]:  # latent attention, whose ranks have nothing to do with adapters
        layers["linear_qkv"] = ["q_a_proj" if role["q_lora_rank"] else "q_proj", "kv_a_proj_with_mqa"]
        layers |= {"linear_q_up_proj": ["q_b_proj"]} if role["q_lora_rank"] else {}
        layers |= {"linear_kv_up_proj": ["kv_b_proj"]}
    return layers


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
    _layout(role, own)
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
    """Only what differs from the actor is written, so that an override of `trainer` reaches every role."""
    rl, actor = run.rl, {key: s.value for key, s in target.settings.items() if key.startswith("trainer.")}
    for text in own.changes:
        target.note_difference(text)
    target.listed = {**own.listed, **target.listed}
    written: list[str] = []  # even where they equal the actor's
    if name == "critic" and bool(role["lora_target_modules"]) != bool(run.actor["lora_target_modules"]):
        written += ["trainer.lr", "trainer.min_lr"]  # inherited, they would be scaled
    for option, unset in _UNSET.items():
        if name == "critic" or option in (*_LAYOUT, "tp_comm_overlap"):  # which needs tensor parallelism
            mine, theirs = (_settings_under(d, f"trainer.{option}") for d in (own, target))
            if theirs and not mine:
                own.put(f"trainer.{option}", unset)
            if isinstance(unset, dict) and mine != theirs:  # a mapping is inherited whole or not at all
                written += _settings_under(own, f"trainer.{option}")
    for key, setting in own.settings.items():
        if key in written or setting.value != actor.get(key, _UNSET.get(key.removeprefix("trainer."))):
            target.put(f"{name}.{key}", setting.value, *setting.origins)
        for origin in set(setting.origins) & role.values.keys():
            entry = (Heading.NEEDLESS, f"the {name} inherits it from the actor", role.values[origin])
            target.listed.setdefault(origin, entry)

    loads_another = role["load"] and Path(role["load"]) != Path(run.actor["load"] or "")
    if name != "reward_model" and (loads_another or role["model"] != run.actor["model"]):
        _own_weights(run, target, name, role, role, "load")

    if resource and not rl["use_integrated_worker"]:
        target.copy(rl, **{resource: f"cluster.placement.{name}.workers"})
    elif resource and any(f"{name}.trainer.{option}" in target.settings for option in _LAYOUT):
        target.put(
            f"cluster.placement.{name}.share", _DEVICE_SHARE, *rl.origin("use_integrated_worker", resource)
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


def _settings_under(target: ConvertedConfig, key: str) -> dict[str, Any]:
    return {name: s.value for name, s in target.settings.items() if f"{name}.".startswith(f"{key}.")}


def _layout(role: KeyScope, target: ConvertedConfig) -> None:
    target.copy(
        role,
        tensor_model_parallel_size="trainer.tensor_parallel",
        pipeline_model_parallel_size="trainer.pipeline_parallel",
    )
    _stages(role, target)
    if role["context_parallel_size"] > 1:
        target.copy(role, context_parallel_size="trainer.context_parallel")
        split = "ring" if role["context_parallel_algo"] == "megatron_cp_algo" else "ulysses"
        target.put("trainer.context_split", split, *role.origin("context_parallel_algo"))
    if has_experts(role):
        # With moe_tp_extend_ep, tensor-parallel ranks hold whole experts rather than parts of each.
        tensor, experts = role["tensor_model_parallel_size"], role["expert_model_parallel_size"]
        sizes = (experts * tensor, 1) if role["moe_tp_extend_ep"] else (experts, tensor)
        origins = role.origin("expert_model_parallel_size", "moe_tp_extend_ep")
        target.put("trainer.expert_parallel", sizes[0], *origins)
        target.put("trainer.expert_tensor_parallel", sizes[1], *origins[1:])
    if role["use_tp_pp_dp_mapping"]:
        target.put("trainer.rank_order", "tp-cp-ep-pp-dp", *role.origin("use_tp_pp_dp_mapping"))


def _stages(role: KeyScope, target: ConvertedConfig) -> None:
    """`num_layers` counts the no-op layers, which only pad stages to one length."""
    ranks, layers = role["pipeline_model_parallel_size"], role["num_layers"]
    counts, each = role["num_layer_list"], role["num_layers_per_virtual_pipeline_stage"]
    names = ("num_layer_list", "num_layers_per_virtual_pipeline_stage", "noop_layers")
    given = [name for name in names if role[name]]
    if ranks == 1 or not given:
        return
    if counts and (len(counts) != ranks or each or sum(counts) != (layers or sum(counts))):
        raise InputError(
            f"{role.label('num_layer_list')} needs a count for each of the {ranks} pipeline ranks, which add"
            " up to num_layers, and no virtual stages"
        )
    if not counts:
        if layers is None:
            for name in given:
                target.skip(role, name, Heading.LACKING, "without num_layers, the layers are split evenly")
            return
        if layers % (ranks * (each or 1)):
            raise InputError(f"{role.label('num_layers')}: {layers} layers do not fill equal pipeline stages")
        each = each or layers // ranks
        counts = [each] * (layers // each)
    if len(counts) > ranks:
        target.put("trainer.virtual_stages", len(counts) // ranks, *role.origin(names[1]))
    empty = set(role["noop_layers"])
    if max(empty, default=-1) >= sum(counts):
        raise InputError(f"{role.label('noop_layers')}: the layers are 0 to {sum(counts) - 1}")
    real, start = [], 0
    for count in counts:
        real.append(count - sum(start <= layer < start + count for layer in empty))
        start += count
    if 0 in real[1:-1]:
        for name in given:
            target.skip(role, name, Heading.LACKING, "a middle stage needs layers, so they are split evenly")
    elif len(set(real)) > 1:
        target.put("trainer.stage_layers", real, *role.origin(*given))


_ROLLOUT_KEYS = {
    "sampling_config.max_tokens": "rollout.max_new_tokens",
    "sampling_config.temperature": "rollout.temperature",
    "sampling_config.top_p": "rollout.top_p",
    "sampling_config.min_p": "rollout.min_p",
    "infer_tensor_parallel_size": "rollout.tensor_parallel",
    "infer_pipeline_parallel_size": "rollout.pipeline_parallel",
    "gpu_memory_utilization": "rollout.memory_fraction",
    "enable_prefix_caching": "rollout.prefix_caching",
    "max_num_seqs": "rollout.max_sequences",
    "offload_train_param": "cluster.offload.parameters",
    "offload_train_grad": "cluster.offload.gradients",
    "offload_train_optimizer": "cluster.offload.optimizer",
}


def translate_rollout(run: MindSpeedRun, target: ConvertedConfig) -> None:
    engine, rl = run.generate, run.rl
    target.put("rollout.backend", "vllm")
    target.copy(engine, **_ROLLOUT_KEYS)
    top_k = engine["sampling_config.top_k"]
    target.put("rollout.top_k", top_k if top_k > 0 else None, *engine.origin("sampling_config.top_k"))
    tokens = max(engine["max_num_batched_tokens"], engine["max_num_seqs"])
    target.put("rollout.max_batch_tokens", tokens, *engine.origin("max_num_batched_tokens"))
    graph = engine["torchair_graph"] or not engine["enforce_eager"]
    origins = engine.origin("enforce_eager", *filter(engine.has, ["torchair_graph"]))
    target.put("rollout.mode", "auto" if graph else "eager", *origins)
    if engine["max_model_len"] < run.sample_tokens:
        reason = "it cut responses to long prompts short; here each has all of rollout.max_new_tokens"
        target.skip(engine, "max_model_len", Heading.CHANGES, reason)
    if rl["partial_rollout_max_split"] > 1 and run.stage != "ray_ppo":
        target.copy(
            rl,
            partial_rollout_max_split="rollout.max_splits",
            require_max_age_all_finished="rollout.wait_for_oldest",
        )
        target.note_difference(
            "algorithm.correction: tokens sampled under older weights get importance weights"
        )
    _experts(run, target)


def _experts(run: MindSpeedRun, target: ConvertedConfig) -> None:
    engine = run.generate
    if engine["enable_expert_parallel"]:
        # MindSpeed-RL counts tensor-parallel groups, and DockRL counts workers.
        workers = engine["infer_expert_parallel_size"] * engine["infer_tensor_parallel_size"]
        origins = engine.origin("enable_expert_parallel", "infer_expert_parallel_size")
        target.put("rollout.expert_parallel", workers, *origins)
        if engine["expert_map_path"] and workers > 1:
            target.put_for_npu("rollout.expert_map", engine["expert_map_path"], engine, "expert_map_path")
            if target.npu:
                target.note_path("rollout.expert_map", "a relative path starts at the converted file")
    if engine["eplb_token_collects"]:
        origins = engine.origin("eplb_token_collects", "eplb_token_save_path")
        target.put("rollout.record_expert_loads", engine["eplb_token_save_path"], *origins)


_PIXELS = {"min_pixels": 512 * 512, "max_pixels": 2048 * 2048}  # fixed in MindSpeed-RL's data set


class _ModelPart(BaseModel):
    freeze: bool = False
    pipeline_num_layers: list[NonNegativeInt] = []


class _VisionTower(_ModelPart):
    freeze: bool = True


class _ImageEncoder(BaseModel):
    vision_encoder: _VisionTower = _VisionTower()
    vision_projector: _ModelPart = _ModelPart()


class _ModelDescription(BaseModel):
    """The training settings in MindSpeed-MM's model JSON. Its other fields are the model's dimensions."""

    image_encoder: _ImageEncoder
    text_decoder: _ModelPart


def translate_vision(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl, engine = run.rl, run.generate
    if not rl["is_multimodal"]:
        return
    frozen = _frozen_parts(run, target)
    for key, pixels in _PIXELS.items():
        target.put(f"data.media.{key}", pixels, *rl.origin("is_multimodal"))
    for medium in ("image", "video"):
        if engine[name := f"limit_mm_{medium}_per_prompt"]:  # in MindSpeed-RL, 0 means no limit
            target.copy(engine, **{name: f"data.media.max_{medium}s"})
    if rl["reuse_image_embeds"] and "tower" in frozen:
        target.copy(rl, reuse_image_embeds="model.reuse_embeddings")
        _encoder(run, target)
    else:
        target.skip(rl, "reuse_image_embeds", Heading.NEEDLESS, "just a frozen tower's output is reused")


def _frozen_parts(run: MindSpeedRun, target: ConvertedConfig) -> list[str]:
    named = run.source.values.get("model")
    if not isinstance(named, str):
        raise InputError(
            "model: with rl_config.is_multimodal, it is the path of the model's JSON description"
        )
    places = (Path(named), run.source.path.parent / named)
    if (file := next(filter(os.path.isfile, places), None)) is None:
        target.put("model.freeze", ["tower", "projector"], "model")
        target.note_difference(
            f"the model description {named} is missing, so model.freeze is as in MindSpeed-MM's examples, and"
            " the layers are split evenly"
        )
        return ["tower", "projector"]
    description = _read_description(file)
    encoder, language = description.image_encoder, description.text_decoder
    parts = {"tower": encoder.vision_encoder, "projector": encoder.vision_projector, "language": language}
    frozen = [name for name, part in parts.items() if part.freeze]
    target.put("model.description", str(file.absolute()), "model")
    target.put("model.freeze", frozen, "model")
    layers, ranks = language.pipeline_num_layers, run.actor["pipeline_model_parallel_size"]
    if layers and len(layers) != ranks:
        raise InputError(
            f"{file}: text_decoder.pipeline_num_layers needs a count for each of {ranks} stage(s)"
        )
    if len(set(layers)) > 1 and 0 not in layers[1:-1]:
        target.put("trainer.stage_layers", layers, "model")
    return frozen


def _read_description(file: Path) -> _ModelDescription:
    try:
        with file.open("rb") as opened:
            content: Any = json.loads(opened.read(MAX_BYTES))
        return _ModelDescription.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"model: {file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"model: cannot read {file} as JSON of up to {MAX_BYTES:,} bytes: {error}") from None


def _encoder(run: MindSpeedRun, target: ConvertedConfig) -> None:
    rl = run.rl
    if rl["colocate_actor_and_vit"]:
        target.put("cluster.placement.encoder.share", _DEVICE_SHARE, *rl.origin("colocate_actor_and_vit"))
        target.skip(rl, "vit_resource.num_npus", Heading.NEEDLESS, "an encoder runs beside each actor worker")
        target.copy(run.source.role("vit_config"), micro_batch_size="encoder.batch_media")
    if rl["vit_forward_micro_batch_size"]:
        target.copy(rl, vit_forward_micro_batch_size="encoder.batch_media")
