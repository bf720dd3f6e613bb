"""Workarounds for differences between the supported vLLM versions, detected by feature."""

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any


def choose_cpu_platform() -> None:
    """0.23 ignores `VLLM_TARGET_DEVICE`, and takes the CPU only in a build for CPUs."""
    from vllm import platforms

    platforms.builtin_platform_plugins.clear()
    platforms.builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"


def window_tokens(window: int | tuple[int, int]) -> int | None:
    """CPU attention's window in tokens, or None for all. 0.23 gives it as (left, right)."""
    if isinstance(window, tuple):
        return None if window[0] < 0 else window[0] + 1
    return None if window < 0 else window


def complete_cpu_stream(runner: Any) -> None:
    """0.23's stand-in for a stream lacks the one method that asynchronous scheduling calls."""
    if runner.async_output_copy_stream is not None:
        vars(runner.async_output_copy_stream).setdefault("wait_stream", lambda stream: None)


def copy_states_on_cpu() -> None:
    """The prefix cache copies recurrent states between blocks, for which 0.23 has only a Triton kernel."""
    from vllm.utils import cpu_triton_utils
    from vllm.v1.worker import mamba_utils

    def copy(sources: Any, targets: Any, sizes: Any) -> None:
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(target, source, size)

    if not hasattr(cpu_triton_utils, "batch_memcpy_kernel"):
        vars(mamba_utils)["batch_memcpy"] = copy


def register_qwen3_5() -> None:
    """0.23 has Qwen3.5's language model only as a part of the multimodal one, which describes its cache."""
    from vllm.model_executor.models import ModelRegistry, qwen3_5
    from vllm.model_executor.models.interfaces import IsHybrid

    def load_weights(model: Any, weights: Iterable[tuple[str, Any]]) -> Any:
        # transformers 5.5 saves the language model under the whole model's names.
        bare = ((name.replace("model.language_model.", "model."), tensor) for name, tensor in weights)
        return qwen3_5.Qwen3_5ForCausalLMBase.load_weights(model, bare)

    for name in {"Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"} - set(ModelRegistry.get_supported_archs()):
        whole = vars(qwen3_5.Qwen3_5ForConditionalGeneration)
        members = {key: member for key, member in whole.items() if key.startswith("get_mamba_")}
        members["load_weights"] = load_weights
        ModelRegistry.register_model(name, type(name, (getattr(qwen3_5, name), IsHybrid), members))


def route_on_cpu(layer: Any) -> None:
    """0.23 chooses experts inside its CPU kernel, and its routers need CUDA. 0.30 has a router for CPUs."""
    try:
        from vllm.model_executor.layers.fused_moe.cpu_fused_moe import select_experts  # type: ignore[import-not-found,unused-ignore]
    except ImportError:
        return
    names = (
        *("top_k", "renormalize", "use_grouped_topk", "topk_group", "num_expert_group", "scoring_func"),
        *("custom_routing_function", "routed_scaling_factor", "e_score_correction_bias"),
    )

    def route(hidden: Any, logits: Any, *_: Any, **__: Any) -> Any:
        return select_experts(hidden, logits, **{name: getattr(layer, name) for name in names})

    layer.router._compute_routing = route


def gather_lone_tokens(model: Any) -> None:
    """Fix DeepSeek in 0.30 for a step of one token, when experts span several tensor-parallel groups.

    Its layers pass on each rank's share of the tokens, and tell a share from the whole by its length. A share
    of one token also has one row, so ranks that hold padding would silently take it for the token.
    """
    from vllm.distributed import tensor_model_parallel_all_gather

    def gather(_: Any, inputs: Any, outputs: Any) -> Any:
        if inputs[0].shape[0] != 1:  # the positions
            return outputs
        return tuple(tensor_model_parallel_all_gather(share, 0)[:1] for share in outputs)

    for layer in model.modules():
        deepseek = any(kind.__name__ == "DeepseekV2DecoderLayer" for kind in type(layer).__mro__)
        if deepseek and getattr(layer, "use_sequence_parallel_moe", False):
            layer.register_forward_hook(gather)


@cache
def capture_padded_shares() -> None:
    """Let 0.23 record routes when experts span several tensor-parallel groups.

    Its routers then see the tokens of all groups, each padded to equal shares, and it expects no padding.
    """
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.fused_moe import routed_experts_capturer

    capturer: Any = routed_experts_capturer.RoutedExpertsCapturer
    usual = capturer.capture

    def capture(self: Any, layer_id: int, topk_ids: Any) -> None:
        groups = get_forward_context().dp_metadata
        if groups is not None and groups.local_sizes and len(topk_ids) == sum(groups.local_sizes):
            tokens = groups.num_tokens_across_dp_cpu
            start = sum(groups.local_sizes[: self.dp_rank * len(groups.local_sizes) // len(tokens)])
            topk_ids = topk_ids[start : start + int(tokens[self.dp_rank])]
        usual(self, layer_id, topk_ids)

    if not hasattr(routed_experts_capturer, "bind_routed_experts_capturer"):
        capturer.capture = capture
