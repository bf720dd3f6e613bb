"""Other layouts for a plan to try."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_core.sizing import Workload
from rl_vllm.checks import check_rollout
from rl_vllm.config import MEMORY_FRACTION, VllmRolloutConfig
from rl_vllm.experts.shape import expert_shape
from rl_vllm.footprint import footprint

_FRACTIONS = (0.5, 0.7, 0.85)
_USEFUL_SAMPLES = 16  # an engine whose cache holds fewer full-length samples is slow


def alternatives(config: VllmRolloutConfig, spec: ModelSpec, workload: Workload) -> Iterator[dict[str, Any]]:
    """Layouts for `rl-launch plan` to try: small replicas first, and those with a small KV cache last."""
    sizes = [size for size in range(1, workload.workers + 1) if workload.workers % size == 0]
    tensor = [size for size in sizes if size <= workload.devices_per_node]
    if expert_shape(spec.text_config().get_text_config()) is None:
        layouts = [(tp, pp, 1) for tp, pp in product(tensor, sizes) if pp == 1 or tp > 1]
    else:
        layouts = [(tp, 1, ep) for tp, ep in product(tensor, sizes) if ep % tp == 0]
    fractions = [config.memory_fraction]
    if workload.device != "cpu":
        settled = config.alone_on(workload.device) if workload.alone else config
        present = settled.memory_fraction or MEMORY_FRACTION
        fractions += [size for size in _FRACTIONS if size > present]
        if present > _FRACTIONS[0]:  # a large fraction may be what crowds out the other roles
            yield {"memory_fraction": _FRACTIONS[0]}
    cramped = []
    for tp, pp, ep in sorted(
        layouts, key=lambda sizes: (max(sizes[0] * sizes[1], sizes[2]), sizes[1], sizes[0])
    ):
        changes: dict[str, Any] = {"tensor_parallel": tp, "pipeline_parallel": pp, "expert_parallel": ep}
        try:
            check_rollout(config.model_copy(update=changes), spec, workload.workers, workload.device)
        except InputError:
            continue
        for fraction in fractions:
            changes = {**changes, "memory_fraction": fraction}
            found = footprint(config.model_copy(update=changes), spec, workload)
            if found.cache_tokens >= min(_USEFUL_SAMPLES, config.max_sequences) * workload.sample_tokens:
                yield changes
                break
            elif not found.obstacle:
                cramped.append(changes)
    yield from cramped
