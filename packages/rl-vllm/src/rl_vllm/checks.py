"""Refusing what cannot run, before any model is built. vLLM is imported only to check `engine_args`."""

from pathlib import Path
from typing import Any

import torch

from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import ModelSpec, position_limit
from rl_core.routing import expert_shape
from rl_vllm.arguments import check_engine_args, is_recurrent
from rl_vllm.ascend import check_ascend, check_installation
from rl_vllm.config import VllmRolloutConfig
from rl_vllm.experts.maps import ExpertMap
from rl_vllm.fp8 import FP8_CAPABILITY
from rl_vllm.memory import can_free_pool, require_free_pool
from rl_vllm.same_model import check_config

_SPLIT_FIELDS = (
    "intermediate_size",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
)


def check_rollout(config: VllmRolloutConfig, spec: ModelSpec, workers: int, device: str) -> None:
    if workers % config.replica_workers:
        raise InputError(
            f"rollout.tensor_parallel, pipeline_parallel and expert_parallel make replicas of "
            f"{config.replica_workers} workers, which does not divide the {workers} that there are"
        )
    if config.mode == "graph" and device == "cpu":
        raise InputError("rollout.mode: a CPU has no graph mode; use auto or eager")
    _check_device(config, device)
    model = spec.text_config().get_text_config()
    if (limit := position_limit(model)) and config.max_new_tokens >= limit:
        raise InputError(
            f"rollout.max_new_tokens leaves no room for a prompt in the model's {limit} positions"
        )
    check_config(model, config.max_new_tokens + 1)  # the prompts' length is known only to `build`
    _check_split(config, model)
    _check_experts(config, model, device)
    if is_recurrent(model):
        _check_recurrent(config, model)
        if device == "cuda" and spec.dtype == torch.float32:
            raise InputError("model.dtype: on a GPU, vLLM runs recurrent layers only in bfloat16")
    if config.quantization:
        _check_fp8(spec, model, device)
    if spec.media.entry.two_way:
        _check_two_way(config, device)
    check_engine_args(config.engine_args, device)


def routes_obstacle(config: VllmRolloutConfig, spec: ModelSpec) -> str | None:
    """vLLM files each token's experts under its slot in the cache of the layers without a window."""
    model = spec.text_config().get_text_config()
    if config.pipeline_parallel > 1:
        return "vLLM returns no routes with rollout.pipeline_parallel"
    if config.engine_args.get("kv_transfer_config") or config.engine_args.get("kv_offloading_size"):
        return "vLLM returns no routes while its key-value cache may leave the device"
    if config.engine_args.get("decode_context_parallel_size", 1) > 1:
        return "vLLM returns no routes with context parallelism"
    kinds = getattr(model, "layer_types", None) or ()
    if getattr(model, "sliding_window", None) and "full_attention" not in kinds:
        return "vLLM returns no routes for a model whose layers all have a sliding window"
    return None


def check_process(config: VllmRolloutConfig, device: Device) -> None:
    """Check that this worker can start an engine. Called before it builds its trainers."""
    if device.kind == "npu":
        check_installation()
    if config.quantization and device.kind == "cuda":
        capability = torch.cuda.get_device_capability(device.index)
        if capability < FP8_CAPABILITY:
            raise InputError(
                "rollout.quantization: fp8 needs a GPU of compute capability {}.{} or more, such as an L40 or"
                " an H100, and this one has {}.{}".format(*FP8_CAPABILITY, *capability)
            )
    if not can_free_pool():
        require_free_pool()


def _check_device(config: VllmRolloutConfig, device: str) -> None:
    for name in config.ascend.model_dump(exclude_defaults=True) if device != "npu" else ():
        raise InputError(f"rollout.ascend.{name} takes effect only on an npu, and the device is {device}")
    if device == "npu":
        check_ascend(config)


def _check_fp8(spec: ModelSpec, model: Any, device: str) -> None:
    if device == "cuda" and spec.dtype == torch.float32:
        raise InputError("rollout.quantization: on a GPU, vLLM's FP8 kernels need model.dtype: bfloat16")
    if model.model_type == "gpt_oss":
        raise InputError("rollout.quantization: gpt-oss's experts have biases, which those in FP8 lack")


def _check_split(config: VllmRolloutConfig, model: Any) -> None:
    size = config.tensor_parallel
    heads = getattr(model, "num_attention_heads", size)
    if heads % size:
        raise InputError(f"rollout.tensor_parallel ({size}) must divide the model's {heads} attention heads")
    kv_heads = getattr(model, "num_key_value_heads", None) or heads
    if kv_heads % size and size % kv_heads:
        raise InputError(
            f"rollout.tensor_parallel ({size}) must divide, or be a multiple of, "
            f"the model's {kv_heads} key-value heads"
        )
    if size > kv_heads and model.model_type == "gpt_oss":
        raise InputError(f"rollout.tensor_parallel ({size}) must divide gpt-oss's {kv_heads} key-value heads")
    for field in (*_SPLIT_FIELDS, *(["moe_intermediate_size"] if config.expert_parallel == 1 else [])):
        if isinstance(width := getattr(model, field, None), int) and width % size:
            raise InputError(f"rollout.tensor_parallel ({size}) must divide the model's {field} ({width})")
    if config.pipeline_parallel > (layers := model.num_hidden_layers):
        raise InputError(f"rollout.pipeline_parallel ({config.pipeline_parallel}) exceeds {layers} layers")


def _check_recurrent(config: VllmRolloutConfig, model: Any) -> None:
    if config.pipeline_parallel > 1:  # each stage's scheduler would divide its cache in another way
        raise InputError(
            f"rollout.pipeline_parallel: {model.model_type} has recurrent layers, which need it at 1. "
            "Use tensor_parallel or expert_parallel"
        )
    if config.draft_tokens:
        raise InputError(
            f"rollout.draft_tokens: {model.model_type} has recurrent layers, for which DockRL cannot take"
            " back a rejected draft in vLLM. Set it to 0"
        )
    if config.prefix_caching and not config.chunked_prefill:
        raise InputError(
            "rollout.chunked_prefill: vLLM needs it to cache the prefixes of recurrent layers. "
            "Turn it on, or turn rollout.prefix_caching off"
        )


def _check_two_way(config: VllmRolloutConfig, device: str) -> None:
    if device == "npu":
        raise InputError(
            "rollout: this model lets an image's tokens attend to one another, and on an npu vLLM's "
            "attention is only causal. Use rollout.backend: transformers"
        )
    if config.engine_args.get("long_prefill_token_threshold"):
        raise InputError(
            "rollout.engine_args.long_prefill_token_threshold could cut a prompt within an image, "
            "whose tokens attend to one another"
        )


def _check_experts(config: VllmRolloutConfig, model: Any, device: str) -> None:
    shape = expert_shape(model)
    if shape is None:
        if config.expert_parallel > 1 or config.record_expert_loads:
            key = "expert_parallel" if config.expert_parallel > 1 else "record_expert_loads"
            raise InputError(f"rollout.{key}: the model has no experts")
    elif config.expert_map:
        if device == "cuda":
            raise InputError(
                "rollout.expert_map: vLLM's CUDA kernels take no fixed map; it works on npu and cpu"
            )
        if model.model_type == "gpt_oss":
            raise InputError("rollout.expert_map: vLLM loads the experts of gpt-oss only in their own order")
        ExpertMap.read(Path(config.expert_map)).check(shape, config.expert_parallel)
    elif shape.experts % config.expert_parallel:
        raise InputError(
            f"rollout.expert_parallel ({config.expert_parallel}) must divide the {shape.experts} experts"
        )
