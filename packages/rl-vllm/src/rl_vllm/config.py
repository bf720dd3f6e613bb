"""The settings of `rollout.backend: vllm`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rl_core.config import PATH, RolloutConfig, Section

if TYPE_CHECKING:
    from collections.abc import Iterable

    from rl_core.device import Device
    from rl_core.model import ModelSpec
    from rl_core.sizing import Footprint, Workload
    from rl_vllm.rollout import VllmRollout

MIN_TEMPERATURE = 0.01  # vLLM raises a lower one to this, and the trainer would not
CPU_CACHE_BYTES = 2**30
CPU_BLOCK_TOKENS = 32  # vLLM's minimum on a CPU; the prefix cache shares only whole blocks
GPT_OSS_CONSTANTS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "rms_norm_eps": 1e-5, "attention_bias": True}
"""Built into vLLM's model, while transformers reads them from the config."""
MEMORY_FRACTION = 0.5
_MEMORY_FRACTION_ALONE = 0.85  # the rest is for the runtime, collectives and the buckets of a weight sync


class AscendRolloutOptions(Section):
    """The settings of vllm-ascend, which are only for Ascend NPUs."""

    capture: Literal["piecewise", "decode"] = "piecewise"
    """What one graph holds: the kernels between two attention calls (`piecewise`), or a whole decoding step
    (`decode`)."""
    capture_sizes: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """The batch sizes, in tokens, to capture graphs for; by default vllm-ascend's choice."""
    npugraph_ex: bool = False
    """Optimise a whole step's graph with torch_npu's compiler before it is captured."""
    balance_scheduling: bool = False
    """Admit no sample while any tensor-parallel group that shares the experts is full."""
    cpu_binding: bool = False
    """On an Arm host, pin the worker's threads, including the trainer's, to the cores near its NPU."""


class VllmRolloutConfig(RolloutConfig):
    """vLLM, run inside the workers' own processes. The workers are divided into identical replicas."""

    takes_media = True
    takes_media_layers = True
    takes_two_way_media = True
    takes_lora = True
    takes_stop_strings = True
    takes_drafts = True
    quantizations = ("fp8",)
    has_own_models = True

    backend: Literal["vllm"] = "vllm"
    """Selects the engine of rl-vllm."""
    temperature: float = Field(1.0, ge=MIN_TEMPERATURE)
    """The sampling temperature, as for every engine, except that vLLM takes no value below 0.01."""
    tensor_parallel: int = Field(1, ge=1)
    """The number of workers over which each layer is split."""
    pipeline_parallel: int = Field(1, ge=1)
    """The number of pipeline stages over which the layers are divided. The stages save memory, but do not
    work at the same time."""
    expert_parallel: int = Field(1, ge=1)
    """The number of workers over which a layer's experts are divided, each expert whole. It must be a
    multiple of `tensor_parallel`. With 1, each expert is split like any other matrix."""
    prefix_caching: bool = True
    """Compute a prompt once for all its samples."""
    chunked_prefill: bool = True
    """Spread a long prompt over several engine steps."""
    mode: Literal["auto", "eager", "graph"] = "auto"
    """`graph` compiles the model and replays captured graphs; `auto` does so on an accelerator."""
    memory_fraction: float | None = Field(None, gt=0, le=1)
    """The share of a device's memory that the engine may take while it is awake. The default is 0.5, or 0.85
    if no other role uses the device. On a CPU, it limits each worker's key-value cache, which by default gets
    1 GiB."""
    max_sequences: int = Field(256, ge=1)
    """The most samples that one tensor-parallel group decodes together."""
    max_batch_tokens: int = Field(8192, ge=1)
    """The most tokens in one engine step of a tensor-parallel group."""
    record_expert_loads: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A folder in which to record how many tokens each expert gets, for `rl-vllm-balance`."""
    expert_map: Annotated[str | None, PATH] = Field(None, min_length=1)
    """A JSON file that says which experts each worker holds, as `rl-vllm-balance` writes it."""
    engine_args: dict[str, Any] = Field(default_factory=dict)
    """Further fields of vLLM's `EngineArgs`, such as `{block_size: 64}`."""
    ascend: AscendRolloutOptions = AscendRolloutOptions()
    """The settings of vllm-ascend, which are only for Ascend NPUs."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.expert_parallel > 1 and self.expert_parallel % self.tensor_parallel:
            raise ValueError(
                f"expert_parallel ({self.expert_parallel}) must be 1 or a multiple of tensor_parallel "
                f"({self.tensor_parallel}): vLLM spreads experts over whole tensor-parallel groups"
            )
        if self.pipeline_parallel > 1 and self.attention_groups > 1:
            raise ValueError("with pipeline_parallel, expert_parallel must be 1 or equal to tensor_parallel")
        if self.pipeline_parallel > 1 and (self.record_expert_loads or self.expert_map):
            raise ValueError("record_expert_loads and expert_map do not work with pipeline_parallel")
        if self.expert_map and self.expert_parallel == 1:
            raise ValueError("expert_map takes effect only with expert_parallel above 1")
        if self.max_batch_tokens < self.max_sequences:
            raise ValueError(f"max_batch_tokens must be at least max_sequences ({self.max_sequences})")
        if self.engine_args.get("async_scheduling") and self.lockstep_setting:
            raise ValueError(f"engine_args.async_scheduling does not work with {self.lockstep_setting}")
        if self.draft_tokens and self.pipeline_parallel > 1:  # only the last stage's scheduler would get them
            raise ValueError("draft_tokens does not work with pipeline_parallel")
        if self.draft_tokens and self.max_sequences == 1:
            raise ValueError("draft_tokens needs max_sequences above 1: drafts take a batch's free places")
        if self.quantization and self.expert_map:
            raise ValueError("expert_map does not work with quantization")
        return self

    @model_validator(mode="after")
    def _check_ascend(self) -> Self:
        ascend = self.ascend
        if self.mode == "eager" and (ascend.capture != "piecewise" or ascend.capture_sizes):
            raise ValueError("ascend.capture and ascend.capture_sizes take no effect with mode: eager")
        if ascend.npugraph_ex and ascend.capture != "decode":
            raise ValueError("ascend.npugraph_ex takes effect only with ascend.capture: decode")
        largest = "max_sequences" if ascend.capture == "decode" else "max_batch_tokens"
        if max(ascend.capture_sizes or [0]) > getattr(self, largest):
            raise ValueError(f"ascend.capture_sizes: no batch exceeds {largest} ({getattr(self, largest)})")
        if ascend.balance_scheduling and self.attention_groups == 1:
            raise ValueError(
                "ascend.balance_scheduling takes effect only with expert_parallel above tensor_parallel"
            )
        return self

    @property
    def attention_groups(self) -> int:
        """The tensor-parallel groups that share one set of experts. vLLM calls them data-parallel ranks."""
        return max(1, self.expert_parallel // self.tensor_parallel)

    @property
    def replica_workers(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.attention_groups

    @property
    def lockstep_setting(self) -> str | None:
        """The setting, if any, that needs each step's result before the next, and so no async scheduling."""
        if self.draft_tokens:
            return "draft_tokens"
        if self.pipeline_parallel > 1:
            return "pipeline_parallel"
        return "expert_parallel above tensor_parallel" if self.attention_groups > 1 else None

    def alone_on(self, device: str) -> Self:
        if device == "cpu" or self.memory_fraction:
            return self
        return self.model_copy(update={"memory_fraction": _MEMORY_FRACTION_ALONE})

    def merged_targets(self, model: ModelSpec) -> list[str]:
        from rl_vllm.same_model import merged_targets

        return merged_targets(model)

    def routes_obstacle(self, model: ModelSpec) -> str | None:
        from rl_vllm.checks import routes_obstacle

        return routes_obstacle(self, model)

    def check_device(self, device: Device) -> None:
        from rl_vllm.checks import check_process

        check_process(self, device)

    def check(self, model: ModelSpec, workers: int, device: str) -> None:
        from rl_vllm.checks import check_rollout

        check_rollout(self, model, workers, device)

    @classmethod
    def variants(cls, device: str) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {} if device == "cpu" else {"eager": {"mode": "eager"}}
        if device == "npu":
            found["decode graphs"] = {"ascend": {"capture": "decode"}}
            found["npugraph_ex"] = {"ascend": {"capture": "decode", "npugraph_ex": True}}
        return found

    def set_environment(self, device: str) -> None:
        if device == "npu":
            from rl_vllm.ascend import register_kernels

            register_kernels()

    def preload(self, device: str) -> None:
        from rl_vllm.process import prepare_process

        prepare_process(device)
        import rl_vllm.rollout  # noqa: F401

    def footprint(self, model: ModelSpec, workload: Workload) -> Footprint:
        from rl_vllm.footprint import footprint

        return footprint(self, model, workload)

    def alternatives(self, model: ModelSpec, workload: Workload) -> Iterable[dict[str, Any]]:
        from rl_vllm.footprint import alternatives

        return alternatives(self, model, workload)

    def build(self, model: ModelSpec, device: Device, *, max_prompt_tokens: int | None = None) -> VllmRollout:
        from rl_vllm.process import prepare_process

        self.check_device(device)
        prepare_process(device.kind)  # vLLM picks its platform on import
        from rl_vllm.rollout import VllmRollout

        return VllmRollout(self, model, device, max_prompt_tokens)
