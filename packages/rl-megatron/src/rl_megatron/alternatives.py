"""Other layouts for a plan to try."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from rl_core.model import ModelSpec
from rl_core.sizing import Workload
from rl_megatron.architecture import describe
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.layout import changes_for

_MOST_CONTEXT = 8
# Rough slowdowns, relative to that of doubling a replica's ranks.
_EXPERT_COST, _RECOMPUTE_COST = 0.5, 2.5


def alternatives(
    config: MegatronTrainerConfig, spec: ModelSpec, workload: Workload
) -> Iterator[dict[str, Any]]:
    """Layouts for `rl-launch plan` to try, least parallel first. Tensor parallelism stays within a node."""
    model, workers = describe(spec), workload.workers
    sizes = [size for size in range(1, workers + 1) if workers % size == 0]
    tensor = [size for size in sizes if size <= workload.devices_per_node]
    context = [size for size in sizes if size <= max(_MOST_CONTEXT, config.context_parallel)]
    found = []
    for tp, pp, cp in product(tensor, sizes, context):
        if workers % (tp * pp * cp):
            continue
        # Try only the largest and the current expert-parallel size: the others save no memory.
        spreads = (
            {math.gcd(model.experts.count, workers // pp), config.expert_parallel} if model.experts else {1}
        )
        for ep in sorted(spreads):
            axes = {"tensor": tp, "pipeline": pp, "context": cp, "expert": ep, "expert_tensor": 1}
            changes = changes_for(config, model, workers, {f"{axis}_parallel": n for axis, n in axes.items()})
            if changes is not None:
                cost = math.log2(tp * pp * cp) + _EXPERT_COST * math.log2(ep)
                found.append(((cost, cp, pp), changes))
                # Options under `megatron` may be valid only for the current recomputation mode.
                if not any(name.startswith("recompute") for name in config.megatron):
                    found[-1] = ((cost, cp, pp), {**changes, "recompute": "none"})
                    found.append(((cost + _RECOMPUTE_COST, cp, pp), {**changes, "recompute": "full"}))
    ordered = [changes for _, changes in sorted(found, key=lambda pair: pair[0])]
    yield from ordered
    if config.micro_batch_tokens > workload.sample_tokens:
        yield from ({**changes, "micro_batch_tokens": workload.sample_tokens} for changes in ordered)
