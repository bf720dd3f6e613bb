"""Support for vllm-ascend 0.23. It is checked against that source, and has not run on an NPU."""

import importlib
import os
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from rl_core.errors import InputError
from rl_vllm.config import VllmRolloutConfig

# Families whose device state is all parameters and buffers, so that sleep may drop it.
_DROPPABLE = ("llama", "qwen2", "qwen3")
# The chips that each build of vllm-ascend is for, by `get_soc_version`.
_BUILDS = {"_310P": range(200, 206), "A2": range(220, 226), "A3": range(250, 256), "A5": range(260, 261)}

_ENVIRONMENT = {"VLLM_ASCEND_ENABLE_NZ": "0"}
_FIXED = {
    "weight_nz_mode": 0,  # weights in the NZ format cannot be updated in place
    "enable_fused_mc2": 0,  # it puts the experts in that format regardless
    "enable_reduce_sample": False,  # the sampler would see only its rank's part of the vocabulary
    "enable_async_exponential": False,  # it would draw noise that our sampling does not use
}
_CAPTURES = {"piecewise": "PIECEWISE", "decode": "FULL_DECODE_ONLY"}


def register_kernels() -> None:
    """Register vllm-ascend's custom kernels with CANN, without importing it.

    CANN looks for kernels once, at the process's first operator. That may be a trainer's, before vLLM is
    imported and vllm-ascend would register them.
    """
    if (spec := find_spec("vllm_ascend")) and spec.origin:
        folder = Path(spec.origin).parent / "_cann_ops_custom/vendors/custom_transformer"
        known = [path for path in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if path]
        if folder.is_dir() and str(folder) not in known:
            os.environ["ASCEND_CUSTOM_OPP_PATH"] = ":".join([str(folder), *known])


def switch_on() -> None:
    """Prepare for vllm-ascend. Call it before importing vLLM, which loads that as a platform plug-in.

    It also works where neither package is installed, so that a config can be checked there.
    """
    os.environ.update(_ENVIRONMENT)
    if find_spec("torch_npu"):
        importlib.import_module("torch_npu")


def check_installation() -> None:
    """Check the NPU set-up without importing vLLM or vllm-ascend, which must come after MindSpeed."""
    if not (spec := find_spec("vllm_ascend")) or not spec.origin:
        raise InputError("cluster.device is npu, so the vllm backend needs vllm-ascend. See docs/ascend.md")
    if "expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
        raise InputError(
            "vllm-ascend cannot put its memory to sleep with expandable_segments:True in "
            "PYTORCH_NPU_ALLOC_CONF: remove it from the environment, or from cluster.env"
        )
    import torch_npu

    check_build(Path(spec.origin).parent, torch_npu.npu.get_soc_version())


def check_build(package: Path, chip: int) -> None:
    """Refuse a vllm-ascend built for another NPU generation, which it would assert only at engine start."""
    built = runpy.run_path(str(package / "_build_info.py"))["__device_type__"]
    if chip not in _BUILDS[built]:
        found = next((name for name, chips in _BUILDS.items() if chip in chips), f"chip {chip}")
        raise InputError(
            f"the installed vllm-ascend is built for Atlas {built.lstrip('_')}, but this NPU is Atlas "
            f"{found.lstrip('_')}. Install a build for it: see docs/ascend.md"
        )


def require_platform() -> None:
    from vllm.platforms import current_platform

    if current_platform.device_type != "npu":
        raise InputError("vLLM did not load vllm-ascend: unset VLLM_PLUGINS, and see docs/ascend.md")


def ignore_stored_quantisation() -> None:
    """Stop vllm-ascend from rereading the model's folder and enabling the quantisation that we removed."""
    from vllm_ascend.quantization import utils

    utils.maybe_auto_detect_quantization = lambda vllm_config: None


def sleep_level(model: Any) -> int:
    """vLLM's sleep level for a text config. Level 2 drops the weights; level 1 copies them to the host.

    Level 2 would lose tensors that are neither parameters nor buffers, like latent attention's rotary tables.
    The weights that level 1 restores are stale, but nothing generates until new ones are loaded.
    """
    return 2 if model.model_type in _DROPPABLE else 1


def engine_arguments(config: VllmRolloutConfig) -> dict[str, Any]:
    ascend = config.ascend
    additional = {
        **_FIXED,
        "ascend_compilation_config": {"enable_npugraph_ex": ascend.npugraph_ex},
        "enable_balance_scheduling": ascend.balance_scheduling,
        "enable_cpu_binding": ascend.cpu_binding,
        "eplb_config": {"expert_map_path": config.expert_map, "dynamic_eplb": False},
    }
    if config.mode == "eager":
        return {"additional_config": additional}
    graphs: dict[str, Any] = {"cudagraph_mode": _CAPTURES[ascend.capture]}
    if ascend.capture_sizes:
        graphs["cudagraph_capture_sizes"] = sorted(set(ascend.capture_sizes))
    return {"additional_config": additional, "compilation_config": graphs}


def check_ascend(config: VllmRolloutConfig) -> None:
    if config.pipeline_parallel > 1:
        raise InputError(
            "rollout.pipeline_parallel: vllm-ascend has no pipeline stages inside another program's workers. "
            "Raise rollout.tensor_parallel or rollout.expert_parallel instead"
        )
    if config.quantization:
        raise InputError("rollout.quantization: fp8 needs vLLM's kernels for a GPU, and the device is an npu")
    if config.draft_tokens:
        raise InputError(
            "rollout.draft_tokens: vllm-ascend checks drafts with its own sampler, whose log-probs are not"
            " the policy's. Set it to 0"
        )
    for key in _set_in_both(engine_arguments(config), config.engine_args):
        raise InputError(
            f"rollout.engine_args.{key} cannot be set on an npu: rollout.ascend sets it, "
            "or DockRL depends on its value"
        )


def _set_in_both(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(ours.keys() & theirs.keys()):
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            yield from (f"{key}.{inner}" for inner in _set_in_both(ours[key], theirs[key]))
        else:
            yield key


def share_loads(llm: Any) -> None:
    """Exchange the groups' loads after each step, for balanced scheduling, as vLLM's server loop does."""
    step, scheduler = llm.step, llm.engine_core.engine_core.scheduler

    def step_and_share() -> Any:
        outputs = step()
        scheduler.balance_gather(llm.dp_group)
        return outputs

    llm.step = step_and_share


@contextmanager
def same_parameters(model: nn.Module) -> Iterator[None]:
    """Keep the model's parameter objects across a wake-up.

    vllm-ascend replaces the experts' weights with transposed views for vLLM's own loaders. Our receiver
    writes the kernels' layout, which the kernels keep reading.
    """
    before = [(module, dict(module.named_parameters(recurse=False))) for module in model.modules()]
    yield
    for module, parameters in before:
        for name, parameter in parameters.items():
            setattr(module, name, parameter)


def leave_groups() -> None:
    """Destroy vllm-ascend's process groups, which a later engine would otherwise inherit."""
    from vllm_ascend.distributed.parallel_state import destroy_ascend_model_parallel

    destroy_ascend_model_parallel()
