"""Patches that let vLLM 0.23 to 0.30 run on a CPU, and keep it from changing torch for the trainer."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from rl_core.errors import RunError
from rl_vllm import versions
from rl_vllm.cpu import kernels

# What vLLM's CPU worker replaces with stand-ins for the whole process.
_REPLACED: dict[Any, tuple[str, ...]] = {
    torch: ("Event", "set_num_threads"),
    torch.cuda: ("Event", "Stream", "set_stream", "current_stream", "stream"),
    torch.accelerator: ("synchronize", "empty_cache", "get_memory_info"),
    torch.Tensor: ("pin_memory", "record_stream"),
}
_stand_ins: dict[tuple[Any, str], Any] = {}


@contextmanager
def vllm_torch_patches() -> Iterator[None]:
    """Apply vLLM's torch patches only inside this context, and disable compilation, which needs C++."""
    ours = {(owner, name): getattr(owner, name) for owner, names in _REPLACED.items() for name in names}
    for (owner, name), stand_in in _stand_ins.items():
        setattr(owner, name, stand_in)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for (owner, name), original in ours.items():
            if (current := getattr(owner, name)) is not original:
                _stand_ins[owner, name] = current
                setattr(owner, name, original)


def adapt_to_cpu() -> None:
    # Latent attention runs as ordinary attention, on the same weights.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_MLA_DISABLE="1")
    # it would warn that CUDA is missing
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    with vllm_torch_patches():
        versions.choose_cpu_platform()
        from vllm.platforms import current_platform

        if not current_platform.is_cpu():
            raise RunError(
                f"vLLM was imported for {current_platform.device_type} before DockRL chose the CPU"
            )
        if not has_own_kernels():
            _install_kernels()
            _pass_on_spans()
        import rl_vllm.cpu.worker  # noqa: F401  # importing vLLM's worker installs its stand-ins
        from rl_vllm.cpu.experts import use_plain_experts

        use_plain_experts()
        _communicate_over_gloo()


def has_own_kernels() -> bool:
    """Whether the imported vLLM is a build for CPUs."""
    return hasattr(torch.ops._C, "cpu_attention_with_kv_cache")


def _install_kernels() -> None:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers import utils as linear
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    from rl_vllm.cpu.recurrent import delta_net

    gdn_attention.register_cpu_gdn_attention_ops()  # now, or it would later fail on our stand-in
    torch.ops.vllm.cpu_gdn_attention_core = delta_net  # type: ignore[attr-defined]
    versions.copy_states_on_cpu()
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
    torch.ops._C.compute_slot_mapping_kernel_impl = kernels.map_slots  # type: ignore[attr-defined]
    # Looked up when an activation is built, and never called, since custom operators are off.
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, None)
    replacements = {
        "cpu_attn_get_scheduler_metadata": lambda **_: kernels.StepPlan(),
        "causal_conv1d_weight_pack": lambda weight: weight[:, None],
        "cpu_attn_reshape_and_cache": kernels.write_cache,
        "cpu_attention_with_kv_cache": kernels.attend,
    }
    vars(ops).update(replacements)
    linear.check_cpu_sgl_kernel = lambda n, k, dtype: False  # true on any CPU with AMX, kernels or not


def _pass_on_spans() -> None:
    """Hand two-way spans to our kernel. vLLM's CPU attention drops them without a word."""
    from vllm.v1.attention.backends import cpu_attn

    builder: Any = cpu_attn.CPUAttentionMetadataBuilder
    kernel: Any = cpu_attn.CPUAttentionBackendImpl
    usual_build, usual_forward = builder.build, kernel.forward

    def build(self: Any, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
        metadata = usual_build(self, common_prefix_len, common_attn_metadata, **options)
        # 0.23 has no such field, and sets the result's later.
        metadata.mm_prefix_range = getattr(common_attn_metadata, "mm_req_doc_ranges", None)
        return metadata

    def forward(self: Any, *args: Any, **options: Any) -> Any:
        if (metadata := args[-1]) is not None and metadata.mm_prefix_range:
            metadata.scheduler_metadata.spans = metadata.mm_prefix_range
        return usual_forward(self, *args, **options)

    builder.build, kernel.forward = build, forward


def _communicate_over_gloo() -> None:
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.utils import flashinfer

    def on_same_host(group: dist.ProcessGroup, source_rank: int = 0) -> list[bool]:
        hosts = [""] * group.size()
        dist.all_gather_object(hosts, socket.gethostname(), group)
        return [host == hosts[source_rank] for host in hosts]

    # vLLM's own check uses shared memory, for which Python keeps a tracker process running.
    parallel_state.in_the_same_node_as = on_same_host  # type: ignore[assignment]
    # Experts that span tensor-parallel groups need these. Looking for FlashInfer would take ten seconds.
    vars(flashinfer)["has_flashinfer"] = lambda: False
    CpuCommunicator.all_gatherv = kernels.all_gather_uneven  # type: ignore[method-assign,assignment]
    CpuCommunicator.reduce_scatterv = kernels.reduce_scatter_uneven  # type: ignore[method-assign,assignment]
