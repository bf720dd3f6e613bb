"""The parallel layouts that a model and a number of workers allow. Nothing here needs Megatron."""

import math
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

from rl_core.errors import InputError
from rl_core.model import ModelSpec
from rl_core.sizing import Workload
from rl_megatron.architecture import Architecture
from rl_megatron.blocks.block import must_divide
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.models import describe

_AXES = (
    "tensor_parallel",
    "pipeline_parallel",
    "context_parallel",
    "expert_parallel",
    "expert_tensor_parallel",
)
_SUGGESTIONS, _CANDIDATES = 3, 30


def stage_layers(config: MegatronTrainerConfig, model: Architecture) -> tuple[int, ...]:
    """Layers per stage. The remainder goes to the middle, since the ends have the embedding and head."""
    if config.stage_layers is not None:
        return config.stage_layers
    counts, first = _evenly(len(model.layers), config.stages), model.first_stage_layers
    return counts if counts[0] >= first else (first, *_evenly(len(model.layers) - first, config.stages - 1))


def _evenly(layers: int, stages: int) -> tuple[int, ...]:
    each, spare = divmod(layers, stages)
    longer = [*range(1, stages - 1), 0][:spare]
    return tuple(each + (stage in longer) for stage in range(stages))


def check_layout(
    config: MegatronTrainerConfig,
    model: Architecture,
    workers: int,
    suits_options: Callable[[MegatronTrainerConfig], bool] = lambda config: True,
) -> None:
    """Refuse a layout with the nearest valid ones. Those that suit the config's other options come first."""
    for problem in (problem for block in model.blocks for problem in block.unusable_options(config)):
        raise InputError(problem)
    if problems := dict.fromkeys(_problems(config, model, workers)):
        valid = list(islice(_nearest(config, model, workers), _CANDIDATES))
        suitable = (changes for changes in valid if suits_options(config.model_copy(update=changes)))
        best = list(islice(suitable, _SUGGESTIONS)) or valid[:_SUGGESTIONS]
        nearest = "".join(f"\n  {_as_overrides(changes)}" for changes in best)
        raise InputError("; ".join(problems) + f". The nearest layouts for {workers} worker(s):{nearest}")


def _as_overrides(changes: dict[str, object]) -> str:
    return " ".join(f"trainer.{key}={'null' if value is None else value}" for key, value in changes.items())


def _problems(config: MegatronTrainerConfig, model: Architecture, workers: int) -> Iterator[str]:
    yield from must_divide(config, workers, "cluster.workers", *_AXES[:3])
    for block in model.blocks:
        yield from block.layout_problems(config)

    layers, first = len(model.layers), model.first_stage_layers
    reason = f"the first stage must hold the {first} layers to which media features are added"
    if config.stage_layers is None:
        stages = f"trainer.pipeline_parallel x trainer.virtual_stages ({config.stages})"
        if config.stages > layers:
            yield f"{stages} is more than the model's layers ({layers})"
        elif config.stages > _most_stages(model):
            yield f"{stages} leaves a stage without layers, since {reason}"
    elif sum(config.stage_layers) != layers:
        yield f"trainer.stage_layers must add up to the model's layers ({layers})"
    elif config.stage_layers[0] < first:
        yield f"trainer.stage_layers: {reason}"

    if not model.routed_experts:
        yield from (
            f"trainer.{key} needs a model with experts" for key in _AXES[3:] if getattr(config, key) > 1
        )
        return
    yield from must_divide(config, workers, "cluster.workers", "pipeline_parallel", *_AXES[3:])
    if pipelines_lie_within_replicas(config) and (
        config.tensor_parallel * config.context_parallel
        != config.expert_parallel * config.expert_tensor_parallel
    ):
        yield (
            f"trainer.rank_order={config.rank_order} needs expert_parallel x expert_tensor_parallel "
            "to equal tensor_parallel x context_parallel"
        )


def _most_stages(model: Architecture) -> int:
    return len(model.layers) - max(0, model.first_stage_layers - 1)


def pipelines_lie_within_replicas(config: MegatronTrainerConfig) -> bool:
    return config.pipeline_parallel > 1 and not config.rank_order.endswith("pp")


def _nearest(config: MegatronTrainerConfig, model: Architecture, workers: int) -> Iterator[dict[str, object]]:
    """The keys to change for each valid layout, ordered by how many sizes change and by how much."""
    divisors = [size for size in range(1, workers + 1) if workers % size == 0]
    triples = [sizes for sizes in product(divisors, repeat=3) if workers % math.prod(sizes) == 0]
    pairs = [sizes[:2] for sizes in triples if sizes[2] == 1] if model.routed_experts else [(1, 1)]
    candidates = [dict(zip(_AXES, (*dense, *sparse), strict=True)) for dense in triples for sparse in pairs]

    def distance(sizes: dict[str, int]) -> tuple[int, float]:
        ratios = [abs(math.log(size / getattr(config, key))) for key, size in sizes.items()]
        return sum(ratio > 0 for ratio in ratios), sum(ratios)

    for sizes in sorted(candidates, key=distance):
        # These sizes may work with another way to split the tokens, or with the usual order of the ranks.
        splits = dict.fromkeys([config.context_split, "zigzag", "ulysses"])
        for order, split in product(dict.fromkeys([config.rank_order, "tp-cp-ep-dp-pp"]), splits):
            changes = changes_for(config, model, workers, sizes, context_split=split, rank_order=order)
            if changes is not None:
                yield changes
                break


def changes_for(
    config: MegatronTrainerConfig, model: Architecture, workers: int, sizes: dict[str, int], **others: str
) -> dict[str, object] | None:
    """The keys to change for a layout of these sizes and `others`. None if there is no such layout."""
    wanted = {**sizes, **others, **_dependants(config, model, sizes)}
    changes = {key: value for key, value in wanted.items() if value != getattr(config, key)}
    return None if any(_problems(config.model_copy(update=changes), model, workers)) else changes


def _dependants(
    config: MegatronTrainerConfig, model: Architecture, sizes: dict[str, int]
) -> dict[str, object]:
    """New values for the settings that would be invalid with these sizes."""
    wanted: dict[str, object] = {}
    pipeline, counts = sizes["pipeline_parallel"], config.stage_layers or (0,)
    if (
        pipeline != config.pipeline_parallel
        or sum(counts) != len(model.layers)
        or counts[0] < model.first_stage_layers
    ):
        most = 1 if pipeline == 1 else max(1, _most_stages(model) // pipeline)
        wanted |= {"stage_layers": None, "virtual_stages": min(config.virtual_stages, most)}
    if sizes["tensor_parallel"] == 1:
        wanted["tp_comm_overlap"] = False
    if sizes["context_parallel"] == 1:
        wanted["context_split"] = "zigzag"
    return wanted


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
    found, experts = [], model.routed_experts
    for tp, pp, cp in product(tensor, sizes, context):
        if workers % (tp * pp * cp):
            continue
        # Try only the largest and the current expert-parallel size: the others save no memory.
        spreads = {math.gcd(experts, workers // pp), config.expert_parallel} if experts else {1}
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
