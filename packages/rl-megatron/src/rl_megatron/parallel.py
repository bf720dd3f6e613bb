"""Megatron's process groups. They are global, so all the models of a process share one layout."""

from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel.random import initialize_rng_tracker

from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.interfaces import Topology
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.layout import pipelines_lie_within_replicas

_DENSE_KEYS = ("tensor_parallel", "pipeline_parallel", "virtual_stages", "context_parallel", "rank_order")
_EXPERT_KEYS = ("expert_parallel", "expert_tensor_parallel")

_layout: dict[str, Any] = {}


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join(config: MegatronTrainerConfig, device: Device, has_experts: bool) -> Topology:
    """Create the process groups, or check that an earlier model's groups match. Collective."""
    wanted = config.model_dump(include={*_DENSE_KEYS, *_EXPERT_KEYS})
    if not has_experts and pipelines_lie_within_replicas(config):
        # Megatron creates expert groups even for a dense model, and their pipelines must match the dense
        # ones.
        wanted["expert_tensor_parallel"] = config.tensor_parallel * config.context_parallel
    if not dist.is_initialized() or _layout.get("world") is not dist.group.WORLD:
        with device.in_world():
            _create_groups(wanted, device)
        _layout.update(wanted, world=dist.group.WORLD)
    for key in (*_DENSE_KEYS, *(_EXPERT_KEYS if has_experts else ())):
        if wanted[key] != _layout[key]:
            raise InputError(
                f"trainer.{key} is {wanted[key]}, but this process already holds a Megatron model with "
                f"{_layout[key]}. A model with a layout of its own needs workers of its own."
            )
    return _topology(config)


def _create_groups(layout: dict[str, Any], device: Device) -> None:
    parallel_state.destroy_model_parallel()  # drop the groups of an earlier, destroyed world
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout["tensor_parallel"],
        pipeline_model_parallel_size=layout["pipeline_parallel"],
        virtual_pipeline_model_parallel_size=layout["virtual_stages"]
        if layout["virtual_stages"] > 1
        else None,
        context_parallel_size=layout["context_parallel"],
        expert_model_parallel_size=layout["expert_parallel"],
        expert_tensor_parallel_size=layout["expert_tensor_parallel"],
        order=layout["rank_order"],
        distributed_timeout_minutes=device.world_timeout().total_seconds() / 60,
    )
    # These models use no randomness. This tracker is a no-op, while the default one reseeds the process.
    initialize_rng_tracker(inference_rng_tracker=True)


def _topology(config: MegatronTrainerConfig) -> Topology:
    data = parallel_state.get_data_parallel_group()
    replicas = parallel_state.RankGenerator(
        tp=config.tensor_parallel,
        ep=1,
        dp=data.size(),
        pp=config.pipeline_parallel,
        cp=config.context_parallel,
        order=config.rank_order,
    ).get_ranks("tp-cp-pp")
    own = next(ranks for ranks in replicas if dist.get_rank() in ranks)
    return Topology(data.rank(), data.size(), tuple(sorted(own)))
