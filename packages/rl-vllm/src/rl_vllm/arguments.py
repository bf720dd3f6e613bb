"""From our settings to vLLM's `EngineArgs`."""

import dataclasses
import difflib
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import torch
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rl_core.errors import InputError, warn_once
from rl_core.model import ModelSpec, position_limit
from rl_vllm import ascend
from rl_vllm.config import MEMORY_FRACTION, VllmRolloutConfig
from rl_vllm.fp8 import FP8_METHOD
from rl_vllm.process import prepare_process
from rl_vllm.same_model import check_config, config_changes

LOAD_FORMAT = "dockrl"

_FIXED: dict[str, Any] = {
    "distributed_executor_backend": "external_launcher",
    "load_format": LOAD_FORMAT,
    "config_format": "hf",  # not the `params.json` that Mistral's folders also hold
    "skip_tokenizer_init": True,
    "generation_config": "vllm",  # not the model's, which would add its own top-k or penalty
    "logprobs_mode": "raw_logprobs",  # before top-k and top-p; see `sampling`
    "enable_sleep_mode": True,
    "disable_custom_all_reduce": True,  # it needs to see its peers' GPUs, and a worker sees only its own
    "disable_log_stats": True,
}

# Patterns of the fields that a user may not pass, each with the reason.
_RESERVED = {
    ("model", "tokenizer", "revision", "hf_config_path"): "use model.path",
    ("dtype",): "use model.dtype",
    ("hf_overrides",): "use model.overrides",
    ("trust_remote_code",): "use model.trust_remote_code",
    ("seed",): "use run.seed",
    ("tensor_parallel_size",): "use rollout.tensor_parallel",
    ("pipeline_parallel_size",): "use rollout.pipeline_parallel",
    ("enable_expert_parallel", "data_parallel_*"): "use rollout.expert_parallel",
    ("enable_prefix_caching",): "use rollout.prefix_caching",
    ("enable_chunked_prefill",): "use rollout.chunked_prefill",
    ("enforce_eager",): "use rollout.mode",
    ("gpu_memory_utilization",): "use rollout.memory_fraction",
    ("max_num_seqs",): "use rollout.max_sequences",
    ("max_num_batched_tokens",): "use rollout.max_batch_tokens",
    ("max_model_len",): "it is data.max_prompt_tokens plus rollout.max_new_tokens",
    ("enable_return_routed_experts",): "use rollout.routing_replay or rollout.record_expert_loads",
    ("enable_eplb", "eplb_config", "enable_elastic_ep"): "use rollout.expert_map",
    ("*lora*",): "use model.lora",
    ("quantization*",): "use rollout.quantization",
    ("cpu_offload_*",): "the engine must hold the trainer's own weights",
    ("spec_*", "speculative_config"): "use rollout.draft_tokens",
    ("logits_processors", "override_generation_config"): "tokens must follow the policy's own distribution",
    (
        "prefill_context_parallel_size",
        "nnodes",
        "node_rank",
        "worker_cls",
        "stream_interval",
        "enable_prompt_embeds",
        *_FIXED,
    ): ("DockRL depends on its value"),
}


def longest_sequence(config: VllmRolloutConfig, spec: ModelSpec, max_prompt_tokens: int | None) -> int | None:
    needed = max_prompt_tokens and max_prompt_tokens + config.max_new_tokens
    return min(filter(None, [needed, position_limit(spec.text_config().get_text_config())]), default=None)


def step_tokens(config: VllmRolloutConfig, spec: ModelSpec, length: int | None) -> int:
    """The most tokens in one step. A two-way span cannot be cut, so its prompt is computed whole."""
    return max(config.max_batch_tokens, length or 0) if spec.media.entry.two_way else config.max_batch_tokens


def is_recurrent(config: Any) -> bool:
    """Whether a text config has layers of the gated delta net."""
    return hasattr(config, "linear_num_key_heads") and "linear_attention" in config.layer_types


def keeps_whole_samples(config: Any, stages: int) -> bool:
    """Whether layers with a window cache all tokens, so that every stage's scheduler counts blocks alike."""
    return stages > 1 and len(set(getattr(config, "layer_types", None) or ())) > 1


def engine_arguments(
    config: VllmRolloutConfig, spec: ModelSpec, device: str, max_prompt_tokens: int | None
) -> dict[str, Any]:
    length = longest_sequence(config, spec, max_prompt_tokens)
    tokens, two_way = step_tokens(config, spec, length), spec.media.entry.two_way
    if not config.chunked_prefill and length and tokens < length:
        raise InputError(f"rollout.max_batch_tokens must be at least {length} without chunked_prefill")
    check_config(text := spec.text_config().get_text_config(), length)
    if two_way and config.chunked_prefill:
        warn_once("vLLM computes each prompt in one step, since an image's tokens attend to one another")
    arguments = {
        **_FIXED,
        "model": str(spec.folder),
        "dtype": str(spec.dtype).removeprefix("torch."),
        "hf_overrides": config_changes(spec, FP8_METHOD if config.quantization else None),
        "trust_remote_code": spec.trust_remote_code,
        "tensor_parallel_size": config.tensor_parallel,
        "pipeline_parallel_size": config.pipeline_parallel,
        "data_parallel_size": config.attention_groups,
        "enable_expert_parallel": config.expert_parallel > 1,
        "enable_prefix_caching": config.prefix_caching,
        "enable_chunked_prefill": config.chunked_prefill and not two_way,
        "enforce_eager": config.mode == "eager",
        "gpu_memory_utilization": config.memory_fraction or MEMORY_FRACTION,
        "max_num_seqs": config.max_sequences,
        "max_num_batched_tokens": tokens,
        "max_model_len": length,
        "enable_prompt_embeds": bool(spec.media.kinds),
        "enable_return_routed_experts": config.routing_replay is True or bool(config.record_expert_loads),
    }
    if is_recurrent(text):
        arguments["mamba_ssm_cache_dtype"] = "float32"  # as in the trainers
    if config.pipeline_parallel > 1:
        # Each stage runs its own scheduler, and all must count cache blocks alike.
        arguments["disable_hybrid_kv_cache_manager"] = True
    if config.draft_tokens:
        arguments["speculative_config"] = {
            "method": "custom_class",
            "model": "rl_vllm.drafts.Drafter",
            "num_speculative_tokens": config.draft_tokens,
        }
    if setting := config.lockstep_setting:
        arguments["async_scheduling"] = False
        if device != "cpu":
            warn_once(f"vLLM waits for each step before it schedules the next, because of rollout.{setting}")
    if device == "cuda":
        arguments["compilation_config"] = _cuda_compilation()
    if device == "cpu":
        from rl_vllm.cpu.worker import cpu_arguments

        arguments |= cpu_arguments(config.memory_fraction)
    if device == "npu":
        arguments |= ascend.engine_arguments(config)
    return _merged(arguments, config.engine_args)


def _cuda_compilation() -> dict[str, Any]:
    # This pass would enable FlashInfer's all-reduce, which confuses the workers' GPUs: each is device 0.
    settings: dict[str, Any] = {"pass_config": {"fuse_allreduce_rms": False}}
    if torch.are_deterministic_algorithms_enabled():  # Inductor then refuses to choose kernels by timing them
        settings["inductor_compile_config"] = {"combo_kernels": False, "benchmark_combo_kernel": False}
    return settings


def check_engine_args(arguments: Mapping[str, Any], device: str) -> None:
    """Check that each is a well-typed field of the installed vLLM, and none that DockRL sets or relies on."""
    if not arguments:
        return
    for name in arguments:
        for patterns, reason in _RESERVED.items():
            if any(fnmatch(name, pattern) for pattern in patterns):
                raise InputError(f"rollout.engine_args.{name} cannot be set: {reason}")
    prepare_process(device)
    from vllm import EngineArgs, __version__

    fields = {field.name: field.type for field in dataclasses.fields(EngineArgs)}
    for name, value in arguments.items():
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"rollout.engine_args.{name} is no argument of vLLM {__version__}{hint}")
        _check_type(name, value, fields[name])


def _check_type(name: str, value: Any, annotation: Any) -> None:
    try:
        TypeAdapter(annotation).validate_python(value, strict=not isinstance(value, dict | list))
    except ValidationError as error:
        first = error.errors()[0]
        inner = "".join(f".{key}" for key in first["loc"]) if isinstance(value, dict) else ""
        raise InputError(f"rollout.engine_args.{name}{inner}: {first['msg']}, got {value!r}") from error
    except PydanticUserError:
        return  # pydantic cannot check this type; vLLM does at start-up


def _merged(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(ours)
    for key, value in theirs.items():
        nested = isinstance(value, dict) and isinstance(ours.get(key), dict)
        merged[key] = _merged(ours[key], value) if nested else value
    return merged
