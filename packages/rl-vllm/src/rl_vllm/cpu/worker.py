"""vLLM's CPU worker, made to sleep as an accelerator's does."""

from typing import Any

import psutil
from torch.utils._pytree import tree_leaves
from vllm.distributed.parallel_state import get_pp_group
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.v1.worker.cpu_worker import CPUWorker

from rl_core.offload import Offloadable
from rl_vllm.config import CPU_BLOCK_TOKENS, CPU_CACHE_BYTES
from rl_vllm.versions import complete_cpu_stream


def cpu_arguments(memory_fraction: float | None) -> dict[str, Any]:
    cache = int(memory_fraction * psutil.virtual_memory().total) if memory_fraction else CPU_CACHE_BYTES
    return {
        "worker_cls": f"{__name__}.{SleepingWorker.__name__}",
        "enable_sleep_mode": False,  # that is vLLM's allocator for accelerators
        "enforce_eager": True,
        "kv_cache_memory_bytes": cache,
        "block_size": CPU_BLOCK_TOKENS,
        "compilation_config": {"custom_ops": ["none"]},
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    }


class SleepingWorker(CPUWorker):
    """Sleep frees the weights and cache, which come back undefined, so tests catch any not rewritten."""

    def determine_available_memory(self) -> int:
        return min(
            self.cache_config.kv_cache_memory_bytes or CPU_CACHE_BYTES, psutil.virtual_memory().available
        )

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        runner: Any = self.model_runner
        complete_cpu_stream(runner)
        if not get_pp_group().is_first_rank:  # else made by the warm-up, which an eager CPU worker skips
            make = runner.model.make_empty_intermediate_tensors
            runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)

    def sleep(self, level: int = 1) -> None:
        self._memory = {
            "weights": Offloadable(
                self.get_model().parameters() if level == 2 else ()
            ),  # 1 keeps them on the host
            "kv_cache": Offloadable(tree_leaves(self.model_runner.kv_caches)),
        }
        for memory in self._memory.values():
            memory.offload(keep=False)

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in tags or self._memory:
            self._memory[tag].onload()

    def shutdown(self) -> None:
        """vLLM's own frees the memory by a full garbage collection, which is slow."""
        self.sleep()
        _ROPE_DICT.clear()  # or the next engine would be given this one's rotary modules
