"""Each rank's memory under a layout, from the weight map. Nothing here needs Megatron."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_core.config import Head
from rl_core.lora import adapter_of
from rl_core.model import ModelSpec
from rl_core.sizing import Footprint, RankMemory, Workload
from rl_core.sizing.estimates import (
    Activations,
    Widths,
    embedder_activations,
    embedder_tensors,
    micro_batches,
    prompt_key_copies,
)
from rl_megatron.architecture import Architecture, Layer
from rl_megatron.blocks.block import Saved
from rl_megatron.config import MegatronTrainerConfig
from rl_megatron.expert_weights import Stack
from rl_megatron.factors import local_targets, stack_factors
from rl_megatron.layout import pipelines_lie_within_replicas, stage_layers
from rl_megatron.models import describe
from rl_megatron.weight_map import Weight

_PARAMETER_ALIGNMENT, _BUCKET_ALIGNMENT, _WIDE_BUCKET_ALIGNMENT = 64, 128, 2**16


class BufferEntry(NamedTuple):
    elements: int
    alone: bool = False  # an embedding tied across two stages gets its own bucket


def sharded_buffer(
    entries: Iterable[BufferEntry], holders: int, bucket_size: int | None, wide: bool
) -> tuple[int, NDArray[np.int64]]:
    """Mirror megatron-core's gradient buffer layout. `entries` are in reverse model order.

    Returns the padded buffer size, and how many parameter elements each of the `holders` ranks updates.
    """
    alignment = math.lcm(holders, _WIDE_BUCKET_ALIGNMENT if wide else _BUCKET_ALIGNMENT)
    edges, starts, sizes, end = [0], [], [], 0
    for elements, alone in entries:
        if alone and end > edges[-1]:
            edges.append(end := _round_up(end, alignment))
        starts.append(start := _round_up(end, _PARAMETER_ALIGNMENT))
        sizes.append(elements)
        end = start + elements
        if alone or (bucket_size is not None and end - edges[-1] >= bucket_size):
            edges.append(end := _round_up(end, alignment))
    if end > edges[-1]:
        edges.append(_round_up(end, alignment))
    if not sizes:
        return 0, np.zeros(holders, dtype=np.int64)

    # Each bucket is cut into equal parts, one per rank, regardless of parameter boundaries.
    cuts = np.array(edges[:-1])[:, None] + np.diff(edges)[:, None] // holders * np.arange(holders + 1)
    last = np.searchsorted(starts, cuts, side="right") - 1
    before = np.cumsum([0, *sizes])[last] + np.minimum(cuts - np.array(starts)[last], np.array(sizes)[last])
    return edges[-1], np.diff(before).sum(0)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


_BUCKET_SIZE, _BUCKET_SIZE_PER_REPLICA = 40_000_000, 1_000_000  # Megatron's defaults, in elements


@dataclass(frozen=True)
class _StageSizes:
    """One rank's trained parameters in a stage, in the model's order."""

    dense: list[BufferEntry]
    experts: list[BufferEntry]
    fixed_bytes: int  # of buffers, and of parameters that are not trained


@dataclass(frozen=True)
class _State:
    """Element counts of a rank's dense or expert parameters."""

    held: int  # with the buffers' padding
    owned: NDArray[np.int64]  # [holders]: elements that each rank updates


def footprint(
    config: MegatronTrainerConfig, spec: ModelSpec, workload: Workload, head: Head, frozen: bool
) -> Footprint:
    all_stages, itemsize = _StageSizer(config, spec, head, frozen), spec.dtype.itemsize
    trained_size = 4 if spec.lora else itemsize
    media = partial(embedder_activations, all_stages.embedder, spec, workload.prompt_tokens)
    model, widths = all_stages.model, Widths.of(spec.text_config().get_text_config())
    pipeline, tensor = config.pipeline_parallel, config.tensor_parallel
    across_experts = config.expert_parallel * config.expert_tensor_parallel
    per_stage = workload.workers // pipeline
    replicas = per_stage // (tensor * config.context_parallel)
    holders = per_stage // tensor, per_stage // across_experts if model.routed_experts else 1
    sharded = config.distributed_optimizer and max(holders) > 1 and not frozen
    wide = bool(config.megatron.get("pad_buckets_for_high_nccl_busbw"))

    def state(stages: list[list[BufferEntry]], count: int, bucket_size: int | None) -> _State:
        if not sharded:
            elements = sum(entry.elements for entries in stages for entry in entries)
            return _State(elements, np.full(count, elements))
        buffers = [sharded_buffer(reversed(entries), count, bucket_size, wide) for entries in stages]
        return _State(sum(size for size, _ in buffers), np.sum([owned for _, owned in buffers], axis=0))

    def ranks_of(pipeline_rank: int) -> Iterator[RankMemory]:
        stages = [all_stages[number] for number in range(pipeline_rank, config.stages, pipeline)]
        bucket_size = _bucket_size(config, replicas) if pipeline_rank == 0 else None
        dense = state([stage.dense for stage in stages], holders[0], bucket_size)
        experts = state([stage.experts for stage in stages], holders[1], bucket_size)
        held = dense.held + experts.held
        forward, train = _activations(
            config, model, widths, itemsize, workload, replicas, pipeline_rank, head
        )
        if pipeline_rank == 0:
            forward, train = max(forward, media(kept=False)), train + media(kept=config.recompute != "full")
        memory = RankMemory(trained_size * held + sum(stage.fixed_bytes for stage in stages), forward=forward)
        memory = replace(memory, adapter=4 * held if spec.lora else 0)
        if not frozen:
            # A gradient exists in the compute dtype until it has been added to the float32 buffer.
            largest = max((e.elements for stage in stages for e in (*stage.dense, *stage.experts)), default=0)
            memory = replace(memory, gradients=4 * held, train=train + itemsize * largest)
        for within in range(per_stage):
            places = within // tensor, within // across_experts % holders[1]
            owned = int(dense.owned[places[0]]), int(experts.owned[places[1]])
            saved = sum(own for own, place in zip(owned, places, strict=True) if sharded or place == 0)
            trained = replace(memory, saving=12 * saved)
            yield memory if frozen else _with_optimizer(trained, config, sum(owned), trained_size)

    by_pipeline_rank = [list(ranks_of(pipeline_rank)) for pipeline_rank in range(pipeline)]
    run = tensor * config.context_parallel if pipelines_lie_within_replicas(config) else per_stage
    ranks = (
        by_pipeline_rank[rank // run % pipeline][rank // (run * pipeline) * run + rank % run]
        for rank in range(workload.workers)
    )
    return Footprint(_layout_name(config), replicas, tuple(ranks), all_stages.exact)


def _with_optimizer(
    memory: RankMemory, config: MegatronTrainerConfig, owned: int, itemsize: int
) -> RankMemory:
    state = owned * (8 if itemsize == 4 else 12)  # in float32 the parameters are the masters
    if config.ascend.swap_optimizer:
        # Megatron first builds the masters on the device. Swapping later needs less than the backward pass.
        return replace(memory, host=state, building=state - 8 * owned)
    return replace(memory, optimizer=state)


def _bucket_size(config: MegatronTrainerConfig, replicas: int) -> int | None:
    if not config.overlap_grad_reduce:
        return None
    return int(config.megatron.get("bucket_size") or max(_BUCKET_SIZE, _BUCKET_SIZE_PER_REPLICA * replicas))


class _StageSizer:
    """Sizes stages from one layer of each kind, since a search tries hundreds of layouts."""

    def __init__(self, config: MegatronTrainerConfig, spec: ModelSpec, head: Head, frozen: bool) -> None:
        self.model, self.embedder = describe(spec), embedder_tensors(spec)
        self._config, self._head, self._frozen = config, head, frozen
        self._itemsize, self._trains = (
            spec.dtype.itemsize,
            spec.media.trains_language and not (frozen or spec.lora),
        )
        self._adapter = adapter_of(spec, head)
        self._outer = self.model.outer_weights(head)
        self._layers = {layer: self._layer(layer) for layer in set(self.model.layers)}
        # With fewer key-value heads than ranks, the ranks hold unequal shares of the factors.
        self.exact = not self._adapter or all(
            weight.splits_evenly(self._ranks(weight))
            for layer in self._layers
            for weight in _with_one_expert(layer).weights().values()
        )

    def __getitem__(self, number: int) -> _StageSizes:
        counts = stage_layers(self._config, self.model)
        first, last, tied = number == 0, number == len(counts) - 1, self.model.tied and self._head == "lm"
        parts = []
        if last and not (first and tied):
            trained = self._trains if self._head == "lm" else not self._frozen
            parts.append(self._part(self._elements(self._outer["head_weight"]), trained, alone=tied))
        if first:
            parts.append(
                self._part(
                    self._elements(self._outer["embedding.weight"]), self._trains, alone=tied and not last
                )
            )
        for layer in range(sum(counts[:number]), sum(counts[: number + 1])):
            parts += [self._layers[self.model.layers[layer]], self._factors(layer)]
        if last:
            parts.append(
                self._part(self._elements(self._outer["decoder.final_layernorm.weight"]), self._trains)
            )
        if first:
            parts += [self._part(t.elements, t.trained and not self._frozen) for t in self.embedder]
            targets = self._adapter.targets.values() if self._adapter else ()
            media = (shape for t in targets if not t.matrix.language for shape in t.shapes.values())
            parts += [self._factor(math.prod(shape)) for shape in media]
        return _joined(parts)

    def _factors(self, number: int) -> _StageSizes:
        """A layer's LoRA factors. One expert stands for all, since they are adapted alike."""
        if self._adapter is None:
            return _joined([])
        layer, parts = self.model.layers[number], list[_StageSizes]()
        held = layer.mlp.routed_experts // self._config.expert_parallel
        for weight in self.model.in_layer(number, _with_one_expert(layer).weights()).values():
            if not isinstance(weight, Stack):
                own = local_targets(weight, self._adapter, 0, self._ranks(weight))
                factors = [*{one.target.a: one.a for one in own}.values(), *(one.b for one in own)]
                parts += [self._factor(math.prod(factor.shape)) for factor in factors]
            elif stacks := stack_factors(weight, self._adapter):
                parts += [self._factor(held * self._elements(one), True) for one in (*stacks[0], *stacks[1])]
        return _joined(parts)

    def _factor(self, elements: int, expert: bool = False) -> _StageSizes:
        return (
            _StageSizes([], [], 4 * elements) if self._frozen else self._part(elements, True, expert=expert)
        )

    def _ranks(self, weight: Weight) -> int:
        return self._config.expert_tensor_parallel if weight.expert else self._config.tensor_parallel

    def _elements(self, weight: Weight) -> int:
        return weight.elements(self._ranks(weight))

    def _part(
        self, elements: int, trained: bool, *, alone: bool = False, expert: bool = False
    ) -> _StageSizes:
        if not trained:
            return _StageSizes([], [], elements * self._itemsize)
        return (
            _StageSizes([], [BufferEntry(elements)], 0)
            if expert
            else _StageSizes([BufferEntry(elements, alone)], [], 0)
        )

    def _layer(self, layer: Layer) -> _StageSizes:
        weights = layer.on_expert_rank(0, self._config.expert_parallel).weights().values()
        return _joined(
            [
                _StageSizes([], [], 4 * self._elements(weight))
                if weight.buffer
                else self._part(self._elements(weight), self._trains, expert=weight.expert)
                for weight in weights
            ]
        )


def _with_one_expert(layer: Layer) -> Layer:
    return layer.on_expert_rank(0, layer.mlp.routed_experts or 1)


def _joined(parts: list[_StageSizes]) -> _StageSizes:
    return _StageSizes(
        [entry for part in parts for entry in part.dense],
        [entry for part in parts for entry in part.experts],
        sum(part.fixed_bytes for part in parts),
    )


@dataclass(frozen=True, kw_only=True)
class _LayerActivations(Activations):
    """Of one layer, from what its blocks save."""

    saved: Saved

    @property
    def layer(self) -> int:
        saved = self.saved
        return self._bytes(saved.elements + saved.float32 * 4 / self.itemsize + saved.keys * self.key_copies)


def _activations(
    config: MegatronTrainerConfig,
    model: Architecture,
    widths: Widths,
    itemsize: int,
    workload: Workload,
    replicas: int,
    pipeline_rank: int,
    head: Head,
) -> tuple[int, int]:
    """Activation bytes without and with gradients, assuming an even load on the experts."""
    pipeline, context = config.pipeline_parallel, config.context_parallel
    counts, norm = stage_layers(config, model), model.norm.saved(model.hidden)
    saved = [sum([norm] * layer.norms, layer.attention.saved() + layer.mlp.saved()) for layer in model.layers]

    def within(budget: int) -> tuple[list[_LayerActivations], int]:
        tokens, count = micro_batches(workload, replicas, budget)
        copies = prompt_key_copies(workload, tokens) if config.shares_prompts else 1
        copies *= context if config.context_split == "zigzag" else 1
        common = (widths, itemsize, -(-tokens // context), config.tensor_parallel, copies)
        return [_LayerActivations(*common, saved=own) for own in saved], count

    (forward, _), (train, count) = within(config.forward_budget), within(config.micro_batch_tokens)
    forward_logits = logits = 0
    if pipeline_rank == pipeline - 1:
        rows = model.vocabulary // config.tensor_parallel if head == "lm" else 1
        forward_logits = forward[0].logits(workload.device, rows)
        logits = train[0].logits(workload.device, rows) + train[0].kept_logits(rows)
    own = range(pipeline_rank, config.stages, pipeline)
    kept = sum(_kept(config, train[sum(counts[:stage]) : sum(counts[: stage + 1])]) for stage in own)
    # A stage keeps the activations of every micro-batch whose backward pass has not reached it.
    in_flight: float = min(count, pipeline - pipeline_rank)
    if config.virtual_stages > 1:
        group = int(config.megatron.get("microbatch_group_size_per_vp_stage") or pipeline)
        ahead = 2 * (pipeline - pipeline_rank - 1) + (config.virtual_stages - 1) * group + 1
        in_flight = min(count, ahead / config.virtual_stages)
    again = int(config.megatron.get("recompute_num_layers") or 1) if _is_uniform(config) else 1
    largest, largest_forward = (max(layers, key=lambda sizes: sizes.layer) for layers in (train, forward))
    passing = largest.without_gradient + (again * largest.layer if config.recompute == "full" else 0)
    return max(largest_forward.without_gradient, forward_logits), int(in_flight * kept) + max(passing, logits)


def _kept(config: MegatronTrainerConfig, layers: Sequence[Activations]) -> int:
    """Bytes that a stage of these layers saves per micro-batch."""
    if config.recompute == "none":
        return sum(sizes.layer for sizes in layers)
    if config.recompute == "selective":  # attention's inputs stay, but not its copies of the keys
        return sum(replace(sizes, key_copies=1).layer for sizes in layers)
    together = int(config.megatron.get("recompute_num_layers") or 1)
    if _is_uniform(config):
        return sum(sizes.boundary for sizes in layers[::together])
    return sum(sizes.boundary if n < together else sizes.layer for n, sizes in enumerate(layers))


def _is_uniform(config: MegatronTrainerConfig) -> bool:
    return config.megatron.get("recompute_method") != "block"


def _layout_name(config: MegatronTrainerConfig) -> str:
    sizes = {
        "tensor": config.tensor_parallel,
        "pipeline": config.pipeline_parallel,
        "virtual": config.virtual_stages,
        "context": config.context_parallel,
        "expert": config.expert_parallel,
        "expert tensor": config.expert_tensor_parallel,
    }
    return ", ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1) or "whole"
